"""Verifies that the bytes read from a file belong to the revision that its `Shard` records.

Member offsets are valid for one revision only. The revision was recorded before any read, so one
comparison after a read covers the whole read.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from pipeline.inputs.listing import list_directory
from pipeline.inputs.shard import Shard
from tnf_core.errors import ShardError, StorageError
from tnf_core.io.revisions import format_revision
from tnf_core.io.urls import has_protocol


class ShardChangedError(ShardError):
    """A shard was modified after the command found it. Unlike corruption, a rerun resolves it."""


class RevisionCheck:
    """Compares the file at `path` on the fsspec file system `fs` with the revision of `shard`."""

    def __init__(self, shard: Shard, fs: Any, path: str) -> None:
        self._url, self._fs, self._path = shard.url, fs, path
        self._expected_revision = shard.source_revision

    @contextmanager
    def guard_read(self, open_file: IO[bytes] | None = None) -> Iterator[None]:
        """On exit, raise `ShardChangedError` unless the file has the expected revision.

        That error supersedes the block's own, since a file that is being rewritten looks corrupt.

        Args:
            open_file: The local file, if the block reads it through this open file. Renaming
                another file to its path does not affect such a read.
        """
        try:
            yield
        except Exception:
            self._validate_revision(open_file)
            raise
        self._validate_revision(open_file)

    def _validate_revision(self, open_file: IO[bytes] | None) -> None:
        info = _stat_file(open_file) if open_file else self._fetch_info()
        actual = format_revision({"name": self._path} | info)
        if self._matches_expected(actual):
            return
        # `info` and a listing may format one revision differently, as on `memory://`.
        if open_file is None and self._matches_expected(self._fetch_listed_revision()):
            self._expected_revision = actual
            return
        raise ShardChangedError(
            f"{self._url} changed while it was read: its revision was "
            f"({self._expected_revision}), and is now ({actual}); rerun the command when the "
            "file is no longer being written"
        )

    def _fetch_info(self) -> Any:
        # Hugging Face's file system caches listings despite `use_listings_cache=False`.
        options = {"refresh": True} if has_protocol(self._fs, "hf") else {}
        return self._fs.info(self._path, **options)

    def _matches_expected(self, revision: str) -> bool:
        # An ETag is quoted in an HTTP header, but not in every server's listing.
        return revision.replace('"', "") == self._expected_revision.replace('"', "")

    def _fetch_listed_revision(self) -> str:
        """Return the file's revision in the listing of its directory, or "" if it is not listed."""
        try:
            entries = list_directory(self._fs, os.path.dirname(self._path))
        except StorageError:  # Credentials may permit reading but not listing.
            return ""
        return next((format_revision(item) for item in entries if item["name"] == self._path), "")


def _stat_file(file: IO[bytes]) -> dict[str, Any]:
    """Return the fields of `LocalFileSystem.info` that determine the revision of `file`."""
    status = os.fstat(file.fileno())
    created = getattr(status, "st_birthtime", status.st_ctime)
    return {"size": status.st_size, "mtime": status.st_mtime, "created": created}
