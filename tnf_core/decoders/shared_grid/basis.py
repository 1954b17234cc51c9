"""The per-cell mean and the global components of the signals on one grid."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.covariance.ensemble import Ensemble
from tnf_core.covariance.fitting import compute_eigenvectors, fit_covariance
from tnf_core.covariance.model import GridCovariance
from tnf_core.kinds import Kind
from tnf_core.ops.masks import fill_missing_values, has_missing_values

_MAX_COMPONENT_ELEMENTS = 1 << 25
# Relative to the largest. It bounds the token values of components that training never excited.
_MIN_RELATIVE_STD = 1e-3
# A channel whose minimum makes up this fraction of its values, such as rain, never goes below it.
_MIN_BOUND_FRACTION = 0.05
NO_LOWER_BOUND = -1e30
"""The lower bound of any other channel. It is finite, as the tensors of a checkpoint must be."""
_BOUND_STEP_COUNT, _BOUND_STEP_SIZE = 2, 1.5
# EOFs fit their training signals better than new ones. With one for this many signals, the
# residuals that the local decoder trains on still resemble those of new signals.
_SIGNALS_PER_EOF = 8


def _apply_hartley_transform(values: Tensor) -> Tensor:
    """Return the orthonormal Hartley transform of the last axis, which is its own inverse."""
    spectrum = torch.fft.fft(values, norm="ortho")
    transformed: Tensor = spectrum.real - spectrum.imag
    return transformed


class GlobalBasis(nn.Module):
    """An affine map from K token values to a signal of `signal_type`, which has V values.

    As in `LocalModel`, the token values are the components' coefficients, divided by the square
    root of their standard deviation and then rotated.

    Args:
        signal_type: Gives the grid and the channel count.
        count: K. On a very large grid, some of the K components are zero, and are not stored.
        is_regularized: Whether the components are eigenvectors of a `GridCovariance`, of which
            there may be more than training signals. Otherwise they are a few leading EOFs.
    """

    def __init__(self, signal_type: Kind, count: int, is_regularized: bool) -> None:
        super().__init__()
        self.shape = (signal_type.channels, *signal_type.size)
        value_count = math.prod(self.shape)
        stored_count = min(count, _MAX_COMPONENT_ELEMENTS // value_count)
        self.covariance = GridCovariance(signal_type.size) if is_regularized else None
        self.mean = nn.Buffer(torch.full((value_count,), 0.5))
        self.components = nn.Buffer(torch.zeros(stored_count, value_count))
        self.token_scales = nn.Buffer(torch.ones(count))
        # False for the values that no training signal had, where the components are zero.
        self.is_valid = nn.Buffer(torch.ones(value_count, dtype=torch.bool))
        self.lower_bounds = nn.Buffer(
            torch.full((signal_type.channels, *[1] * len(signal_type.size)), NO_LOWER_BOUND)
        )

    @torch.no_grad()
    def fit_covariance(self, signals: Tensor, max_steps: int | None) -> None:
        """Train the covariance, if there is one, on (n, C, *size) `signals`."""
        if self.covariance is not None:
            fit_covariance(self.covariance, Ensemble(signals), max_steps, max_density=1)

    @torch.no_grad()
    def fit_components(self, signals: Tensor) -> None:
        """Set the buffers from (n, C, *size) `signals`. Call `fit_covariance` first."""
        ensemble, count = Ensemble(signals), len(self.components)
        decomposition, indices = ensemble.decompose_signals(), ensemble.valid_indices
        if self.covariance is None:
            count = min(count, len(signals) // _SIGNALS_PER_EOF)
            factors = ensemble.anomalies.T @ decomposition.factor_weights[:, :count]
            vectors, stds = (
                torch.linalg.qr(factors[indices]).Q.T,
                factors.norm(dim=0)[: len(indices)],
            )
        else:
            statistics = ensemble.compute_statistics(decomposition, indices)
            vectors, stds = compute_eigenvectors(self.covariance, statistics, count)
        self.mean.copy_(ensemble.mean)
        self.is_valid.zero_()[indices] = True
        self.components.zero_()[: len(vectors), indices] = vectors
        stds = F.pad(stds, (0, len(self.token_scales) - len(stds)))
        stds = stds.clamp_min(_MIN_RELATIVE_STD * stds.max()).clamp_min(1e-6)
        self.token_scales.copy_((stds * stds.mean()).sqrt())
        for lower_bound, channel in zip(self.lower_bounds, signals.transpose(0, 1), strict=True):
            minimum = channel.nan_to_num(math.inf).min()
            is_bound = (channel == minimum).sum() > _MIN_BOUND_FRACTION * channel.isfinite().sum()
            lower_bound.fill_(minimum if is_bound and (channel > minimum).any() else NO_LOWER_BOUND)

    def encode_signals(self, signals: Tensor) -> Tensor:
        """Return the (B, K) token values of (B, C, *size) `signals`, with NaN where missing."""
        anomalies = signals - self.mean.view(self.shape)
        if has_missing_values(anomalies):
            # The components are zero in the static mask, so only other NaNs need interpolation.
            is_static = not (anomalies.sum(dim=0).flatten().isnan() & self.is_valid).any()
            anomalies = anomalies.nan_to_num_() if is_static else fill_missing_values(anomalies, 0)
        coefficients = F.linear(anomalies.flatten(1), self.components)
        if (self.lower_bounds > NO_LOWER_BOUND).any():
            # Decoding clamps to the bounds, so undershooting a value at its bound is not an error.
            lower_errors = torch.where(signals <= self.lower_bounds, 0, -math.inf)
            for _ in range(_BOUND_STEP_COUNT):
                errors = (coefficients @ self.components).view(signals.shape) - anomalies
                gradient = F.linear(errors.maximum(lower_errors).flatten(1), self.components)
                coefficients -= _BOUND_STEP_SIZE * gradient
        coefficients = F.pad(coefficients, (0, len(self.token_scales) - len(self.components)))
        return _apply_hartley_transform(coefficients / self.token_scales)

    def decode_values(self, values: Tensor) -> Tensor:
        """Return the (B, C, *size) signals of (B, K) token `values`, before `lower_bounds`."""
        coefficients = (_apply_hartley_transform(values) * self.token_scales)[
            :, : len(self.components)
        ]
        return torch.addmm(self.mean, coefficients, self.components).unflatten(1, self.shape)

    def split_signals(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the token values of `signals`, and the residuals, centered on 0.5."""
        values = self.encode_signals(signals)
        return values, signals - self.decode_values(values) + 0.5
