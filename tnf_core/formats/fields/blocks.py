"""Converts between a source's variables and (step, channel, *grid) arrays."""

import tempfile
from collections.abc import Iterator

import numpy as np

from tnf_core.formats.fields.description import Description
from tnf_core.formats.fields.source import FieldSource, Region, get_float_dtype
from tnf_core.formats.fields.tiling import compute_block_counts, split_into_blocks


def _get_block_dims(description: Description, name: str) -> list[str]:
    step_dims = [description.sample_dim] if description.sample_dim else []
    return [*step_dims, *description.get_channel_dims(name), *description.grid_dims]


def read_block(source: FieldSource, description: Description, region: Region) -> np.ndarray:
    """Return `region` of the variables that `description` selects, as (step, channel, *grid)."""
    arrays = []
    for name, variable in description.variables.items():
        values = source.read_region(name, region)
        values = values.transpose(
            list(map(variable.dims.index, _get_block_dims(description, name)))
        )
        step_count = len(values) if description.sample_dim else 1
        arrays.append(values.reshape(step_count, -1, *values.shape[-len(description.grid_dims) :]))
    return np.concatenate(arrays, axis=1) if len(arrays) > 1 else arrays[0]


def extract_variable(description: Description, name: str, block: np.ndarray) -> np.ndarray:
    """Return the variable `name` of a (step, channel, *grid) `block`, in its own axis order."""
    channel_shape = [description.sizes[dim] for dim in description.get_channel_dims(name)]
    values = block[:, description.get_channel_slices()[name]]
    values = values.reshape(len(block), *channel_shape, *block.shape[2:])
    values = values if description.sample_dim else values[0]
    block_dims = _get_block_dims(description, name)
    return values.transpose(list(map(block_dims.index, description.variables[name].dims)))


def iter_blocks(source: FieldSource) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield each region of a `source` that has a layout, and its values, in bounded memory."""
    description = source.description
    dims = (description.sample_dim or "", *description.grid_dims)
    shape = (description.step_count, *description.grid_shape)
    chunks = [source.chunks.get(dim, 1) for dim in dims]
    counts = compute_block_counts(shape, chunks, chunks, len(description.list_channels()))
    for ranges in split_into_blocks(shape, np.multiply(counts, chunks).tolist()):
        region = {dim: slice(x.start, x.stop) for dim, x in zip(dims, ranges, strict=True)}
        yield region, read_block(source, description, region)


def read_to_memory_map(source: FieldSource) -> np.ndarray:
    """Return all (step, channel, *grid) values of `source`, backed by a temporary file."""
    description = source.description
    shape = (description.step_count, len(description.list_channels()), *description.grid_shape)
    dtypes = (get_float_dtype(variable.dtype) for variable in description.variables.values())
    with tempfile.TemporaryFile() as file:
        values = np.memmap(file, np.result_type(*dtypes), "w+", shape=shape)
    for region, block in iter_blocks(source):
        steps, *grid_slices = region.values()
        values[steps, :, *grid_slices] = block
    return values
