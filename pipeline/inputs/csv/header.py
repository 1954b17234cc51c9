"""The options for parsing a table of series, and detection of its title rows and header."""

import re
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np

from pipeline.inputs.csv.cells import (
    NUMBER_PATTERN,
    TIMESTAMP_PATTERN,
    Row,
    get_column,
    is_value,
    parse_values,
)

# pandas and R write their index column with an empty name.
ID_COLUMN_NAMES = frozenset(["", "id", "index", "unnamed: 0"])
TIME_COLUMN_NAMES = frozenset(["time", "timestamp", "date", "datetime"])
LABEL_COLUMN_NAMES = frozenset(["label", "class", "target", "category"])
_KNOWN_COLUMN_NAMES = ID_COLUMN_NAMES | TIME_COLUMN_NAMES | LABEL_COLUMN_NAMES
# A dash is data, but not a valid value: it means zero in accounting formats, and else missing.
_DASH_PATTERN = re.compile(r"[-\u2013\u2014]+")


class TableOptions(NamedTuple):
    """The table flags of `tnf pack`. The field names are stored as keys in `pack.json`.

    A column is specified by its name or its 0-based index, or as `none` if there is no such column.
    """

    label_column: str | None = None
    """The column of class labels."""
    id_column: list[str] | None = None
    """The columns that hold ids or timestamps instead of values."""
    header: bool | None = None
    """Whether a first row that contains numbers is a header. None detects it."""
    series: Literal["rows", "columns"] | None = None
    """Whether each row or each column is a series. None means rows, unless that is ambiguous."""


class AmbiguousTableError(Exception):
    """A table is malformed, or has several interpretations.

    `parse_series_table` appends the message to the URL, so it starts with a space or punctuation.
    """


def is_strictly_monotonic(cells: list[str]) -> bool:
    """Return whether `cells` has at least three numbers, which strictly increase or decrease.

    With more than five numbers, the first and the last are ignored because either may be a label.
    """
    values = parse_values([cell for cell in cells if NUMBER_PATTERN.fullmatch(cell)])
    differences = np.diff(values[1:-1] if len(values) > 5 else values)
    return len(differences) > 1 and bool((differences > 0).all() or (differences < 0).all())


def split_header(rows: list[Row], options: TableOptions) -> tuple[list[str], list[Row]]:
    """Return the column names (empty without a header) and the data rows, skipping title rows.

    Raises:
        AmbiguousTableError: If there is no data row, a data row is longer than the header, or the
            first row may be either a header or data and `options.header` is None.
    """
    header_index = _count_title_rows(rows, options)
    numeric_row_indices = (
        index
        for index in range(header_index, len(rows))
        if any(map(NUMBER_PATTERN.fullmatch, rows[index].cells))
    )
    data_start = next(numeric_row_indices, None)
    if data_start is None:
        raise AmbiguousTableError(" has no rows that contain numbers")
    if data_start == header_index and (
        _is_header(rows[header_index:], options) if options.header is None else options.header
    ):
        data_start += 1
    else:
        data_start = _find_first_data_row(rows, header_index, data_start, options)
    if data_start == len(rows):
        raise AmbiguousTableError(" has no rows below its header")
    column_names = rows[header_index].cells if data_start > header_index else []
    # A row of merged cells above the names leaves all but the first column of each group empty.
    if not all(column_names[1:]):
        header_rows = (row.cells for row in rows[header_index:data_start])
        complete_rows = (
            cells for cells in header_rows if len(cells) >= len(column_names) and all(cells)
        )
        column_names = next(complete_rows, column_names)
    data_rows = rows[data_start:]
    for line_number, cells in data_rows:
        if column_names and any(cells[len(column_names) :]):
            raise AmbiguousTableError(
                f", line {line_number} has more cells than the header, which has "
                f"{len(column_names)}; name every column, with the same delimiter as the data rows"
            )
    return column_names, data_rows


def _count_title_rows(rows: list[Row], options: TableOptions) -> int:
    """Count the leading rows that have one cell, or text and one more cell, above wider rows."""
    nonempty_cells = [[cell for cell in cells if cell] for _, cells in rows]
    max_text_width = min(2, max(map(len, nonempty_cells), default=0) / 2)
    max_numeric_width = 0 if options.series == "columns" else min(max_text_width, 1)

    def is_title(cells: list[str]) -> bool:
        return len(cells) <= (max_numeric_width if is_value(cells[0]) else max_text_width)

    return len(list(takewhile(is_title, nonempty_cells)))


def _is_value_or_dash(cell: str) -> bool:
    return is_value(cell) or bool(_DASH_PATTERN.fullmatch(cell))


def _shares_timestamp_column(cells: list[str], data_cells: list[str]) -> bool:
    """Return whether `cells` and `data_cells` have a timestamp at the same index."""
    pairs = zip(cells, data_cells, strict=False)
    return any(all(map(TIMESTAMP_PATTERN.fullmatch, pair)) for pair in pairs)


def _find_first_data_row(
    rows: list[Row], header_index: int, numeric_row_index: int, options: TableOptions
) -> int:
    """Return the index of the first data row, given the first that has numbers below the titles.

    Data rows with few or no values, such as `2024-01-01,,` or `cat,NA,NA`, may precede that row.
    Raises `AmbiguousTableError` if a row may be either a title or data.
    """
    data_cells = rows[numeric_row_index].cells
    value_indices = [index for index, cell in enumerate(data_cells) if cell and is_value(cell)]
    for index in reversed(range(numeric_row_index)):
        line_number, cells = rows[index]
        if options.header and index == header_index:
            return index + 1
        if _shares_timestamp_column(cells, data_cells):
            continue
        value_cells = [cells[column] for column in value_indices if column < len(cells)]
        # A row of units may consist of dashes, but then it has no label or id either.
        is_unit_row = not is_value(data_cells[0]) and _DASH_PATTERN.fullmatch("".join(cells))
        is_data = (
            all(map(_is_value_or_dash, value_cells))
            and not (cells[0] and cells[0].lower() in _KNOWN_COLUMN_NAMES)
            and not is_unit_row
            and (any(value_cells) or (index > header_index and bool(cells[0])))
        )
        if not is_data:
            return index + 1
        if index < header_index:
            if rows[index + 1].line_number > line_number + 1:
                return index + 1
            raise AmbiguousTableError(
                f", line {line_number} may be a title or a series; delete a title, or write NaN "
                "for each missing value"
            )
    return 0


def _is_header(rows: list[Row], options: TableOptions) -> bool:
    """Return whether `rows[0]`, which contains numbers, is a header.

    Headers can be numeric: pandas names columns 0, 1, 2, and instruments name them by time.
    """
    (line_number, cells), later_rows = rows[0], rows[1:]
    text_indices = [index for index, cell in enumerate(cells) if not _is_value_or_dash(cell)]
    option_names = map(str.lower, [options.label_column or "", *(options.id_column or ())])
    known_names = {*_KNOWN_COLUMN_NAMES, *option_names}
    default_names = [*map(str, range(len(cells)))]
    has_known_name = any(cells[index].lower() in known_names for index in text_indices)
    if has_known_name or cells == ["", *default_names[:-1]]:
        return True
    if later_rows and _shares_timestamp_column(cells, later_rows[0].cells):
        return False
    name_indices = [
        index
        for index in text_indices
        if later_rows and all(map(NUMBER_PATTERN.fullmatch, get_column(later_rows, index)))
    ]
    if name_indices:
        # A header names its id and label columns, which precede or follow the value columns.
        has_outer_name = any(
            not any(map(NUMBER_PATTERN.fullmatch, outer_cells))
            for index in name_indices
            for outer_cells in (cells[:index], cells[index:])
        )
        is_label_repeated = 0 in text_indices and cells[0] in get_column(later_rows, 0)
        if has_outer_name and not is_label_repeated:
            return True
        raise AmbiguousTableError(
            f", line {line_number} has both numbers and {cells[name_indices[0]]!r}; pass --header "
            "if it is a header, or else write NaN for a missing value"
        )
    is_only_monotonic_row = is_strictly_monotonic(cells) and not any(
        is_strictly_monotonic(row.cells) for row in later_rows[:3]
    )
    if later_rows and (is_only_monotonic_row or cells == default_names):
        raise AmbiguousTableError(
            f", line {line_number} is monotonic, so it may be a header; "
            "pass --header or --no-header"
        )
    return False
