"""Reconstructs preprocessed signals from their tokens, and accumulates the errors.

The values of a signal are a (V, C, *size) tensor, normalized to [0, 1], with NaN where missing. V
counts a scene's views, and is otherwise 1. Scattered points and sinograms are (1, C, K).
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from more_itertools import map_reduce
from torch import Tensor

from tnf_core.decoders import Decoder
from tnf_core.decoders.batch_encoder import BatchEncoder, compute_batch_size
from tnf_core.evaluation.metrics import compute_frechet_distance, compute_ssim
from tnf_core.evaluation.perceptual import DistanceNetwork, FeatureNetwork
from tnf_core.forward import Observed, Pixels, Views
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import get_signal_shape, restore_grid, stack_signals
from tnf_core.kinds import Kind
from tnf_core.ops.metrics import convert_mse_to_psnr

type Scores = dict[str, Any]
"""Results by name, as JSON values."""

_IMAGES_PER_NETWORK_CALL = 8


def is_grid(signal: Signal) -> bool:
    """Return whether the values of `signal` lie on grids, as those of an array or a scene do."""
    return not isinstance(signal, Observed) or isinstance(signal.forward_map, Pixels | Views)


def get_signal_values(signal: Signal, signal_type: Kind, device: torch.device) -> Tensor:
    """Return the values of one preprocessed `signal`, on `device`."""
    if isinstance(signal := restore_grid(signal), np.ndarray):
        return stack_signals([signal], device)
    return _arrange_measurements(signal, signal.values.to(device).float(), signal_type)


def _arrange_measurements(signal: Observed, measurements: Tensor, signal_type: Kind) -> Tensor:
    if isinstance(signal.forward_map, Views):
        return measurements[0].unflatten(1, (*signal.forward_map.size, -1)).movedim(-1, 1)
    return measurements.reshape(1, -1, signal_type.channels).mT


def encode_signals(encoder: BatchEncoder, signals: Sequence[Signal]) -> list[Tensor]:
    """Return the (N, d) tokens of each of `signals` as a store would return them."""
    batch = encoder(signals)
    return [
        torch.from_numpy(x * y).float() for x, y in zip(batch.tokens, batch.scales, strict=True)
    ]


def reconstruct_signals(encoder: BatchEncoder, signals: Sequence[Signal]) -> list[Tensor]:
    """Return the values of each of `signals` after encoding, rounding for a store and decoding."""
    signal_type, tokens = encoder.decoder.config.signal, encode_signals(encoder, signals)
    groups = map_reduce(
        range(len(signals)),
        lambda i: (get_signal_shape(signals[i], signal_type.size), _is_array(signals[i])),
    )
    values: dict[int, Tensor] = {}
    for (shape, is_array), indices in groups.items():
        decoder = encoder.decoder.with_shape(shape)
        batch = torch.stack([tokens[index] for index in indices]).to(decoder.device)
        if is_array:
            batches = batch.split(compute_batch_size(decoder))
            results = (row for x in batches for row in decoder.render_grid(x, shape).split(1))
        else:
            results = (
                _measure_tokens(decoder, x, signals[i]) for x, i in zip(batch, indices, strict=True)
            )
        values.update(zip(indices, results, strict=True))
    return [clamp_values(values[index], signal_type) for index in range(len(signals))]


def _is_array(signal: Signal) -> bool:
    return not isinstance(signal, Observed) or isinstance(signal.forward_map, Pixels)


def _measure_tokens(decoder: Decoder, tokens: Tensor, signal: Any) -> Tensor:
    """Return the values that the sensors of `signal` measure of the field of (N, d) `tokens`."""
    field = decoder.to_field(tokens[None]).cache_grids()
    # One view at a time bounds the memory of a scene.
    step = 1 if isinstance(signal.forward_map, Views) else signal.shape[1]
    chunks = signal.sensors.to(decoder.device).split(step, dim=1)
    measurements = torch.cat([signal.forward_map(field, sensors) for sensors in chunks], dim=1)
    return _arrange_measurements(signal, measurements, decoder.config.signal)


def clamp_values(values: Tensor, signal_type: Kind) -> Tensor:
    """Return `values` within [0, 1] if the signal type is bounded, as `decode` does."""
    return values.clamp(0, 1) if signal_type.is_bounded else values


def convert_to_images(values: Tensor, targets: Tensor) -> Iterator[Tensor]:
    """Yield 2D `values` in batches for a network: in [0, 1], and 0 where `targets` is missing."""
    yield from values.clamp(0, 1).where(targets.isfinite(), 0).split(_IMAGES_PER_NETWORK_CALL)


def extract_features(network: FeatureNetwork, values: Tensor, targets: Tensor) -> Tensor:
    """Return the (V, D) features of 2D `values` on the CPU, masked as `targets` is."""
    return torch.cat([*map(network.extract_features, convert_to_images(values, targets))]).cpu()


def compute_finite_mean(values: Sequence[float]) -> float | None:
    """Return the mean of the `values` that are not NaN, or None if there are none."""
    finite_values = [value for value in values if not math.isnan(value)]
    return fmean(finite_values) if finite_values else None


class ErrorAccumulator:
    """The errors of one method's estimates. It keeps a few numbers for each signal.

    Args:
        signal_type: Gives the units of `rmse` and `max_error`.
        distance_network: If given, adds its mean distance.
        feature_network: If given, adds the Frechet distance of the estimates from their targets.
    """

    def __init__(
        self,
        signal_type: Kind,
        distance_network: DistanceNetwork | None = None,
        feature_network: FeatureNetwork | None = None,
    ) -> None:
        self._signal_type = signal_type
        self._distance_network, self._feature_network = distance_network, feature_network
        self._psnrs, self._ssims, self._distances = array("d"), array("d"), array("d")
        self._squared_errors = self._counts = self._max_errors = torch.zeros(()).double()
        self._features: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._psnrs)

    def add_signal(self, estimate: Tensor, target: Tensor, is_grid: bool = True) -> Scores:
        """Record the errors of the values `estimate`, and return their `psnr` and `ssim`."""
        is_observed, axes = target.isfinite(), (0, *range(2, target.ndim))
        errors = (estimate - target).where(is_observed, 0).abs_()
        self._max_errors = self._max_errors.maximum(errors.amax(axes).cpu())
        squared_errors, counts = errors.square_().sum(axes).cpu(), is_observed.sum(axes).cpu()
        self._squared_errors = self._squared_errors + squared_errors.double()
        self._counts = self._counts + counts.double()
        self._psnrs.append(float(convert_mse_to_psnr(squared_errors.sum() / counts.sum())))
        self._ssims.append(compute_ssim(estimate, target) if is_grid else math.nan)
        if self._distance_network and is_grid:
            batches = (convert_to_images(values, target) for values in (estimate, target))
            distances = map(self._distance_network.compute_distances, *batches, strict=True)
            self._distances.append(float(torch.cat(list(distances)).mean()))
        if self._feature_network and is_grid:
            self._features.append(extract_features(self._feature_network, estimate, target))
        return {"psnr": self._psnrs[-1], "ssim": compute_finite_mean(self._ssims[-1:])}

    def compute_scores(self, target_features: Sequence[Tensor] = ()) -> Scores:
        """Return the means over the signals, and each channel's errors in the user's units.

        `target_features` are the `extract_features` of the targets. An undefined score is None.
        """
        errors = torch.stack(
            [(self._squared_errors / self._counts).sqrt(), self._max_errors.double()]
        )
        errors *= self._signal_type.get_offset_and_scale(errors, axis=1)[1]
        rmse, max_error = (
            [error if count else None for error, count in zip(row, self._counts, strict=True)]
            for row in errors.tolist()
        )
        scores = {
            "psnr": fmean(self._psnrs),
            "ssim": compute_finite_mean(self._ssims),
            "rmse": rmse,
            "max_error": max_error,
        }
        if self._distance_network:
            scores[self._distance_network.metric] = compute_finite_mean(self._distances)
        if self._feature_network:
            scores[self._feature_network.metric] = (
                compute_frechet_distance(torch.cat(self._features), torch.cat([*target_features]))
                if sum(map(len, self._features)) > 1
                else None
            )
        return scores
