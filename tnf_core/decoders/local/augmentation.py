"""Random transforms of training grids, without which a single scene or volume is memorized."""

from collections.abc import Sequence

import torch
from torch import Tensor


def augment_grids(grids: Tensor, cell_shape: Sequence[int]) -> Tensor:
    """Return (B, C, *size) `grids`, shifted by less than `cell_shape`, flipped and transposed.

    The whole batch gets the same transform. A shift is filled by reflection.
    """
    for axis, side in enumerate(cell_shape, 2):
        length = grids.shape[axis]
        indices = (torch.arange(length) + torch.randint(side, ()) - side // 2) % (2 * length)
        indices = indices.minimum(2 * length - 1 - indices)
        indices = indices.flip(0) if torch.rand(()) < 0.5 else indices
        grids = grids[(slice(None),) * axis + (indices.to(grids.device),)]
    is_square = len(cell_shape) > 1 and grids.shape[-1] == grids.shape[-2]
    return grids.mT if is_square and torch.rand(()) < 0.5 else grids
