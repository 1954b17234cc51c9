"""A field whose values are decoded from the rows of a store when they are read."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tnf_core.formats.fields.blocks import extract_variable
from tnf_core.formats.fields.source import FieldSource, Region, get_float_dtype
from tnf_core.formats.fields.tiling import list_tile_starts
from tnf_core.store.fields import seams
from tnf_core.store.fields.mosaic import Mosaic

_MAX_CACHED_BYTES = 512 << 20
_MAX_BATCH_BYTES = 4 << 20

type _Index = tuple[int, ...]


class _Tile(NamedTuple):
    stages: list[np.ndarray]
    """The decoded values, followed by the result of `_stitch_tile` for each axis so far."""
    roughness_by_axis: dict[int, np.ndarray]


class StoredField(FieldSource):
    """The stitched tiles of `mosaic`. Values do not depend on the region in which they are read.

    Unlike other sources, it is thread-safe.

    Args:
        mosaic: The description, and the row of each tile.
        tile_shape: The shape of a row's grid.
        decode_rows: Returns the (C, *tile_shape) values of each row, with NaN where masked.
    """

    def __init__(
        self,
        mosaic: Mosaic,
        tile_shape: tuple[int, ...],
        decode_rows: Callable[[Sequence[int]], list[Tensor]],
    ) -> None:
        self.description, self._rows = description, _ = mosaic
        self._tile_shape, self._decode_rows = tile_shape, decode_rows
        self._tile_starts = list(
            map(list_tile_starts, description.grid_shape, tile_shape, strict=True)
        )
        self.chunks = dict(zip(description.grid_dims, tile_shape, strict=True))
        self._channel_count = len(description.list_channels())
        self._dtype = np.result_type(
            *(get_float_dtype(x.dtype) for x in description.variables.values())
        )
        tile_bytes = self._channel_count * int(np.prod(tile_shape)) * self._dtype.itemsize
        self._batch_size = max(_MAX_BATCH_BYTES // tile_bytes, 1)
        self._max_cached_count = _MAX_CACHED_BYTES // (tile_bytes * (len(tile_shape) + 1))
        self._tiles = OrderedDict[_Index, _Tile]()
        self._last_block: tuple[list[slice], np.ndarray] | None = None
        self._lock = threading.Lock()

    def read_region(self, name: str, region: Region) -> np.ndarray:
        description = self.description
        dims = (description.sample_dim or "", *description.grid_dims)
        lengths = (description.step_count, *description.grid_shape)
        slices = [region.get(dim, slice(0, n)) for dim, n in zip(dims, lengths, strict=True)]
        with self._lock:
            # A row holds all variables, which are usually read one after the other.
            if self._last_block is None or self._last_block[0] != slices:
                self._last_block = slices, self._read_block(slices)
            values = extract_variable(description, name, self._last_block[1])
        variable = description.variables[name]
        index = (slice(None) if x in dims else region.get(x, slice(None)) for x in variable.dims)
        return values[*index].astype(get_float_dtype(variable.dtype))

    def _read_block(self, slices: Sequence[slice]) -> np.ndarray:
        """Return the (step, channel, *grid) values at the step and grid `slices`."""
        step_count, *shape = (item.stop - item.start for item in slices)
        block = np.full((step_count, self._channel_count, *shape), np.nan, self._dtype)
        ranges = (
            range(item.start // side, -(-item.stop // side))
            for item, side in zip(slices, (1, *self._tile_shape), strict=True)
        )
        indices = (index for index in product(*ranges) if self._rows[index] >= 0)
        for batch in batched(indices, self._batch_size, strict=False):
            self._load_tiles({other for index in batch for other in self._list_neighborhood(index)})
            for index in batch:
                values, sources, targets = self._stitch_tile(index, len(shape)), [], []
                for item, position, side in zip(
                    slices[1:], index[1:], self._tile_shape, strict=True
                ):
                    origin = position * side
                    start, stop = max(item.start, origin), min(item.stop, origin + side)
                    sources.append(slice(start - origin, stop - origin))
                    targets.append(slice(start - item.start, stop - item.start))
                block[index[0] - slices[0].start][:, *targets] = values[:, *sources]
        return block

    def _list_neighborhood(self, index: _Index) -> Iterator[_Index]:
        """Return `index` and the indices that touch it, also diagonally, in the same step."""
        axes = zip(index[1:], self._rows.shape[1:], strict=True)
        return product(index[:1], *(range(max(i - 1, 0), min(i + 2, n)) for i, n in axes))

    def _load_tiles(self, indices: set[_Index]) -> None:
        """Decode those of `indices` that have a row and are not cached, and evict others."""
        present = sorted(index for index in indices if self._rows[index] >= 0)
        missing = [index for index in present if index not in self._tiles]
        decoded = (
            self._decode_rows([int(self._rows[index]) for index in missing]) if missing else []
        )
        for index, values in zip(missing, decoded, strict=True):
            self._tiles[index] = _Tile([values.cpu().numpy().astype(self._dtype)], {})
        for index in present:
            self._tiles.move_to_end(index)
        while len(self._tiles) > max(self._max_cached_count, len(present)):
            self._tiles.popitem(last=False)

    def _get_overlap(self, index: _Index, axis: int) -> int:
        """Return how many cells of the tile at `index` the previous tile along `axis` covers."""
        return index[axis] * self._tile_shape[axis - 1] - self._tile_starts[axis - 1][index[axis]]

    def _get_roughness(self, index: _Index, axis: int) -> np.ndarray:
        tile = self._tiles[index]
        if axis not in tile.roughness_by_axis:
            tile.roughness_by_axis[axis] = seams.compute_roughness(tile.stages[0], axis)
        return tile.roughness_by_axis[axis]

    def _stitch_tile(self, index: _Index, axis: int) -> np.ndarray:
        """Return the tile at `index` without its overlaps and seams along the axes 1 to `axis`.

        Each axis starts from the result of the one before, so that no corner is corrected twice.
        """
        if axis < len(stages := self._tiles[index].stages):
            return stages[axis]
        values = np.moveaxis(self._stitch_tile(index, axis - 1), axis, -1)
        values = values[..., self._get_overlap(index, axis) :].copy(order="K")
        for direction in (-1, 1):
            other = (*index[:axis], index[axis] + direction, *index[axis + 1 :])
            if other not in self._tiles or self._tile_shape[axis - 1] < seams.MIN_TILE_LENGTH:
                continue
            pair = sorted([index, other])
            before, after = (np.moveaxis(self._stitch_tile(x, axis - 1), axis, -1) for x in pair)
            roughness = (self._get_roughness(index, axis) + self._get_roughness(other, axis)) / 2
            overlap = self._get_overlap(pair[1], axis)
            correction = seams.compute_seam_correction(before, after, overlap, roughness)
            view = values[..., ::-direction][..., : correction.shape[-1]]
            view += direction * correction[..., : view.shape[-1]]
        stages.append(np.moveaxis(values, -1, axis))
        return stages[axis]
