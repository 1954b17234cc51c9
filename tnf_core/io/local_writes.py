"""Atomic and conditional writes on a local or network file system."""

import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from tnf_core.io.revisions import fetch_revision

LOCK_FILENAME = ".lock"
_TEMPORARY_PREFIX = ".unfinished-"
# What link(2) returns on file systems without hard links, such as exFAT, SMB and FUSE mounts.
_LINK_UNSUPPORTED_ERRNOS = (
    errno.EACCES,
    errno.EINVAL,
    errno.EMLINK,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EXDEV,
)


def write_file(path: str, data: bytes) -> None:
    """Create or overwrite `path` atomically."""
    with _write_temporary_file(path, data) as temporary_path:
        os.replace(temporary_path, path)


def replace_file(path: str, data: bytes, expected: str | None, lock_directory: str) -> bool:
    """Write `path` if its revision is `expected` (None: it is absent). Returns whether it did."""
    with _write_temporary_file(path, data) as temporary_path:
        if expected is None:
            # An NFS client caches "not found" even under a lock, but the server executes the link.
            try:
                os.link(temporary_path, path)
                return True
            except FileExistsError:
                # NFS also reports EEXIST for the retransmission of a link that succeeded.
                return temporary_path.stat().st_nlink > 1
            except OSError as error:
                if error.errno not in _LINK_UNSUPPORTED_ERRNOS:
                    raise
        with _acquire_lock(lock_directory):
            if fetch_revision(LocalFileSystem(), path) != expected:
                return False
            os.replace(temporary_path, path)
            return True


@contextmanager
def _write_temporary_file(path: str, data: bytes) -> Iterator[Path]:
    """Write and fsync `data` to a hidden file in the directory of `path`; unlink it on exit."""
    temporary_path = Path(path).with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}")
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _acquire_lock(directory: str) -> Iterator[None]:
    # Network file systems lock only regular files.
    with open(f"{directory}/{LOCK_FILENAME}", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
