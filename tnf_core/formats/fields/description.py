"""The JSON-serializable metadata of a field: dimensions, variables, coordinates and attributes."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

type Attributes = dict[str, Any]


def pack_mask(mask: np.ndarray) -> bytes:
    """Return the boolean `mask` as zlib-compressed bits, in row-major order."""
    return zlib.compress(np.packbits(mask).tobytes())


def unpack_mask(content: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Invert `pack_mask` for a mask of `shape`."""
    bits = np.frombuffer(zlib.decompress(content), np.uint8)
    return np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)


def convert_attributes(attributes: Mapping[Any, Any]) -> Attributes:
    """Return `attributes` as values that both JSON and NetCDF can hold. Others become text."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        match value:
            case list() | tuple():
                items = list(map(convert_value, value))
                is_flat = {*map(type, items)} in ({int}, {float}, {int, float}, {str})
                return items if is_flat else json.dumps(items)
            case dict():
                return json.dumps(value, default=str)
            case bytes():
                return value.decode(errors="backslashreplace")
            case int() | float() if math.isfinite(value):
                return int(value) if isinstance(value, bool) else value
        return str(value).encode(errors="backslashreplace").decode()

    return {str(name): convert_value(value) for name, value in attributes.items()}


class Variable(BaseModel):
    """A data variable or a coordinate."""

    model_config = ConfigDict(frozen=True)

    dims: tuple[str, ...]
    dtype: str
    """The NumPy type of its values, after any scale and offset are applied."""
    attrs: Attributes = {}
    fill_value: str | None = None
    """The number that marks missing values in the file. It is text, because it may be NaN."""
    data: str | None = None
    """A coordinate's values, in Base64. None if each row of a store has its own part of them."""

    @classmethod
    def from_values(cls, dims: tuple[str, ...], values: np.ndarray, attrs: Attributes) -> Self:
        """Return a coordinate that contains `values`."""
        values = values.astype(str) if values.dtype.kind in "OST" else values
        values = values.astype(values.dtype.newbyteorder("<"), order="C")
        # Grouping the bytes by significance makes smooth coordinates compressible.
        planes = values.reshape(-1, 1).view(np.uint8).T
        data = base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()
        return cls(dims=dims, dtype=values.dtype.str, attrs=attrs, data=data)

    def get_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return its shape, given the length of each dimension."""
        return tuple(sizes[dim] for dim in self.dims)

    def read_values(self, sizes: Mapping[str, int]) -> np.ndarray:
        """Return the values of a coordinate that has `data`."""
        dtype = np.dtype(self.dtype)
        planes = np.frombuffer(zlib.decompress(base64.b64decode(self.data or "")), np.uint8)
        values = planes.reshape(dtype.itemsize, -1).T.copy().view(dtype)
        return values.reshape(self.get_shape(sizes))


class Channel(NamedTuple):
    """One channel of a sample: a variable, at one index of each of its other dimensions."""

    variable: str
    indices: dict[str, int]
    """For example `{"lev": 3}`. Empty if the variable has one channel."""


class Description(BaseModel):
    """Everything about a field except the values of its data variables."""

    model_config = ConfigDict(frozen=True)

    format: str
    """The name of the file format, such as `netcdf`."""
    sizes: dict[str, int]
    """The length of each dimension."""
    variables: dict[str, Variable]
    coords: dict[str, Variable] = {}
    """Coordinates, with their bounds and grid mappings. Times are numbers, as in the file."""
    attrs: Attributes = {}
    geometry: Attributes = {}
    """What positions the grid besides `coords`: a CRS and transform, an affine, a frame rate."""
    sample_dim: str | None = None
    """The dimension that has one sample, or one set of tiles, at each index."""
    grid_dims: tuple[str, ...] = ()
    """The dimensions of a sample's grid. A variable's other dimensions are channels."""

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The length of each of `grid_dims`."""
        return tuple(self.sizes[dim] for dim in self.grid_dims)

    @property
    def step_count(self) -> int:
        """The length of `sample_dim`, or 1 if there is none."""
        return self.sizes[self.sample_dim] if self.sample_dim else 1

    def get_channel_dims(self, name: str) -> tuple[str, ...]:
        """Return the dimensions of the variable `name` that become channels."""
        other_dims = (self.sample_dim, *self.grid_dims)
        return tuple(dim for dim in self.variables[name].dims if dim not in other_dims)

    def get_channel_slices(self) -> dict[str, slice]:
        """Return the channels of a sample that hold each variable."""
        slices, start = {}, 0
        for name in self.variables:
            count = math.prod(self.sizes[dim] for dim in self.get_channel_dims(name))
            slices[name] = slice(start, start := start + count)
        return slices

    def list_channels(self) -> list[Channel]:
        """Return the meaning of each channel of a sample."""
        return [
            Channel(name, dict(zip(dims, indices, strict=True)))
            for name in self.variables
            for dims in [self.get_channel_dims(name)]
            for indices in np.ndindex(*(self.sizes[dim] for dim in dims))
        ]

    def read_coordinate(self, name: str) -> np.ndarray:
        """Return the values of the coordinate `name`."""
        return self.coords[name].read_values(self.sizes)

    def drop_steps(self) -> Self:
        """Return a copy without what varies along `sample_dim`, whose length is then 0."""
        coords = {
            name: coordinate.model_copy(update={"data": None})
            if self.sample_dim in coordinate.dims
            else coordinate
            for name, coordinate in self.coords.items()
        }
        sizes = self.sizes | ({self.sample_dim: 0} if self.sample_dim else {})
        return self.model_copy(update={"coords": coords, "sizes": sizes})

    def find_different_coordinate(self, other: Description) -> str | None:
        """Return the name of a grid or level coordinate that has other values in `other`."""

        def has_same_values(name: str) -> bool:
            values, other_values = self.read_coordinate(name), other.read_coordinate(name)
            if values.shape == other_values.shape and values.dtype.kind == "f":
                # A computed zero, such as the equator's latitude, may be 1e-14 in another file.
                tolerance = 1e-9 * np.nan_to_num(np.abs(values)).max(initial=0)
                return np.allclose(values, other_values, 1e-6, tolerance, equal_nan=True)
            return np.array_equal(values, other_values)

        names = (
            name
            for name, item in self.coords.items()
            if item.dims and self.sample_dim not in item.dims
            if name in other.coords and other.coords[name].dims == item.dims
        )
        return next(filterfalse(has_same_values, names), None)

    def has_same_grid(self, other: Description) -> bool:
        """Return whether `other` has the same grid shape, geometry, coordinates and levels."""
        has_same_geometry = (self.grid_shape, self.geometry) == (other.grid_shape, other.geometry)
        return has_same_geometry and self.find_different_coordinate(other) is None

    def compute_patch(self, reference: Description) -> Attributes:
        """Return the JSON merge patch (RFC 7396) that turns `reference` into this description."""
        return _compute_merge_patch(*(x.model_dump(exclude_none=True) for x in (reference, self)))

    def apply_patch(self, patch: Attributes) -> Description:
        """Invert `compute_patch`, with this description as the reference."""
        return Description(**_apply_merge_patch(self.model_dump(exclude_none=True), patch))


def _compute_merge_patch(old: Attributes, new: Attributes) -> Attributes:
    patch: Attributes = {name: None for name in old if name not in new}
    for name, value in new.items():
        if value != (old_value := old.get(name)):
            is_nested = isinstance(value, dict) and isinstance(old_value, dict)
            patch[name] = _compute_merge_patch(old[name], value) if is_nested else value
    return patch


def _apply_merge_patch(old: Attributes, patch: Attributes) -> Attributes:
    return {
        name: _apply_merge_patch(old.get(name, {}), value)
        if name in patch and isinstance(value, dict)
        else value
        for name, value in (old | patch).items()
        if value is not None
    }
