"""A table whose columns are selected by their names, such as a table of stations."""

from collections.abc import Iterable

import numpy as np

from pipeline.inputs.csv.cells import get_column, is_value, parse_values, read_rows
from pipeline.inputs.csv.header import AmbiguousTableError, TableOptions, split_header
from pipeline.inputs.csv.number_format import validate_separators


def _normalize_name(name: str) -> str:
    return name.casefold().replace(" ", "_")


class NamedColumns:
    """The CSV or TSV table `content` from `url`. Methods raise `AmbiguousTableError`.

    Attributes:
        names: The header's cells.
        line_numbers: The line number of each data row.
    """

    def __init__(self, content: bytes, url: str) -> None:
        self.names, self._rows = split_header(read_rows(content, url), TableOptions(header=True))
        self.line_numbers = np.array([row.line_number for row in self._rows])
        self._has_semicolons = b";" in content

    def find_column(self, candidates: Iterable[str]) -> str | None:
        """Return the name of the column that is the first of `candidates`, or None.

        Case, and spaces for underscores, matter only between columns that differ in nothing else.
        """
        for candidate in candidates:
            matches = [name for name in self.names if name == candidate] or [
                name for name in self.names if _normalize_name(name) == _normalize_name(candidate)
            ]
            if len(matches) > 1:
                raise AmbiguousTableError(
                    f" has {len(matches)} columns named {candidate!r}; rename or delete all but one"
                )
            if matches:
                return matches[0]
        return None

    def get_cells(self, name: str) -> list[str]:
        """Return the text of the column `name`."""
        return get_column(self._rows, self.names.index(name))

    def parse_numbers(self, name: str) -> np.ndarray:
        """Return the float64 values of the column `name`, with NaN where one is missing."""
        cells = self.get_cells(name)
        for line_number, cell in zip(self.line_numbers, cells, strict=True):
            if not is_value(cell):
                raise AmbiguousTableError(
                    f", line {line_number}: {cell!r} in the column {name!r} is not a number; "
                    "write NaN for a missing value"
                )
        validate_separators(cells, self._has_semicolons)
        return parse_values(cells)
