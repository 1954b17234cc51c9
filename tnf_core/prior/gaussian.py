"""A Gaussian over all tokens of a signal, with a low-rank plus isotropic covariance."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_MAX_AXES = 2048
_MAX_AXES_ELEMENTS = 1 << 23
"""The limit on the size of the `axes` matrix."""


class Gaussian(nn.Module):
    """A Gaussian over `element_count` = N * d values.

    Each principal axis has its own variance, and all other directions have one residual variance.
    """

    def __init__(self, element_count: int) -> None:
        super().__init__()
        axis_count = max(min(element_count, _MAX_AXES, _MAX_AXES_ELEMENTS // element_count), 1)
        self.mean = nn.Buffer(torch.zeros(element_count))
        self.axes = nn.Buffer(torch.zeros(axis_count, element_count))
        self.variances = nn.Buffer(torch.ones(axis_count))
        self.rest = nn.Buffer(torch.ones(()))  # The residual variance.

    @torch.no_grad()
    def fit(self, rows: Tensor) -> None:
        """Estimate the mean, the principal axes and the variances from (B, N, d) `rows`."""
        centered = rows.flatten(1) - self.mean.copy_(rows.flatten(1).mean(dim=0))
        element_count = centered.shape[1]
        # A small sample overestimates the variances along its own principal axes, so the axes and
        # the variances are then estimated from disjoint rows.
        axis_rows, variance_rows = centered, centered
        if 4 <= len(rows) < 4 * element_count:
            axis_rows, variance_rows = centered.tensor_split([3 * len(rows) // 4])
        rank = min(len(self.axes), len(axis_rows) // 2)
        if rank:
            _, _, vectors = torch.svd_lowrank(axis_rows, min(rank + 16, *axis_rows.shape), niter=3)
            self.axes[:rank] = vectors[:, :rank].T
        axis_variances = (variance_rows @ self.axes[:rank].T).square().mean(dim=0)
        total_variance = variance_rows.square().sum(dim=1).mean()
        residual_variance = (total_variance - axis_variances.sum()) / max(element_count - rank, 1)
        self.variances.fill_(self.rest.copy_(residual_variance.clamp_min(1e-6)))
        self.variances[:rank] = axis_variances.clamp_min(1e-6)

    def apply_spectral_function(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return function(covariance) @ x for (B, N, d) `x`, in the same shape.

        `function` maps (1, n) eigenvalues of the covariance to (B or 1, n) gains.
        """
        flat_x, residual_gain = x.flatten(1), function(self.rest.view(1, 1))
        coefficients = flat_x @ self.axes.T * (function(self.variances[None]) - residual_gain)
        return (coefficients @ self.axes + residual_gain * flat_x).view_as(x)

    def sample_noisy_tokens(self, noise: Tensor, level: float) -> Tensor:
        """Transform (B, N, d) standard normal `noise` to samples of y = x + level * noise."""
        y = self.apply_spectral_function(lambda variance: (variance + level**2).sqrt(), noise)
        return y + self.mean.view(noise.shape[1:])

    def denoise_tokens(self, y: Tensor, s: Tensor) -> Tensor:
        """Return E[x | y = x + s * noise] for (B, N, d) `y` and (B, 1) noise levels `s`."""
        mean = self.mean.view(y.shape[1:])
        return mean + self.apply_spectral_function(
            lambda variance: variance / (variance + s**2), y - mean
        )

    def apply_posterior_covariance(self, x: Tensor, s: Tensor, power: float = 0.5) -> Tensor:
        """Return Cov[x | y]^power @ x for (B, N, d) `x` and (B or 1, 1) noise levels `s`."""
        return self.apply_spectral_function(
            lambda variance: (variance * s**2 / (variance + s**2)) ** power, x
        )
