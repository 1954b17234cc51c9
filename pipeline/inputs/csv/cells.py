"""Parses CSV and TSV text into rows of cells, and cells into numbers."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tnf_core.errors import TnfError

_MISSING_VALUE_MARKERS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?"])
NUMBER_PATTERN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
"""A number with a decimal point or a decimal comma."""
TIMESTAMP_PATTERN = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}.*|\d{4}-\d\d|\d\d?:\d\d.*")
"""A numeric date, month or time of day."""


class Row(NamedTuple):
    """The cells of one table row, and the 1-based number of the line on which it ends."""

    line_number: int
    cells: list[str]


def _detect_delimiter(text: str) -> str:
    """Return the first of tab, semicolon and comma in at least half of the last 20 lines, or space.

    The comma has the lowest priority because it may be a decimal separator.
    """
    lines = [re.sub(r'"[^"]*"', "", line) for line in text.splitlines() if line.strip()][-20:]
    for delimiter in "\t;,":
        if 2 * sum(delimiter in line for line in lines) >= len(lines):
            return delimiter
    return " "


def read_rows(
    content: bytes, url: str, detect_delimiter: Callable[[str], str] = _detect_delimiter
) -> list[Row]:
    """Return the non-blank rows of `content`, with whitespace stripped from each cell.

    `detect_delimiter` returns the delimiter of the decoded text. Raises `TnfError`, naming `url`,
    if `content` is not valid UTF-8 or not valid CSV.
    """
    try:
        text = unicodedata.normalize("NFC", content.decode("utf-8-sig")).replace("\u2212", "-")
        file, delimiter = io.StringIO(text, newline=""), detect_delimiter(text)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        if delimiter == " ":  # Trailing spaces are padding, not missing values.
            rows = (Row(number, cells[: count_used_cells(cells)]) for number, cells in rows)
        return [row for row in rows if any(row.cells)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise TnfError(f"cannot parse {url} ({error}); save it as CSV in UTF-8") from error


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number or a missing-value marker."""
    return bool(NUMBER_PATTERN.fullmatch(cell)) or cell.lower() in _MISSING_VALUE_MARKERS


def get_column(rows: list[Row], column_index: int) -> list[str]:
    """Return the cell at `column_index` of each row, or "" where the row is too short."""
    return [cells[column_index] if column_index < len(cells) else "" for _, cells in rows]


def count_used_cells(cells: list[str]) -> int:
    """Return the length of `cells` without its trailing empty cells."""
    return next((length for length in range(len(cells), 0, -1) if cells[length - 1]), 0)


def parse_values(cells: list[str]) -> np.ndarray:
    """Return `cells` as a 1D float64 array, with NaN for each cell that is not a number."""
    literals = (
        cell.replace(",", ".") if NUMBER_PATTERN.fullmatch(cell) else "nan" for cell in cells
    )
    return np.array([*map(float, literals)])
