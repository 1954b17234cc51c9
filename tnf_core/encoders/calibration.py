"""Calibration of an encoder's standard deviation, with one factor for each context size."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tnf_core.forward import Observed

KNOT_COUNT = 24
"""The number of factors. Factor k is for a context of 2**k - 1 points, projections or views."""
COVERAGE = 0.9
Z_SCORE = 1.6449
"""The half-width of a Gaussian's central `COVERAGE` interval, in standard deviations."""
_SMOOTHING_OCTAVES = 0.7
_POOLED_SIGNAL_COUNT = 2
"""The weight at each knot of the data of all context sizes, as a number of signals."""


def compute_knot_positions(context: Observed) -> Tensor:
    """Return the (B,) size of each context, as a fractional index of the factors."""
    sizes = context.values.isfinite().any(dim=2).sum(dim=1)
    return (sizes.log1p() / math.log(2)).clamp_max(KNOT_COUNT - 1)


def interpolate_factors(factors: Tensor, context: Observed) -> Tensor:
    """Return the (B, 1, 1) factor for each context, from the (KNOT_COUNT,) `factors`."""
    positions = compute_knot_positions(context)
    lower, upper = factors[positions.floor().long()], factors[positions.ceil().long()]
    return lower.lerp(upper, positions.frac())[:, None, None]


def fit_factors(positions: Sequence[float], ratios: Sequence[Tensor]) -> Tensor:
    """Return the (KNOT_COUNT,) factors with which 90% intervals cover 90% of the errors.

    Args:
        positions: The `compute_knot_positions` of each signal's context.
        ratios: For each signal, a nonempty 1D tensor of absolute errors divided by their std.
    """
    counts = torch.tensor([len(signal_ratios) for signal_ratios in ratios])
    sorted_ratios, order = torch.cat(list(ratios)).sort()
    signal_indices = torch.arange(len(counts)).repeat_interleave(counts)[order]
    distances = torch.arange(KNOT_COUNT)[:, None] - torch.tensor(positions, dtype=torch.float64)
    kernel = (-(distances / _SMOOTHING_OCTAVES).square() / 2).exp()
    factors = []
    for weights in (kernel + _POOLED_SIGNAL_COUNT / len(counts)) / counts:
        cumulative_weights = weights[signal_indices].cumsum(dim=0)
        index = torch.searchsorted(cumulative_weights, COVERAGE * cumulative_weights[-1])
        factors.append(sorted_ratios[index] / Z_SCORE)
    return torch.stack(factors)
