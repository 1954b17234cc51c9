"""Reads and writes GeoTIFF through rasterio. Each band is a variable."""

import json
import re
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import batched, product
from typing import Any

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from tnf_core.errors import TnfError
from tnf_core.formats.fields.blocks import iter_blocks
from tnf_core.formats.fields.description import (
    Attributes,
    Description,
    Variable,
    convert_attributes,
)
from tnf_core.formats.fields.source import FieldSource, Region, get_float_dtype, import_extra
from tnf_core.formats.fields.times import format_times

# GDAL copies a NetCDF's packing attributes to tags. They do not describe the decoded values.
_OMITTED_TAG = re.compile("STATISTICS_|_FillValue|missing_value|scale_factor|add_offset|valid_")
_MAX_BAND_COUNT = 65535
# The largest distance of a coordinate from an evenly spaced one, in cells.
_MAX_SPACING_ERROR = 0.05


def _open_raster(path: str, *arguments: Any, **options: Any) -> Any:
    rasterio = import_extra("rasterio", "geotiff")
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        return rasterio.open(path, *arguments, driver="GTiff", **options)


def _make_window(slices: Sequence[slice]) -> Any:
    return import_extra("rasterio.windows", "geotiff").Window.from_slices(*slices)


class GeoTiffSource(FieldSource):
    """A TIFF at `path` of the fsspec file system `fs`. An alpha band is a mask, not a variable.

    The bands named `variables` (none: all) are read together, since they may share each chunk.
    """

    axis_count = 2

    def __init__(self, fs: Any, path: str, variables: Sequence[str]) -> None:
        # The file is opened for each read: rasterio crashes if the garbage collector closes a file
        # that has an opener.
        opener = None if isinstance(fs, LocalFileSystem) else fs
        self._open_file, self._variables = partial(_open_raster, path, opener=opener), variables
        self._unread_bands: dict[tuple[str, tuple[slice, ...]], np.ndarray] = {}
        with self._open_file() as raster:
            if page_count := len(raster.subdatasets):
                raise TnfError(
                    f"it has {page_count} pages, but a GeoTIFF has one; save it as .npy or NIfTI"
                )
            bands = [i for i in raster.indexes if raster.colorinterp[i - 1].name != "alpha"]
            names = [raster.descriptions[band - 1] or "" for band in bands]
            if len(set(names)) < len(names) or not all(re.fullmatch(r"\w+", x) for x in names):
                names = [f"band_{band}" for band in bands]
            self._bands = dict(zip(names, bands, strict=True))
            self.description = Description(
                format="geotiff",
                sizes={"y": raster.height, "x": raster.width},
                variables={name: _describe_band(raster, i - 1) for name, i in self._bands.items()},
                attrs=convert_attributes(raster.tags()),
                geometry=_describe_geometry(raster),
            )
            self.chunks = dict(zip(("y", "x"), raster.block_shapes[0], strict=True))

    def read_region(self, name: str, region: Region) -> np.ndarray:
        slices = self.get_slices(name, region)
        if (name, slices) not in self._unread_bands:
            names, self._unread_bands = {name, *(self._variables or self._bands)}, {}
            with self._open_file() as raster:
                bands = [self._bands[other] for other in names]
                arrays = raster.read(bands, window=_make_window(slices), masked=True)
                for other, band, array in zip(names, bands, arrays, strict=True):
                    values = array.astype(get_float_dtype(array.dtype)).filled(np.nan)
                    scale, offset = raster.scales[band - 1], raster.offsets[band - 1]
                    self._unread_bands[other, slices] = values * scale + offset
        return self._unread_bands.pop((name, slices))


def _describe_geometry(raster: Any) -> Attributes:
    points, point_crs = raster.gcps
    geometry = {
        "transform": None if raster.transform.is_identity else [*raster.transform[:6]],
        "crs": raster.crs and raster.crs.to_wkt(),
        "gcps": [value for x in points for value in (x.row, x.col, x.x, x.y, x.z)],
        "gcp_crs": point_crs and point_crs.to_wkt(),
        "rpcs": raster.rpcs and json.dumps(raster.rpcs.to_gdal()),
    }
    return {name: value for name, value in geometry.items() if value}


def _get_georeferencing_options(geometry: Attributes) -> dict[str, Any]:
    """Return the arguments of `rasterio.open` that invert `_describe_geometry`."""
    rasterio = import_extra("rasterio", "geotiff")
    points = batched(geometry.get("gcps", ()), 5, strict=True)
    return {
        "transform": rasterio.Affine(*geometry["transform"]) if "transform" in geometry else None,
        "crs": geometry.get("crs") or geometry.get("gcp_crs"),
        "gcps": [rasterio.control.GroundControlPoint(*point) for point in points],
        "rpcs": json.loads(geometry.get("rpcs", "null")),
    }


def _describe_band(raster: Any, index: int) -> Variable:
    if "complex" in (dtype := raster.dtypes[index]):
        raise TnfError("its values are complex; save the amplitude and the phase as bands")
    tags = raster.tags(index + 1)
    attrs = {
        "long_name": raster.descriptions[index],
        "units": raster.units[index],
        "color_interpretation": raster.colorinterp[index].name,
        **{name: value for name, value in tags.items() if not _OMITTED_TAG.match(name)},
    }
    if attrs["color_interpretation"] == "palette":
        raise TnfError("its values are indices into a color table; expand them to RGB bands")
    is_scaled = (raster.scales[index], raster.offsets[index]) != (1, 0)
    nodata = raster.nodatavals[index]
    # The nodata value of packed integers could be a valid value of the decoded floats.
    nodata = np.nan if is_scaled and nodata is not None else nodata
    return Variable(
        dims=("y", "x"),
        dtype=get_float_dtype(dtype).name if is_scaled else dtype,
        attrs=convert_attributes({name: value for name, value in attrs.items() if value}),
        fill_value=None if nodata is None else repr(nodata),
    )


def write_geotiff(source: FieldSource, path: str) -> None:
    """Write one band for each step and channel. A GeoTIFF's bands get back their type and nodata.

    Raises `TnfError` if the grid has other than 2 axes, or unevenly spaced coordinates.
    """
    description = source.description
    variables = [description.variables[item.variable] for item in description.list_channels()]
    band_count = description.step_count * len(variables)
    if len(description.grid_dims) != 2 or band_count > _MAX_BAND_COUNT:
        raise TnfError(
            f"a GeoTIFF has 2 axes and up to {_MAX_BAND_COUNT} bands, but this field has "
            f"{len(description.grid_dims)} axes and {band_count} bands; decode to .nc or .zarr"
        )
    dtype = np.result_type(*(variable.dtype for variable in variables))
    nodata = float(variables[0].fill_value) if variables[0].fill_value else None
    if description.format != "geotiff":
        dtype, nodata = get_float_dtype(dtype), np.nan
    geometry = description.geometry or _infer_geometry(description)
    height, width = description.grid_shape
    options: dict[str, Any] = {
        "height": height,
        "width": width,
        "count": band_count,
        "nodata": nodata,
    }
    options |= {"tiled": True, "compress": "deflate", "bigtiff": "if_safer", "interleave": "band"}
    options |= {"photometric": "minisblack", **_get_georeferencing_options(geometry)}
    with _open_raster(path, "w", dtype=dtype, **options) as raster:
        raster.update_tags(**description.attrs)
        _write_band_metadata(raster, description)
        mask_blocks = []
        for region, block in iter_blocks(source):
            steps, *grid_slices = region.values()
            window = _make_window(grid_slices)
            bands = range(steps.start * len(variables) + 1, steps.stop * len(variables) + 1)
            block = block.reshape(len(bands), *block.shape[2:])
            raster.write(_convert_values(block, dtype, nodata), list(bands), window=window)
            if nodata is None and dtype.kind != "f":
                mask_blocks.append((window, np.isnan(block).any(axis=0)))
        if any(mask.any() for _, mask in mask_blocks):
            for window, mask in mask_blocks:
                raster.write_mask(~mask, window=window)


def _write_band_metadata(raster: Any, description: Description) -> None:
    """Write each band's attributes, with its time and its level as further tags."""
    colors = import_extra("rasterio.enums", "geotiff").ColorInterp
    labels = {
        dim: format_times(description.read_coordinate(dim), coordinate.attrs)
        for dim, coordinate in description.coords.items()
        if coordinate.dims == (dim,) and dim not in description.grid_dims
    }
    interpretations = []
    bands = product(range(description.step_count), description.list_channels())
    for band, (step, (name, indices)) in enumerate(bands, 1):
        indices = indices | {description.sample_dim or "": step}
        attrs = description.variables[name].attrs | {
            dim: labels[dim][index] for dim, index in indices.items() if dim in labels
        }
        default_text = "" if description.format == "geotiff" else name
        raster.set_band_description(band, str(attrs.pop("long_name", default_text)))
        raster.set_band_unit(band, str(attrs.pop("units", "")))
        interpretations.append(colors[attrs.pop("color_interpretation", "undefined")])
        raster.update_tags(band, **attrs)
    raster.colorinterp = interpretations


def _convert_values(values: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    """Return `values` as `dtype`, with `nodata` exactly where they are NaN."""
    is_missing = np.isnan(values)
    if dtype.kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        rounded = values.round().clip(low + (nodata == low), high - (nodata == high))
        if nodata is not None:
            rounded = np.where(rounded == nodata, nodata + np.copysign(1, values - nodata), rounded)
        values = rounded
    elif nodata is None:
        nodata = np.nan
    return np.where(is_missing, nodata or 0, values).astype(dtype)


def _infer_geometry(description: Description) -> dict[str, Any]:
    """Return the transform and the CRS of a grid with CF coordinates."""
    if not all(dim in description.coords for dim in description.grid_dims):
        return {}
    origins, steps = [], []
    for dim in description.grid_dims:
        values = description.read_coordinate(dim).astype(float)
        even_values, step = np.linspace(values[0], values[-1], len(values), retstep=True)
        if not np.abs(values - even_values).max() <= _MAX_SPACING_ERROR * abs(step):
            raise TnfError(f"a GeoTIFF cannot hold the uneven coordinate {dim}; decode to .nc")
        origins.append(values[0] - step / 2)
        steps.append(step)
    row_units, column_units = (
        str(description.coords[dim].attrs.get("units", "")).lower() for dim in description.grid_dims
    )
    transform = [steps[1], 0, origins[1], 0, steps[0], origins[0]]
    if row_units.endswith("east") or description.grid_dims == ("x", "y"):
        transform = transform[3:] + transform[:3]
    crs_texts = (coordinate.attrs.get("crs_wkt") for coordinate in description.coords.values())
    is_geographic = row_units.endswith("east") or column_units.endswith("east")
    crs = next(filter(None, crs_texts), "EPSG:4326" if is_geographic else None)
    return {"transform": transform, "crs": crs}
