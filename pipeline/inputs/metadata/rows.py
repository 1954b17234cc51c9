"""Parses a metadata file into rows of typed values."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse, islice, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import duplicates_everseen

from pipeline.inputs.csv.cells import NUMBER_PATTERN, count_used_cells, is_value
from pipeline.inputs.csv.label_rows import is_signal_filename
from pipeline.inputs.csv.labels import parse_labels
from pipeline.inputs.parquet.source import convert_parquet_errors
from pipeline.inputs.shard import is_parquet_name
from pipeline.inputs.table_columns import CAPTION_COLUMN_PATTERN, LABEL_COLUMN_PATTERN
from tnf_core.errors import TnfError

type MetadataRow = dict[str, Any]

# In decreasing order of precedence. The first two are Hugging Face's.
_FILE_COLUMN_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"file_names?",
        r".+_file_names?",
        r"(.+[-_ ])?file([-_ ]?(name|path))?",
        r"(.+[-_ ])?path",
        r"(image|img|audio)([-_ ]?name)?",
    )
]
_MAX_TITLE_LINES = 20
# Without leading zeros, which mark an identifier.
_INTEGER_PATTERN = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_IDENTIFIER_PATTERN = re.compile(r"[+-]?(0\d.*|\d{16,})", re.ASCII)
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_INFINITY_PATTERN = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_SPREADSHEET_ERRORS = frozenset(["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"])


def find_file_columns(names: Iterable[str]) -> list[str]:
    """Return those of the column `names` that contain the paths of samples."""
    matches = (list(filter(pattern.fullmatch, names)) for pattern in _FILE_COLUMN_PATTERNS)
    return next(filter(None, matches), [])


def parse_metadata_rows(content: bytes, url: str) -> list[MetadataRow]:
    """Return the rows of `content`: JSON Lines, CSV or Parquet, by the extension of `url`.

    A CSV file that names no files has no rows. Raises `TnfError` if the file is malformed.
    """
    if is_parquet_name(url):
        with convert_parquet_errors(url):
            rows = pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()
        # Work units are JSON, so values such as dates become text.
        return json.loads(json.dumps(rows, default=str))
    is_csv = url.lower().endswith(".csv")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TnfError(f"cannot parse {url} ({error}); save it in UTF-8") from error
    return _parse_csv(text, url) if is_csv else list(_parse_json_lines(text, url))


def _parse_json_lines(text: str, url: str) -> Iterator[MetadataRow]:
    # `str.splitlines` would also split at characters that JSON allows in a string.
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not (line := line.strip()):
            continue
        try:
            if not isinstance(row := json.loads(line), dict):
                raise ValueError(f"it is a {type(row).__name__}")
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise TnfError(
                f"{url}, line {line_number} is not a JSON object ({reason}); expected one object "
                'on each line, such as {"file_name": "a.jpg", "text": "a cat"}'
            ) from error
        yield row


def _parse_csv(text: str, url: str) -> list[MetadataRow]:
    lines = list(io.StringIO(text, newline=""))
    if (header := _find_header(lines, url)) is None:
        return []
    header_index, delimiter, names = header
    if duplicate := next(duplicates_everseen(filter(None, names)), None):
        raise TnfError(f"{url} has two columns named {duplicate!r}; rename one")
    reader = csv.reader(
        lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if (cell_count := count_used_cells(cells)) > count_used_cells(names):
                raise csv.Error(f"it has {cell_count} cells, expected {count_used_cells(names)}")
            # Concatenated files repeat the header.
            if cell_count and cells != names:
                rows.append(cells)
    except csv.Error as error:
        raise TnfError(
            f"{url}, line {header_index + 1 + reader.line_num}: {error}; enclose a cell that "
            f"contains {delimiter!r} or a quote in double quotes, and double its quotes"
        ) from error
    file_columns = find_file_columns(names)
    columns = {
        name: cells if name in file_columns else _parse_column(name, cells, delimiter, url)
        for name, cells in zip(names, zip_longest(*rows, fillvalue=""), strict=False)
        if name
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _find_header(lines: Sequence[str], url: str) -> tuple[int, str, list[str]] | None:
    """Return the index, the delimiter and the cells of the first line that has a file column."""
    nonblank_lines = ((index, line) for index, line in enumerate(lines) if line.strip())
    for index, line in islice(nonblank_lines, _MAX_TITLE_LINES):
        delimiter = max(",;\t|", key=line.count)
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        if filename := next(filter(is_signal_filename, names), None):
            raise TnfError(
                f"{url}, line {index + 1} has the file name {filename!r}, but no header names its "
                "column; start the file with a header such as file_name,text"
            )
        # A title such as "Caption file" has one cell.
        if find_file_columns(names) and (count_used_cells(names) > 1 or " " not in names[0]):
            return index, delimiter, names
    return None


def _parse_column(name: str, cells: Sequence[str], delimiter: str, url: str) -> Sequence[Any]:
    """Return `cells` as integers, floats or Booleans if all of them are, and otherwise as text."""
    if LABEL_COLUMN_PATTERN.fullmatch(name):
        cells = [label or "" for label in parse_labels(cells, url)]
    texts = [cell or None for cell in cells]
    if CAPTION_COLUMN_PATTERN.fullmatch(name):
        return texts
    if {cell.lower() for cell in cells} <= {"true", "false", ""}:
        return [text and text.lower() == "true" for text in texts]
    numbers = _parse_numbers(set(cells), delimiter)
    return [numbers.get(cell) for cell in cells] if numbers else texts


def _parse_numbers(cells: set[str], delimiter: str) -> dict[str, float]:
    """Return the value of each number in `cells`, or nothing if they should remain text."""
    literals = {}
    for cell in cells:
        literal = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
        if NUMBER_PATTERN.fullmatch(literal) or _INFINITY_PATTERN.fullmatch(literal):
            literals[cell] = literal
        elif not is_value(cell) and cell not in _SPREADSHEET_ERRORS:
            return {}
    if not (decimals := list(filterfalse(_INTEGER_PATTERN.fullmatch, literals.values()))):
        return {cell: int(literal) for cell, literal in literals.items()}
    # `1,234` and, in files with decimal commas, `1.234` may mean 1234.
    has_commas = any("," in literal for literal in decimals)
    is_ambiguous = (has_commas and delimiter == ",") or (
        (has_commas or delimiter == ";") and all(map(_THOUSANDS_PATTERN.fullmatch, decimals))
    )
    if is_ambiguous or any(map(_IDENTIFIER_PATTERN.fullmatch, decimals)):
        return {}
    return {cell: float(literal.replace(",", ".")) for cell, literal in literals.items()}
