"""Parallel-beam CT: the mean of the field along each ray of a parallel beam (PONP 4.3).

With x to the right and y up from the center, the detector bin at offset s and angle a measures the
line x cos a + y sin a = s, as in scikit-image's `radon`. The detector width and the ray length both
equal the slice's width, and the field is 0 outside the slice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.forward.base import ForwardMap, Observed
from tnf_core.ops.fields import ContinuousField

_POINT_CHUNK_SIZE = 1 << 21


def _make_bin_centers(count: int, device: torch.device) -> Tensor:
    """Return the (count,) centers of equal intervals that partition [-1, 1]."""
    return (2 * torch.arange(count, device=device) + 1) / count - 1


@dataclass(frozen=True)
class Projection(ForwardMap):
    """The Radon transform of one channel. A sensor is an angle in radians, with `bins` values."""

    size: tuple[int, ...]
    """(height, width) of the grid on which the field is evaluated."""
    bins: int
    """Number of detector bins."""

    def __call__(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        slices, (height, width) = field.grid(self.size), self.size
        # With shared angles, the batch moves to the channel axis so that rays are computed once.
        is_shared = len(sensors) == 1
        slices = slices.transpose(0, 1) if is_shared else slices
        s = _make_bin_centers(self.bins, field.device)  # offset on the detector
        t = _make_bin_centers(width, field.device)[:, None]  # position along the ray
        aspect_scale = sensors.new_tensor([1, width / height])
        angles_per_chunk = max(_POINT_CHUNK_SIZE // len(sensors) // width**2, 1)
        chunks = []
        for angles in sensors.split(angles_per_chunk, dim=1):
            cos, sin = angles[..., None].cos(), angles[..., None].sin()  # (B, K, 1, 1)
            detector_axis = torch.stack((cos, -sin), -1) * aspect_scale
            ray_axis = torch.stack((sin, cos), -1) * aspect_scale
            points = s[:, None] * detector_axis + t[..., None] * ray_axis  # (B, K, width, bins, 2)
            values = F.grid_sample(slices, points.flatten(1, 2), align_corners=False)
            chunks.append(values.unflatten(2, (angles.shape[1], width)).mean(dim=3))
        sinograms = torch.cat(chunks, dim=2)
        return sinograms[0] if is_shared else sinograms[:, 0]

    @property
    def noise_variance_ratio(self) -> float:
        # Errors at neighboring pixels are correlated, so averaging along a ray reduces the variance
        # by less than the ray's pixel count.
        return min(4 / self.size[1], 1)

    def rough(self, observed: Observed, size: Sequence[int]) -> Tensor:
        """Return the (B, 1, *size) filtered back-projection of `observed`."""
        angle_counts = observed.values.isfinite().any(dim=2).sum(dim=1).clamp_min(1)
        filtered = self.apply_ramp_filter(observed.fill_missing())
        total = self.apply_back_projection(filtered[:, None], observed, size)
        return (total * math.pi / angle_counts[:, None, None, None]).clamp_min(0)

    def apply_ramp_filter(self, values: Tensor) -> Tensor:
        """Return (..., bins) projection `values` convolved with the Ram-Lak kernel."""
        fft_length = 2 * self.bins
        n = torch.fft.fftfreq(fft_length, 1 / fft_length, device=values.device).round()
        kernel = torch.where(n % 2 == 1, -1 / (math.pi * n) ** 2, (n == 0) / 4)
        spectrum = torch.fft.rfft(values, fft_length) * torch.fft.rfft(kernel).real
        return torch.fft.irfft(spectrum, fft_length)[..., : self.bins] * self.bins

    def apply_back_projection(
        self, values: Tensor, observed: Observed, size: Sequence[int]
    ) -> Tensor:
        """Return the (B, C, *size) back-projection of (B, C, K, bins) `values`.

        The result is summed over the K angles in `observed.sensors`.
        """
        x = _make_bin_centers(size[1], values.device)
        y = -_make_bin_centers(size[0], values.device)[:, None] * self.size[0] / self.size[1]
        total = values.new_zeros(*values.shape[:2], size[0] * size[1])
        for angle, projection in zip(observed.sensors.unbind(1), values.unbind(2), strict=True):
            s = (x * angle[..., None].cos() + y * angle[..., None].sin()).flatten(1)[:, None]
            # Linear interpolation between bins, with zero padding beyond the detector.
            positions = ((s + 1) * self.bins / 2 + 0.5).clamp(0, self.bins + 1)
            padded, left_indices = F.pad(projection, (1, 2)), positions.long()
            left, right = (padded.take_along_dim(left_indices + offset, dim=2) for offset in (0, 1))
            total = total + left.lerp(right, positions - left_indices)
        return total.unflatten(2, tuple(size))
