"""Kriging: the best linear estimate of a small signal from points, which an encoder corrects."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from tnf_core.forward import Observed, Pixels
from tnf_core.forward.points import compute_pixel_indices
from tnf_core.ops import lanczos
from tnf_core.ops.fields import make_grid_coords

MAX_PIXELS, MAX_CHANNELS = 1024, 4


def _solve_sequentially(matrices: Tensor, right_sides: Tensor) -> Tensor:
    """Solve (C, n, n) systems one at a time.

    MKL's batched LU factorization returns invalid pivots on several threads (pytorch#142815).
    """
    return torch.stack(list(map(torch.linalg.solve, matrices, right_sides, strict=True)))


class Kriging(nn.Module):
    """An independent Gaussian over the P pixels for each principal component of the C channels.

    Args:
        size: The shape of the pixel grid.
        channel_count: C.
        noise_variance: The variance of each observation's error.
    """

    def __init__(self, size: Sequence[int], channel_count: int, noise_variance: float) -> None:
        super().__init__()
        self.size, self.noise_variance = tuple(size), noise_variance + 1e-6
        pixel_count = math.prod(size)
        self.mean = nn.Buffer(torch.full((channel_count, pixel_count), 0.5))
        # Each row is a principal axis of the channels.
        self.mixes = nn.Buffer(torch.eye(channel_count))
        self.covariances = nn.Buffer(torch.eye(pixel_count).repeat(channel_count, 1, 1))

    def fit(self, signals: Tensor) -> None:
        """Estimate the mean, the channel axes and the covariances from (B, C, *size) `signals`."""
        centered = signals.flatten(2) - self.mean.copy_(signals.flatten(2).mean(dim=0))
        self.mixes[:] = torch.linalg.eigh(torch.einsum("ncp,ndp->cd", centered, centered))[1].T
        components = (self.mixes @ centered).transpose(0, 1)  # (C, B, P)
        sample_covariances = components.mT @ components / len(signals)
        # The covariance of a small sample is rank-deficient, so shrink it toward an exponential
        # kernel: nearby pixels are always correlated.
        coords = make_grid_coords(self.size, signals.device)
        variances = components.square().mean(dim=(1, 2), keepdim=True)
        kernels = variances * (-8 * torch.cdist(coords, coords)).exp()
        shrinkage = 0.5 * max(1 - len(signals) / len(coords) / 2, 0) ** 4
        self.covariances[:] = sample_covariances.lerp(kernels, shrinkage)

    def forward(self, observed: Observed) -> Tensor:
        """Return the (B, C, *size) posterior mean, given the points in `observed`.

        Points with a missing channel are ignored. Observed pixels of the grid keep their values.
        """
        forward_map = observed.forward_map
        is_on_grid = isinstance(forward_map, Pixels) and forward_map.size == self.size
        estimates = self.mean.repeat(len(observed), 1, 1)
        sensors = observed.sensors.expand(len(observed), -1, -1)
        for estimate, coords, values in zip(
            estimates, sensors, observed.values.float(), strict=True
        ):
            is_observed = values.isfinite().all(dim=1)
            coords, values = coords[is_observed], values[is_observed].T
            if is_on_grid:
                indices = compute_pixel_indices(coords, self.size)
                estimate += self._predict_from_pixels(indices, values - self.mean[:, indices])
                estimate[:, indices] = values
            elif len(coords):
                estimate += self._predict_from_points(coords[None], values)
        return estimates.unflatten(2, self.size)

    def _predict_from_pixels(self, indices: Tensor, residuals: Tensor) -> Tensor:
        """Return the (C, P) offset from the mean, given (C, K) `residuals` at pixel `indices`."""
        if 2 * len(indices) <= self.mean.shape[1]:
            cross_covariances = self.covariances.index_select(1, indices)
            point_covariances = cross_covariances.index_select(2, indices)
            return self._compute_posterior_offset(cross_covariances, point_covariances, residuals)
        # The equivalent system in the precision matrix is smaller: it has only the missing pixels.
        components = torch.zeros_like(self.mean).index_copy_(1, indices, self.mixes @ residuals)
        components = components.double()
        missing_indices = torch.ones_like(components[0]).index_fill_(0, indices, 0).nonzero()[:, 0]
        rows = self._precisions.index_select(1, missing_indices)
        components[:, missing_indices] = -_solve_sequentially(
            rows.index_select(2, missing_indices), (rows @ components[..., None])[..., 0]
        )
        return self.mixes.T @ components.float()

    def _predict_from_points(self, coords: Tensor, values: Tensor) -> Tensor:
        """Return the (C, P) offset from the mean, given (C, K) `values` at (1, K, D) `coords`."""
        stride = -(-coords.shape[1] // MAX_PIXELS)
        coords, values = coords[:, ::stride], values[:, ::stride]
        cross_covariances = lanczos.sample_points(self.covariances.unflatten(2, self.size), coords)
        point_covariances = lanczos.sample_points(cross_covariances.unflatten(2, self.size), coords)
        mean = lanczos.sample_points(self.mean.view(1, -1, *self.size), coords)[0].T
        return self._compute_posterior_offset(cross_covariances, point_covariances, values - mean)

    def _compute_posterior_offset(
        self, cross_covariances: Tensor, point_covariances: Tensor, residuals: Tensor
    ) -> Tensor:
        """Return the (C, P) posterior mean minus the prior mean.

        Args:
            cross_covariances: (C, K, P), between the observed points and the pixels.
            point_covariances: (C, K, K), between the observed points. Modified in place.
            residuals: (C, K) observed values minus the prior mean.
        """
        point_covariances.diagonal(dim1=1, dim2=2).add_(self.noise_variance)
        weights = _solve_sequentially(point_covariances, self.mixes @ residuals)
        return self.mixes.T @ (weights[:, None] @ cross_covariances)[:, 0]

    @cached_property
    def _precisions(self) -> Tensor:
        noise = self.noise_variance * torch.eye(self.mean.shape[1], device=self.mean.device)
        return torch.stack(
            [torch.linalg.inv(matrix + noise) for matrix in self.covariances.double()]
        )
