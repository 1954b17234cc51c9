"""Reads a Parquet file, local or remote, whose rows are samples."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from pipeline.inputs.parquet.cells import read_signal_cell
from pipeline.inputs.parquet.columns import ColumnSelection, read_class_names, select_columns
from pipeline.inputs.parquet.row_groups import Projection, RowCursor, RowSpool
from pipeline.inputs.parquet.source import ParquetSource, convert_parquet_errors
from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.revision_check import RevisionCheck
from pipeline.inputs.sample_errors import convert_sample_errors
from pipeline.inputs.sample_refs import (
    COLUMN_FIELD_PREFIX,
    Member,
    SampleContent,
    SampleRef,
    TableRow,
)
from pipeline.inputs.shard import Shard
from pipeline.inputs.table_columns import get_nested_value
from tnf_core.config import Config
from tnf_core.errors import SampleError

_SIGNAL_FIELD = "signal"
# img2dataset also writes a row for each URL that it could not download.
_DOWNLOAD_STATUS_COLUMNS = {"url", "status", "error_message"}
_MAX_IDLE_CURSORS = 3


class ParquetReader(ShardReader):
    """Reads only the needed columns of the needed row groups.

    Every method returns data of `shard.revision` only, or raises `ShardChangedError`.

    Args:
        shard: A Parquet file.
        is_random_access: Copy each row group to a temporary file when it is first read, because
            reaching a row means decompressing all rows before it in its row group.
    """

    def __init__(self, shard: Shard, is_random_access: bool = False) -> None:
        super().__init__(shard)
        self.is_read_in_place = not is_random_access
        self._revision_check = RevisionCheck(shard, self._fs, self._path)
        self._idle_cursors: list[RowCursor] = []
        self._lock = threading.Lock()

    @cached_property
    def _source(self) -> ParquetSource:
        url = self.shard.url
        with convert_parquet_errors(url), self._revision_check.guard_read():
            return ParquetSource(self.shard)

    @cached_property
    def _spool(self) -> RowSpool:
        return RowSpool()

    @cached_property
    def _class_names(self) -> dict[str, list[str]]:
        return read_class_names(self._source.schema)

    @contextmanager
    def _guard_read(self) -> Iterator[None]:
        local_file = self._source.local_file
        with convert_parquet_errors(self.shard.url), self._revision_check.guard_read(local_file):
            yield

    def read_schema(self) -> pa.Schema:
        """Return the columns of the file, and those that its `name=value` directories add."""
        partition_fields = (pa.field(name, pa.string()) for name in self._get_partition_values())
        return pa.schema([*self._source.schema, *partition_fields])

    def list_declared_classes(self, config: Config) -> list[str]:
        return self._class_names.get(self._select_columns(config).label or "", [])

    def list_samples(self, config: Config) -> list[SampleRef]:
        source, selection = self._source, self._select_columns(config)
        table_row = TableRow(self._get_partition_values(), selection.caption, selection.label)
        has_status = set(source.schema.names) >= _DOWNLOAD_STATUS_COLUMNS
        columns = [*selection.key_paths, *(["status"] if has_status else [])]
        stem = os.path.splitext(os.path.basename(self._path))[0]
        refs, start_row = [], 0
        with self._guard_read():
            for row_group, table in enumerate(source.read_row_groups(columns)):
                sizes = source.measure_column_bytes(row_group)
                fields = {_SIGNAL_FIELD: Member(selection.signal, 0, 0)} | {
                    COLUMN_FIELD_PREFIX + name: Member(name, 0, sizes[name])
                    for name in selection.sidecars
                    if name in sizes
                }
                template = SampleRef(
                    "", _SIGNAL_FIELD, fields, "", False, self.shard.split_path, table_row
                )
                rows = table.to_pylist()
                for row_index, row in enumerate(rows):
                    if not has_status or row["status"] == "success":
                        key = _get_key(row, selection) or f"{stem}_{start_row + row_index:06d}"
                        refs.append(
                            template._replace(key=key, row_group=row_group, row_index=row_index)
                        )
                start_row += len(rows)
        return refs

    def read_samples(
        self, refs: Sequence[SampleRef], include_signals: bool
    ) -> Iterator[SampleContent]:
        for row_group, group in groupby(refs, lambda ref: ref.row_group or 0):
            group_refs = list(group)
            fields = group_refs[0].fields
            sidecars = [member.name for field, member in fields.items() if field != _SIGNAL_FIELD]
            signal = fields[_SIGNAL_FIELD].name if include_signals else None
            projection = Projection(row_group, (*sidecars, *filter(None, [signal])))
            rows = self._read_rows(projection, [ref.row_index for ref in group_refs])
            for ref, row in zip(group_refs, rows, strict=True):
                yield self._convert_row(ref, row, signal)

    def _select_columns(self, config: Config) -> ColumnSelection:
        schema = self.read_schema().with_metadata(self._source.schema.metadata or {})
        return select_columns(schema, config, self.shard.url)

    def _get_partition_values(self) -> dict[str, Any]:
        """Return the value of each Hive partition directory, such as `label=cat`, of the file."""
        values: dict[str, Any] = {}
        for directory in reversed(self._path.split("/")[:-1]):
            name, separator, value = directory.partition("=")
            if not separator:
                break
            values[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        return {name: values[name] for name in values if name not in self._source.schema.names}

    def _open_cursor(self, projection: Projection) -> RowCursor:
        return RowCursor(self._source, projection, self._guard_read)

    def _read_rows(
        self, projection: Projection, row_indices: Sequence[int]
    ) -> Iterator[dict[str, pa.Scalar]]:
        """Yield the cells of each of `row_indices` of `projection`, by column name."""
        cursor = None
        for row_count, row_index in enumerate(row_indices, 1):
            if not projection.columns:
                yield {}
                continue
            if not self.is_read_in_place:
                batch, offset = self._spool.read_row(projection, row_index, self._open_cursor), 0
            else:
                if cursor is None or cursor.start_row > row_index:
                    cursor = self._acquire_cursor(projection, row_index)
                batch, offset = cursor.read_batch(row_index), row_index - cursor.start_row
                # The next work unit may continue in this row group.
                if row_count == len(row_indices) and row_index + 1 < cursor.row_count:
                    with self._lock:
                        self._idle_cursors = [cursor, *self._idle_cursors][:_MAX_IDLE_CURSORS]
            yield {name: batch.column(name)[offset] for name in projection.columns}

    def _acquire_cursor(self, projection: Projection, row_index: int) -> RowCursor:
        """Return the idle cursor that is closest before `row_index`, or else a new cursor."""
        with self._lock:
            cursors = [
                cursor
                for cursor in self._idle_cursors
                if cursor.projection == projection and cursor.start_row <= row_index
            ]
            if cursors:
                self._idle_cursors.remove(cursor := max(cursors, key=lambda item: item.start_row))
                return cursor
        return self._open_cursor(projection)

    def _convert_row(
        self, ref: SampleRef, cells: dict[str, pa.Scalar], signal_column: str | None
    ) -> SampleContent:
        row = ref.table_row or TableRow({})
        with convert_parquet_errors(self.shard.url):
            values = {name: cell.as_py() for name, cell in cells.items() if name != signal_column}
        row = row._replace(values=row.values | values)
        label = get_nested_value(row.values, row.label_column or "")
        class_names = self._class_names.get(row.label_column or "", [])
        if isinstance(label, int) and 0 <= label < len(class_names):
            row = row._replace(class_name=class_names[label])
        # As with sidecar files, a change of the caption or the label changes `source_hash`.
        caption = get_nested_value(row.values, row.caption_column or "")
        contents = {"row": json.dumps([caption, label], default=str).encode()}
        if signal_column is None:
            return SampleContent(contents, row, "")
        directory = os.path.dirname(self._path) if self._is_local else None
        try:
            with convert_sample_errors():
                signal, extension = read_signal_cell(cells[signal_column], signal_column, directory)
        except SampleError as error:
            return SampleContent(contents, row, "", str(error))
        return SampleContent(contents | {_SIGNAL_FIELD: signal}, row, extension)


def _get_key(row: dict[str, Any], selection: ColumnSelection) -> str:
    """Return the first non-null value of `selection.key_paths` in `row`, or ""."""
    values = (get_nested_value(row, path) for path in selection.key_paths)
    return next((str(value) for value in values if value is not None and value != ""), "")
