"""Presents a `FieldSource` as an `xarray.Dataset` that reads values only when they are used.

Importing this module requires xarray.
"""

from typing import Any

import numpy as np
from more_itertools import consecutive_groups
from xarray.backends import BackendArray
from xarray.core import indexing

from tnf_core.formats.fields.dataset import build_dataset, decode_dataset_times, get_output_name
from tnf_core.formats.fields.source import FieldSource, get_float_dtype


class _SourceArray(BackendArray):
    def __init__(self, source: FieldSource, name: str) -> None:
        self._source, self._name = source, name
        variable = source.description.variables[name]
        self._dims, self.shape = variable.dims, variable.get_shape(source.description.sizes)
        self.dtype = get_float_dtype(variable.dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_values)

    def _read_values(self, key: tuple[Any, ...]) -> np.ndarray:
        indices = [np.arange(length)[item] for length, item in zip(self.shape, key, strict=True)]
        shape = [len(item) for item in indices if item.ndim]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        return self._read_indices(list(map(np.atleast_1d, indices))).reshape(shape)

    def _read_indices(self, indices: list[np.ndarray]) -> np.ndarray:
        """Read the bounding box of `indices`, but no step that they skip."""
        if (sample_dim := self._source.description.sample_dim) is not None:
            axis = self._dims.index(sample_dim)
            if len(runs := list(map(list, consecutive_groups(indices[axis].tolist())))) > 1:
                parts = ([*indices[:axis], np.array(run), *indices[axis + 1 :]] for run in runs)
                return np.concatenate(list(map(self._read_indices, parts)), axis)
        slices = [slice(int(item.min()), int(item.max()) + 1) for item in indices]
        values = self._source.read_region(self._name, dict(zip(self._dims, slices, strict=True)))
        for axis, item in enumerate(indices):
            if (np.diff(item) != 1).any():
                values = values.take(item - item.min(), axis)
        return values


def open_lazy_dataset(source: FieldSource) -> Any:
    """Return the variables, coordinates and attributes of `source`, with decoded times."""
    description = source.description
    arrays = {
        name: indexing.LazilyIndexedArray(_SourceArray(source, name))
        for name in description.variables
    }
    dataset = decode_dataset_times(build_dataset(description, arrays))
    for name, variable in description.variables.items():
        chunks = {dim: source.chunks[dim] for dim in variable.dims if dim in source.chunks}
        dataset[get_output_name(name)].encoding["preferred_chunks"] = chunks
    return dataset
