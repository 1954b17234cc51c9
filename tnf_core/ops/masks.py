"""Operations on masked grids: (B, C, *size) float tensors with NaN for missing values.

They use float arithmetic only. On a CPU, boolean masks, `where`, pooling and `interpolate` are 5 to
20 times slower, which would double the time of encoding.
"""

import torch
from torch import Tensor


def mark_dense(grids: Tensor) -> None:
    """Record that `grids`, which must not change afterwards, has no NaN."""
    vars(grids)["is_dense"] = True


def has_missing_values(grids: Tensor) -> bool:
    """Return whether `grids` has a NaN. Without `mark_dense`, floats synchronize a GPU."""
    may_have_nans = grids.is_floating_point() and "is_dense" not in vars(grids)
    return may_have_nans and bool(grids.sum().isnan())


def compute_weights(grids: Tensor) -> Tensor:
    """Return a tensor like `grids` that is 0 at its NaNs, and otherwise 1."""
    return torch.eq(grids, grids, out=torch.empty_like(grids))


def fill_missing_values(grids: Tensor, default: float = 0.5) -> Tensor:
    """Return `grids` with each NaN interpolated; a channel without any value gets `default`."""
    sums, counts = grids.nan_to_num(), compute_weights(grids)
    fill_values = _interpolate_coarse_means(sums, counts, default)
    return sums.addcmul_(fill_values, counts.sub_(1), value=-1)


def _interpolate_coarse_means(sums: Tensor, counts: Tensor, default: float) -> Tensor:
    """Return the means of blocks of 2 cells along each axis, interpolated to the size of `sums`.

    A block whose count is 0 is filled recursively.
    """
    size = sums.shape[2:]
    if max(size) == 1:
        return torch.full_like(sums, default)
    axes = [axis for axis, length in enumerate(size, 2) if length > 1]
    for axis in axes:
        sums, counts = _sum_pairs(sums, axis), _sum_pairs(counts, axis)
    fill_values = _interpolate_coarse_means(sums, counts, default)
    means = (sums / counts.clamp_min(1)).addcmul_(fill_values, (1 - counts).relu_())
    for axis in reversed(axes):
        means = _upsample_linear(means, axis).narrow(axis, 0, size[axis - 2])
    return means


def _sum_pairs(values: Tensor, axis: int) -> Tensor:
    """Return the sums of consecutive pairs along `axis`. An unpaired last element is kept."""
    if values.shape[axis] % 2:
        values = torch.cat([values, torch.zeros_like(values.narrow(axis, 0, 1))], dim=axis)
    return torch.add(*values.unflatten(axis, (-1, 2)).unbind(axis + 1))


def _upsample_linear(values: Tensor, axis: int) -> Tensor:
    """Return `values` at twice the resolution along `axis`."""
    length = values.shape[axis]
    padded = torch.cat([values.narrow(axis, 0, 1), values, values.narrow(axis, -1, 1)], dim=axis)
    halves = [values.lerp(padded.narrow(axis, start, length), 0.25) for start in (0, 2)]
    return torch.stack(halves, dim=axis + 1).flatten(axis, axis + 1)
