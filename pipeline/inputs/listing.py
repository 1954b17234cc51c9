"""Lists local and remote directories."""

import os
from collections.abc import Iterator
from typing import Any

from tnf_core.io.retry import retry_request
from tnf_core.io.urls import format_url

type FileInfo = dict[str, Any]
"""An entry of an fsspec listing, with at least `name`, `type` and `size`."""


def is_ignored_name(name: str) -> bool:
    """Return whether the basename `name` is hidden, or is created by macOS, Windows or a NAS."""
    return name.startswith(".") or name in ("__MACOSX", "$RECYCLE.BIN", "@eaDir", "#recycle")


def list_entries(fs: Any, path: str) -> list[FileInfo]:
    """Return all entries of `path` in any order, with symbolic links resolved."""
    try:
        entries = retry_request(format_url(fs, path), lambda: fs.ls(path, detail=True))
    except FileNotFoundError:
        return []
    # Object stores may list a directory as an entry of itself.
    children = (entry for entry in entries if entry["name"].rstrip("/") != path.rstrip("/"))
    return [resolve_symlink(fs, entry) for entry in children]


def resolve_symlink(fs: Any, entry: FileInfo) -> FileInfo:
    """Give a symbolic link its target's type and size. A broken link keeps the type `other`."""
    if entry.get("islink") and os.path.exists(entry["name"]):
        return fs.info(entry["name"])
    return entry


def list_directory(fs: Any, path: str) -> list[FileInfo]:
    """Return the entries of `path` on the fsspec file system `fs`, sorted by name.

    Ignored names are omitted and symbolic links are resolved. A missing directory has no entries.
    """
    entries = (
        entry
        for entry in list_entries(fs, path)
        if not is_ignored_name(os.path.basename(entry["name"]))
    )
    return sorted(entries, key=lambda entry: entry["name"])


def walk_directories(
    fs: Any, path: str, ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[FileInfo]]]:
    """Yield `path` and each directory below it with its entries, parents first.

    Symbolic links are followed, except to an ancestor. Clearing the yielded list skips that
    directory's subdirectories.
    """
    ancestors += (os.path.realpath(path),)
    yield path, (entries := list_directory(fs, path))
    for entry in entries:
        child_path = entry["name"].rstrip("/")
        if entry["type"] == "directory" and os.path.realpath(child_path) not in ancestors:
            yield from walk_directories(fs, child_path, ancestors)
