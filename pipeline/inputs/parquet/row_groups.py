"""Sequential and random access to the rows of Parquet row groups, in bounded memory."""

import mmap
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from pipeline.inputs.parquet.source import ParquetSource
from tnf_core.errors import ShardError

_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 256
_READ_CHUNK_BYTES = 32 << 20
# Row groups up to this size are copied whole, which releases the buffers of their cursors.
_MIN_SPOOL_BYTES = 128 << 20


class Projection(NamedTuple):
    """Some columns of one row group."""

    row_group: int
    columns: tuple[str, ...]


class RowCursor:
    """Reads `projection` of `source` from first row to last. Each read runs within `guard_read()`.

    Attributes:
        start_row: The index of the first row that is still available.
    """

    def __init__(
        self,
        source: ParquetSource,
        projection: Projection,
        guard_read: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.projection, self.start_row = projection, 0
        self.row_count: int = source.metadata.row_group(projection.row_group).num_rows
        self._batches = _iter_batches(source, projection, self.row_count, guard_read)
        self._batch = pa.record_batch([])

    def read_batch(self, row_index: int) -> pa.RecordBatch:
        """Return the batch that contains `row_index`, and starts at the updated `start_row`."""
        while row_index >= self.start_row + len(self._batch):
            self.start_row += len(self._batch)
            self._batch = next(self._batches)
        return self._batch


def _iter_batches(
    source: ParquetSource,
    projection: Projection,
    row_count: int,
    guard_read: Callable[[], AbstractContextManager[None]],
) -> Iterator[pa.RecordBatch]:
    column_bytes = source.measure_column_bytes(projection.row_group)
    row_bytes = max(sum(column_bytes.get(name, 0) for name in projection.columns), 1)
    batch_size = min(max(_BATCH_BYTES // row_bytes, 1), _MAX_BATCH_ROWS)
    batches = None
    while row_count > 0:
        # The guard may cost a request, so it covers several batches.
        chunk, chunk_bytes = [], 0
        with guard_read():
            batches = batches or source.open_file().iter_batches(
                batch_size, [projection.row_group], projection.columns, use_threads=False
            )
            while row_count > 0 and chunk_bytes < _READ_CHUNK_BYTES:
                if (batch := next(batches, None)) is None:
                    raise ValueError(f"row group {projection.row_group} lacks {row_count} rows")
                chunk.append(batch)
                chunk_bytes += batch.nbytes
                row_count -= len(batch)
        yield from chunk


@dataclass
class _SpooledRows:
    """The batches of one `Projection` that a `RowSpool` has copied so far."""

    cursor: RowCursor | None = None
    error_message: str | None = None
    """Why the remaining rows are unreadable."""
    boundaries: list[int] = field(default_factory=lambda: [0])
    """The first row of each batch, and then the end of the last."""
    byte_ranges: list[tuple[int, int]] = field(default_factory=list)


class RowSpool:
    """Thread-safe random access to rows, through an uncompressed copy in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._rows: dict[Projection, _SpooledRows] = {}
        self._lock = threading.Lock()

    def read_row(
        self, projection: Projection, row_index: int, open_cursor: Callable[[Projection], RowCursor]
    ) -> pa.RecordBatch:
        """Return row `row_index` of `projection`, as a batch of one row."""
        with self._lock:
            rows = self._rows.setdefault(projection, _SpooledRows())
            if row_index >= rows.boundaries[-1]:
                if rows.error_message:
                    raise ShardError(rows.error_message)
                # A cursor that raises is discarded.
                cursor, rows.cursor = rows.cursor or open_cursor(projection), None
                try:
                    self._copy_batches(rows, cursor, row_index)
                except ShardError as error:
                    # A subclass reports a changed file, which the next attempt detects again.
                    rows.error_message = str(error) if type(error) is ShardError else None
                    raise
            batch_index = bisect_right(rows.boundaries, row_index) - 1
        offset, size = rows.byte_ranges[batch_index]
        padding = offset % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(
            self._file.fileno(),
            padding + size,
            access=mmap.ACCESS_READ,
            offset=offset - padding,
            trackfd=False,
        )
        batch = pa.ipc.open_stream(pa.py_buffer(mapping)[padding:]).read_next_batch()
        return batch.slice(row_index - rows.boundaries[batch_index], 1)

    def _copy_batches(self, rows: _SpooledRows, cursor: RowCursor, row_index: int) -> None:
        min_end = self._file.tell() + _MIN_SPOOL_BYTES
        while (end_row := rows.boundaries[-1]) < cursor.row_count:
            if end_row > row_index and self._file.tell() >= min_end:
                rows.cursor = cursor
                return
            batch = cursor.read_batch(end_row).replace_schema_metadata()
            offset = self._file.tell()
            with pa.ipc.new_stream(self._file, batch.schema) as writer:
                writer.write_batch(batch)
            self._file.flush()
            rows.byte_ranges.append((offset, self._file.tell() - offset))
            rows.boundaries.append(end_row + len(batch))
