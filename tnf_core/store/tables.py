"""The Parquet tables of a store."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tnf_core.errors import CorruptError
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import Manifest
from tnf_core.store.parquet_reads import parse_parquet, read_parquet_columns

FAILURES_FILE = "failures.parquet"
INDEX_DIRECTORY = "index.parquet"
NO_LABEL = -1
RECOVERY_HINT = "restore it from a backup, or tokenize into a new store"
"""The next step in error messages about a missing or corrupt file of a store."""

INDEX_ROW_GROUP_SIZE = 4096
FAILURES_SCHEMA = pa.schema({"shard": pa.string(), "key": pa.string(), "error": pa.string()})


def get_index_path(first_row: int) -> str:
    """Return the path, relative to the store, of the index file that starts at `first_row`."""
    return f"{INDEX_DIRECTORY}/{first_row:012d}.parquet"


def to_parquet(table: pa.Table) -> bytes:
    """Serialize `table` as a Parquet file with page checksums."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        write_page_checksum=True,
        use_dictionary=["shard", "label", "split"],
        row_group_size=INDEX_ROW_GROUP_SIZE,
    )
    return bytes(sink.getvalue())


def read_table(
    store: Storage, name: str, columns: Sequence[str] | None = None, start: int | None = None
) -> pa.Table:
    """Read a Parquet table, and verify its page checksums.

    Args:
        store: The store's directory.
        name: The path of the object, relative to `store`.
        columns: The columns to read, or None for all.
        start: The byte offset of the table in the object, if it is not at the beginning.

    Raises:
        CorruptError: The object is missing, truncated or corrupt.
    """
    with _report_corruption(store, name):
        return parse_parquet(pa.BufferReader(store.read(name, start)), columns)


@contextmanager
def _report_corruption(store: Storage, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, pa.ArrowException) as error:
        raise CorruptError(
            f"{store.url}/{name} is missing, truncated or corrupt; {RECOVERY_HINT}"
        ) from error


def read_index_file(
    store: Storage,
    manifest: Manifest,
    file_index: int,
    columns: Sequence[str] | None = None,
    row_group: int | None = None,
) -> pa.Table:
    """Return `columns` of the index file that starts at row `manifest.index_starts[file_index]`.

    With `row_group`, returns only that group of `INDEX_ROW_GROUP_SIZE` rows. Raises `CorruptError`
    if the file is unreadable, or has unexpected columns or row count.
    """
    start, end = [*manifest.index_starts[file_index : file_index + 2], manifest.rows][:2]
    filename, row_count = get_index_path(start), end - start
    # A later commit may replace the last file with a longer one, also between two range reads.
    is_last = end == manifest.rows
    columns = list(columns or manifest.index_schema.names)
    if row_group is not None:
        row_count = min(row_count - row_group * INDEX_ROW_GROUP_SIZE, INDEX_ROW_GROUP_SIZE)
    with _report_corruption(store, filename):
        table = read_parquet_columns(store, filename, columns, row_group, is_replaceable=is_last)
    if is_last:
        table = table.slice(0, row_count)
    if len(table) != row_count or table.column_names != columns:
        raise CorruptError(
            f"{store.url}/{filename} has {len(table)} rows with columns {table.column_names}, "
            f"expected {row_count} rows with columns {columns}; {RECOVERY_HINT}"
        )
    return table


def iter_index_column_chunks(
    store: Storage, manifest: Manifest, column: str
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row, values) of the numeric `column` for each index file."""
    for file_index, start in enumerate(manifest.index_starts):
        table = read_index_file(store, manifest, file_index, [column])
        yield start, np.from_dlpack(table[column].combine_chunks())


def read_index_rows(
    store: Storage, manifest: Manifest, start: int, end: int, columns: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield `columns` of each index row in [start, end), as a dictionary."""
    while start < end:
        file_index = bisect_right(manifest.index_starts, start) - 1
        table = read_index_file(store, manifest, file_index, columns)
        rows = table.slice(start - manifest.index_starts[file_index], end - start)
        yield from rows.to_pylist()
        start += len(rows)
