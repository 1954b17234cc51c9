"""Parses a label table, after detecting its delimiter and its key and label columns."""

import csv
from typing import NamedTuple

from more_itertools import all_unique

from pipeline.inputs.csv.cells import Row, count_used_cells, get_column, read_rows
from pipeline.inputs.csv.header import LABEL_COLUMN_NAMES
from pipeline.inputs.csv.labels import parse_labels
from tnf_core.errors import TnfError
from tnf_core.kinds import BUILT_IN_KINDS

_SIGNAL_SUFFIXES = tuple(
    f".{extension}" for cls in BUILT_IN_KINDS.values() for extension in cls.extensions
)
_INDEX_COLUMN_NAMES = frozenset(["", "index", "unnamed: 0"])
_KEY_COLUMN_NAMES = frozenset(["file", "filename", "file_name", "path", "key", "id", "image"])
_DETECTION_LINE_COUNT = 100


class LabelRow(NamedTuple):
    """One row of a label table. `label` is None if the sample is unlabeled."""

    line_number: int
    key: str
    label: str | None


def read_label_rows(content: bytes, url: str) -> list[LabelRow]:
    """Return the rows of the label table `content`, whose two columns may be in either order.

    A title or an unrecognized header is returned as a row, whose key matches no sample. Raises
    `TnfError`, naming `url`, if the table is malformed.
    """
    rows = read_rows(content, url, _detect_delimiter)
    while _has_index_column(rows):
        rows = [Row(line_number, cells[1:]) for line_number, cells in rows if any(cells[1:])]
    rows = _select_named_columns(rows)
    for line_number, cells in rows:
        if any(cells[2:]):
            raise TnfError(
                f"{url}, line {line_number} has {count_used_cells(cells)} columns; expected two "
                "columns, the key and the label; name them file and label in a header, or quote a "
                "cell that contains the delimiter"
            )
    keys, label_cells = get_column(rows, 0), get_column(rows, 1)
    if _is_label_column_first(keys, label_cells):
        keys, label_cells = label_cells, keys
    return [
        LabelRow(row.line_number, key, label)
        for row, key, label in zip(rows, keys, parse_labels(label_cells, url), strict=True)
        if key
        and not (key.lower() in _KEY_COLUMN_NAMES and str(label).lower() in LABEL_COLUMN_NAMES)
    ]


def is_signal_filename(cell: str) -> bool:
    """Return whether `cell` ends with the file extension of a built-in signal type."""
    return cell.lower().endswith(_SIGNAL_SUFFIXES)


def _has_filenames(cells: list[str]) -> bool:
    """Return whether at least half of `cells` are names of signal files."""
    return 2 * sum(map(is_signal_filename, cells)) >= len(cells)


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that isolates the most file names or, on a tie, splits the most lines.

    Keys and labels may contain the other delimiters, as in `a.jpg,cat;indoor`.
    """
    lines = [line for line in text.splitlines() if line.strip()][:_DETECTION_LINE_COUNT]

    def compute_score(delimiter: str) -> tuple[int, bool, int]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [cells for cells in reader if len(cells) > 1]
        filename_count = sum(any(is_signal_filename(cell.strip()) for cell in row) for row in rows)
        return filename_count, delimiter != " " and 2 * len(rows) >= len(lines), len(rows)

    return max("\t;, ", key=compute_score)


def _has_index_column(rows: list[Row]) -> bool:
    """Return whether `rows` have more than two columns, and the first contains row numbers."""
    start = next((index for index, row in enumerate(rows) if any(row.cells[2:])), None)
    if start is None:
        return False
    name, *row_numbers = get_column(rows[start:], 0)
    has_filenames = any(_has_filenames(get_column(rows[start:], index)) for index in (1, 2))
    return (
        all(map(str.isdecimal, row_numbers))
        and not is_signal_filename(name)
        and (name.lower() in _INDEX_COLUMN_NAMES or has_filenames)
    )


def _select_named_columns(rows: list[Row]) -> list[Row]:
    """Reduce a wide table to its key and label columns, if its header names exactly one of each."""
    start = next((index for index, row in enumerate(rows) if any(row.cells[2:])), 0)
    names = [cell.lower() for row in rows[start : start + 1] for cell in row.cells]
    key_indices = [index for index, name in enumerate(names) if name in _KEY_COLUMN_NAMES]
    label_indices = [index for index, name in enumerate(names) if name in LABEL_COLUMN_NAMES]
    has_unnamed_cells = any(any(row.cells[count_used_cells(names) :]) for row in rows)
    if len(key_indices) != 1 or len(label_indices) != 1 or has_unnamed_cells:
        return rows
    return [
        Row(row.line_number, [get_column([row], index)[0] for index in key_indices + label_indices])
        for row in rows[start:]
    ]


def _is_label_column_first(first_cells: list[str], second_cells: list[str]) -> bool:
    """Return whether file names, the header or repeated values identify the order `label,key`."""
    if _has_filenames(first_cells) or _has_filenames(second_cells):
        return not _has_filenames(first_cells)
    pairs = [pair for pair in dict.fromkeys(zip(first_cells, second_cells, strict=True)) if pair[1]]
    if not pairs or not all_unique(second for _, second in pairs):
        return False
    has_label_name = [name.lower() in LABEL_COLUMN_NAMES for name in pairs[0]]
    if any(has_label_name):
        return not has_label_name[1]
    return len(pairs) > 3 and 2 * len({first for first, _ in pairs[1:]}) <= len(pairs)
