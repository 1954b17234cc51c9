"""Multiplication by a matrix whose entries vanish away from its diagonal."""

from functools import lru_cache

import torch
from torch import Tensor

_BLOCK_ROW_COUNT = 24
# Entries below this are dropped. In all, they are smaller than the rounding error of float32.
_MIN_MAGNITUDE = 1e-7


def multiply_banded_matrix(matrix: Tensor, values: Tensor, is_column_major: bool = False) -> Tensor:
    """Return (m, n) `matrix` @ (n, k) or (B, n, k) `values`. `matrix` must be a cached constant.

    In float32 on a CPU, arithmetic dominates the time, so each block of rows skips its zeros.
    If `is_column_major`, the transpose of the result is contiguous.
    """
    multiply = torch.mm if values.ndim == 2 else torch.bmm
    batch_shape = values.shape[:-2]
    is_compute_bound = values.device.type == "cpu" and values.dtype == torch.float32
    if not is_compute_bound or values.requires_grad or torch.compiler.is_compiling():
        matrix = matrix.expand(*batch_shape, -1, -1)
        return multiply(values.mT, matrix.mT).mT if is_column_major else multiply(matrix, values)
    product = values.new_empty(*batch_shape, len(matrix), values.shape[-1])
    if is_column_major:
        product = product.view(product.mT.shape).mT
    for rows, columns, block in _split_into_blocks(matrix):
        block = block.expand(*batch_shape, -1, -1)
        multiply(block, values[..., columns, :], out=product[..., rows, :])
    return product


@lru_cache(maxsize=32)
def _split_into_blocks(matrix: Tensor) -> list[tuple[slice, slice, Tensor]]:
    """Return the rows, the columns and the entries of the blocks that cover `matrix`'s band."""
    blocks = []
    for start in range(0, len(matrix), _BLOCK_ROW_COUNT):
        rows = slice(start, start + _BLOCK_ROW_COUNT)
        indices = (matrix[rows].abs() > _MIN_MAGNITUDE).any(dim=0).nonzero()
        columns = slice(int(indices[0]), int(indices[-1]) + 1)
        blocks.append((rows, columns, matrix[rows, columns].contiguous()))
    return blocks
