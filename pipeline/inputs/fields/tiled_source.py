"""Divides one field source into samples, and reads them in blocks that follow its chunks."""

import math
import threading
from collections.abc import Sequence
from operator import getitem

import numpy as np

from tnf_core.errors import TnfError
from tnf_core.formats.fields import tiling
from tnf_core.formats.fields.blocks import read_block
from tnf_core.formats.fields.registry import convert_source_errors, open_source
from tnf_core.formats.fields.source import Region, get_float_dtype
from tnf_core.kinds import Field

_MAX_SAMPLE_COUNT = 2_000_000
_MAX_SAMPLE_VALUES = 1 << 25


class TiledSource:
    """The source at `url`, divided into the samples of `signal_type` and into blocks of them.

    A sample's index is its (step, *tile index). Raises as `convert_source_errors` does.
    """

    def __init__(self, url: str, signal_type: Field) -> None:
        self._url, self._lock = url, threading.Lock()
        with convert_source_errors(url):
            self._source = open_source(url, signal_type.variables)
            self.description = description = signal_type.select_layout(self._source)
            self.tile_shape = signal_type.get_tile_shape(description)
            self._dims = (description.sample_dim or "", *description.grid_dims)
            self._shape = (description.step_count, *description.grid_shape)
            self._tile = (1, *self.tile_shape)
            self.tile_counts = tiling.count_tiles(self._shape, self._tile)
            channel_count = len(description.list_channels())
            self.sample_values = channel_count * math.prod(self.tile_shape)
        self._starts = list(map(tiling.list_tile_starts, self._shape, self._tile, strict=True))
        chunks = [self._source.chunks.get(dim, 1) for dim in self._dims]
        block_counts = tiling.compute_block_counts(self._shape, self._tile, chunks, channel_count)
        self.blocks = tiling.split_into_blocks(self.tile_counts, block_counts)
        """The ranges of the sample indices in each block."""

    def validate_size(self) -> None:
        """Raise `TnfError` if the samples are too many to list, or too large to encode."""
        if (sample_count := math.prod(self.tile_counts)) > _MAX_SAMPLE_COUNT:
            raise TnfError(
                f"{self._url} has {sample_count:,} samples of {self.tile_shape}, over the limit of "
                f"{_MAX_SAMPLE_COUNT:,} for one source; pass a larger --tile, or split it by time"
            )
        if self.sample_values > _MAX_SAMPLE_VALUES:
            raise TnfError(
                f"a sample of {self._url} has {self.sample_values:,} values, over the limit of "
                f"{_MAX_SAMPLE_VALUES:,}; pass a smaller --tile, or fewer --variables"
            )

    def get_start(self, index: Sequence[int]) -> tuple[int, ...]:
        """Return the step and the first grid cell of the sample at `index`."""
        return tuple(map(getitem, self._starts, index, strict=True))

    def get_region(self, first: Sequence[int], last: Sequence[int]) -> Region:
        """Return the region from the sample at `first` to that at `last`, inclusive."""
        bounds = self.get_start(first), self.get_start(last), self._tile, self._shape
        return {
            dim: slice(start, min(last_start + side, length))
            for dim, start, last_start, side, length in zip(self._dims, *bounds, strict=True)
        }

    def read_region(self, region: Region) -> np.ndarray:
        """Return the (step, channel, *grid) values of `region`."""
        with self._lock, convert_source_errors(self._url):
            return read_block(self._source, self.description, region)

    def read_block(self, block_index: int) -> np.ndarray:
        """Return the (step, channel, *grid) values of a block, padded with NaN to one tile."""
        ranges = self.blocks[block_index]
        region = self.get_region([item[0] for item in ranges], [item[-1] for item in ranges])
        block = self.read_region(region)
        padding = np.maximum(np.subtract(self.tile_shape, block.shape[2:]), 0)
        if not padding.any():
            return block
        widths = [(0, 0), (0, 0), *((0, width) for width in padding)]
        return np.pad(block.astype(get_float_dtype(block.dtype)), widths, constant_values=np.nan)

    def extract_sample(
        self, block_index: int, block: np.ndarray, index: Sequence[int]
    ) -> np.ndarray:
        """Return the (channel, *tile) sample at `index`, from the values of its block."""
        origin = self.get_start([item[0] for item in self.blocks[block_index]])
        step, *offsets = (a - b for a, b in zip(self.get_start(index), origin, strict=True))
        ends = (offset + side for offset, side in zip(offsets, self.tile_shape, strict=True))
        slices: list[slice] = list(map(slice, offsets, ends, strict=True))
        return block[step][:, *slices]
