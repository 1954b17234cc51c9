"""Builds `xarray.Dataset` objects from a `Description`."""

import posixpath
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tnf_core.formats.fields.description import Description
from tnf_core.formats.fields.source import import_extra


def get_output_name(name: str) -> str:
    """Return the variable `name` without the path of its group."""
    return posixpath.basename(name)


def get_variable_attributes(description: Description, name: str) -> dict[str, Any]:
    """Return the attributes of the variable `name`, with a GeoTIFF's CRS as its grid mapping."""
    grid_mapping = {"grid_mapping": "spatial_ref"} if "crs" in description.geometry else {}
    return description.variables[name].attrs | grid_mapping


def build_dataset(description: Description, arrays: Mapping[str, Any]) -> Any:
    """Return a dataset of `arrays`, by variable name, and the coordinates that have values.

    Times remain numbers, as in the file; see `decode_dataset_times`.
    """
    xarray = import_extra("xarray", "netcdf")
    no_fill = {"_FillValue": None}
    coords = {
        name: xarray.Variable(item.dims, description.read_coordinate(name), item.attrs, no_fill)
        for name, item in description.coords.items()
        if item.data is not None
    }
    geometry = dict(description.geometry)
    if transform := geometry.pop("transform", None):
        coords |= _make_raster_coordinates(description, transform, geometry.pop("crs", None))
    data_vars = {}
    for name, array in arrays.items():
        variable = description.variables[name]
        encoding = {"_FillValue": float(variable.fill_value or "nan")}
        data_vars[get_output_name(name)] = xarray.Variable(
            variable.dims, array, get_variable_attributes(description, name), encoding
        )
    return xarray.Dataset(data_vars, coords, description.attrs | geometry)


def _make_raster_coordinates(
    description: Description, transform: list[float], crs: str | None
) -> dict[str, Any]:
    """Return the pixel centers and the grid mapping of a GeoTIFF, as rioxarray names them."""
    x_step, x_shear, x_origin, y_shear, y_step, y_origin = transform
    gdal_order = (x_origin, x_step, x_shear, y_origin, y_shear, y_step)
    attrs = {"GeoTransform": " ".join(map(repr, gdal_order))} | ({"crs_wkt": crs} if crs else {})
    coords: dict[str, Any] = {"spatial_ref": ((), 0, attrs)}
    if not (x_shear or y_shear):
        for dim, origin, step in (("y", y_origin, y_step), ("x", x_origin, x_step)):
            centers = origin + step * (np.arange(description.sizes[dim]) + 0.5)
            coords[dim] = (dim, centers, {"axis": dim.upper()})
    return coords


def decode_dataset_times(dataset: Any) -> Any:
    """Return `dataset` with dates as `xarray.open_dataset` gives them, if their units are valid."""
    xarray = import_extra("xarray", "netcdf")
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        decoded = xarray.decode_cf(dataset.coords.to_dataset(), decode_timedelta=False)
        return dataset.assign_coords(decoded.variables)
    return dataset
