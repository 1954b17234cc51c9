"""Conversion of users' arrays to partial observations.

The functions import torch lazily, so that importing `tnf_core.kinds` does not.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from tnf_core.errors import SampleError
from tnf_core.kinds.base import Kind

if TYPE_CHECKING:
    from tnf_core.forward.base import Observed

POINT_ARRAY_NAMES = ("coords", "values")
SINOGRAM_ARRAY_NAMES = ("sinogram", "angles")
_MIN_SINOGRAM_STD_RATIO = 3


def parse_points(signal_type: Kind, coords: np.ndarray, values: np.ndarray) -> Observed:
    """Return the observation of (K, C) `values` at (K, D) `coords` in [0, 1].

    Either array may have shape (K,) instead of (K, 1).

    Raises:
        SampleError: If a shape does not match `signal_type`, or a coordinate is outside [0, 1].
    """
    from tnf_core.forward import Observed, Points

    ndim = len(signal_type.size) or 1
    coords, values = (array[:, None] if array.ndim == 1 else array for array in (coords, values))
    if values.ndim != 2 or coords.shape != (len(values), ndim):
        raise SampleError(
            f"coords must be (K, {ndim}) and values (K, C), not {coords.shape} and {values.shape}"
        )
    if values.shape[1] != (signal_type.channels or values.shape[1]):
        raise SampleError(
            f"values has {values.shape[1]} channels, but signal.channels is {signal_type.channels}"
        )
    if not ((coords >= 0) & (coords <= 1)).all():
        raise SampleError(
            f"coords range from {coords.min()} to {coords.max()}, outside 0 to 1; rescale them"
        )
    return Observed.of(Points(), coords, values.astype(np.float64))


def parse_projections(signal_type: Kind, sinogram: np.ndarray, angles: np.ndarray) -> Observed:
    """Return the observation of a parallel-beam sinogram.

    Args:
        signal_type: Gives the slice's size and value range.
        sinogram: The mean along each ray, with shape (K, bins) or (bins, K).
        angles: The K projection angles, in radians.

    Raises:
        SampleError: If the shapes disagree, the axis order is ambiguous, an angle exceeds 2 pi in
            magnitude, or the values are so far above `signal_type.range` that they appear to be
            sums.
    """
    from tnf_core.forward import Observed, Projection

    sinogram = _to_angles_first(signal_type, np.atleast_2d(sinogram), angles.shape)
    angles = angles.ravel()
    if not (np.abs(angles) <= 2.001 * np.pi).all():
        raise SampleError(f"angles reach {np.abs(angles).max():g}, over 2 pi; give them in radians")
    values = sinogram.astype(np.float64)
    if (is_measured := ~np.isnan(values).all(axis=1)).any():
        centered = _center_rotation_axis(values[is_measured], angles[is_measured].astype(float))
        if not (is_measured.all() or np.array_equal(centered, values[is_measured], equal_nan=True)):
            signal_type.validate_preprocessing_version(2, "the sinogram's axis is centered")
        values[is_measured] = centered
    if signal_type.range:
        filled = np.nan_to_num(values, nan=signal_type.range[0][0])
        if signal_type.normalize_values(filled).mean() > 1.5:
            raise SampleError(
                f"sinogram has mean {filled.mean():g}, far above signal.range "
                f"{list(signal_type.range[0])}; it must hold means along rays, so divide sums by "
                "the number of bins"
            )
    return Observed.of(Projection(signal_type.size, values.shape[1]), angles[:, None], values)


def _to_angles_first(
    signal_type: Kind, sinogram: np.ndarray, angles_shape: tuple[int, ...]
) -> np.ndarray:
    """Return a (K, bins) or (bins, K) `sinogram` as (K, bins); `angles_shape` has K elements."""
    angle_count = math.prod(angles_shape)
    if sinogram.ndim != 2 or angle_count not in sinogram.shape:
        raise SampleError(
            f"sinogram has shape {sinogram.shape}; expected ({angle_count}, bins), with one row "
            "for each angle"
        )
    if sinogram.shape != (angle_count, angle_count):
        return sinogram if len(sinogram) == angle_count else sinogram.T
    if np.array_equal(sinogram, sinogram.T, equal_nan=True):
        return sinogram
    # All projections have the same mean over bins, whereas the bins' means over angles vary.
    masked = np.ma.masked_invalid(sinogram.astype(np.float64))
    column_std, row_std = (masked.mean(axis).std() for axis in (0, 1))
    if max(column_std, row_std) > _MIN_SINOGRAM_STD_RATIO * min(column_std, row_std):
        is_transposed = column_std < row_std
    elif angles_shape in ((angle_count, 1), (1, angle_count)):
        is_transposed = angles_shape[0] == 1
    else:
        raise SampleError(
            f"a sinogram of shape {sinogram.shape} may have its angles in rows or in columns; save "
            f"angles with shape ({angle_count}, 1) for rows, or (1, {angle_count}) for columns"
        )
    if is_transposed != (np.nansum(sinogram, 0).std() < np.nansum(sinogram, 1).std()):
        signal_type.validate_preprocessing_version(2, "this square sinogram's axes are swapped")
    return sinogram.T if is_transposed else sinogram


def _center_rotation_axis(sinogram: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Resample a (K, bins) `sinogram` if its rotation axis is half a pixel off center.

    scikit-image rotates a slice of even size about a pixel next to its center, which costs 5 dB
    if uncorrected. The projections' centroids lie on a sinusoid about the rotation axis, so three
    or more `angles` determine which convention was used.
    """
    import torch

    from tnf_core.ops import lanczos

    bin_count, mass = sinogram.shape[1], sinogram - sinogram.min()
    basis = np.stack([np.cos(angles), np.sin(angles), np.ones_like(angles)], axis=1)
    if bin_count % 2 or not (mass.sum(axis=1) > 0).all() or np.linalg.matrix_rank(basis, 0.1) < 3:
        return sinogram
    centroids = mass @ (np.arange(bin_count) + 0.5 - bin_count / 2) / mass.sum(axis=1)
    axis_offset = np.linalg.lstsq(basis, centroids)[0][2]
    if abs(axis_offset - 0.5) > 0.25:
        return sinogram
    positions = (np.arange(bin_count) + 0.5 + (basis @ [-0.5, 0.5, 0.5])[:, None]) / bin_count
    coords = torch.tensor(positions)[..., None]
    return lanczos.sample_points(torch.tensor(sinogram)[:, None], coords)[..., 0].numpy()
