"""Detects numbers whose separators may mark either decimals or thousands."""

import re
from collections.abc import Sequence

from pipeline.inputs.csv.header import AmbiguousTableError

# In a number such as 1,234 or 1.234, the separator may mark either decimals or thousands.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


def validate_separators(value_cells: Sequence[str], has_semicolons: bool) -> None:
    """Raise `AmbiguousTableError` if the numbers `value_cells` may have a thousands separator."""
    comma_cells = [cell for cell in value_cells if "," in cell]
    point_cells = [cell for cell in value_cells if "." in cell]
    if comma_cells and all(map(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, comma_cells)):
        raise AmbiguousTableError(
            f": {comma_cells[0]} may have a decimal or a thousands comma; "
            "use decimal points and no thousands separators"
        )
    if comma_cells and point_cells:
        raise AmbiguousTableError(
            f" mixes the number formats {comma_cells[0]} and {point_cells[0]}; "
            "use one decimal separator and no thousands separators"
        )
    # Spreadsheets use the semicolon delimiter in locales where a point separates thousands.
    if (
        has_semicolons
        and point_cells
        and all(map(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, point_cells))
    ):
        raise AmbiguousTableError(
            f": {point_cells[0]} may have a decimal or a thousands point; "
            "use the comma as the delimiter, and no thousands separators"
        )
