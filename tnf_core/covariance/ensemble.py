"""The sample statistics of signals on one grid: their mean and empirical orthogonal functions.

In this package, a value is one channel at one cell, and its index is that in a flattened
(C, *size) signal. In shapes, n is the number of signals, and V the number of values.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tnf_core.ops.masks import fill_missing_values

MAX_RANK = 512
_MAX_SIGNAL_COUNT, _MAX_ENSEMBLE_ELEMENTS = 1024, 1 << 26
# The standard deviation without this many leading EOFs measures the small-scale variability.
_LEADING_EOF_COUNT = 8
# As a fraction of the mean variance, so that a value that was constant in training may still vary.
_VARIANCE_FLOOR = 1e-2


def compute_max_signal_count(value_count: int) -> int:
    """Return the number of signals of `value_count` values that an `Ensemble` should hold."""
    return max(min(_MAX_ENSEMBLE_ELEMENTS // value_count, _MAX_SIGNAL_COUNT), 2)


class Statistics(NamedTuple):
    """The sample statistics of I values."""

    indices: Tensor
    """(I,): the index of each value."""
    mean: Tensor
    """(I,)"""
    factors: Tensor
    """(I, rank): the EOFs, each multiplied by its standard deviation, the largest first."""
    log_stds: Tensor
    """(I, 2): the log standard deviation with and without the leading EOFs, relative to the
    grid's."""

    def select_values(self, rows: Tensor) -> Statistics:
        """Return the statistics at `rows`, which are indices or a mask of the I values."""
        return Statistics._make(tensor[rows] for tensor in self)


class Decomposition(NamedTuple):
    """The linear maps from the n signals of an `Ensemble` to the statistics of some of them."""

    mean_weights: Tensor
    """(n,)"""
    factor_weights: Tensor
    """(n, rank)"""
    variances: Tensor
    """(rank,): the variance of each EOF, divided by the number of valid values."""


class Ensemble:
    """A set of (n, C, *size) `signals`. A value that only some of them lack is interpolated.

    Attributes:
        valid_indices: The indices of the values that any signal has.
        mean: The (V,) mean, interpolated at the other values.
        anomalies: The (n, V) differences from `mean`, which are zero at the other values.
    """

    def __init__(self, signals: Tensor) -> None:
        self.size = tuple(signals.shape[2:])
        mean = signals.nanmean(dim=0, keepdim=True)
        is_valid = mean.isfinite()
        self.valid_indices = is_valid.flatten().nonzero()[:, 0]
        self.mean = fill_missing_values(mean).flatten()
        anomalies = signals - mean
        for anomaly in anomalies.split(1):
            if (anomaly.isnan() & is_valid).any():
                anomaly[:] = fill_missing_values(anomaly, default=0)
        self.anomalies = anomalies.masked_fill_(~is_valid, 0).flatten(1)
        self._gram = self.anomalies.new_zeros(len(signals), len(signals), dtype=torch.float64)
        for block in self.anomalies.split(1 << 14, dim=1):
            self._gram += block.double() @ block.double().T

    def decompose_signals(self, held_out_rows: Tensor | None = None) -> Decomposition:
        """Return the decomposition of all signals, except those at `held_out_rows`."""
        is_used = self._gram.new_ones(len(self._gram))
        if held_out_rows is not None:
            is_used[held_out_rows] = 0
        count = int(is_used.sum())
        centering = (is_used.diag() - is_used.outer(is_used) / count) / count**0.5
        eigenvalues, vectors = torch.linalg.eigh(centering @ self._gram @ centering)
        rank = min(max(count - 1, 1), MAX_RANK)
        return Decomposition(
            (is_used / count).float(),
            (centering @ vectors.flip(1)[:, :rank]).float(),
            (eigenvalues.flip(0)[:rank].clamp_min(0) / len(self.valid_indices)).float(),
        )

    def compute_statistics(self, decomposition: Decomposition, indices: Tensor) -> Statistics:
        """Return the statistics of the values at `indices`, over the signals of `decomposition`."""
        anomalies = self.anomalies[:, indices].T
        factors = anomalies @ decomposition.factor_weights
        variances = [
            factors[:, start:].square().sum(dim=1)
            / decomposition.variances[start:].sum().clamp_min(1e-14)
            for start in (0, min(_LEADING_EOF_COUNT, factors.shape[1] // 4))
        ]
        log_stds = (torch.stack(variances, dim=1) + _VARIANCE_FLOOR).log() / 2
        mean = self.mean[indices] + anomalies @ decomposition.mean_weights
        return Statistics(indices, mean, factors, log_stds)

    def detect_periodic_axes(self) -> list[bool]:
        """Return for each axis whether its two ends are as similar as neighboring cells are."""
        grids = self.anomalies[:64].unflatten(1, (-1, *self.size))

        def compute_difference(axis: int, first: int, second: int) -> float:
            return float((grids.select(axis, first) - grids.select(axis, second)).square().mean())

        return [
            length > 8
            and compute_difference(axis, 0, -1)
            < compute_difference(axis, 0, 1) + compute_difference(axis, -2, -1)
            for axis, length in enumerate(self.size, 2)
        ]
