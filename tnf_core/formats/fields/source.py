"""The interface that the readers of all field formats implement, and that all writers consume."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType, ModuleType

import numpy as np

from tnf_core.errors import TnfError
from tnf_core.formats.fields.description import Description

type Region = Mapping[str, slice]
"""A range of indices, with a start and a stop, for some dimensions. The others are whole."""


class FieldSource(ABC):
    """Lazy access to the variables of a file, a Zarr group or a DICOM series. Not thread-safe."""

    description: Description
    chunks: Mapping[str, int] = MappingProxyType({})
    """The length of a stored chunk along each dimension; 1 if a dimension is absent."""
    axis_count: int | None = None
    """The number of grid axes, if the format implies it."""
    has_dimension_names: bool = True
    """False if the dimensions are only numbered, so that their meaning is unknown."""

    @abstractmethod
    def read_region(self, name: str, region: Region) -> np.ndarray:
        """Return `region` of the variable `name`, unpacked, with NaN for missing values."""

    def get_slices(self, name: str, region: Region) -> tuple[slice, ...]:
        """Return `region` as an index into the variable `name`."""
        sizes, dims = self.description.sizes, self.description.variables[name].dims
        return tuple(region.get(dim, slice(0, sizes[dim])) for dim in dims)


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency. Raises `TnfError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise TnfError(
            f"an optional dependency is missing ({error}); install it with "
            f"`pip install 'tnf[{extra}]'`"
        ) from error


def get_float_dtype(dtype: np.typing.DTypeLike) -> np.dtype:
    """Return float32, or float64 if float32 cannot represent all values of `dtype`."""
    return np.promote_types(dtype, np.float32)
