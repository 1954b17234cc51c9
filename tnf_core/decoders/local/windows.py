"""Partitions a token grid into overlapping windows, which bound the memory of a large signal."""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

type Region = tuple[slice, ...]
"""One slice for each grid axis. A slice may end past the end of its axis."""


class Window(NamedTuple):
    """A region of a grid, whose results are valid in its core. The cores partition the grid."""

    extent: Region
    """The core and its halo, in grid coordinates."""
    core: Region
    """The core, in grid coordinates."""

    @property
    def local_core(self) -> Region:
        """The core, relative to the start of `extent`."""
        return tuple(
            slice(core.start - extent.start, core.stop - extent.start)
            for core, extent in zip(self.core, self.extent, strict=True)
        )

    def convert_to_pixels(self, cell_size: int) -> Window:
        """Return this window of tokens in units of pixels."""
        return Window._make(
            tuple(slice(span.start * cell_size, span.stop * cell_size) for span in region)
            for region in self
        )


def plan_windows(grid_shape: Sequence[int], halo: Sequence[int], max_tokens: int) -> list[Window]:
    """Return the windows of a grid of `grid_shape` tokens; a single one if the grid fits.

    All have the same shape, so that they reuse allocations and convolution plans.

    Args:
        grid_shape: The number of tokens along each axis.
        halo: For each axis, the number of tokens on each side that affect a token's result.
        max_tokens: The maximum size of a window. It is exceeded only if the cores would otherwise
            be shorter than their two halos, so that most of the computation would be redundant.
    """
    axes, counts = range(len(grid_shape)), [1] * len(grid_shape)

    def get_window_length(axis: int) -> int:
        total_length = grid_shape[axis] + 2 * halo[axis] * (counts[axis] - 1)
        return -(-total_length // counts[axis])

    while math.prod(map(get_window_length, axes)) > max_tokens:
        # Splitting an axis costs least where the core is longest relative to the halo.
        ratios = [grid_shape[axis] / (counts[axis] + 1) / halo[axis] for axis in axes]
        if max(ratios) < 2:
            break
        counts[ratios.index(max(ratios))] += 1

    def list_spans(axis: int) -> list[tuple[slice, slice]]:
        length, window_length, count = grid_shape[axis], get_window_length(axis), counts[axis]
        starts = [(length - window_length) * index // max(count - 1, 1) for index in range(count)]
        core_bounds = [0, *(start + halo[axis] for start in starts[1:]), length]
        return [
            (slice(start, start + window_length), slice(*bounds))
            for start, bounds in zip(starts, pairwise(core_bounds), strict=True)
        ]

    return [Window(*zip(*spans, strict=True)) for spans in product(*map(list_spans, axes))]
