"""Reads that return the bytes of a single version of an object."""

import errno
import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import IO, Any, override

from fsspec.asyn import sync

from tnf_core.io.revisions import fetch_revision
from tnf_core.io.urls import has_protocol

BLOCK_SIZE = 16 << 20


def read_object(fs: Any, path: str, start: int | None = None, end: int | None = None) -> bytes:
    """The bytes of `path` from `start` to `end`, in one request."""
    if start and start < 0 and not has_protocol(fs, "s3"):
        # Azure, for one, has no request for the last bytes of an object.
        start = max(fs.size(path) + start, 0)
    return fs.cat_file(path, start=start, end=end, **_get_read_options(fs))


def read_objects(fs: Any, paths: list[str]) -> list[bytes | Exception]:
    """The content or the error of each of `paths`, with one concurrent request for each."""
    bounds = [None] * len(paths)
    return fs.cat_ranges(paths, bounds, bounds, **_get_read_options(fs))


def unwrap_result(result: bytes | Exception) -> bytes:
    """Return or raise one result of `read_objects` or fsspec's `cat_ranges`."""
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def stream_object(fs: Any, path: str) -> Iterator[IO[bytes]]:
    """Open `path` for one sequential read.

    On S3 that is one request. Other file systems read by ranges, so a transient OSError is raised
    on exit if the object was replaced in between.
    """
    if has_protocol(fs, "s3"):
        with io.BufferedReader(_S3Stream(fs, path), 1 << 20) as stream:
            yield stream
        return
    revision = fetch_revision(fs, path)
    with fs.open(path, "rb", block_size=BLOCK_SIZE) as file:
        try:
            yield file
        finally:
            # This supersedes the caller's error, since bytes of two versions look corrupt.
            if fetch_revision(fs, path) != revision:
                raise OSError(errno.ESTALE, "the object was replaced during the read", path)


def _get_read_options(fs: Any) -> dict[str, int]:
    # By default s3fs sends a HEAD first, and reads a large object by ranges of any version.
    return {"max_concurrency": 1} if has_protocol(fs, "s3") else {}


class _S3Stream(io.RawIOBase):
    """The response body of one GetObject request."""

    _body: Any = None

    def __init__(self, fs: Any, path: str) -> None:
        bucket, key, _ = fs.split_path(path)
        self._loop = fs.loop
        self._body = fs.call_s3("get_object", Bucket=bucket, Key=key)["Body"]

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        data = sync(self._loop, self._body.read, len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._body is not None and not self.closed:
            self._loop.call_soon_threadsafe(self._body.close)
        super().close()
