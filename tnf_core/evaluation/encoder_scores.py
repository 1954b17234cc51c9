"""Scores an encoder on simulated partial observations of test signals: error and coverage."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tnf_core.encoders.inference import Encoder
from tnf_core.evaluation.metrics import compute_coverage
from tnf_core.evaluation.reconstruction import (
    ErrorAccumulator,
    Scores,
    compute_finite_mean,
    get_signal_values,
    is_grid,
)
from tnf_core.forward import Observed, Projection, observe_masked_grid
from tnf_core.forward.base import Signal
from tnf_core.ops.fields import ContinuousField

_CONTEXT_SIZES = {"points": (0.05, 0.1, 0.3), "projections": (1, 2, 4, 8), "views": (1, 2)}
_MAX_TARGET_VIEWS = 8
# Values this close to the background are excluded from coverage, since any interval covers them.
_BACKGROUND_MARGIN = 0.03


class _Trial(NamedTuple):
    context: Observed
    target: Tensor
    """The (V, C, *size) values to predict."""
    is_unknown: Tensor
    """True for the values of `target` that count toward coverage."""
    cameras: Tensor | None = None


def project_images(images: Tensor, view_count: int) -> Observed:
    """Return the projections of (B, C, H, W) `images` at `view_count` angles evenly in [0, pi)."""
    forward_map = Projection(tuple(images.shape[2:]), images.shape[3])
    angles = torch.arange(view_count)[None, :, None] * math.pi / view_count
    values = [forward_map(ContinuousField.from_grid(batch), angles) for batch in images.split(32)]
    return Observed(forward_map, angles, torch.cat(values))


def score_encoder(
    encoder: Encoder, signals: Sequence[Signal], report_progress: Callable[[int], None]
) -> Scores:
    """Return the `encoder` scores of `tnf eval`, with one entry for each size of context.

    Scattered points and sinograms among the preprocessed `signals` are skipped, since their true
    values are unknown. `report_progress` is called with the number of signals done so far.
    """
    signal_type, observations = (
        encoder.tokenizer.signal_type,
        encoder.metadata.settings.observations,
    )
    assert observations
    errors = {size: ErrorAccumulator(signal_type) for size in _CONTEXT_SIZES[observations]}
    coverages: dict[float, list[float]] = {size: [] for size in errors}
    rng = torch.Generator().manual_seed(0)
    for index, signal in enumerate(signals):
        values = get_signal_values(signal, signal_type, torch.device("cpu"))
        for size in errors if is_grid(signal) else ():
            if not (trial := _simulate_trial(observations, size, signal, values, rng)):
                continue
            _, mean, std = encoder.infer(trial.context, 0, trial.cameras, values.shape[2:])
            mean, std = (x.cpu().view_as(trial.target) for x in (mean, std))
            std = std / signal_type.get_offset_and_scale(std, axis=1)[1]
            mean = signal_type.normalize_values(mean, axis=1).float()
            errors[size].add_signal(mean, trial.target)
            is_counted = trial.is_unknown & trial.target.isfinite()
            coverages[size].append(compute_coverage(mean, std, trial.target, is_counted))
        report_progress(index + 1)
    contexts = [
        {
            "context_size": size,
            "sample_count": len(accumulator),
            **accumulator.compute_scores(),
            "coverage": compute_finite_mean(coverages[size]),
        }
        for size, accumulator in errors.items()
        if len(accumulator)
    ]
    return {"observations": observations, "contexts": contexts}


def _simulate_trial(
    observations: str, size: float, signal: Signal, values: Tensor, rng: torch.Generator
) -> _Trial | None:
    """Return a context of `size` from a signal and its `values`, unless it has too few views."""
    if observations == "points":
        is_hidden = (torch.rand(values.shape[2:], generator=rng) >= size).expand_as(values)
        return _Trial(
            observe_masked_grid(values.masked_fill(is_hidden, math.nan)), values, is_hidden
        )
    if observations == "projections":
        context = project_images(values.nan_to_num(), int(size))
        return _Trial(context, values, values > _BACKGROUND_MARGIN)
    assert isinstance(signal, Observed)
    views = torch.randperm(len(values), generator=rng)
    if not len(target_views := views[int(size) :][:_MAX_TARGET_VIEWS]):
        return None
    target, context = values[target_views], signal.gather_measurements(views[None, : int(size)])
    is_foreground = (target < 1 - _BACKGROUND_MARGIN).any(dim=1, keepdim=True).expand_as(target)
    return _Trial(context, target, is_foreground, signal.sensors[0, target_views])
