"""A local or object storage directory, with atomic writes and bounded retries."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from tnf_core.errors import ConflictError, StorageError, TnfError
from tnf_core.io.deletes import delete_objects
from tnf_core.io.local_writes import LOCK_FILENAME, replace_file, write_file
from tnf_core.io.reads import read_object, unwrap_result
from tnf_core.io.remote_writes import replace_object
from tnf_core.io.retry import authenticated_protocols, retry_request
from tnf_core.io.revisions import fetch_revision
from tnf_core.io.urls import Location, format_url, get_protocol, resolve_url

# A directory in an archive, as in zip://model::s3://a.zip. `format_url` cannot rebuild its URL.
_ARCHIVE_URL = re.compile(r"((?:zip|tar)://.*?)::(.+)")


class Storage:
    """The objects under `url`. Writes are atomic, and instances are safe to pickle and fork.

    Object names are relative to `url`. Requests are retried on transient errors, and raise
    `StorageError` on a permanent error or when the retries time out.
    """

    def __init__(self, url: Location) -> None:
        fs, root = resolve_url(url)
        self.root = root.rstrip("/")
        is_in_archive = _ARCHIVE_URL.fullmatch(os.fspath(url))
        self.url = os.fspath(url) if is_in_archive else format_url(fs, self.root)
        self.is_local = isinstance(fs, LocalFileSystem)

    def __truediv__(self, name: str) -> Storage:
        """Return the subdirectory `name`."""
        if match := _ARCHIVE_URL.fullmatch(self.url):
            return Storage(f"{match[1].removesuffix('/')}/{name}::{match[2]}")
        return Storage(f"{self.url}/{name}")

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        # A worker retries credential errors from its first request if the driver's have worked.
        return vars(self), get_protocol(self.url) in authenticated_protocols

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, is_authenticated = state
        vars(self).update(attributes)
        if is_authenticated:
            authenticated_protocols.add(get_protocol(self.url))

    def _send_request[T](self, name: str, request: Callable[[Any, str], T]) -> T:
        """Return `request(filesystem, path)` for the object `name`, with retries."""
        # fsspec caches one client per process, so a forked child never uses its parent's.
        fs, _ = resolve_url(self.url)
        return retry_request(f"{self.url}/{name}", lambda: request(fs, f"{self.root}/{name}"))

    def _send_write_request[T](self, name: str, request: Callable[[Any, str], T]) -> T:
        try:
            return self._send_request(name, request)
        except FileNotFoundError as error:
            raise StorageError(f"cannot write to {self.url}: {error}") from error

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Return bytes `start:end` of `name`. Raises `FileNotFoundError` if it does not exist."""
        return self._send_request(name, lambda fs, path: read_object(fs, path, start, end))

    def read_if_present(self, name: str) -> bytes | None:
        """Return the content of `name`, or None if it does not exist."""
        with suppress(FileNotFoundError):
            return self.read(name)
        return None

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Return the bytes of each (name, start, end) range, in order.

        Remote ranges are fetched concurrently. Local reads bypass fsspec to avoid its overhead.

        Raises:
            FileNotFoundError: If an object does not exist.
        """
        if self.is_local:
            return [_read_range(f"{self.root}/{name}", start, end) for name, start, end in ranges]
        if not ranges:
            return []
        names, starts, ends = map(list, zip(*ranges, strict=True))

        def fetch_ranges(fs: Any, _: str) -> list[bytes]:
            results = fs.cat_ranges([f"{self.root}/{name}" for name in names], starts, ends)
            for name, result in zip(names, results, strict=True):
                if isinstance(result, FileNotFoundError):
                    raise FileNotFoundError(f"{self.url}/{name}")
            return list(map(unwrap_result, results))

        return self._send_request(ranges[0][0], fetch_ranges)

    def get_revision(self, name: str) -> str | None:
        """Return a string that changes when `name` is rewritten, or None if it does not exist."""
        return self._send_request(name, fetch_revision)

    def list_names(self, directory: str = "") -> list[str]:
        """Return the sorted entry names of `directory`, or an empty list if it does not exist.

        Hidden entries, such as the temporary files of unfinished writes, are omitted.
        """
        with suppress(FileNotFoundError):
            paths = self._send_request(
                directory, lambda fs, path: fs.ls(path.rstrip("/"), detail=False)
            )
            names = (path.rpartition("/")[2] for path in paths)
            return sorted(name for name in names if name and not name.startswith("."))
        return []

    def validate_directory(self) -> None:
        """Raise `ConflictError` if this URL is a local file instead of a directory."""
        if self.is_local and os.path.isfile(self.root):
            raise ConflictError(f"{self.url} is a file; choose a new or empty directory")

    @contextmanager
    def reserve_directory(
        self,
        marker: str,
        content: bytes,
        temporary_files: Sequence[str] = (),
        progress_files: Sequence[str] = (),
    ) -> Iterator[None]:
        """Reserve this directory for a job by creating a marker file, unless it already has one.

        If this call created the marker, and the body raises a `TnfError` other than `StorageError`
        before any file matches `progress_files`, the marker and `temporary_files` are removed. A
        corrected command then does not conflict with the settings of the rejected one.

        Args:
            marker: Name of the marker file.
            content: Content of the marker file.
            temporary_files: Glob patterns of the files to remove with the marker.
            progress_files: Glob patterns of the files whose existence prevents that removal.

        Raises:
            ConflictError: If this URL is a file, or a non-empty directory without `marker`.
        """
        self.validate_directory()
        names = self.list_names()
        if names and marker not in names:
            raise ConflictError(
                f"{self.url} already contains other files ({names[0]}); "
                "choose a new or empty directory"
            )
        is_owner = not names and self.create(marker, content)
        try:
            yield
        except TnfError as error:
            is_rejected = not isinstance(error, StorageError)
            if is_owner and is_rejected and not self._list_matching_names(progress_files):
                self.remove(self._list_matching_names(temporary_files))
                for directory, _, _ in os.walk(self.root, topdown=False) if self.is_local else ():
                    if directory != self.root:
                        with suppress(OSError):
                            Path(directory, LOCK_FILENAME).unlink(missing_ok=True)
                            os.rmdir(directory)
                self.remove([marker])
            raise

    def _list_matching_names(self, patterns: Sequence[str]) -> list[str]:
        """Return the names that match `patterns`, whose last component may have wildcards."""
        return [
            posixpath.join(directory, name)
            for directory, pattern in map(posixpath.split, patterns)
            for name in fnmatch.filter(self.list_names(directory), pattern)
        ]

    def write(self, name: str, content: bytes) -> None:
        """Write `content` to `name`, overwriting any existing object."""
        if self.is_local:
            self._send_write_request(name, lambda _, path: write_file(path, content))
        else:
            self._send_write_request(name, lambda fs, path: fs.pipe_file(path, content))

    def create(self, name: str, content: bytes) -> bool:
        """Write `name` unless it exists. Returns True if written, for at most one caller."""
        return self.replace(name, content, None)

    def replace(self, name: str, content: bytes, expected_revision: str | None) -> bool:
        """Write `name` if its revision is `expected_revision`, and return whether it was written.

        An `expected_revision` of None requires that `name` does not exist.
        """
        if self.is_local:
            return self._send_write_request(
                name, lambda _, path: replace_file(path, content, expected_revision, self.root)
            )
        return self._send_write_request(
            name, lambda fs, path: replace_object(fs, path, content, expected_revision)
        )

    def remove(self, names: Sequence[str]) -> None:
        """Delete `names`, ignoring missing objects. Raises `StorageError` if a delete fails."""
        if paths := [f"{self.root}/{name}" for name in names]:
            self._send_request(names[0], lambda fs, _: delete_objects(fs, paths))


def _read_range(path: str, start: int, end: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, end - start, start)
    finally:
        os.close(descriptor)


def split_path(url: Location) -> tuple[Storage, str]:
    """Return the parent directory and the file name of `url`."""
    parent_url, name = posixpath.split(Storage(url).url)
    return Storage(parent_url), name
