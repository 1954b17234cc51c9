"""Scores a tokenizer against the original signals, beside patch PCA at the same budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from more_itertools import constrained_batches
from torch import Tensor

from tnf_core.decoders import Decoder
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.evaluation.patch_pca import PcaBaseline
from tnf_core.evaluation.perceptual import DistanceNetwork, FeatureNetwork
from tnf_core.evaluation.reconstruction import (
    ErrorAccumulator,
    Scores,
    clamp_values,
    extract_features,
    get_signal_values,
    is_grid,
    reconstruct_signals,
)
from tnf_core.forward.base import Signal
from tnf_core.kinds import Kind

_WORST_SAMPLE_COUNT = 5
# The limits of the signals that are held in memory: to fit patch PCA, and in one batch.
_MAX_PCA_ELEMENTS, _MAX_PCA_SIGNALS = 48 << 20, 4096
_MAX_BATCH_ELEMENTS = 1 << 23


class NamedSignal(NamedTuple):
    """A preprocessed signal, and where it was read."""

    shard: str
    key: str
    signal: Signal


def count_elements(sample: NamedSignal) -> int:
    """Return the number of values in the signal of `sample`."""
    return math.prod(sample.signal.shape)


def compute_pca_sample_limit(signal_type: Kind) -> int:
    """Return the number of signals of `signal_type.size` that patch PCA is fitted on, at most."""
    element_count = signal_type.channels * math.prod(signal_type.size)
    return min(max(_MAX_PCA_ELEMENTS // element_count, 2), _MAX_PCA_SIGNALS)


def take_samples(
    samples: Iterator[NamedSignal], max_count: int, max_elements: int
) -> list[NamedSignal]:
    """Consume and return the first `samples`: at least two, and then up to either limit."""
    selected, element_count = [], 0
    for sample in samples:
        selected.append(sample)
        element_count += count_elements(sample)
        if len(selected) >= max_count or (element_count >= max_elements and len(selected) > 1):
            break
    return selected


def score_tokenizer(
    decoder: Decoder,
    samples: Iterator[NamedSignal],
    training_samples: Iterator[NamedSignal] | None = None,
    distance_network: DistanceNetwork | None = None,
    feature_network: FeatureNetwork | None = None,
    batch_size: int | None = None,
) -> Scores:
    """Return the reconstruction scores of `tnf eval`, which docs/evaluation.md lists.

    Args:
        decoder: The model. Its tokens are rounded to `store.dtype`.
        samples: One or more test signals, which are read once.
        training_samples: The signals to fit patch PCA on. If None, it is cross-validated.
        distance_network: If given, adds its mean distance.
        feature_network: If given, adds the Frechet distance in its features.
        batch_size: As in `BatchEncoder`.
    """
    signal_type, device = decoder.config.signal, decoder.device
    if training_samples is None:
        pca_samples = take_samples(samples, _MAX_PCA_SIGNALS, _MAX_PCA_ELEMENTS)
        samples = chain(pca_samples, samples)
    else:
        pca_samples = take_samples(training_samples, _MAX_PCA_SIGNALS, _MAX_PCA_ELEMENTS)
    baseline = _fit_baseline(decoder, pca_samples, is_cross_validated=training_samples is None)
    encoder = BatchEncoder(decoder, decoder.config.store.dtype, batch_size)
    errors, baseline_errors = (
        ErrorAccumulator(signal_type, distance_network, feature_network) for _ in range(2)
    )
    target_features: list[Tensor] = []
    worst_samples: list[Scores] = []
    float_count = baseline_float_count = 0
    for batch in constrained_batches(
        samples,
        _MAX_BATCH_ELEMENTS,
        max(encoder.batch_size, 32),
        count_elements,
        strict=False,
    ):
        estimates = reconstruct_signals(encoder, [sample.signal for sample in batch])
        for (shard, key, signal), estimate in zip(batch, estimates, strict=True):
            target = get_signal_values(signal, signal_type, device)
            scores = errors.add_signal(estimate, target, is_grid(signal))
            worst_samples.append({"key": key, "shard": shard, **scores})
            float_count += _count_floats(decoder, target.shape[2:] if is_grid(signal) else None)
            if feature_network and is_grid(signal):
                target_features.append(extract_features(feature_network, target, target))
            if baseline and is_grid(signal):
                values, count = baseline.reconstruct_signal(len(baseline_errors), target)
                baseline_errors.add_signal(clamp_values(values, signal_type), target)
                baseline_float_count += count
        worst_samples = sorted(worst_samples, key=itemgetter("psnr"))[:_WORST_SAMPLE_COUNT]
    baseline_scores = None
    if baseline and len(baseline_errors):
        baseline_scores = {
            "patch_shape": list(baseline.patch_shape),
            "is_cross_validated": baseline.is_cross_validated,
            "training_sample_count": baseline.signal_count,
            "sample_count": len(baseline_errors),
            "floats_per_sample": baseline_float_count / len(baseline_errors),
            **baseline_errors.compute_scores(target_features),
        }
    networks = filter(None, [distance_network, feature_network])
    return {
        "sample_count": len(errors),
        "floats_per_sample": float_count / len(errors),
        **errors.compute_scores(target_features),
        "networks": {network.metric: network.name for network in networks},
        "patch_pca": baseline_scores,
        "worst_samples": worst_samples,
    }


def _count_floats(decoder: Decoder, shape: Sequence[int] | None) -> int:
    """Return the number of token values of a signal of `shape`, by default `signal.size`."""
    return math.prod((decoder.with_shape(shape) if shape else decoder).config.tokens)


def _fit_baseline(
    decoder: Decoder, samples: Sequence[NamedSignal], is_cross_validated: bool
) -> PcaBaseline | None:
    """Return patch PCA of the `samples` that are grids, or None if there are fewer than two."""
    grids = [
        get_signal_values(sample.signal, decoder.config.signal, decoder.device)
        for sample in samples
        if is_grid(sample.signal)
    ]
    if len(grids) < 2:
        return None
    return PcaBaseline(grids, lambda shape: _count_floats(decoder, shape), is_cross_validated)
