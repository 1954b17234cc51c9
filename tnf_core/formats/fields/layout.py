"""Selects a source's variables, and assigns each dimension to samples, the grid or channels."""

import re
from collections.abc import Sequence

from tnf_core.errors import TnfError
from tnf_core.formats.fields.description import Description
from tnf_core.formats.fields.source import FieldSource
from tnf_core.formats.fields.times import is_time_dimension

NO_SAMPLE_DIM = "none"

_LEVEL_NAME = re.compile(
    r"z|p|.*(lev|depth|height|altitude|pressure|isobaric|layer|sigma|bottom_top).*", re.IGNORECASE
)
_CHANNEL_NAME = re.compile(r"(band|channel|component|variable|wavelength)s?", re.IGNORECASE)
_MAX_UNNAMED_CHANNEL_COUNT = 16


def select_layout(
    source: FieldSource, variables: Sequence[str], sample_dim: str | None, axis_count: int | None
) -> Description:
    """Return the description of `source` with only `variables`, and with its layout set.

    Args:
        source: The open file.
        variables: The names of the variables, or none to infer them.
        sample_dim: A dimension's name or index, `NO_SAMPLE_DIM`, or None to infer it.
        axis_count: The number of grid axes, or None to infer it.

    Raises:
        TnfError: If an argument does not match `source`, or has several sensible values.
    """
    description = source.description
    names = list(variables) or _infer_variables(description)
    if missing_names := [name for name in names if name not in description.variables]:
        raise TnfError(
            f"it has no variable {missing_names[0]!r}, only {_format_variables(description)}; "
            "check --variables, and pass only files that have them all"
        )
    dims = max((description.variables[name].dims for name in names), key=len)
    candidates = [dim for dim in dims if not _is_channel(source, dims, dim)] or list(dims)
    if sample_dim is None:
        sample_dim = _infer_sample_dim(source, candidates, axis_count or source.axis_count)
    else:
        sample_dim = _find_dimension(dims, sample_dim)
    candidates = [dim for dim in candidates if dim != sample_dim]
    axis_count = axis_count or min(source.axis_count or 0, len(candidates))
    grid_dims = _select_grid_dims(source, candidates, axis_count)
    for name in names:
        variable_dims = description.variables[name].dims
        if absent_dims := {sample_dim, *grid_dims} - {None, *variable_dims}:
            raise TnfError(
                f"the variable {name} has the dimensions {variable_dims}, without "
                f"{absent_dims.pop()}; select --variables that share one grid and time axis"
            )
    selected = {name: description.variables[name] for name in names}
    used_dims = {dim for variable in selected.values() for dim in variable.dims}
    coords = {
        name: coordinate
        for name, coordinate in description.coords.items()
        if set(coordinate.dims) <= used_dims
    }
    for coordinate in list(coords.values()):
        for attribute in ("bounds", "climatology"):
            if (name := str(coordinate.attrs.get(attribute))) in description.coords:
                coords[name] = description.coords[name]
                used_dims.update(coords[name].dims)
    return description.model_copy(
        update={
            "sizes": {dim: size for dim, size in description.sizes.items() if dim in used_dims},
            "variables": selected,
            "coords": coords,
            "sample_dim": sample_dim,
            "grid_dims": grid_dims,
        }
    )


def is_time(description: Description, dim: str) -> bool:
    """Return whether the dimension `dim` of `description` is time."""
    coordinate = description.coords.get(dim)
    return is_time_dimension(dim, coordinate.attrs if coordinate else {})


def _is_level(description: Description, dim: str) -> bool:
    attrs = coordinate.attrs if (coordinate := description.coords.get(dim)) else {}
    return bool(_LEVEL_NAME.fullmatch(dim)) or attrs.get("axis") == "Z" or "positive" in attrs


def _is_channel(source: FieldSource, dims: Sequence[str], dim: str) -> bool:
    """Return whether `dim` is never a grid axis. If unnamed, it must be short and last."""
    if source.has_dimension_names:
        return bool(_CHANNEL_NAME.fullmatch(dim))
    lengths = [source.description.sizes[name] for name in dims[-3:]]
    is_last = dim == dims[-1] and len(dims) > 2
    return is_last and lengths[-1] <= min(_MAX_UNNAMED_CHANNEL_COUNT, min(lengths[:-1]) // 4)


def _format_variables(description: Description) -> str:
    items = list(description.variables.items())[:24]
    return ", ".join(f"{name}({', '.join(item.dims)})" for name, item in items) or "coordinates"


def _infer_variables(description: Description) -> list[str]:
    """Return the variables with the most dimensions, if all others only accompany them."""
    dims_by_name = {name: set(variable.dims) for name, variable in description.variables.items()}
    if not dims_by_name:
        raise TnfError("it has no numeric data variable")
    dims = max(dims_by_name.values(), key=len)
    time_dims = {dim for dim in dims if is_time(description, dim)}
    for other_dims in dims_by_name.values():
        # A land mask, cell areas, or a date for each step.
        is_ancillary = len(other_dims - time_dims) < 2 or not time_dims <= other_dims
        if other_dims != dims and not (is_ancillary and len(other_dims) < len(dims)):
            raise TnfError(
                f"its variables have different dimensions: {_format_variables(description)}; "
                "select some with --variables"
            )
    return [name for name, other_dims in dims_by_name.items() if other_dims == dims]


def _find_dimension(dims: Sequence[str], text: str) -> str | None:
    if text in dims:
        return text
    if text.isdecimal() and int(text) < len(dims):
        return dims[int(text)]
    if text != NO_SAMPLE_DIM:
        raise TnfError(
            f"--sample-dim is {text!r}, but the dimensions are {', '.join(dims)}; pass one of "
            f"those, its index from 0, or {NO_SAMPLE_DIM}"
        )
    return None


def _infer_sample_dim(source: FieldSource, dims: list[str], axis_count: int | None) -> str | None:
    description = source.description
    if len(dims) <= (axis_count or 1):
        return None
    if not source.has_dimension_names:
        return dims[0] if len(dims) > (axis_count or 2) else None
    if not (choices := [dim for dim in dims if is_time(description, dim)]):
        other_dims = [dim for dim in dims if axis_count == 3 or not _is_level(description, dim)]
        choices = other_dims[: -(axis_count or 2)]
    choices = [dim for dim in choices if description.sizes[dim] > 1] or choices[:1]
    if len(choices) > 1:
        raise TnfError(
            f"samples could be taken along {' or '.join(choices)}; select one with --sample-dim, "
            "and the other becomes channels"
        )
    return choices[0] if choices else None


def _select_grid_dims(
    source: FieldSource, dims: list[str], axis_count: int | None
) -> tuple[str, ...]:
    """Return the last `axis_count` of `dims`. Levels and dimensions of length 1 come last."""
    description = source.description
    long_dims = [dim for dim in dims if description.sizes[dim] > 1]
    horizontal_dims = [
        dim for dim in long_dims if not (_is_level(description, dim) or is_time(description, dim))
    ]
    axis_count = axis_count or min(len(horizontal_dims or long_dims), 2) or 1
    for choices in (horizontal_dims, long_dims, dims):
        if len(choices) >= axis_count:
            return tuple(choices[-axis_count:])
    raise TnfError(
        f"a grid of {axis_count} axes was requested, but the dimensions that remain for it are "
        f"({', '.join(dims)}); check --preset, --tile and --sample-dim"
    )
