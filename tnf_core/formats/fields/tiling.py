"""Divides a grid into tiles, and a source into blocks of tiles that follow its chunks."""

import math
from collections.abc import Sequence
from itertools import product

type Shape = tuple[int, ...]

# A smaller block costs more in requests and library calls than in bytes.
_MIN_BLOCK_VALUES = 1 << 20
_MAX_BLOCK_VALUES = 1 << 25
_MAX_MERGED_TILE_COUNT = 512


def count_tiles(shape: Sequence[int], tile: Sequence[int]) -> Shape:
    """Return the number of tiles along each axis of a grid of `shape`."""
    return tuple(-(-length // side) for length, side in zip(shape, tile, strict=True))


def list_tile_starts(length: int, side: int) -> list[int]:
    """Return the first cell of each tile of length `side`, along an axis of `length`.

    The last tile is moved back to end at the grid's edge, so that it needs no padding.
    """
    return [*range(0, length - side, side), max(length - side, 0)]


def compute_block_counts(
    shape: Sequence[int], tile: Sequence[int], chunks: Sequence[int], channel_count: int
) -> Shape:
    """Return the number of tiles along each axis of a block, the unit of reading.

    A block covers whole `chunks`, unless it would then be too large for memory.
    """
    limits = count_tiles(shape, tile)
    counts = list(map(min, count_tiles(chunks, tile), limits, strict=True))
    tile_values = channel_count * math.prod(tile)
    max_merged_count = min(_MIN_BLOCK_VALUES // tile_values, _MAX_MERGED_TILE_COUNT)
    for axis in reversed(range(len(counts))):
        factor = max(max_merged_count // math.prod(counts), 1)
        counts[axis] = min(counts[axis] * factor, limits[axis])
    for axis in range(len(counts)):
        while counts[axis] > 1 and math.prod(counts) * tile_values > _MAX_BLOCK_VALUES:
            counts[axis] = -(-counts[axis] // 2)
    return tuple(counts)


def split_into_blocks(shape: Sequence[int], block_shape: Sequence[int]) -> list[tuple[range, ...]]:
    """Return the index ranges of each block of an array of `shape`, in row-major order."""
    return list(
        product(
            *(
                [range(start, min(start + side, length)) for start in range(0, length, side)]
                for length, side in zip(shape, block_shape, strict=True)
            )
        )
    )
