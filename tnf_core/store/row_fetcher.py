"""Reads rows as they are stored, and verifies them."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tnf_core.errors import CorruptError
from tnf_core.io.range_reads import RangeRequest, read_into
from tnf_core.io.storage import Storage
from tnf_core.store.index_cache import Columns, IndexCache
from tnf_core.store.layout import (
    CRC_BYTES,
    compute_checksums,
    read_checksum,
    verify_checksum,
)
from tnf_core.store.manifest import Manifest

_VERIFY_HINT = "run `tnf verify` on the store to list the affected rows"
_ROW_COLUMNS = ("label", "key", "crc32c")
"""The columns that a default row needs, so that all reads share their cache entries."""


class StoredRows(NamedTuple):
    """Rows in the stored number format, with some of their index columns."""

    values: np.ndarray | list[np.ndarray]
    """The (N, d) array of each row."""
    columns: Columns

    def get_slice(self, start: int, end: int) -> StoredRows:
        """Return the rows [start, end), without copying their values."""
        columns = {name: values[start:end] for name, values in self.columns.items()}
        return StoredRows(self.values[start:end], columns)


class _Chunks(NamedTuple):
    values: np.ndarray
    """(chunk count, tokens, channels)."""
    views: list[memoryview]
    """The bytes of each chunk."""
    checksums: list[int]
    """The checksum that is stored after each chunk."""
    new_objects: dict[int, int]
    """For each object that is not yet verified, the position of one of its chunks."""


class RowFetcher:
    """Reads the rows of one version of a store. It keeps none of its files open."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._layout = storage, manifest.layout
        self.index_cache = IndexCache(storage, manifest)
        self._is_object_verified = bytearray(
            -(-manifest.item_count // self._layout.items_per_object)
        )
        self._required_names = [
            name
            for name in ("token_offset", "token_count", "scale")
            if name in manifest.builtin_columns
        ]

    def fetch_rows(self, rows: Sequence[int], names: Sequence[str] = ()) -> StoredRows:
        """Return `rows`, which must be in range, with the columns `names` and any `scale`.

        Raises `CorruptError` if a token object or index file is missing, truncated or corrupt.
        """
        columns: Columns = {}
        if names or self._required_names:
            unique_names = tuple(dict.fromkeys([*names, *self._required_names, "crc32c"]))
            columns = self.index_cache.read_columns(rows, unique_names)
        if self._layout.is_variable_length:
            return StoredRows(self._fetch_variable_length_values(rows, columns), columns)
        return StoredRows(self._fetch_dense_values(rows, columns.get("crc32c")), columns)

    def fetch_dense_row(
        self, row: int, names: Sequence[str]
    ) -> tuple[np.ndarray, list[Any]] | None:
        """Return the values of one row and its columns `names`, with less overhead.

        Returns None if `fetch_rows` must verify the row's object, or diagnose an error.
        """
        layout = self._layout
        if not self._is_object_verified[row // layout.chunks_per_object]:
            return None
        ((*fields, checksum),) = self.index_cache.read_records([row], (*names, "crc32c"))
        try:
            (record,) = self._storage.read_ranges([layout.get_byte_range(row)])
        except FileNotFoundError:
            return None
        is_intact = len(record) == layout.record_bytes and verify_checksum(record)
        if not is_intact or read_checksum(record) != checksum:
            return None
        return np.ndarray(layout.shape, layout.dtype, bytearray(record)), fields

    def _fetch_dense_values(self, rows: Sequence[int], checksums: list[int] | None) -> np.ndarray:
        """Return the (len(rows), N, d) values, in one contiguous buffer.

        The index's copy of a checksum detects an object that was replaced by another one. Without
        `checksums`, one row of each object is compared with the index, when it is first read.
        """
        chunks = self._read_chunks(rows)
        actual = compute_checksums(chunks.views)
        self._validate_checksums(rows, rows, actual, chunks.checksums)
        if checksums is not None:
            self._validate_checksums(rows, rows, actual, checksums)
        elif positions := list(chunks.new_objects.values()):
            sample = [rows[position] for position in positions]
            expected = self.index_cache.read_columns(sample, _ROW_COLUMNS)["crc32c"]
            self._validate_checksums(sample, sample, [actual[i] for i in positions], expected)
        for object_index in chunks.new_objects:
            self._is_object_verified[object_index] = True
        return chunks.values

    def _fetch_variable_length_values(
        self, rows: Sequence[int], columns: Columns
    ) -> list[np.ndarray]:
        layout, chunk_length = self._layout, self._layout.items_per_chunk
        extents = list(zip(columns["token_offset"], columns["token_count"], strict=True))
        chunk_ranges = [layout.get_chunk_range(start, start + count) for start, count in extents]
        chunk_indices = sorted(
            {index for first, count in chunk_ranges for index in range(first, first + count)}
        )
        chunks, first_chunks = (
            self._read_chunks(chunk_indices),
            [first for first, _ in chunk_ranges],
        )
        tokens, values = chunks.values.reshape(-1, layout.shape[1]), []
        for first_chunk, (offset, count) in zip(first_chunks, extents, strict=True):
            start = bisect_left(chunk_indices, first_chunk) * chunk_length + offset % chunk_length
            values.append(tokens[start : start + count])
        actual = compute_checksums(row.data.cast("B") for row in values)
        self._validate_checksums(rows, first_chunks, actual, columns["crc32c"])
        for object_index in chunks.new_objects:
            self._is_object_verified[object_index] = True
        return values

    def _read_chunks(self, chunk_indices: Sequence[int]) -> _Chunks:
        """Read chunks into one buffer, and verify only the headers of objects that are new."""
        layout, chunk_count = self._layout, len(chunk_indices)
        size, record_bytes = layout.chunk_bytes, layout.record_bytes
        buffer = np.empty(chunk_count * size, np.uint8)
        checksums = np.empty(chunk_count * CRC_BYTES, np.uint8)
        view, checksum_view = buffer.data, checksums.data
        views = [view[start : start + size] for start in range(0, len(view), size)]
        positions = sorted(range(chunk_count), key=chunk_indices.__getitem__)
        requests, headers, new_objects, start = [], [], {}, 0
        while start < chunk_count:
            object_index = chunk_indices[positions[start]] // layout.chunks_per_object
            first_chunk = object_index * layout.chunks_per_object
            end_chunk = first_chunk + layout.chunks_per_object
            end = bisect_left(positions, end_chunk, start, key=chunk_indices.__getitem__)
            name, members = layout.get_object_name(object_index), positions[start:end]
            origin = layout.header_bytes - first_chunk * record_bytes
            offsets = [origin + chunk_indices[i] * record_bytes for i in members]
            vectors = [
                [views[i], checksum_view[i * CRC_BYTES : (i + 1) * CRC_BYTES]] for i in members
            ]
            sizes = [record_bytes] * len(members)
            if not self._is_object_verified[object_index]:
                new_objects[object_index] = members[0]
                headers.append((name, header := np.empty(layout.header_bytes, np.uint8).data))
                offsets, vectors, sizes = [0, *offsets], [[header], *vectors], [len(header), *sizes]
            requests.append(RangeRequest(name, offsets, vectors, sizes))
            start = end
        url = self._storage.url
        try:
            read_into(self._storage, requests)
        except FileNotFoundError as error:
            raise CorruptError(
                f"a token object of {url} is missing ({error}); {_VERIFY_HINT}"
            ) from error
        except EOFError as error:
            raise CorruptError(f"{url}/{error} is truncated; {_VERIFY_HINT}") from error
        for name, header in headers:
            if not verify_checksum(header):
                raise CorruptError(f"{url}/{name} has a corrupt header; {_VERIFY_HINT}")
        values = buffer.view(layout.dtype).reshape(chunk_count, *layout.shape)
        return _Chunks(values, views, checksums.view("<u4").tolist(), new_objects)

    def _validate_checksums(
        self,
        rows: Sequence[int],
        first_chunks: Sequence[int],
        actual: list[int],
        expected: list[int],
    ) -> None:
        """Raise `CorruptError` for the first of `rows` whose two checksums differ."""
        if actual != expected:
            position = list(map(operator.eq, actual, expected, strict=True)).index(False)
            name = self._layout.get_byte_range(first_chunks[position])[0]
            raise CorruptError(
                f"{self._storage.url}/{name} is truncated or corrupt at row {rows[position]}; "
                f"{_VERIFY_HINT}"
            )
