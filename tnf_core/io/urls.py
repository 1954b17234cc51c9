"""Conversion between URLs and (fsspec file system, path) pairs."""

import os
import re
from typing import Any

import fsspec
from fsspec.config import apply_config
from fsspec.implementations.local import LocalFileSystem

from tnf_core.errors import TnfError

Location = str | os.PathLike[str]

# botocore's default of 10 connections would serialize a batch of concurrent range requests.
_S3_POOL_SIZE = 64
_CREDENTIALS = re.compile(r"://[^/]*:[^/]*@|://.*\?.*=")
# fsspec clears its cache in a forked process, where the finalizer of a collected client would then
# try to close the parent's connections.
_retained_clients: dict[int, Any] = {}


def get_protocol(url: str) -> str:
    """The scheme of `url`, or "file" for a plain path."""
    protocol, separator, _ = url.partition("://")
    return protocol if separator else "file"


def has_protocol(fs: Any, protocol: str) -> bool:
    """Whether `fs` implements `protocol`, without importing that protocol's package."""
    return protocol in ((fs.protocol,) if isinstance(fs.protocol, str) else fs.protocol)


def resolve_url(url: Location) -> tuple[Any, str]:
    """The file system of `url` for this process, and the path within it."""
    url = os.fspath(url)
    if _CREDENTIALS.search(url):
        raise TnfError(
            "a URL holds a password or a signed query, which would end up in the store and in "
            "logs; give credentials through the environment or a credentials file"
        )
    if "://" not in url:
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
    # A cached listing would hide what other workers write.
    options: dict[str, Any] = {"use_listings_cache": False}
    try:
        if get_protocol(url) in ("s3", "s3a"):
            # A keyword argument replaces the whole `config_kwargs` of fsspec's config.
            configured = apply_config(fsspec.get_filesystem_class("s3"), {}).get("config_kwargs")
            options["config_kwargs"] = {"max_pool_connections": _S3_POOL_SIZE} | (configured or {})
        fs, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise TnfError(f"cannot open {url}: {error}") from error
    if getattr(fs, "async_impl", False) and fs.cachable:
        _retained_clients[id(fs)] = fs
    return fs, path


def format_url(fs: Any, path: str) -> str:
    """The inverse of `resolve_url`. Unlike fsspec's `unstrip_protocol`, it keeps the host."""
    if isinstance(fs, LocalFileSystem):
        return path
    url = str(fs.unstrip_protocol(path))
    protocol = get_protocol(url)
    # fsspec moves the URL's authority into constructor options, and merges them with its config.
    options, configured = fs.storage_options, apply_config(type(fs), {})

    def is_from_url(*names: str) -> bool:
        return any(options.get(name) != configured.get(name) for name in names)

    if has_protocol(fs, "abfs") and is_from_url("account_name"):
        container, separator, blob = path.partition("/")
        host = f"{options['account_name']}.dfs.core.windows.net"
        return f"{protocol}://{container}@{host}{separator}{blob}"
    if options.get("host") and is_from_url("host", "port", "user", "username"):
        authority = options["host"]
        if user := options.get("user") or options.get("username"):
            authority = f"{user}@{authority}"
        if port := options.get("port"):
            authority = f"{authority}:{port}"
        return f"{protocol}://{authority}/{path.lstrip('/')}".removesuffix("/")
    return url
