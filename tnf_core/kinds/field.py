"""The signal type of scientific fields, volumes and video: channels on a grid of 1 to 3 axes."""

import base64
import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
import pydantic
from pydantic import NonNegativeInt

from tnf_core.errors import SampleError, TnfError
from tnf_core.formats.fields.blocks import extract_variable, read_block
from tnf_core.formats.fields.dataset import build_dataset, get_output_name
from tnf_core.formats.fields.description import Channel, Description, unpack_mask
from tnf_core.formats.fields.layout import NO_SAMPLE_DIM, select_layout
from tnf_core.formats.fields.registry import FORMATS, convert_source_errors, open_source
from tnf_core.formats.fields.source import FieldSource, get_float_dtype
from tnf_core.formats.npy import read_array
from tnf_core.io.urls import Location
from tnf_core.kinds.base import Frame, Kind, Reading
from tnf_core.settings import Names, Size

_DEFAULT_TILES = {1: (1024,), 2: (64, 64), 3: (32, 32, 32)}
_DEFAULT_VIDEO_TILE = (8, 64, 64)


def serialize_sample(values: np.ndarray) -> tuple[bytes, str]:
    """Return the arguments of `Field.read` for (C, *size) `values`: their bytes and their dtype.

    Parsing the header of an .npy file would take as long as decompressing a small grid.
    """
    return values.tobytes(), values.dtype.str


class Field(Kind):
    """A time step or a tile of gridded variables. A sample is (C, *size), with NaN where masked.

    `size`, `channels`, `range`, `grid` and `mask` are inferred from the training set.
    """

    extensions = tuple(name for item in FORMATS.values() for name in item.extensions)
    uses_augmentation = True
    default_ratio = 16

    kind: str = "field"
    size: Size = ()
    channels: NonNegativeInt = 0
    variables: Names = ()
    """The variables to tokenize. If empty, those with the most dimensions."""
    sample_dim: Annotated[str, pydantic.Field(coerce_numbers_to_str=True)] | None = None
    """The dimension with one sample at each index: a name, an index, or `none`. Default: time."""
    tile: Annotated[Size, pydantic.Field(max_length=3)] = ()
    """The shape of the tiles, or one length for all axes. If empty, inferred, or the whole grid."""
    axes: Annotated[int, pydantic.Field(ge=1, le=3)] | None = None
    """The number of grid axes. If null, that of `tile`, or else 2; 3 for a volume or a video."""
    grid: Description | None = None
    """The dimensions, coordinates and attributes of the first training file, without its steps."""
    mask: str | None = None
    """On a shared grid, the cells that were always missing: `pack_mask` in Base64."""

    @property
    def has_shared_grid(self) -> bool:
        """Whether every sample covers the same whole grid, so that a cell is one location."""
        return self.grid is not None and not self.tile

    @property
    def needs_statistics(self) -> bool:
        return self.grid is None

    @property
    def supports_flips(self) -> bool:
        return False

    def get_grid(self) -> Description:
        """Return `grid`. Raises `TnfError` if it has not been inferred yet."""
        if self.grid is None:
            raise TnfError("signal.grid is not set; use the signal type of a fitted model")
        return self.grid

    def list_channels(self) -> list[Channel]:
        """Return the variable and the level of each channel."""
        return self.get_grid().list_channels()

    def list_channel_names(self) -> list[str]:
        return [
            ",".join([variable, *(f"{dim}={index}" for dim, index in indices.items())])
            for variable, indices in self.list_channels()
        ]

    def get_static_mask(self) -> np.ndarray:
        """Return a (C, *size) array that is True where every training sample had no value."""
        shape = (self.channels, *self.size)
        return (
            unpack_mask(base64.b64decode(self.mask), shape) if self.mask else np.zeros(shape, bool)
        )

    def get_row_mask(self, content: bytes | None) -> np.ndarray:
        """Return the (C, *size) cells that a row lacks, given its `mask` in the store's index."""
        return (
            unpack_mask(content, (self.channels, *self.size)) if content else self.get_static_mask()
        )

    def get_tile_shape(self, description: Description) -> tuple[int, ...]:
        """Return `size` or, until that is inferred, the tile for the source `description`."""
        if self.grid is not None:
            return self.size
        axis_count = len(description.grid_dims)
        is_clip = description.format == "video" and axis_count == 3
        tile = self.tile or (_DEFAULT_VIDEO_TILE if is_clip else _DEFAULT_TILES[axis_count])
        return tuple(
            map(min, tile * (axis_count // len(tile)), description.grid_shape, strict=True)
        )

    def select_layout(self, source: FieldSource) -> Description:
        """Return the description of the variables of `source` that these settings select.

        Raises `TnfError` if the selection is ambiguous, or does not match `grid`.
        """
        axis_count = len(self.tile) if len(self.tile) > 1 else self.axes
        if (grid := self.grid) is None:
            return select_layout(source, self.variables, self.sample_dim, axis_count)
        # Another file may name its dimensions differently.
        has_sample_dim = grid.sample_dim in source.description.sizes
        sample_dim = grid.sample_dim if has_sample_dim else self.sample_dim
        description = select_layout(source, list(grid.variables), sample_dim, len(grid.grid_dims))
        if set(description.grid_dims) == set(grid.grid_dims):
            description = description.model_copy(update={"grid_dims": grid.grid_dims})
        self._validate_description(description, grid)
        return description

    def _validate_description(self, description: Description, grid: Description) -> None:
        expected_slices = grid.get_channel_slices()
        for name, channels in description.get_channel_slices().items():
            actual, expected = (x.stop - x.start for x in (channels, expected_slices[name]))
            if actual != expected:
                raise TnfError(
                    f"{name} has {actual} channels (levels or bands), but the first training file "
                    f"has {expected}; fit a separate model for this file"
                )
            units, expected_units = (
                x.variables[name].attrs.get("units") for x in (description, grid)
            )
            if units and expected_units and units != expected_units:
                raise TnfError(
                    f"{name} has the units {units!r}, but the first training file has "
                    f"{expected_units!r}; convert it, or fit a separate model for this file"
                )
        if self.has_shared_grid and description.grid_shape != self.size:
            raise TnfError(
                f"its grid has the shape {description.grid_shape}, but the model is for whole "
                f"grids of {self.size}; fit a model with --tile, which accepts any grid"
            )
        if self.has_shared_grid and (coordinate := grid.find_different_coordinate(description)):
            actual_range, expected_range = (
                "{} to {}".format(*x.read_coordinate(coordinate).ravel()[[0, -1]])
                for x in (description, grid)
            )
            raise TnfError(
                f"its coordinate {coordinate} ({actual_range}) differs from that of the model's "
                f"grid ({expected_range}); reorder or regrid the file, or fit a model with "
                "--tile, which accepts any grid"
            )

    def with_grid(self, description: Description) -> Self:
        """Return a copy whose `grid`, and the settings that follow from it, are `description`'s."""
        updates = {
            "grid": description.drop_steps(),
            "variables": tuple(description.variables),
            "sample_dim": self.sample_dim or description.sample_dim or NO_SAMPLE_DIM,
            "channels": len(description.list_channels()),
        }
        return self.model_copy(update=updates)

    def to_dataset(self, values: np.ndarray | Mapping[str, np.ndarray], dim: str = "sample") -> Any:
        """Return decoded signals as an `xarray.Dataset`, with NaN in the static mask.

        Args:
            values: A (C, *size) signal or a (K, C, *size) batch, in the user's units. A mapping
                gives several of one shape, each by the suffix of its variables' names, as in
                `{"": mean, "_std": std}`.
            dim: The name of a batch's first dimension.

        Returns:
            The variables with their attributes. They have coordinates, unless they are tiles.
        """
        grid = self.get_grid()
        arrays = values if isinstance(values, Mapping) else {"": values}
        shape = next(iter(arrays.values())).shape
        batch_dims = (dim,) * (len(shape) - len(self.size) - 1)
        sizes = dict(zip(grid.grid_dims, shape[-len(self.size) :], strict=True))
        is_whole_grid = self.has_shared_grid and tuple(sizes.values()) == self.size
        omitted_dims = {grid.sample_dim, *(() if is_whole_grid else grid.grid_dims)}
        variables = {
            name: item.model_copy(
                update={"dims": batch_dims + tuple(x for x in item.dims if x != grid.sample_dim)}
            )
            for name, item in grid.variables.items()
        }
        coords = {name: x for name, x in grid.coords.items() if omitted_dims.isdisjoint(x.dims)}
        description = grid.model_copy(
            update={
                "variables": variables,
                "coords": coords,
                "geometry": grid.geometry if is_whole_grid else {},
                "sample_dim": dim if batch_dims else None,
            }
        )
        dataset = build_dataset(description, {})
        for suffix, array in arrays.items():
            array = np.where(is_whole_grid and self.get_static_mask(), np.nan, array)
            block = array if batch_dims else array[None]
            extracted = {name: extract_variable(description, name, block) for name in variables}
            names = {name: name + suffix for name in map(get_output_name, variables)}
            dataset.update(build_dataset(description, extracted).rename_vars(names))
        return dataset

    def load_file(self, url: Location) -> tuple[bytes, str]:
        url = os.fspath(url)
        with convert_source_errors(url):
            source = open_source(url, self.variables)
            description = self.select_layout(source)
            if description.step_count == 1 and description.grid_shape == self.size:
                return serialize_sample(read_block(source, description, {})[0])
        raise SampleError(
            f"it has {description.step_count} steps on a grid of {description.grid_shape}, but one "
            f"signal is 1 step of {self.size}; use `tnf tokenize` for such files"
        )

    def read(self, data: bytes, extension: str) -> Reading:
        """Parse a (C, *size) array: a result of `serialize_sample`, or an .npy file."""
        if extension == "npy":
            return Reading(read_array(data))
        if not extension.startswith(("<", ">", "|")):
            raise SampleError(
                f"a field cannot be read from .{extension} bytes; pass its file's path"
            )
        return Reading(np.frombuffer(data, extension).reshape(self.channels, *self.size))

    def preprocess_sample(self, data: bytes, extension: str) -> Reading:
        # Widening float32 values, as the base class does, would double the time of this step.
        values: Any = self.validate_reading(self.read(data, extension)).signal
        dtype = get_float_dtype(values.dtype)
        offset, scale = (np.asarray(x, dtype) for x in self.get_offset_and_scale(values))
        normalized = values - offset
        normalized /= scale
        return Reading(normalized.astype(np.float32, copy=False))

    def write(self, values: np.ndarray, frame: Frame) -> tuple[str, bytes]:
        if self.get_grid().format in ("netcdf", "zarr"):
            return "nc", bytes(self.to_dataset(values).to_netcdf(engine="h5netcdf"))
        return super().write(values, frame)
