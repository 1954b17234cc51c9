"""Reconstruction error metrics."""

import torch
from torch import Tensor

from tnf_core.ops.masks import compute_weights, has_missing_values

_MIN_MSE = 1e-10


def convert_mse_to_psnr(mse: Tensor) -> Tensor:
    """Return the PSNR of each `mse`, for a peak of 1. Capped at 100 dB, so means stay finite."""
    return -10 * mse.clamp_min(_MIN_MSE).log10()


def compute_psnr(estimate: Tensor, target: Tensor) -> Tensor:
    """Return the (B,) PSNR in dB of a (B, ...) `estimate` of `target`, for a peak of 1."""
    return compute_residual_psnr(estimate - target)


def compute_residual_psnr(residuals: Tensor) -> Tensor:
    """Return the (B,) PSNR in dB of (B, ...) `residuals`, which are squared in place.

    NaNs, which are the residuals of missing values, are ignored.
    """
    # Flattening would copy non-contiguous images, whose channels are interleaved with their rows.
    axes = tuple(range(1, residuals.ndim))
    squares = residuals.square_()
    # `nanmean` is slow on a CPU, and the check would synchronize a GPU.
    if squares.is_cuda or has_missing_values(mse := squares.mean(dim=axes)):
        mse = squares.nanmean(dim=axes)
    return convert_mse_to_psnr(mse)


def compute_channel_errors(residuals: Tensor) -> Tensor:
    """Return the (B, 3, C) sum of squares, count and largest magnitude of (B, C, ...) `residuals`.

    NaNs are ignored, and `residuals` is overwritten.
    """
    residuals = residuals.flatten(2)
    if has_missing_values(residuals):
        counts = compute_weights(residuals).sum(dim=2)
        residuals.nan_to_num_()
    else:
        counts = torch.full_like(residuals[..., 0], residuals.shape[2])
    maxima = residuals.abs_().amax(dim=2)
    return torch.stack([residuals.square_().sum(dim=2), counts, maxima], dim=1)


def compute_mean_square(residuals: Tensor) -> Tensor:
    """Return the (B,) float32 mean squares of (B, ...) `residuals`, which have 3 or more axes."""
    return (residuals * residuals).mean(dim=-1).float().flatten(1).mean(dim=1)
