"""Reads NetCDF, HDF5 and Zarr through xarray."""

import math
import posixpath
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from tnf_core.errors import TnfError
from tnf_core.formats.fields.arrays import ZarrArraySource
from tnf_core.formats.fields.description import Description, Variable, convert_attributes
from tnf_core.formats.fields.source import FieldSource, Region, import_extra
from tnf_core.formats.fields.times import is_time_dimension

# Times stay numbers, so that any units and any calendar can be written back unchanged.
_OPEN_OPTIONS = {"decode_times": False, "decode_timedelta": False, "cache": False}
# The CF attributes that name variables which describe another one.
_REFERENCE_ATTRIBUTES = ("bounds", "climatology", "grid_mapping")
# These describe how the values were stored, or limits that decoded values may exceed.
_STORAGE_ATTRIBUTES = ("_ChunkSizes", "valid_range", "valid_min", "valid_max", "actual_range")
_ENCODING_ATTRIBUTES = {"_ARRAY_DIMENSIONS", "_FillValue", "scale_factor", "add_offset"}
# netCDF's value for floats that were never written, in a variable without `_FillValue`.
_DEFAULT_FILL_VALUE = 9.969209968386869e36


class DatasetSource(FieldSource):
    """A lazily loaded `xarray.Dataset` in the format `format_name`, which is the group `group`."""

    def __init__(self, dataset: Any, format_name: str, group: str = "") -> None:
        dataset = _set_referenced_coordinates(dataset)
        self._arrays = {
            posixpath.join(group, name): array.variable
            for name, array in dataset.data_vars.items()
            if array.dtype.kind in "buif" and array.ndim
        }
        # An archive with one file for each step has a scalar time instead of a dimension.
        has_scalar_time = "time" in dataset.coords and not dataset["time"].dims
        has_scalar_time &= not any(is_time_dimension(dim, {}) for dim in dataset.sizes)
        self._added_dims = ("time",) if has_scalar_time else ()
        time_names = ("time", dataset["time"].attrs.get("bounds")) if has_scalar_time else ()
        coords = {}
        for name, coordinate in dataset.coords.variables.items():
            if name in time_names:
                coordinate = coordinate.set_dims(("time", *coordinate.dims))
            elif coordinate.ndim > 2 and is_time_dimension(coordinate.dims[0], {}):
                # WRF repeats its latitudes and longitudes at every step.
                if not coordinate[0].equals(coordinate[-1]):
                    continue
                coordinate = coordinate[0]
            attrs = _convert_variable_attributes(coordinate)
            coords[name] = Variable.from_values(coordinate.dims, coordinate.values, attrs)
        self.description = Description(
            format=format_name,
            sizes={**dataset.sizes, **dict.fromkeys(self._added_dims, 1)},
            variables={name: self._describe_array(array) for name, array in self._arrays.items()},
            coords=coords,
            attrs=convert_attributes(dataset.attrs),
        )
        self.has_dimension_names = not any(dim.startswith("phony_dim") for dim in dataset.sizes)
        self.chunks = {
            dim: length
            for array in sorted(self._arrays.values(), key=lambda array: array.size)
            for dim, length in array.encoding.get("preferred_chunks", {}).items()
        }

    def _describe_array(self, array: Any) -> Variable:
        encoding = array.encoding
        fill_value = encoding.get("_FillValue", encoding.get("missing_value"))
        # The fill value of packed or integer data could be a valid value of the decoded floats.
        has_float_fill = fill_value is not None and encoding.get("dtype") == array.dtype
        return Variable(
            dims=(*self._added_dims, *array.dims),
            dtype=array.dtype.name,
            attrs=_convert_variable_attributes(array),
            fill_value=repr(float(np.ravel(fill_value)[0])) if has_float_fill else None,
        )

    def read_region(self, name: str, region: Region) -> np.ndarray:
        array = self._arrays[name]
        values = array[self.get_slices(name, region)[len(self._added_dims) :]].values
        may_have_default_fill = values.dtype.kind == "f" and values.itemsize >= 4
        may_have_default_fill &= array.encoding.get("_FillValue") is None
        if may_have_default_fill and (is_missing := values == _DEFAULT_FILL_VALUE).any():
            values = np.where(is_missing, np.nan, values)
        return values[None] if self._added_dims else values


def _convert_variable_attributes(variable: Any) -> dict[str, Any]:
    attrs = convert_attributes(variable.attrs)
    return {name: value for name, value in attrs.items() if name not in _STORAGE_ATTRIBUTES}


def open_netcdf(fs: Any, path: str, variables: Sequence[str]) -> FieldSource:
    """Open a NetCDF or HDF5 file. `variables` such as `grid/tos` select a group."""
    if fs.cat_file(path, start=0, end=3) == b"CDF":
        return _open_classic_netcdf(fs, path)
    import_extra("h5netcdf", "netcdf")
    file = fs.open(path, "rb", block_size=4 << 20, cache_type="blockcache")
    return _open_group(file, "netcdf", variables, engine="h5netcdf", phony_dims="access")


def _open_classic_netcdf(fs: Any, path: str) -> FieldSource:
    import_extra("netCDF4", "netcdf")
    local_copy = None
    if not isinstance(fs, LocalFileSystem):  # The netCDF library reads only local files.
        local_copy = tempfile.NamedTemporaryFile(suffix=".nc")  # noqa: SIM115
        fs.get_file(path, local_copy.name)
    dataset = _open_dataset(local_copy.name if local_copy else path, engine="netcdf4")
    # It reads the missing end of a truncated file as zeros.
    data_bytes = sum(
        math.prod(array.encoding["original_shape"]) * array.encoding["dtype"].itemsize
        for array in dataset.variables.values()
    )
    if (size := fs.size(path)) < data_bytes:
        raise EOFError(f"it is truncated: it has {size} bytes, but declares {data_bytes} of data")
    source = DatasetSource(dataset, "netcdf")
    if local_copy:
        weakref.finalize(source, local_copy.close)
    return source


def open_zarr(fs: Any, path: str, variables: Sequence[str]) -> FieldSource:
    """Open a Zarr group or array. `variables` such as `grid/tos` select a subgroup."""
    zarr = import_extra("zarr", "netcdf")
    store = path
    if not isinstance(fs, LocalFileSystem):
        store = zarr.storage.FsspecStore.from_mapper(fs.get_mapper(path), read_only=True)
    if isinstance(node := zarr.open(store, mode="r"), zarr.Array):
        if not _ENCODING_ATTRIBUTES.isdisjoint(node.attrs):
            raise TnfError("it is one variable of a dataset; pass that dataset, with --variables")
        return ZarrArraySource(node)
    # Consolidated metadata is outdated after an append that did not rewrite it.
    try:
        return _open_group(store, "zarr", variables, engine="zarr", consolidated=False)
    except KeyError as error:
        raise TnfError(
            f"xarray cannot open it ({error}); if its arrays have no dimension names, pass the "
            "path of one array instead"
        ) from error


def _open_dataset(file: Any, **options: Any) -> Any:
    xarray = import_extra("xarray", "netcdf")
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return xarray.open_dataset(file, **_OPEN_OPTIONS, **options)


def _open_group(
    file: Any, format_name: str, variables: Sequence[str], **options: Any
) -> FieldSource:
    """Open the group of `variables`; by default the root, or else the only group with a grid."""

    @cache
    def open_dataset(group: str) -> Any:
        dataset = _open_dataset(file, group=group or None, **options)
        parent = group.rpartition("/")[0]
        return _inherit_metadata(dataset, open_dataset(parent)) if group else dataset

    group = posixpath.dirname(variables[0]) if variables else ""
    source = DatasetSource(open_dataset(group), format_name, group)
    if group or _count_dimensions(source) > 1 or (variables and source.description.variables):
        return source
    groups = import_extra("xarray", "netcdf").open_groups(file, **_OPEN_OPTIONS, **options)
    names = [name.strip("/") for name, dataset in groups.items() if dataset.data_vars]
    sources = [DatasetSource(open_dataset(name), format_name, name) for name in names]
    # A group of 1D variables holds axes or parameters.
    sources = [item for item in sources if _count_dimensions(item) > 1] or sources
    if len(sources) > 1:
        names = [name for source in sources for name in source.description.variables]
        raise TnfError(
            f"it has variables in {len(sources)} groups: {', '.join(names[:24])}; select those of "
            f"one group, as in --variables {names[0]}"
        )
    return sources[0] if sources else source


def _count_dimensions(source: FieldSource) -> int:
    return max((len(item.dims) for item in source.description.variables.values()), default=0)


def _inherit_metadata(dataset: Any, parent: Any) -> Any:
    """Return the group `dataset` with the coordinates and attributes of `parent` that it lacks."""
    coords = {
        name: variable
        for name, variable in _set_referenced_coordinates(parent).coords.variables.items()
        if name not in dataset.variables
        and all(dataset.sizes.get(dim, size) == size for dim, size in variable.sizes.items())
    }
    return dataset.assign_coords(coords).assign_attrs(parent.attrs | dataset.attrs)


def _set_referenced_coordinates(dataset: Any) -> Any:
    """Return `dataset` with its bounds and grid mappings as coordinates."""
    referenced_names = {
        word.removesuffix(":")
        for variable in dataset.variables.values()
        for attribute in _REFERENCE_ATTRIBUTES
        for word in str(variable.attrs.get(attribute, "")).split()
    }
    return dataset.set_coords(referenced_names & set(dataset.variables))
