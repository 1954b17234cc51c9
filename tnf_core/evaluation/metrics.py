"""Measures of reconstructions, distributions and uncertainty. PSNR is in `tnf_core.ops.metrics`."""

import torch
from torch import Tensor

from tnf_core.ops.masks import has_missing_values

# The parameters of Wang et al. (2004), for a data range of 1.
_SSIM_SIGMA, _SSIM_RADIUS = 1.5, 5
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2
_Z_SCORE_90 = 1.6449


def compute_ssim(estimates: Tensor, targets: Tensor) -> float:
    """Return the mean SSIM of (B, C, *size) grids with a data range of 1 and any number of axes.

    It equals scikit-image's with `gaussian_weights=True, use_sample_covariance=False`. Unlike
    that, it ignores the NaNs of `targets`, and narrows the window on axes shorter than 11. The
    result is NaN if no window is centered on an observed value.
    """
    channel_pairs = zip(estimates.flatten(0, 1), targets.flatten(0, 1), strict=True)
    total, count = sum(_sum_channel_ssim(*pair) for pair in channel_pairs)  # type: ignore[misc]
    return float(total / count)


def _sum_channel_ssim(estimate: Tensor, target: Tensor) -> Tensor:
    """Return the sum and the number of the local SSIM values of one channel."""
    radii = [min(_SSIM_RADIUS, (length - 1) // 2) for length in target.shape]
    # Centering keeps the variances accurate in float32.
    offset = target.nanmean()
    x, y = estimate - offset, target - offset
    terms = torch.stack([x, y, x * x + y * y, x * y])
    if has_missing_values(target):
        is_observed = target.isfinite()
        weights = _blur_grids(is_observed[None].to(terms.dtype), radii)
        centers = [slice(r, length - r) for r, length in zip(radii, target.shape, strict=True)]
        moments = (_blur_grids(terms.where(is_observed, 0), radii) / weights)[
            :, is_observed[*centers]
        ]
    else:
        moments = _blur_grids(terms, radii)
    x, y, square_sum, product = moments
    structure = (2 * (product - x * y) + _SSIM_C2) / (square_sum - x * x - y * y + _SSIM_C2)
    x, y = x + offset, y + offset
    values = structure * (2 * x * y + _SSIM_C1) / (x * x + y * y + _SSIM_C1)
    return torch.stack([values.sum(), values.new_tensor(values.numel())]).double()


def _blur_grids(grids: Tensor, radii: list[int]) -> Tensor:
    """Filter (K, *size) `grids` with the Gaussian window, without padding."""
    for axis, radius in enumerate(radii, 1):
        taps = (-(torch.arange(-radius, radius + 1) / _SSIM_SIGMA).square() / 2).softmax(0).tolist()
        length = grids.shape[axis] - 2 * radius
        result = grids.narrow(axis, 0, length) * taps[0]
        for shift, tap in enumerate(taps[1:], 1):
            result.add_(grids.narrow(axis, shift, length), alpha=tap)
        grids = result
    return grids


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Frechet distance between Gaussians fitted to two (B, D) feature sets.

    This is the formula of FID. It is biased upward, so compare only sets of equal sizes.
    """
    # With covariances R^T R, the trace of their product's square root is a nuclear norm. That is
    # exact and fast also for fewer samples than features.
    first_root, second_root = (
        torch.linalg.qr((x.double() - x.mean(0)) / (len(x) - 1) ** 0.5, "r").R
        for x in (first, second)
    )
    sqrt_trace = torch.linalg.svdvals(first_root @ second_root.T).sum()
    traces = first_root.square().sum() + second_root.square().sum()
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    return max(float(mean_term + traces - 2 * sqrt_trace), 0)


def compute_coverage(mean: Tensor, std: Tensor, truth: Tensor, mask: Tensor) -> float:
    """Return the fraction of `truth[mask]` inside the 90% intervals of N(`mean`, `std`^2)."""
    return float(((mean.cpu() - truth).abs() <= _Z_SCORE_90 * std.cpu())[mask].float().mean())
