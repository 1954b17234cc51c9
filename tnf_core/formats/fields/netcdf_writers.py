"""Writes NetCDF and Zarr. xarray writes the coordinates, and the values follow block by block."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tnf_core.formats.fields.blocks import extract_variable, iter_blocks
from tnf_core.formats.fields.dataset import build_dataset, get_output_name, get_variable_attributes
from tnf_core.formats.fields.description import Description
from tnf_core.formats.fields.source import FieldSource, get_float_dtype, import_extra


def _build_coordinates(description: Description) -> tuple[Any, dict[str, dict[str, Any]]]:
    """Return a dataset without the data variables, and each data variable's CF attributes."""
    dataset = build_dataset(description, {})
    attrs_by_name = {}
    for name, variable in description.variables.items():
        attrs = get_variable_attributes(description, name)
        auxiliary_names = [
            coordinate_name
            for coordinate_name, coordinate in dataset.coords.items()
            if set(coordinate.dims) <= set(variable.dims)
            and coordinate_name not in (*variable.dims, attrs.get("grid_mapping"))
        ]
        coordinates = {"coordinates": " ".join(auxiliary_names)} if auxiliary_names else {}
        attrs_by_name[name] = attrs | coordinates
    return dataset.reset_coords(), attrs_by_name


def _iter_variable_blocks(source: FieldSource) -> Iterator[tuple[str, tuple[slice, ...], Any]]:
    for region, block in iter_blocks(source):
        for name in source.description.variables:
            values = extract_variable(source.description, name, block)
            yield name, source.get_slices(name, region), values


def _get_chunk_shape(source: FieldSource, name: str) -> list[int]:
    dims, sizes = source.description.variables[name].dims, source.description.sizes
    return [min(source.chunks.get(dim, 1), sizes[dim]) for dim in dims]


def write_netcdf(source: FieldSource, path: str) -> None:
    """Write a NetCDF-4 file, whose missing values have each variable's original fill value."""
    netcdf, description = import_extra("netCDF4", "netcdf"), source.description
    coordinates, attrs_by_name = _build_coordinates(description)
    coordinates.to_netcdf(path, engine="netcdf4")
    with netcdf.Dataset(path, "a") as file:
        for dim in description.sizes.keys() - file.dimensions.keys():
            file.createDimension(dim, description.sizes[dim])
        arrays = {}
        for name, variable in description.variables.items():
            arrays[name] = file.createVariable(
                get_output_name(name),
                get_float_dtype(variable.dtype),
                variable.dims,
                compression="zlib",
                complevel=1,
                chunksizes=_get_chunk_shape(source, name),
                fill_value=float(variable.fill_value or "nan"),
            )
            arrays[name].setncatts(attrs_by_name[name])
        for name, slices, values in _iter_variable_blocks(source):
            arrays[name][slices] = np.ma.masked_invalid(values)


def write_zarr(source: FieldSource, path: str) -> None:
    """Write a Zarr 3 group that xarray opens, with NaN for missing values."""
    zarr, description = import_extra("zarr", "netcdf"), source.description
    coordinates, attrs_by_name = _build_coordinates(description)
    # zarr warns that consolidated metadata and text coordinates are extensions of its format.
    with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
        coordinates.to_zarr(path, consolidated=False)
        group = zarr.open_group(path, mode="r+")
        arrays = {
            name: group.create_array(
                get_output_name(name),
                shape=variable.get_shape(description.sizes),
                dtype=get_float_dtype(variable.dtype),
                chunks=_get_chunk_shape(source, name),
                fill_value=np.nan,
                dimension_names=variable.dims,
                attributes=attrs_by_name[name],
            )
            for name, variable in description.variables.items()
        }
        for name, slices, values in _iter_variable_blocks(source):
            arrays[name][slices] = values
        zarr.consolidate_metadata(path)
