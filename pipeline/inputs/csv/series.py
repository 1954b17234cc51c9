"""Reads series from a table, after classifying its columns as values, labels or ids."""

import logging
import re
import shlex
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from more_itertools import all_unique

from pipeline.inputs.csv.cells import (
    NUMBER_PATTERN,
    TIMESTAMP_PATTERN,
    Row,
    count_used_cells,
    get_column,
    is_value,
    parse_values,
    read_rows,
)
from pipeline.inputs.csv.header import (
    ID_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    TIME_COLUMN_NAMES,
    AmbiguousTableError,
    TableOptions,
    is_strictly_monotonic,
    split_header,
)
from pipeline.inputs.csv.labels import parse_labels
from pipeline.inputs.csv.number_format import validate_separators
from pipeline.inputs.csv.time_axis import align_values, compute_time_indices
from pipeline.inputs.csv.timestamps import parse_timestamps
from tnf_core.errors import TnfError

log = logging.getLogger("tnf")

_SUMMARY_ROW_NAMES = frozenset(["total", "sum", "mean", "average"])


class Series(NamedTuple):
    """One series of a table. `values` has shape `(length,)`, with NaN for missing values."""

    name: str
    label: str | None
    values: np.ndarray


def parse_series_table(content: bytes, url: str, options: TableOptions) -> list[Series]:
    """Parse a CSV or TSV table into one series for each row, or for each column.

    Args:
        content: The bytes of the file.
        url: The file's URL, for error messages.
        options: The table's layout, as far as the user specified it.

    Raises:
        TnfError: If the table is malformed, or ambiguous under `options`.
    """
    try:
        table = _Table(*split_header(read_rows(content, url), options), options)
        table.validate_number_format(has_semicolons=b";" in content)
        all_series = table.parse_columns() if options.series == "columns" else table.parse_rows(url)
    except AmbiguousTableError as error:
        raise TnfError(f"{url}{error}") from None
    lengths = [len(series.values) for series in all_series]
    log.info(
        "%d series of %d values, from column %s to %s",
        len(all_series),
        max(lengths),
        table.format_column(table.value_indices[0]),
        table.format_column(table.value_indices[-1]),
    )
    if shorter_count := len(lengths) - lengths.count(max(lengths)):
        log.info("%d series are shorter, because their rows have fewer cells", shorter_count)
    return all_series


class _Table:
    """Data rows whose columns are classified. Methods raise `AmbiguousTableError`."""

    def __init__(self, column_names: list[str], rows: list[Row], options: TableOptions) -> None:
        self._column_names, self._options = column_names, options
        self._rows = rows = _strip_line_padding(rows, column_names)
        self._column_count = max(len(cells) for _, cells in rows)
        used_column_count = max(count_used_cells(cells) for _, cells in rows)
        self._label_index = self._find_label_index()
        self._explicit_id_indices = {
            self._resolve_column(column) for column in options.id_column or () if column != "none"
        }
        outer_indices = {0, 1, used_column_count - 1} & {*range(used_column_count)}
        detected_id_indices = filter(self._is_id_column, outer_indices)
        self._id_indices = sorted(
            {*self._explicit_id_indices, *detected_id_indices} - {self._label_index}
        )
        metadata_indices = {*self._id_indices, self._label_index} - {None}
        if used_column_count - 1 in metadata_indices and not column_names:
            # Empty columns after a final label or id column are not part of the series.
            self._column_count = used_column_count
        self.value_indices = [
            index for index in range(self._column_count) if index not in metadata_indices
        ]
        if not self.value_indices:
            raise AmbiguousTableError(
                " has no column of values, only ids and labels; "
                "check --id-column and --label-column"
            )
        for cells in (self._get_column(index) for index in metadata_indices if index is not None):
            if cells[-1].lower() in _SUMMARY_ROW_NAMES and cells.count(cells[-1]) == 1:
                raise AmbiguousTableError(
                    f", line {rows[-1].line_number}: {cells[-1]!r} is a summary row; delete it"
                )

    def format_column(self, index: int) -> str:
        """Return the command-line argument for column `index`: its quoted name, or the index."""
        name = self._get_column_name(index)
        return shlex.quote(name) if name and not name.isdecimal() else str(index)

    def parse_rows(self, url: str) -> list[Series]:
        """Return one series for each row, named by its id columns or else by its line number."""
        if len(self._rows) > 3:
            self._validate_row_orientation()
            self._validate_outer_value_columns()
        all_series = []
        names = [*map(self._get_column_name, self.value_indices)]
        has_time_header = all(map(TIMESTAMP_PATTERN.fullmatch, names))
        time_indices = compute_time_indices(names) if has_time_header else None
        labels: list[str | None] = [None] * len(self._rows)
        if self._label_index is not None:
            labels = parse_labels(self._get_column(self._label_index), url)
        for (line_number, cells), label in zip(self._rows, labels, strict=True):
            value_cells = [cells[index] for index in self.value_indices if index < len(cells)]
            if not any(value_cells):
                raise AmbiguousTableError(f", line {line_number} has no values; delete it")
            id_cells = (cells[index] for index in self._id_indices if index < len(cells))
            row_id = "_".join(filter(None, id_cells))
            name = _sanitize_name(row_id) or f"line-{line_number}"
            values = align_values(parse_values(value_cells), time_indices)
            all_series.append(Series(name, label, values))
        return all_series

    def parse_columns(self) -> list[Series]:
        """Return one unlabeled series for each non-empty value column."""
        if self._label_index is not None:
            raise AmbiguousTableError(
                ": --label-column cannot be combined with --series columns; "
                "use input.label_table for labels"
            )
        if not self._options.id_column:
            self._validate_time_axis()
        if not self._id_indices:
            for line_number, next_line_number in pairwise(row.line_number for row in self._rows):
                if next_line_number > line_number + 1:
                    raise AmbiguousTableError(
                        f", line {line_number + 1} is empty; "
                        "write NaN for missing values, or delete the line"
                    )
        time_cells = self._find_time_cells()
        time_indices = compute_time_indices(time_cells) if time_cells else None
        all_series = []
        for index in self.value_indices:
            if any(cells := self._get_column(index)):
                name = _sanitize_name(self._get_column_name(index) or str(index))
                length = 1 + max(n for n, row in enumerate(self._rows) if index < len(row.cells))
                values = align_values(parse_values(cells[:length]), time_indices)
                all_series.append(Series(name, None, values))
        return all_series

    def validate_number_format(self, has_semicolons: bool) -> None:
        """Reject value cells that are not numbers, or that may have a thousands separator."""
        value_cells = []
        for index in self.value_indices:
            value_cells += (cells := self._get_column(index))
            if text := next((cell for cell in cells if not is_value(cell)), None):
                line_number = self._rows[cells.index(text)].line_number
                raise AmbiguousTableError(
                    f", line {line_number}: {text!r} is not a number; write NaN for a missing "
                    "value or, if column "
                    f"{self.format_column(index)} does not contain values, pass it as "
                    "--label-column or --id-column"
                )
        validate_separators(value_cells, has_semicolons)

    def _get_column_name(self, index: int) -> str:
        return self._column_names[index] if index < len(self._column_names) else ""

    def _get_column(self, index: int) -> list[str]:
        return get_column(self._rows, index)

    def _parse_used_cells(self, index: int) -> np.ndarray:
        """Return the values of column `index` up to its last non-empty cell, or a single NaN."""
        cells = self._get_column(index)
        return parse_values(cells[: count_used_cells(cells) or 1])

    def _resolve_column(self, column: str) -> int:
        """Return the index of `column`, which is a 0-based index or a case-insensitive name."""
        if column.isdecimal() and int(column) < max(self._column_count, len(self._column_names)):
            return int(column)
        lowercase_names = [name.lower() for name in self._column_names]
        if lowercase_names.count(column.lower()) != 1:
            expected = f"a 0-based index below {max(self._column_count, len(lowercase_names))}"
            if self._column_names:
                expected += f", or a unique name such as those in {self._column_names[:8]}"
            raise AmbiguousTableError(f" has no single column {column!r}; pass {expected}")
        return lowercase_names.index(column.lower())

    def _find_label_index(self) -> int | None:
        """Return the index of `--label-column`. Without that flag, reject a label-like name."""
        options = self._options
        if options.label_column or options.series == "columns":
            if options.label_column is None or options.label_column == "none":
                return None
            return self._resolve_column(options.label_column)
        label_names = LABEL_COLUMN_NAMES.difference(map(str.lower, options.id_column or ()))
        for name in self._column_names:
            if name.lower() in label_names:
                raise AmbiguousTableError(
                    f" has a column {name!r}, which may contain labels; pass --label-column {name}"
                )
        return None

    def _is_time_column(self, index: int) -> bool:
        cells = self._get_column(index)
        has_time_name = self._get_column_name(index).lower() in TIME_COLUMN_NAMES
        if has_time_name and is_strictly_monotonic(cells):
            return True
        return all(map(TIMESTAMP_PATTERN.fullmatch, cells))

    def _find_time_cells(self) -> list[str] | None:
        """Return the time of each row, or None if no id column is a time axis."""
        columns = {index: self._get_column(index) for index in self._id_indices}
        timestamp_columns = [
            cells
            for cells in columns.values()
            if TIMESTAMP_PATTERN.fullmatch(cells[0])
            or (not is_value(cells[0]) and parse_timestamps(cells[:1]))
        ]
        if timestamp_columns:
            for cells in timestamp_columns:
                if all_unique(cells) and parse_timestamps(cells[:1]):
                    return cells
            # The date and the time of day may be in separate columns.
            timestamp_columns.sort(key=lambda cells: ":" in cells[0])
            return [*map(" ".join, zip(*timestamp_columns, strict=True))]
        for index, cells in columns.items():
            has_time_name = self._get_column_name(index).lower() in TIME_COLUMN_NAMES
            is_explicit_axis = self._explicit_id_indices == {index} and all(
                map(NUMBER_PATTERN.fullmatch, cells)
            )
            if has_time_name or is_explicit_axis:
                return cells
        return None

    def _is_id_column(self, index: int) -> bool:
        """Return whether column `index` unambiguously contains ids or unique timestamps."""
        cells, name = self._get_column(index), self._get_column_name(index).lower()
        # The id column may follow the unnamed index column that pandas writes.
        is_leading = index == 0 or (index == 1 and not self._get_column_name(0))
        is_unique_text = len(cells) > 3 and all_unique(cells) and not any(map(is_value, cells))
        has_id_name = (
            bool(self._column_names) and name in ID_COLUMN_NAMES and (is_leading or name == "id")
        )
        return is_unique_text or has_id_name or (self._is_time_column(index) and all_unique(cells))

    def _validate_row_orientation(self) -> None:
        """Reject a table whose columns may be the series, unless `--series` was passed."""
        names = list(filter(None, map(self._get_column_name, self.value_indices)))
        # If each row is a series, the column names are times, or at least contain numbers.
        has_time_header = 2 * sum(name[0].isdigit() for name in names) > len(names)
        has_text_header = names and not any(re.search(r"\d", name) for name in names)
        if not self._options.series and (
            len(self.value_indices) <= 2
            or (has_text_header and self._label_index is None)
            or (self._is_time_column(0) and all_unique(self._get_column(0)) and not has_time_header)
        ):
            raise AmbiguousTableError(
                " may have one series in each column; pass --series columns or --series rows"
            )

    def _validate_outer_value_columns(self) -> None:
        """Reject a first or last value column that resembles ids or labels.

        Parsing such a column as values would shift every series.
        """
        indices = self.value_indices
        if len(indices) < 3 or "none" in (self._options.id_column or ()):
            return
        has_digit = [bool(re.search(r"\d", self._get_column_name(index))) for index in indices]
        for outer, adjacent in ((0, 1), (-1, -2)):
            outer_values = self._parse_used_cells(indices[outer])
            adjacent_values = self._parse_used_cells(indices[adjacent])
            has_varying_integers = (outer_values % 1 == 0).all() and np.ptp(outer_values) > 0
            if not has_digit[outer] and 2 * sum(has_digit) > len(has_digit):
                reason = "has no digit in its name, unlike most columns"
            elif has_varying_integers and np.nanmax(adjacent_values % 1, initial=0):
                reason = "contains only integers, unlike the adjacent column"
            else:
                continue
            column = self.format_column(indices[outer])
            raise AmbiguousTableError(
                f": column {column} {reason}; pass --label-column {column} for labels, "
                f"--id-column {column} for ids, --id-column none for values, or "
                "--series columns if each column is a series"
            )

    def _validate_time_axis(self) -> None:
        """Reject duplicate ids, and a first value column that may be the time axis."""
        for index in self._id_indices:
            if not all_unique(self._get_column(index)):
                raise AmbiguousTableError(
                    f": column {self.format_column(index)} has duplicate values; "
                    "put each series in a separate column"
                )
        first_index = self.value_indices[0]
        differences = np.diff(self._parse_used_cells(first_index))
        is_monotonic = differences.any() and ((differences >= 0).all() or (differences <= 0).all())
        has_time_name = self._get_column_name(first_index).lower() in TIME_COLUMN_NAMES
        if not any(map(self._is_time_column, self._id_indices)) and (is_monotonic or has_time_name):
            column = self.format_column(first_index)
            raise AmbiguousTableError(
                f": column {column} may be the time axis; "
                f"pass --id-column {column}, or --id-column none if it is a series"
            )


def _strip_line_padding(rows: list[Row], column_names: list[str]) -> list[Row]:
    """Remove the trailing empty cells of `rows` that are not missing values.

    These are the cells beyond the last named column or, without a header, the cell after a
    delimiter that terminates every line.
    """
    used_column_count = max(count_used_cells(cells) for _, cells in rows)
    if column_names:
        column_count = max(used_column_count, count_used_cells(column_names))
        return [Row(line_number, cells[:column_count]) for line_number, cells in rows]
    has_one_empty_column = max(len(cells) for _, cells in rows) == used_column_count + 1
    if has_one_empty_column and not any(cells[-1] for _, cells in rows):
        return [Row(line_number, cells[:-1]) for line_number, cells in rows]
    return rows


def _sanitize_name(name: str) -> str:
    """Replace slashes and control characters. A directory in a key would be read as a class."""
    return re.sub(r"[/\\\x00-\x1f]", "-", name)
