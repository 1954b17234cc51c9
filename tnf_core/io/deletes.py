"""Deletes that report their failures.

fsspec's `rm` does not: s3fs discards per-key errors, and other backends stop at a missing path.
"""

import errno
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from tnf_core.io.urls import has_protocol

_S3_MAX_KEYS_PER_REQUEST = 1000
_MAX_CONCURRENT_DELETES = 32


def delete_objects(fs: Any, paths: Sequence[str]) -> None:
    """Delete `paths`, which are in one bucket. Missing ones are ignored; other errors raise."""

    def delete_object(path: str) -> None:
        with suppress(FileNotFoundError):
            fs.rm_file(path)

    if isinstance(fs, LocalFileSystem):
        for path in paths:
            Path(path).unlink(missing_ok=True)
    elif has_protocol(fs, "s3"):
        for batch in batched(paths, _S3_MAX_KEYS_PER_REQUEST, strict=False):
            with suppress(FileNotFoundError):
                _delete_s3_batch(fs, batch)
    else:
        # Only fsspec's asynchronous clients may be shared between threads.
        with ThreadPoolExecutor(_MAX_CONCURRENT_DELETES if fs.async_impl else 1) as executor:
            list(executor.map(delete_object, paths))


def _delete_s3_batch(fs: Any, paths: Sequence[str]) -> None:
    bucket = fs.split_path(paths[0])[0]
    objects = [{"Key": fs.split_path(path)[1]} for path in paths]
    response = fs.call_s3(
        "delete_objects", Bucket=bucket, Delete={"Objects": objects, "Quiet": True}
    )
    if errors := [error for error in response.get("Errors", ()) if error["Code"] != "NoSuchKey"]:
        key, code = errors[0]["Key"], errors[0]["Code"]
        raise OSError(
            errno.EACCES if code == "AccessDenied" else errno.EIO,
            f"cannot delete {len(errors)} of {len(paths)} objects, including {key}: {code}",
        )
