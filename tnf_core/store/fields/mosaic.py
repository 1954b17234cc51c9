"""Finds the position of each row of a store in its field, and that field's description."""

import json
import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tnf_core.errors import TnfError
from tnf_core.formats.fields.description import Description, Variable
from tnf_core.formats.fields.layout import is_time
from tnf_core.formats.fields.tiling import count_tiles
from tnf_core.formats.fields.times import convert_times, format_times
from tnf_core.kinds import Field

MOSAIC_COLUMNS = ("shard", "key", "step", "position", "coordinates", "description")

_SOURCE_DIM = "source"
_SPLIT_HINT = (
    "decode to a directory, which gets one file for each source, or pass `source` to `to_xarray`"
)


class Mosaic(NamedTuple):
    """A field that consists of rows of a store."""

    description: Description
    rows: np.ndarray
    """The row of each (step, *tile index), or -1 where there is none."""


def build_mosaic(signal_type: Field, index: pa.Table) -> Mosaic:
    """Return the field of the rows of one source. `index` has `MOSAIC_COLUMNS` and `row`."""
    records, patches = (
        index.drop_columns(["shard", "description"]).to_pylist(),
        index["description"],
    )
    encoded = patches.fill_null("{}").dictionary_encode().combine_chunks()
    grid = signal_type.get_grid()
    revisions = [grid.apply_patch(json.loads(patch)) for patch in encoded.dictionary.to_pylist()]
    for record, revision_id in zip(records, encoded.indices.to_pylist(), strict=True):
        record["description"] = revisions[revision_id]
    description = records[-1]["description"]
    # A key's second component names the step, in every revision of the source.
    step_names = [x["key"].split("/")[1] if description.sample_dim else "" for x in records]
    steps_by_name = {name: x["step"] for name, x in zip(step_names, records, strict=True)}
    ordered_names = sorted(steps_by_name, key=steps_by_name.__getitem__)
    if description.sample_dim and not any(
        description.sample_dim in item.dims for item in description.coords.values()
    ):
        # Only its index identifies a step, so one without a row must not shift the later ones.
        ordered_names = list(map(str, range(max(steps_by_name.values()) + 1)))
    steps = list(map({name: i for i, name in enumerate(ordered_names)}.__getitem__, step_names))
    tile = signal_type.size
    rows = np.full((len(ordered_names), *count_tiles(description.grid_shape, tile)), -1)
    tile_indices = -(-np.array([record["position"] for record in records]) // tile)
    rows[steps, *tile_indices.T] = [record["row"] for record in records]
    if dim := description.sample_dim:
        sizes = description.sizes | {dim: len(ordered_names)}
        description = description.model_copy(update={"sizes": sizes})
    coords = description.coords | _assemble_coordinates(description, records, steps)
    return Mosaic(description.model_copy(update={"coords": coords}), rows)


def _assemble_coordinates(
    description: Description, records: Sequence[dict[str, Any]], steps: Sequence[int]
) -> dict[str, Variable]:
    """Return the coordinates of which each row stores its own part."""
    coords = {name: item for name, item in description.coords.items() if item.data is None}
    arrays = {}
    for name, item in coords.items():
        arrays[name] = np.zeros(item.get_shape(description.sizes), item.dtype)
        if arrays[name].dtype.kind == "f":
            arrays[name][...] = np.nan
    dims = (description.sample_dim, *description.grid_dims)
    for step, record in zip(steps, records, strict=True):
        starts = dict(zip(dims, (step, *record["position"]), strict=True))
        for name, values in json.loads(record["coordinates"] or "{}").items():
            if name in coords:
                lengths = zip(coords[name].dims, np.shape(values), strict=True)
                slices = (slice(starts.get(x, 0), starts.get(x, 0) + n) for x, n in lengths)
                # A rewritten source may have changed the units of its times.
                values = _convert_units(np.array(values), name, record["description"], description)
                arrays[name][*slices] = values
    return {
        name: Variable.from_values(item.dims, arrays[name], item.attrs)
        for name, item in coords.items()
    }


def concatenate_mosaics(mosaics: dict[str, Mosaic], signal_hashes: np.ndarray) -> Mosaic:
    """Join the `mosaics` of several sources, by URL, along their sample dimension.

    Steps with a time are sorted by it, and kept once if their rows have equal `signal_hashes`.
    GeoTIFFs have no steps, and are stacked along the new dimension `source`.
    Raises `TnfError` if the sources have other grids, or different values for one time.
    """
    if len(mosaics) > 1 and all(map(_is_single_raster, mosaics.values())):
        mosaics = {url: _add_source_dimension(url, mosaic) for url, mosaic in mosaics.items()}
    (first_url, (first, _)), *others = mosaics.items()
    for url, (description, _) in others:
        is_compatible = first.sample_dim == description.sample_dim and first.has_same_grid(
            description
        )
        if not (first.sample_dim and is_compatible):
            raise TnfError(f"{first_url} and {url} are not steps of one grid; {_SPLIT_HINT}")
    if not (dim := first.sample_dim):
        return mosaics[first_url]
    descriptions = {url: mosaic.description for url, mosaic in mosaics.items()}
    arrays = {
        name: values
        for name, item in first.coords.items()
        if dim in item.dims and (values := _concatenate_coordinate(descriptions, name)) is not None
    }
    rows = np.concatenate([mosaic.rows for mosaic in mosaics.values()])
    order = np.arange(len(rows))
    if dim in arrays and is_time(first, dim):
        urls = np.repeat(list(mosaics), [len(mosaic.rows) for mosaic in mosaics.values()])
        hashes = np.where(rows < 0, 0, signal_hashes[rows])
        order = _sort_steps(arrays[dim], hashes, urls, first.coords[dim])
    coords = {
        name: Variable.from_values(
            item.dims, arrays[name].take(order, item.dims.index(dim)), item.attrs
        )
        if name in arrays
        else item
        for name, item in first.coords.items()
        # A scalar, such as a forecast's start, may be true of only one source.
        if name in arrays
        or (dim not in item.dims and item.dims)
        or (not item.dims and all(x.coords.get(name) == item for x in descriptions.values()))
    }
    updates = {"coords": coords, "sizes": first.sizes | {dim: len(order)}}
    return Mosaic(first.model_copy(update=updates), rows[order])


def _is_single_raster(mosaic: Mosaic) -> bool:
    return mosaic.description.format == "geotiff" and not mosaic.description.sample_dim


def _add_source_dimension(url: str, mosaic: Mosaic) -> Mosaic:
    """Return `mosaic` as one step of a dimension whose coordinate is the file name of `url`."""
    description, dims = mosaic.description, (_SOURCE_DIM,)
    coordinate = Variable.from_values(dims, np.array([posixpath.basename(url)]), {})
    updates = {
        "sample_dim": _SOURCE_DIM,
        "sizes": description.sizes | {_SOURCE_DIM: 1},
        "coords": description.coords | {_SOURCE_DIM: coordinate},
        "variables": {
            name: item.model_copy(update={"dims": dims + item.dims})
            for name, item in description.variables.items()
        },
    }
    return Mosaic(description.model_copy(update=updates), mosaic.rows)


def _convert_units(
    values: np.ndarray, name: str, description: Description, target: Description
) -> np.ndarray:
    """Apply `convert_times` to the coordinate `name`. Bounds have the units of their coordinate."""

    def get_attributes(description: Description) -> dict[str, Any]:
        parents = (x for x in description.coords.values() if x.attrs.get("bounds") == name)
        return next(parents, description.coords[name]).attrs

    return convert_times(values, get_attributes(description), get_attributes(target))


def _concatenate_coordinate(descriptions: dict[str, Description], name: str) -> np.ndarray | None:
    """Return the coordinate `name` in the first source's units, or None if a source lacks it."""
    first, arrays = next(iter(descriptions.values())), []
    for url, description in descriptions.items():
        if name not in description.coords:
            return None
        values = description.read_coordinate(name)
        try:
            arrays.append(_convert_units(values, name, description, first))
        except ValueError as error:
            raise TnfError(f"{url}: {name}: {error}; {_SPLIT_HINT}") from error
    return np.concatenate(arrays, first.coords[name].dims.index(first.sample_dim or ""))


def _sort_steps(
    times: np.ndarray, hashes: np.ndarray, urls: np.ndarray, coordinate: Variable
) -> np.ndarray:
    """Return the indices of the steps in order of time, without those that two sources share."""
    is_one_source = urls[0] == urls[-1]
    # A source's own order is kept if it descends, or repeats a time.
    if is_one_source and (len(np.unique(times)) < len(times) or (times[1:] < times[:-1]).all()):
        return np.arange(len(times))
    order = np.argsort(times, stable=True)
    is_repeated = np.r_[False, times[order[1:]] == times[order[:-1]]]
    for position in np.flatnonzero(is_repeated):
        previous, current = order[position - 1 : position + 1]
        if not np.array_equal(hashes[previous], hashes[current]):
            (time,) = format_times(times[[current]], coordinate.attrs)
            raise TnfError(
                f"{urls[previous]} and {urls[current]} have different values at the time {time}; "
                f"{_SPLIT_HINT}"
            )
    return order[~is_repeated]
