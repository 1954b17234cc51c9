"""Keeps decoded index rows in a temporary file, where one row is far cheaper than in Parquet."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Hashable
from contextlib import suppress

import pyarrow as pa

from tnf_core.store.shared_file import SharedFile

_MAX_FILE_BYTES = 2 << 30
_MIN_FREE_BYTES = 8 << 30


class SpillCache:
    """Record batches by key, in Arrow's IPC format. It accepts no more once it is full.

    A forked process reads its parent's batches, and writes to a file of its own.
    """

    def __init__(self) -> None:
        self._files: dict[int, SharedFile] = {}
        self._locations: dict[Hashable, tuple[SharedFile, int, int]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._locations

    def add_batch(self, key: Hashable, batch: pa.RecordBatch) -> None:
        """Store `batch`, unless the file is full, or its file system is low on space or fails."""
        with suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free < _MIN_FREE_BYTES:
                return
            file = self._files.get(os.getpid()) or self._files.setdefault(os.getpid(), SharedFile())
            with file.lock_offset(0):
                offset = (size := file.get_size()) + -size % mmap.ALLOCATIONGRANULARITY
                if offset < _MAX_FILE_BYTES:
                    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                        writer.write_batch(batch)
                    file.write(offset, content := memoryview(sink.getvalue()))
                    self._locations[key] = file, offset, len(content)

    def map_batch(self, key: Hashable) -> pa.RecordBatch:
        """Return the batch of `key`, memory-mapped, so that only the accessed pages are read."""
        file, offset, size = self._locations[key]
        mapping = mmap.mmap(
            file.descriptor, size, access=mmap.ACCESS_READ, offset=offset, trackfd=False
        )
        return pa.ipc.open_stream(pa.py_buffer(mapping)).read_next_batch()
