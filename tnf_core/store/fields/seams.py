"""Removes the discontinuities between tiles that were decoded independently.

The discontinuity between two adjacent cells is their difference, minus the mean of the differences
on either side. At a seam it exceeds its usual magnitude inside the tiles, because the two tiles'
errors are independent. The excess is subtracted with a ramp on both sides, as a video codec's
deblocking filter does, so a seam that is as smooth as the tiles is left unchanged.
"""

import numpy as np

MIN_TILE_LENGTH = 4
"""The number of cells from which one discontinuity is computed."""

_MIN_RAMP_LENGTH, _MAX_RAMP_LENGTH = 2, 8


def _compute_mean_square(values: np.ndarray) -> np.ndarray:
    """Return the (C,) mean square of (C, ...) `values`, ignoring NaN."""
    values = values.reshape(len(values), -1)
    return np.nansum(values**2, 1) / np.maximum((values == values).sum(1), 1)


def compute_roughness(tile: np.ndarray, axis: int) -> np.ndarray:
    """Return the (C,) mean square of the discontinuities along `axis` of a (C, *size) `tile`."""
    return _compute_mean_square(np.diff(tile, 3, axis)) / 4


def compute_seam_correction(
    before: np.ndarray, after: np.ndarray, overlap: int, roughness: np.ndarray
) -> np.ndarray:
    """Return the (C, ..., ramp length) correction of the cells next to a seam, nearest first.

    It is to be added to `before`, and subtracted from `after`.

    Args:
        before: The (C, ..., length) tile that ends at the seam.
        after: The next tile along the last axis.
        overlap: The number of cells of `after` that precede the seam.
        roughness: The mean of both tiles' `compute_roughness`.
    """
    slope_start = min(overlap, after.shape[-1] - 2)
    slopes = (
        before[..., -1] - before[..., -2] + after[..., slope_start + 1] - after[..., slope_start]
    )
    discontinuity = after[..., overlap] - before[..., -1] - slopes / 2
    epsilon = np.finfo(before.dtype).eps
    seam_roughness = _compute_mean_square(discontinuity)
    # The factor by which the seam is rougher than the tiles, for each channel.
    ratio = np.sqrt(seam_roughness / np.maximum(roughness + epsilon * seam_roughness, epsilon**4))
    ratio = ratio.clip(1).reshape(-1, *[1] * (before.ndim - 1))
    # The smoother the tiles, the longer the ramp that is needed to hide it.
    max_length = min(_MAX_RAMP_LENGTH, before.shape[-1] // 2)
    length = ratio.round().clip(_MIN_RAMP_LENGTH, max_length)
    ramp = ((length - 0.5 - np.arange(max_length)) / (2 * length)).clip(0)
    return np.nan_to_num(discontinuity)[..., None] * (1 - 1 / ratio) * ramp
