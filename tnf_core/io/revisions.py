"""Revisions: strings that change when an object is rewritten."""

from typing import Any

STAGING_PREFIX = ".tnf-input-"
"""Starts the name of a directory whose files are named by a hash of their content. Writing such a
file again does not change its revision."""
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "created")


def format_revision(info: dict[str, Any]) -> str:
    """The revision of an fsspec listing entry. Stores record it, so the format must not change."""
    if f"/{STAGING_PREFIX}" in info.get("name", ""):
        return f"{info['size']} bytes, "
    versions = (info.get(name) for name in _VERSION_FIELDS)
    return f"{info['size']} bytes, {next(filter(None, versions), '')}"


def fetch_revision(fs: Any, path: str) -> str | None:
    """The current revision of `path`, or None if it does not exist."""
    try:
        return format_revision(fs.info(path))
    except FileNotFoundError:
        return None
