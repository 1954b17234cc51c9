"""Lookups of index values by row, through a cache of bounded size."""

import sys
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tnf_core.io.storage import Storage
from tnf_core.store import tables
from tnf_core.store.manifest import Manifest
from tnf_core.store.spill_cache import SpillCache

_MAX_CACHE_BYTES = 96 << 20
_ENTRY_OVERHEAD_BYTES = 4096
_REMOTE_THREAD_COUNT = 16

type Columns = dict[str, list[Any]]
"""The Python values of several rows, by column name."""
type _Section = tuple[int, int | None]
"""An index file, and one of its row groups or None for all of them."""


class _Entry(NamedTuple):
    batch: pa.RecordBatch
    getters: list[Callable[[int], Any]]

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, names: Sequence[str]) -> _Entry:
        return cls(batch, list(map(_make_getter, names, batch.columns, strict=True)))

    def count_bytes(self) -> int:
        return int(self.batch.get_total_buffer_size()) + _ENTRY_OVERHEAD_BYTES


def map_requests[T, U](
    storage: Storage, request: Callable[[T], U], arguments: Iterable[T]
) -> Iterator[U]:
    """Yield the results of `request` in order. Remote calls are concurrent, a few at a time."""
    if storage.is_local:
        yield from map(request, arguments)
        return
    # Not joined, because the garbage collector may close this generator on any thread.
    executor = ThreadPoolExecutor(_REMOTE_THREAD_COUNT)
    yield from executor.map(request, arguments, buffersize=_REMOTE_THREAD_COUNT)


def _make_getter(name: str, array: pa.Array) -> Callable[[int], Any]:
    """Return a function from an offset in `array` to its value. A `scale` is a NumPy array."""
    # Converted through DLPack, since Arrow's own conversion imports pandas.
    if name == "scale":
        return np.from_dlpack(array.flatten()).reshape(len(array), -1).__getitem__
    if pa.types.is_integer(array.type) and not array.null_count:
        return np.from_dlpack(array).item
    return lambda offset: array[offset].as_py()


class IndexCache:
    """The decoded row groups of a store's index, with least-recently-used eviction by size.

    Evicted groups move to a `SpillCache`. Threads may share the cache. It has no lock, which a
    forked process could inherit while it is held.
    """

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._manifest = storage, manifest
        self._entries: OrderedDict[tuple[_Section, tuple[str, ...]], _Entry] = OrderedDict()
        self._byte_count, self._spill_cache = 0, SpillCache()
        # A format-1 file has one row group, and the last file is downloaded whole.
        has_row_groups = "signal_hash" in manifest.builtin_columns
        self._grouped_file_count = len(manifest.index_starts) - 1 if has_row_groups else 0

    def read_records(self, rows: Sequence[int], names: tuple[str, ...]) -> list[list[Any]]:
        """Return the values of `names` in each row. Raises `CorruptError` if that fails."""
        records: list[Any] = [None] * len(rows)
        starts, entries = self._manifest.index_starts, self._entries
        misses: dict[_Section, list[tuple[int, int]]] = {}
        start = end = 0
        for position in sorted(range(len(rows)), key=rows.__getitem__):
            if (row := rows[position]) >= end:
                file_index = bisect_right(starts, row) - 1
                start, row_group = starts[file_index], None
                end = starts[file_index + 1] if file_index + 1 < len(starts) else sys.maxsize
                if file_index < self._grouped_file_count:
                    row_group = (row - start) // tables.INDEX_ROW_GROUP_SIZE
                    start += row_group * tables.INDEX_ROW_GROUP_SIZE
                    end = min(end, start + tables.INDEX_ROW_GROUP_SIZE)
                key = (file_index, row_group), names
                try:
                    entries.move_to_end(key)
                    entry = entries[key]
                except KeyError:
                    entry = None
                    if key in self._spill_cache:
                        entry = _Entry.from_batch(self._spill_cache.map_batch(key), names)
            if entry:
                records[position] = [get_value(row - start) for get_value in entry.getters]
            else:
                misses.setdefault(key[0], []).append((position, row - start))
        if misses:
            loaded = map_requests(self._storage, partial(self._load_entry, names), misses)
            for (section, offsets), entry in zip(misses.items(), loaded, strict=True):
                for position, offset in offsets:
                    records[position] = [get_value(offset) for get_value in entry.getters]
                self._insert_entry((section, names), entry)
        return records

    def read_columns(self, rows: Sequence[int], names: tuple[str, ...]) -> Columns:
        """Return the result of `read_records` by column."""
        records = self.read_records(rows, names)
        return {name: [record[index] for record in records] for index, name in enumerate(names)}

    def _load_entry(self, names: tuple[str, ...], section: _Section) -> _Entry:
        file_index, row_group = section
        table = tables.read_index_file(self._storage, self._manifest, file_index, names, row_group)
        arrays = [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        ]
        return _Entry.from_batch(pa.RecordBatch.from_arrays(arrays, names), names)

    def _insert_entry(self, key: tuple[_Section, tuple[str, ...]], entry: _Entry) -> None:
        byte_count = entry.count_bytes()
        if self._entries.setdefault(key, entry) is entry:
            self._byte_count += byte_count
        while self._byte_count > _MAX_CACHE_BYTES and len(self._entries) > 1:
            key, entry = self._entries.popitem(last=False)
            byte_count = entry.count_bytes()
            self._byte_count -= byte_count
            self._spill_cache.add_batch(key, entry.batch)
