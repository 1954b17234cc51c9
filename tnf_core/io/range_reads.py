"""Reads of many byte ranges into buffers that the caller provides."""

import io
import os
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from more_itertools import constrained_batches, flatten

from tnf_core.io.storage import Storage

# Downloading a gap of this size costs less than another request.
_MAX_REMOTE_GAP_BYTES = 128 << 10
_MAX_BATCH_BYTES = 64 << 20
_MAX_RUN_LENGTH = 512
"""At two buffers for each range, this is the IOV_MAX of Linux and macOS."""


class RangeRequest(NamedTuple):
    """Ranges of the object `name` that start at ascending `offsets`."""

    name: str
    offsets: Sequence[int]
    vectors: Sequence[list[memoryview]]
    """For each range, one or two byte buffers, which it fills in order."""
    sizes: Sequence[int]
    """The total length of each vector."""


def read_into(storage: Storage, requests: Sequence[RangeRequest]) -> None:
    """Fill the buffers of `requests`. Nearby ranges are read together, remote ones concurrently.

    Raises:
        FileNotFoundError: An object does not exist.
        EOFError: An object ends before a range does. The argument is its name.
    """
    if not storage.is_local:
        _read_remote_objects(storage, requests)
        return
    for name, offsets, vectors, sizes in requests:
        descriptor = os.open(f"{storage.root}/{name}", os.O_RDONLY)
        try:
            for first, last, byte_count in _iter_runs(offsets, sizes, 0):
                vector = vectors[first] if last == first + 1 else [*flatten(vectors[first:last])]
                if os.preadv(descriptor, vector, offsets[first]) != byte_count:
                    raise EOFError(name)
        finally:
            os.close(descriptor)


def _read_remote_objects(storage: Storage, requests: Sequence[RangeRequest]) -> None:
    runs = (
        (byte_count, name, offsets[first:last], vectors[first:last])
        for name, offsets, vectors, sizes in requests
        for first, last, byte_count in _iter_runs(offsets, sizes, _MAX_REMOTE_GAP_BYTES)
    )
    for batch in constrained_batches(runs, _MAX_BATCH_BYTES, get_len=itemgetter(0), strict=False):
        ranges = [(name, offsets[0], offsets[0] + size) for size, name, offsets, _ in batch]
        contents = storage.read_ranges(ranges)
        for (size, name, offsets, vectors), content in zip(batch, contents, strict=True):
            if len(content) != size:
                raise EOFError(name)
            file = io.BytesIO(content)
            for offset, vector in zip(offsets, vectors, strict=True):
                file.seek(offset - offsets[0])
                for buffer in vector:
                    file.readinto(buffer)


def _iter_runs(
    offsets: Sequence[int], sizes: Sequence[int], max_gap_bytes: int
) -> Iterator[tuple[int, int, int]]:
    """Yield the (first index, end index, byte span) of each run of nearby ranges."""
    first = start = end = 0
    for index, offset in enumerate(offsets):
        if not index:
            start = offset
        elif (
            not 0 <= offset - end <= max_gap_bytes
            or index - first == _MAX_RUN_LENGTH
            or end - start >= _MAX_BATCH_BYTES
        ):
            yield first, index, end - start
            first, start = index, offset
        end = offset + sizes[index]
    if offsets:
        yield first, len(offsets), end - start
