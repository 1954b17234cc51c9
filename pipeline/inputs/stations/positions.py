"""Converts the coordinate columns of a table to positions on a grid.

A position is a fractional cell index: the grid spans -0.5 to `length` - 0.5 along each axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.inputs.csv.header import AmbiguousTableError
from pipeline.inputs.csv.named_columns import NamedColumns

_LONGITUDE_NAMES, _LATITUDE_NAMES = ("longitude", "lon", "long", "lng"), ("latitude", "lat")
_MAX_DISTANCE_ELEMENTS = 1 << 22


def _list_aliases(coordinate: Any) -> tuple[str, ...]:
    """Return the usual column names of a longitude or a latitude, or none for other coordinates."""
    names = {str(coordinate.name).lower(), coordinate.attrs.get("standard_name")}
    units = str(coordinate.attrs.get("units", "")).lower()
    for aliases, direction in ((_LONGITUDE_NAMES, "e"), (_LATITUDE_NAMES, "n")):
        if names & set(aliases) or units.startswith(
            (f"degrees_{direction}", f"degree_{direction}")
        ):
            return aliases
    return ()


def find_coordinate_column(table: NamedColumns, coordinate: Any) -> str | None:
    """Return the name of the column for the `xarray.DataArray` `coordinate`, or None."""
    return table.find_column([coordinate.name, *_list_aliases(coordinate)])


def locate_rows(table: NamedColumns, dataset: Any, dims: Sequence[str]) -> np.ndarray:
    """Return the (row_count, len(dims)) positions of the rows of `table` on the grid of `dataset`.

    A position is NaN if a coordinate is missing. Raises `AmbiguousTableError` if a column is.
    """
    # A dimension without a coordinate gives its indices.
    names = dict.fromkeys([*dims, *(name for name, x in dataset.coords.items() if x.dims)])
    candidates = [dataset[name] for name in names if set(dataset[name].dims) <= set(dims)]
    matches = [
        (coordinate, table.parse_numbers(column))
        for coordinate in candidates
        if coordinate.dtype.kind in "fiu" and (column := find_coordinate_column(table, coordinate))
    ]
    positions: dict[str, np.ndarray] = {}
    for coordinate, values in matches:
        if coordinate.ndim == 1 and coordinate.dims[0] not in positions:
            positions[coordinate.dims[0]] = _locate_on_axis(coordinate, values)
    missing_dims = [dim for dim in dims if dim not in positions]
    surfaces = [(x, values) for x, values in matches if set(x.dims) == set(missing_dims)]
    if len(missing_dims) == len(surfaces) == 2:
        surfaces = [(x.transpose(*missing_dims), values) for x, values in surfaces]
        positions |= zip(missing_dims, _locate_on_surface(surfaces).T, strict=True)
    elif missing_dims:
        raise AmbiguousTableError(
            f" has no column for the grid axis {missing_dims[0]}; its columns are "
            f"{', '.join(table.names)}, and the grid's coordinates are "
            f"{', '.join(str(x.name) for x in candidates)}"
        )
    return np.stack([positions[dim] for dim in dims], axis=1)


def _locate_on_axis(coordinate: Any, values: np.ndarray) -> np.ndarray:
    """Return the positions of `values` along a monotonic 1D `coordinate`; infinite if outside."""
    centers = coordinate.values.astype(np.float64)
    if is_longitude := _list_aliases(coordinate) == _LONGITUDE_NAMES:
        centers = np.unwrap(centers, period=360)
    order = centers.argsort()
    centers = centers[order]
    first_step, last_step = np.diff(centers)[[0, -1]] if len(centers) > 1 else (1, 1)
    low, high = centers[0] - first_step / 2, centers[-1] + last_step / 2
    direction = 1 if order[0] <= order[-1] else -1
    return np.interp(
        (values - low) % 360 + low if is_longitude else values,
        [low, *centers, high],
        [order[0] - direction / 2, *order, order[-1] + direction / 2],
        left=np.inf,
        right=np.inf,
    )


def _locate_on_surface(surfaces: Sequence[tuple[Any, np.ndarray]]) -> np.ndarray:
    """Return (row_count, 2) positions, given two 2D coordinates, each with its column's values."""
    grids = np.stack([x.values for x, _ in surfaces], axis=-1).astype(np.float64)
    points = np.stack([values for _, values in surfaces], axis=-1)
    is_longitude = np.array([_list_aliases(x) == _LONGITUDE_NAMES for x, _ in surfaces])

    def subtract_points(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.where(is_longitude, (left - right + 180) % 360 - 180, left - right)

    shape, centers = np.array(grids.shape[:2]), grids.reshape(-1, 2)
    block_count = -(-len(points) * len(centers) // _MAX_DISTANCE_ELEMENTS)
    nearest = [
        np.nan_to_num(
            np.square(subtract_points(block[:, None], centers)).sum(2), nan=np.inf
        ).argmin(1)
        for block in np.array_split(points, block_count)
    ]
    cells = np.stack(np.unravel_index(np.concatenate(nearest), grids.shape[:2]), axis=1)
    # One Newton step from the nearest cell gives the fractional part.
    derivatives = []
    for step in np.eye(2, dtype=int):
        before, after = (cells - step).clip(0), (cells + step).clip(max=shape - 1)
        distances = (after - before).sum(axis=1, keepdims=True).clip(1)
        derivatives.append(subtract_points(grids[*after.T], grids[*before.T]) / distances)
    inverses = np.linalg.pinv(np.nan_to_num(np.stack(derivatives, axis=2)))
    offsets = (inverses @ subtract_points(points, grids[*cells.T])[..., None])[..., 0]
    positions: np.ndarray = cells + offsets
    return positions
