"""Reads some columns of a Parquet file, without downloading the others."""

import mmap
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from tnf_core.io.range_reads import RangeRequest, read_into
from tnf_core.io.storage import Storage

_TAIL_BYTES = 64 << 10
_TRAILER_BYTES = 8
"""The footer's length and the magic number, which end a Parquet file."""


def parse_parquet(
    source: pa.NativeFile,
    columns: Sequence[str] | None,
    row_group: int | None = None,
    metadata: pq.FileMetaData | None = None,
) -> pa.Table:
    """Return `columns` of `row_group`, or of all row groups, and verify the page checksums."""
    file = pq.ParquetFile(
        source, metadata=metadata, page_checksum_verification=True, pre_buffer=False
    )
    # Without threads, since Arrow's thread pool does not survive a DataLoader's fork.
    if row_group is None:
        return file.read(columns, use_threads=False)
    return file.read_row_group(row_group, columns, use_threads=False)


def read_parquet_columns(
    store: Storage, name: str, columns: Sequence[str], row_group: int | None, is_replaceable: bool
) -> pa.Table:
    """Return `columns` of one version of the file `name`: of `row_group`, or of all row groups.

    A remote file that `is_replaceable` is downloaded in one request, and any other by ranges.
    Raises `OSError`, `EOFError` or `pa.ArrowException` if it is missing, truncated or corrupt.
    """
    if store.is_local:
        with pa.OSFile(f"{store.root}/{name}") as file:
            return parse_parquet(file, columns, row_group)
    tail = store.read(name, None if is_replaceable else -_TAIL_BYTES)
    if len(tail) != _TAIL_BYTES or is_replaceable:
        return parse_parquet(pa.BufferReader(tail), columns, row_group)
    footer_bytes = int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
    if footer_bytes > len(tail):
        tail = store.read(name, -footer_bytes)
    metadata = pq.read_metadata(pa.BufferReader(tail))
    byte_ranges = _list_column_ranges(metadata, columns, row_group)
    # An anonymous mapping uses memory only for the pages that are written.
    sparse_file = memoryview(mmap.mmap(-1, max((end for _, end in byte_ranges), default=1)))
    vectors = [[sparse_file[start:end]] for start, end in byte_ranges]
    offsets, sizes = [start for start, _ in byte_ranges], [len(buffer) for (buffer,) in vectors]
    read_into(store, [RangeRequest(name, offsets, vectors, sizes)])
    return parse_parquet(pa.BufferReader(sparse_file), columns, row_group, metadata)


def _list_column_ranges(
    metadata: pq.FileMetaData, columns: Sequence[str], row_group: int | None
) -> list[tuple[int, int]]:
    """Return the sorted (start, end) of the column chunks of `columns` and their nested fields."""
    prefixes = tuple(f"{name}." for name in columns)
    column_indices = [
        index
        for index in range(metadata.num_columns)
        if f"{metadata.schema.column(index).path}.".startswith(prefixes)
    ]
    byte_ranges = []
    for group_index in range(metadata.num_row_groups):
        if row_group in (None, group_index):
            for chunk in map(metadata.row_group(group_index).column, column_indices):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                byte_ranges.append((start, start + chunk.total_compressed_size))
    return sorted(byte_ranges)
