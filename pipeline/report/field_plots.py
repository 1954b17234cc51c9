"""Plots a field next to its original and its error, or its uncertainty, in physical units."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tnf_core.formats.fields.description import Description
from tnf_core.formats.fields.source import Region

_MAX_VARIABLE_COUNT = 3
_MISSING_COLOR = "#d8dce1"
# Names and units come from the user's files, and are not formulas.
_STYLE: Any = {"text.parse_math": False, "font.size": 8}


class _View(NamedTuple):
    """One row of plots."""

    title: str
    units: str
    selection: tuple[Any, ...]
    """Selects a map, a line or an RGB frame from (channel, *grid) values."""
    dims: tuple[str, ...]


def _iter_views(description: Description, region: Region) -> Iterator[_View]:
    """Yield each variable's middle channel. Three axes give orthogonal slices, or two frames."""
    dims = description.grid_dims
    lengths = [region[dim].stop - region[dim].start for dim in dims]
    is_video = description.format == "video"
    cuts: Sequence[tuple[int, int] | None] = [None]
    if len(dims) == 3:
        cuts = [(axis, length // 2) for axis, length in enumerate(lengths)]
        cuts = [(0, 0), (0, lengths[0] - 1)] if is_video else cuts
    variable_count = 1 if len(dims) == 3 else _MAX_VARIABLE_COUNT
    channels = description.list_channels()
    for name, channel_slice in list(description.get_channel_slices().items())[:variable_count]:
        channel = (channel_slice.start + channel_slice.stop) // 2
        units = str(description.variables[name].attrs.get("units", ""))
        for cut in cuts:
            indices = {} if is_video else dict(channels[channel].indices)
            index: list[Any] = [channel_slice if is_video else channel, *[slice(None)] * len(dims)]
            if cut:
                index[1 + cut[0]] = cut[1]
                indices[dims[cut[0]]] = region[dims[cut[0]]].start + cut[1]
            title = ", ".join([name, *(f"{dim}[{value}]" for dim, value in indices.items())])
            yield _View(title, units, tuple(index), tuple(x for x in dims if x not in indices))


def _get_axis_values(description: Description, region: Region, dim: str) -> np.ndarray | None:
    """Return the coordinate `dim` in `region`, if it is numeric and monotonic."""
    if dim in description.coords and description.coords[dim].dims == (dim,):
        values = description.read_coordinate(dim)[region[dim]]
        if values.dtype.kind in "if" and ((steps := np.diff(values)) * steps[:1] > 0).all():
            return values
    return None


def _draw_map(
    axes: Axes, values: np.ndarray, coords: Sequence[np.ndarray], units: str, **options: Any
) -> None:
    axes.set_facecolor(_MISSING_COLOR)
    if values.ndim == 3:
        values = (np.nan_to_num(values) / 255).clip(0, 1).transpose(1, 2, 0)
    mesh = axes.pcolormesh(coords[1], coords[0], values, shading="nearest", **options)
    if values.ndim == 2:
        axes.figure.colorbar(mesh, ax=axes, label=units)


def _get_limits(values: np.ndarray) -> tuple[float, float]:
    return np.nan_to_num([np.fmin.reduce(values, None), np.fmax.reduce(values, None)]).tolist()


def _get_view_coordinates(
    description: Description, region: Region, view: _View
) -> list[np.ndarray]:
    """Return the values along each axis of `view`: its coordinate, or else its indices."""
    return [
        np.arange(region[dim].start, region[dim].stop) if values is None else values
        for dim in view.dims
        for values in [_get_axis_values(description, region, dim)]
    ]


def _draw_panel(
    axes: Axes,
    name: str,
    values: np.ndarray,
    view: _View,
    coords: Sequence[np.ndarray],
    **options: Any,
) -> None:
    """Draw `values` as a line, or as a map with the `pcolormesh` arguments `options`."""
    axes.set(title=f"{name}: {view.title}", xlabel=view.dims[-1])
    if len(coords) == 1:
        axes.plot(coords[0], values, linewidth=0.8)
        axes.set_ylabel(view.units)
    else:
        _draw_map(axes, values, coords, view.units, **options)
        axes.set_ylabel(view.dims[0])


def _create_figure(row_count: int, column_count: int) -> tuple[Figure, Any]:
    figure = Figure((11, 7.8 / column_count * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def _render_png(figure: Figure, description: Description) -> bytes:
    if description.format in ("geotiff", "video", "npy"):  # Their first row is the top one.
        for axes in figure.axes:
            if axes.get_ylabel() in description.grid_dims:
                axes.invert_yaxis()
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


@matplotlib.rc_context(_STYLE)
def plot_comparison(
    description: Description, region: Region, decoded: np.ndarray, original: np.ndarray | None
) -> bytes:
    """Return a PNG of the (channel, *grid) `original`, `decoded` and error values of `region`."""
    views = list(_iter_views(description, region))
    figure, all_axes = _create_figure(len(views), 3)
    for view, row_axes in zip(views, all_axes, strict=True):
        panels = {"Decoded": decoded[view.selection]}
        if original is not None:
            error = panels["Decoded"] - original[view.selection]
            error = error.mean(axis=0) if error.ndim == 3 else error
            panels = {"Original": original[view.selection], **panels, "Error": error}
        coords = _get_view_coordinates(description, region, view)
        low, high = _get_limits(next(iter(panels.values())))
        for axes, (name, values) in zip(row_axes, panels.items(), strict=False):
            options = {"vmin": low, "vmax": high, "cmap": "viridis"}
            if name == "Error":
                limit = _get_limits(np.abs(values))[1]
                options = {"vmin": -limit, "vmax": limit, "cmap": "RdBu_r"}
            _draw_panel(axes, name, values, view, coords, **options)
        for axes in row_axes[len(panels) :]:
            axes.remove()
    return _render_png(figure, description)


@matplotlib.rc_context(_STYLE)
def plot_completion(
    description: Description, mean: np.ndarray, std: np.ndarray, positions: np.ndarray
) -> bytes:
    """Return a PNG of the (channel, *grid) `mean` and `std` of the whole grid of `description`.

    On a grid of two axes, it marks the (station_count, 2) fractional cell indices `positions`.
    """
    region = {dim: slice(0, description.sizes[dim]) for dim in description.grid_dims}
    views = list(_iter_views(description, region))
    figure, all_axes = _create_figure(len(views), 2)
    for view, (mean_axes, std_axes) in zip(views, all_axes, strict=True):
        coords = _get_view_coordinates(description, region, view)
        _draw_panel(mean_axes, "Mean", mean[view.selection], view, coords, cmap="viridis")
        options = {"cmap": "magma", "vmin": 0}
        _draw_panel(std_axes, "Standard deviation", std[view.selection], view, coords, **options)
        if len(region) == 2:
            y, x = (
                np.interp(indices, np.arange(len(values)), values)
                for indices, values in zip(positions.T, coords, strict=True)
            )
            mean_axes.scatter(x, y, s=10, color="white", edgecolors="black", linewidths=0.5)
    return _render_png(figure, description)
