"""Single arrays without dimension names: .npy files, and Zarr arrays outside a group."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tnf_core.formats.fields.blocks import extract_variable, read_to_memory_map
from tnf_core.formats.fields.description import Description, Variable, convert_attributes
from tnf_core.formats.fields.source import FieldSource, Region
from tnf_core.formats.npy import read_array_header

_VARIABLE_NAME = "values"


def _describe_array(format_name: str, shape: Sequence[int], variable: Variable) -> Description:
    sizes = dict(zip(variable.dims, shape, strict=True))
    return Description(format=format_name, sizes=sizes, variables={_VARIABLE_NAME: variable})


def _make_dimension_names(count: int) -> tuple[str, ...]:
    return tuple(f"dim_{index}" for index in range(count))


class NpySource(FieldSource):
    """An .npy file at `path` of the fsspec file system `fs`, read by byte ranges."""

    has_dimension_names = False

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path
        with fs.open(path, "rb", block_size=1 << 16) as file:
            shape, self._is_fortran_order, self._dtype = read_array_header(file)
            self._offset = file.tell()
        if (size := fs.size(path)) < self._offset + math.prod(shape) * self._dtype.itemsize:
            raise EOFError(f"it is truncated: {size} bytes cannot hold an array of shape {shape}")
        variable = Variable(dims=_make_dimension_names(len(shape)), dtype=self._dtype.name)
        self.description = _describe_array("npy", shape, variable)
        if self._is_fortran_order:
            self.chunks = dict(zip(variable.dims[:-1], shape, strict=False))

    def read_region(self, name: str, region: Region) -> np.ndarray:
        order = -1 if self._is_fortran_order else 1
        slices = self.get_slices(name, region)[::order]
        shape = tuple(self.description.sizes.values())[::order]
        # Each request reads a range of one axis, and all of the axes after it. That axis is the
        # first one for which at least a quarter of the bytes are in the region.
        lengths = [item.stop - item.start for item in slices]
        axis = next(
            axis
            for axis in range(len(shape))
            if 4 * math.prod(lengths[axis + 1 :]) >= math.prod(shape[axis + 1 :])
        )
        values = np.empty(lengths, self._dtype.newbyteorder("="))
        run_shape = (lengths[axis], *shape[axis + 1 :])
        for index in np.ndindex(*lengths[:axis]):
            first = [item.start + offset for item, offset in zip(slices, (*index, 0), strict=False)]
            position = np.ravel_multi_index(first + [0] * (len(shape) - axis - 1), shape)
            start = self._offset + int(position) * self._dtype.itemsize
            end = start + math.prod(run_shape) * self._dtype.itemsize
            run = np.frombuffer(self._fs.cat_file(self._path, start=start, end=end), self._dtype)
            values[index] = run.reshape(run_shape)[:, *slices[axis + 1 :]]
        return values.T if self._is_fortran_order else values


class ZarrArraySource(FieldSource):
    """An open `zarr.Array`."""

    def __init__(self, array: Any) -> None:
        self._array = array
        names = getattr(array.metadata, "dimension_names", None) or (None,)
        self.has_dimension_names = None not in names
        dims: Any = names if self.has_dimension_names else _make_dimension_names(array.ndim)
        variable = Variable(
            dims=dims, dtype=array.dtype.name, attrs=convert_attributes(dict(array.attrs))
        )
        self.description = _describe_array("zarr", array.shape, variable)
        self.chunks = dict(zip(dims, array.chunks, strict=True))

    def read_region(self, name: str, region: Region) -> np.ndarray:
        return self._array[self.get_slices(name, region)]


def open_npy(fs: Any, path: str, variables: Sequence[str]) -> FieldSource:
    """Open an .npy file."""
    return NpySource(fs, path)


def write_npy(source: FieldSource, path: str) -> None:
    """Write one variable in its own axis order, or several as (step, channel, *grid)."""
    description, values = source.description, read_to_memory_map(source)
    if len(names := list(description.variables)) == 1:
        values = extract_variable(description, names[0], values)
    np.save(path, values)
