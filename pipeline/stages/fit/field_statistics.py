"""Infers the settings of the signal type `field` from a bounded sample of the training set."""

import base64
import logging
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from more_itertools import roundrobin

from pipeline.inputs.fields.tiled_source import TiledSource
from pipeline.inputs.sampling import MAX_SAMPLED_SHARDS, select_evenly_spaced
from pipeline.inputs.shard import Shard
from tnf_core.errors import ShardError, TnfError
from tnf_core.formats.fields.description import Description, pack_mask
from tnf_core.kinds import Field

log = logging.getLogger("tnf")

_MAX_SAMPLED_VALUES = 1 << 27
# A per-cell mean of fewer samples would memorize them.
_MIN_SHARED_GRID_SAMPLES = 8
# The largest grids that are not tiled by default. The first is that of ERA5, 721x1440.
_MAX_SHARED_GRID_CELLS, _MAX_UNSHARED_GRID_CELLS, _MAX_GRID_VALUES = 1 << 20, 1 << 16, 1 << 23


def infer_field_settings(shards: Sequence[Shard], signal_type: Field) -> Field:
    """Return `signal_type` with its grid, tile, size, channels, range and mask set.

    Raises `TnfError` if no shard is readable, or the shards differ in their variables or units.
    """
    if signal_type.size:
        raise TnfError("fields are never resampled, so --size does not apply; pass --tile instead")
    selected_shards = select_evenly_spaced(shards, MAX_SAMPLED_SHARDS)
    first_source = next(_iter_sources(selected_shards, signal_type), None)
    if first_source is None:
        raise TnfError("the input has no usable sample")
    first = first_source[1].description
    size = first_source[1].tile_shape
    with_grid = signal_type.with_grid(first).model_copy(update={"size": size, "tile": size})
    descriptions = [source.description for _, source in _iter_sources(selected_shards, with_grid)]
    size, tile = _select_size(signal_type, descriptions)
    signal_type = with_grid.model_copy(update={"size": size, "tile": tile})
    log.info(
        "variables %s: %s of %s over (%s), with %d channels; sample dimension: %s",
        ", ".join(first.variables),
        "tiles" if tile else "whole grids",
        "x".join(map(str, size)),
        *(", ".join(first.grid_dims), signal_type.channels, first.sample_dim or "none"),
    )
    return _estimate_statistics(selected_shards, signal_type)


def _iter_sources(
    shards: Sequence[Shard], signal_type: Field
) -> Iterator[tuple[Shard, TiledSource]]:
    for shard in shards:
        with suppress(ShardError):  # Training and tokenizing report unreadable shards.
            yield shard, TiledSource(shard.url, signal_type)


def _select_size(
    signal_type: Field, descriptions: Sequence[Description]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return `signal.size` and `signal.tile` for sources with `descriptions`."""
    first = descriptions[0]
    cell_count = math.prod(shape := first.grid_shape)
    has_enough_samples = sum(item.step_count for item in descriptions) >= _MIN_SHARED_GRID_SAMPLES
    is_small = cell_count * len(first.list_channels()) <= _MAX_GRID_VALUES
    if has_enough_samples and is_small and not signal_type.tile:
        if cell_count <= _MAX_SHARED_GRID_CELLS and all(map(first.has_same_grid, descriptions)):
            return shape, ()
        has_one_shape = all(item.grid_shape == shape for item in descriptions)
        if cell_count <= _MAX_UNSHARED_GRID_CELLS and has_one_shape:
            return shape, shape
    size = tuple(map(max, zip(*map(signal_type.get_tile_shape, descriptions), strict=True)))
    return size, signal_type.tile or size


def _iter_blocks(shard: Shard, source: TiledSource) -> Iterator[np.ndarray]:
    """Yield the blocks of `source` within `--limit` in random order, until one is unreadable."""
    source.validate_size()
    remaining_count, step_counts = shard.sample_limit or math.prod(source.tile_counts), []
    for steps, *tile_ranges in source.blocks:
        if remaining_count > 0:
            tile_count = math.prod(map(len, tile_ranges))
            step_counts.append(-(-remaining_count // tile_count))
            remaining_count -= len(steps) * tile_count
    for index in random.Random(0).sample(range(len(step_counts)), len(step_counts)):
        try:
            yield source.read_block(index)[: step_counts[index]]
        except ShardError as error:
            log.warning("%s", error)
            return


def _estimate_statistics(shards: Sequence[Shard], signal_type: Field) -> Field:
    """Return `signal_type` with the `range` and the `mask` of random blocks of `shards`."""
    if signal_type.get_grid().format == "video":
        return signal_type.model_copy(update={"range": signal_type.range or ((0.0, 255.0),) * 3})
    lowest, highest = np.full((2, signal_type.channels), np.nan)
    static_mask, value_count = np.array(signal_type.has_shared_grid), 0
    sources = _iter_sources(random.Random(0).sample(shards, len(shards)), signal_type)
    for block in roundrobin(*(_iter_blocks(*pair) for pair in sources)):
        if static_mask.any():
            static_mask = static_mask & np.isnan(block).all(axis=0)
        if block.dtype.kind == "f":
            block = np.where(np.isinf(block), np.nan, block)
        axes = (0, *range(2, block.ndim))
        lowest = np.fmin(lowest, np.fmin.reduce(block, axes))
        highest = np.fmax(highest, np.fmax.reduce(block, axes))
        # A sparse variable, such as rain, gets more blocks in which to show its range.
        factor = 1 if (highest > lowest).all() else 8
        if (value_count := value_count + block.size) >= factor * _MAX_SAMPLED_VALUES:
            break
    if np.isnan(lowest).all():
        raise TnfError("the input has no usable sample: all values are missing or unreadable")
    ranges = tuple(map(tuple, np.nan_to_num([lowest, highest]).T.tolist()))
    mask = base64.b64encode(pack_mask(static_mask)).decode() if static_mask.any() else None
    return signal_type.model_copy(update={"range": signal_type.range or ranges, "mask": mask})
