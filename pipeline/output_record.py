"""Tells the files that a request wrote from all others, so that a rerun replaces only its own.

Each request has one hidden record file in its output directory. It holds the time intervals of the
request's runs, by the storage's clock, so its size does not depend on the file count. A file is the
request's own if it was last modified in one of the intervals.
"""

import json
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from tnf_core.errors import ConflictError
from tnf_core.io.hashing import compute_short_hash
from tnf_core.io.retry import retry_request
from tnf_core.io.storage import Storage
from tnf_core.io.urls import resolve_url
from tnf_core.kinds.base import Frame, Kind

type _Interval = tuple[float, float]


def compute_request_id(request: Mapping[str, Any]) -> str:
    """Return a hash of `request`, the arguments that determine the content of a command's files."""
    return compute_short_hash(json.dumps(request, sort_keys=True, default=str))


def find_output_extension(signal_type: Kind, frame: Frame) -> str:
    """Return the file extension with which `signal_type` writes a signal that has `frame`."""
    view_axis = () if signal_type.has_dense_samples else (1,)
    shape = (*view_axis, signal_type.channels, *frame.get("size", signal_type.size))
    return signal_type.write(np.zeros(shape, np.float32), frame)[0]


@contextmanager
def reserve_files(
    output_directory: Storage,
    request: Mapping[str, Any],
    is_output: Callable[[str], bool],
    *,
    overwrite: bool,
    subdirectories: Iterable[str] = ("",),
    is_resuming: bool = False,
) -> Iterator[list[str]]:
    """Check that the body replaces only the files of `request`, and record those that it writes.

    Args:
        output_directory: The directory that the body writes to.
        request: The arguments that determine the content of the files.
        is_output: Returns whether the body writes the file with a given relative path.
        overwrite: Skip the check.
        subdirectories: The relative paths of the directories that the body writes to.
        is_resuming: Whether the directory has the resume state of `request`. If it has no record
            file, the existing files are then attributed to `request`.

    Yields:
        A list that, once the body has ended, holds the sorted URLs of the files that it wrote.

    Raises:
        ConflictError: If another file would be replaced. Nothing has been written.
    """
    output_directory.validate_directory()
    record_name = f".tnf-output-{compute_request_id(request)}.json"
    list_mtimes = partial(_list_mtimes, output_directory, {"", *subdirectories})
    intervals = _read_intervals(output_directory, record_name)
    if is_resuming and not intervals:
        intervals = [(0, math.inf)]
    if not overwrite:
        for name, mtime in sorted(list_mtimes().items()):
            if not any(start <= mtime <= end for start, end in intervals) and is_output(name):
                raise make_overwrite_error(f"{output_directory.url}/{name}")

    is_new_directory = output_directory.is_local and not os.path.exists(output_directory.root)
    write_intervals = partial(_write_intervals, output_directory, record_name)
    # Rewriting the record file sets its mtime to the storage's current time.
    write_intervals(intervals)
    start_time = _list_mtimes(output_directory, [""])[record_name]
    intervals = [(start, min(end, start_time)) for start, end in intervals]
    # The interval stays unbounded if this process is killed.
    write_intervals([*intervals, (start_time, math.inf)])
    written_urls: list[str] = []
    try:
        yield written_urls
    finally:
        write_intervals([*intervals, (start_time, math.inf)])
        mtimes = list_mtimes()
        intervals.append((start_time, mtimes.pop(record_name)))
        written_urls += sorted(
            f"{output_directory.url}/{name}"
            for name, mtime in mtimes.items()
            if mtime >= start_time and not name.startswith(".")
        )
        intervals = [
            (start, end)
            for start, end in intervals
            if any(start <= mtime <= end for mtime in mtimes.values())
        ]
        if intervals:
            write_intervals(intervals)
        else:
            output_directory.remove([record_name])
            if is_new_directory:
                with suppress(OSError):
                    os.rmdir(output_directory.root)


def make_overwrite_error(url: str) -> ConflictError:
    """Return the error for an existing file at `url` that is not the request's own."""
    return ConflictError(
        f"{url} already exists, and is not the unmodified output of the same command. Nothing was "
        "changed; choose another output, or pass --overwrite to replace existing files"
    )


def _read_intervals(directory: Storage, record_name: str) -> list[_Interval]:
    stored_intervals = json.loads(directory.read_if_present(record_name) or "[]")
    return [(start, math.inf if end is None else end) for start, end in stored_intervals]


def _write_intervals(directory: Storage, record_name: str, intervals: list[_Interval]) -> None:
    stored_intervals = [(start, None if end == math.inf else end) for start, end in intervals]
    directory.write(record_name, json.dumps(stored_intervals).encode())


def _list_mtimes(directory: Storage, subdirectories: Iterable[str]) -> dict[str, float]:
    """Return the modification time of each file in `subdirectories`, keyed by its relative path."""
    fs, _ = resolve_url(directory.url)
    mtimes = {}
    for subdirectory in subdirectories:
        path, entries = f"{directory.root}/{subdirectory}".rstrip("/"), []
        with suppress(FileNotFoundError):
            entries = retry_request(directory.url, partial(fs.ls, path, detail=True))
        for entry in entries:
            if entry["type"] != "directory":
                # Local and GCS listings have `mtime`, and S3 listings have `LastModified`.
                mtime = entry.get("mtime", entry.get("LastModified"))
                mtime = fs.modified(entry["name"]) if mtime is None else mtime
                name = posixpath.join(subdirectory, posixpath.basename(entry["name"]))
                mtimes[name] = mtime.timestamp() if isinstance(mtime, datetime) else mtime
    return mtimes
