"""Conditional writes in object stores."""

from typing import Any

from tnf_core.io.revisions import fetch_revision, format_revision
from tnf_core.io.urls import has_protocol

_S3_MAX_PUT_BYTES = 5 << 30


def replace_object(fs: Any, path: str, data: bytes, expected: str | None) -> bool:
    """Write `path` if its revision is `expected` (None: it is absent). Returns whether it did.

    S3 and GCS evaluate the condition atomically. Elsewhere a revision is compared before the write.
    """
    try:
        if expected is None:
            fs.pipe_file(path, data, mode="create")
        elif has_protocol(fs, "s3"):
            # s3fs does not apply IfMatch to a multipart upload.
            etag = expected.partition(", ")[2]
            fs.pipe_file(path, data, IfMatch=etag, chunksize=_S3_MAX_PUT_BYTES)
        elif format_revision(info := fs.info(path)) != expected:
            return False
        elif has_protocol(fs, "gs"):
            fs.pipe_file(path, data, if_generation_match=info["generation"])
        else:
            fs.pipe_file(path, data)
    except OSError:
        # The error code of a failed precondition differs between servers.
        if fetch_revision(fs, path) == expected:
            raise
        return False
    return True
