"""The base class, validators and field types shared by all settings sections."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """An immutable settings section that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def split_dimensions(value: Any) -> Any:
    """Split text such as `512x32` into `["512", "32"]`. A list or tuple is returned unchanged."""
    return value if isinstance(value, list | tuple) else re.split("[xX×]", str(value))


def split_two_dimensions(value: Any) -> Any:
    """Return `split_dimensions(value)`. Raises `ValueError` unless it has two elements."""
    if len(dimensions := split_dimensions(value)) != 2:
        raise ValueError(f"expected two numbers, as in 512x32, but got {len(dimensions)}")
    return dimensions


def split_names(names: Any) -> Any:
    """Parse comma-separated `names`, and remove empty and repeated ones."""
    names = names.split(",") if isinstance(names, str) else names or ()
    if not isinstance(names, list | tuple):
        return names
    return tuple(dict.fromkeys(filter(None, (str(name).strip() for name in names))))


def validate_min_max_order(pair: tuple[float, float]) -> tuple[float, float]:
    """Return the (minimum, maximum) `pair`. Raises `ValueError` if it is in descending order."""
    if pair[0] > pair[1]:
        raise ValueError(f"the minimum {pair[0]} exceeds the maximum {pair[1]}; swap them")
    return pair


def _parse_size_2d(value: Any) -> Any:
    """Return (height, width) from `HxW`, or from a single integer for a square."""
    return (value, value) if str(value).strip().isdigit() else split_two_dimensions(value)


SideLength = Annotated[int, Field(ge=1, le=4096)]
Size2D = Annotated[tuple[SideLength, SideLength], BeforeValidator(_parse_size_2d)]
MAX_SERIES_LENGTH = 1 << 20
Size = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_SERIES_LENGTH)], ...], BeforeValidator(split_dimensions)
]
Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
