"""Parses the cells of a label column."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import dropwhile

from pipeline.inputs.csv.cells import NUMBER_PATTERN, is_value
from tnf_core.errors import TnfError

# The output of a number formatter, such as `1.0` or NumPy's `1.0e+00`. A formatter writes a signed
# exponent after one leading digit, so codes such as `1E2` and `10E1` do not match.
_FORMATTED_NUMBER_PATTERN = re.compile(
    r"[+-]?(\d+([.,]\d*)?|\d([.,]\d+)?[eE][+-]\d{1,3})", re.ASCII
)
# Other missing-value markers, such as `NA` and `Null`, are also plausible class names.
_UNLABELED_CELLS = frozenset(["", "NaN", "#N/A"])


def parse_labels(cells: Sequence[str], url: str) -> list[str | None]:
    """Return the label in each of `cells`, a column of the table at `url`, or None if unlabeled.

    An integral float becomes an integer. A marker such as `NA` is a missing value in a column of
    numbers, and otherwise a class name. `cells` may start with a title and a header.

    Raises:
        TnfError: If two spellings of one integer, such as `007` and `7`, would merge into a class.
    """
    data_cells = list(dropwhile(lambda cell: not NUMBER_PATTERN.fullmatch(cell), cells))
    leading_names = {cell for cell in cells[: len(cells) - len(data_cells)] if not is_value(cell)}
    is_numeric = (
        bool(data_cells)
        and len(leading_names) <= 2
        and all(map(is_value, data_cells))
        and all(map(_FORMATTED_NUMBER_PATTERN.fullmatch, filter(NUMBER_PATTERN.fullmatch, cells)))
    )
    labels: dict[str, str | None] = {}
    spellings: dict[int, str] = {}
    for cell in dict.fromkeys(cells):
        if _FORMATTED_NUMBER_PATTERN.fullmatch(cell):
            value = Decimal(cell.replace(",", "."))
            is_integer = value == int(value)
            labels[cell] = str(int(value)) if is_integer and not cell.isdecimal() else cell
            first_cell = spellings.setdefault(int(value), cell) if is_integer else cell
            if _strip_number_format(first_cell) != _strip_number_format(cell):
                raise TnfError(
                    f"{url} has the labels {first_cell} and {cell}, which are the same integer; "
                    "use one spelling if they are one class, or prefix all labels with a letter"
                )
        else:
            is_missing = cell in _UNLABELED_CELLS or (is_numeric and is_value(cell))
            labels[cell] = None if is_missing else cell
    return [labels[cell] for cell in cells]


def _strip_number_format(cell: str) -> str:
    """Map `+1` and `1.0` to `1`, since concatenated tables mix these spellings of one class."""
    return re.sub(r"^\+|[.,]0$", "", cell)
