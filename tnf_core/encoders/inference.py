"""The public interface for inference with a trained encoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.artifacts.metadata import EncoderMetadata
from tnf_core.decoders import Decoder
from tnf_core.encoders.calibration import interpolate_factors
from tnf_core.encoders.gaussian_process import GaussianProcess
from tnf_core.encoders.network import EncoderNetwork, Prediction
from tnf_core.errors import SampleError
from tnf_core.forward import ForwardMap, Observed
from tnf_core.forward.batching import get_signal_shape
from tnf_core.io.urls import Location
from tnf_core.learn_config import EncoderSettings
from tnf_core.learned_models import load_learned_model
from tnf_core.ops.resampling import downsample_bicubic
from tnf_core.series_windows import SeriesWindows
from tnf_core.tokenizer import Tokenizer

_BATCH_SIZE = 16


class PredictiveDistribution(NamedTuple):
    """An encoder's prediction for B contexts: a mixture of `sample_count` Gaussians for each."""

    decoder: Decoder
    prediction: Prediction
    """Has `sample_count` * B rows."""
    sample_count: int
    """The number of latent samples, or 1 for an encoder without a latent variable."""
    calibration: Tensor
    """The (B, 1, 1) factors on the standard deviation of measurements."""

    def compute_token_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of the tokens, both (B, N, d)."""
        return self._compute_mixture_moments(self.prediction.tokens, self.prediction.token_std)

    def compute_measurement_moments(
        self, forward_map: ForwardMap, sensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, K, V) mean and calibrated std of `forward_map` at `sensors`."""
        sensors = sensors.repeat(self.sample_count, 1, 1) if len(sensors) > 1 else sensors
        means = forward_map(self.decoder.to_field(self.prediction.tokens), sensors)
        stds = forward_map.compute_std(self.prediction.std_field, sensors)
        mean, std = self._compute_mixture_moments(means, stds)
        return mean, std * self.calibration

    def compute_measurement_std(self, forward_map: ForwardMap, sensors: Tensor) -> Tensor:
        """Return the (B, K, V) calibrated std of `forward_map` at `sensors`."""
        return self.compute_measurement_moments(forward_map, sensors)[1]

    def _compute_mixture_moments(self, means: Tensor, stds: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce the (sample_count * B, ...) moments of the components to (B, ...) moments."""
        means, stds = (tensor.unflatten(0, (self.sample_count, -1)) for tensor in (means, stds))
        mean = means.mean(dim=0)
        return mean, (stds.square() + (means - mean).square()).mean(dim=0).sqrt()


def predict_distribution(
    network: EncoderNetwork, decoder: Decoder, observed: Observed
) -> PredictiveDistribution:
    """Run `network` on the contexts `observed`, which may be empty. The result is deterministic."""
    if not observed.shape[1]:
        # Pad with one missing measurement, since many kernels reject empty tensors.
        observed = Observed(
            observed.forward_map,
            F.pad(observed.sensors, (0, 0, 0, 1), value=0.5),
            F.pad(observed.values, (0, 0, 0, 1), value=torch.nan),
        )
    latents, sample_count = None, 1
    if network.is_latent:
        sample_count = network.settings.latent_samples
        normal = network.encode_latents(observed)
        # All signals use the same noise, so that no result depends on the rest of its batch.
        rng = torch.Generator().manual_seed(0)
        noise = torch.randn(sample_count, 1, normal.mean.shape[1], generator=rng)
        latents = normal.mean + normal.stddev * (noise - noise.mean(dim=0)).to(decoder.device)
    prediction = network(decoder, observed, latents)
    factors = interpolate_factors(network.calibration, observed)
    return PredictiveDistribution(decoder, prediction, sample_count, factors)


def build_encoder_network(
    settings: EncoderSettings, decoder: Decoder, decoder_mse: float
) -> EncoderNetwork | GaussianProcess:
    """Return the untrained model of `settings.kind`. The arguments are `EncoderNetwork`'s."""
    network_class = GaussianProcess if settings.kind == "gp" else EncoderNetwork
    return network_class(settings, decoder, decoder_mse)


class InferenceResult(NamedTuple):
    """The result of `Encoder.infer`."""

    tokens: Tensor
    """The (B, N, d) inferred tokens."""
    mean: Tensor
    """The signals that `tokenizer.decode` returns for `tokens`. The `gp` encoder's have more detail
    than the tokens keep, and are NaN in a static mask."""
    std: Tensor
    """The standard deviation of each value of `mean`, in the same units, before any refinement."""


class Encoder:
    """A trained PONP encoder. Create one with `Encoder.load`.

    Attributes:
        network: The network.
        metadata: Its settings and training history.
        tokenizer: The tokenizer that decodes the inferred tokens.
    """

    def __init__(
        self,
        network: EncoderNetwork | GaussianProcess,
        metadata: EncoderMetadata,
        tokenizer: Tokenizer,
    ) -> None:
        self.network, self.metadata, self.tokenizer = network, metadata, tokenizer

    @classmethod
    def load(
        cls, url: Location, device: str | torch.device = "cpu", allow_kind: str | None = None
    ) -> Encoder:
        """Load an encoder and its tokenizer.

        Args:
            url: The output directory of `tnf learn`, or its `encoder` subdirectory.
            device: The device to load the weights onto.
            allow_kind: A custom signal type that the model may import, as in `Tokenizer.load`.

        Returns:
            The encoder, with frozen weights.

        Raises:
            TnfError: `url` has no trained encoder.
            CorruptError: A file is corrupt, or the decoder is not the one used in training.
        """

        def build_network(
            metadata: EncoderMetadata, tokenizer: Tokenizer
        ) -> EncoderNetwork | GaussianProcess:
            return build_encoder_network(metadata.settings, tokenizer.decoder, metadata.decoder_mse)

        return cls(*load_learned_model(EncoderMetadata, url, build_network, device, allow_kind))

    def can_encode(self, observed: Observed) -> bool:
        """Return whether the encoder was trained for the type of `observed.forward_map`."""
        return isinstance(observed.forward_map, self.network.task.forward_map_type)

    @torch.no_grad()
    def infer(
        self,
        given: Tensor | Observed,
        refine: int = 0,
        cameras: Any = None,
        size: Sequence[int] | None = None,
    ) -> InferenceResult:
        """Infer tokens, signals and their uncertainty from partial observations.

        Args:
            given: Observations of B signals, in any form that `tokenizer.encode` accepts.
            refine: The number of steps of test-time optimization against `given`. Signals with
                over twice the training maximum of projections or views are refined even at 0.
                The `gp` encoder fits `given` exactly, and ignores this.
            cameras: For scenes, the (V, 16) cameras to render. If None, a turntable.
            size: The output resolution. If None, the resolution used in training, or with `fNcM`
                tokens the length of the given series.

        Returns:
            (tokens, mean, std). `tokens` is (B, N, d). `mean` and `std` are (B, C, *size), or
            (B, V, 3, H, W) for scenes, in the signal's units.

        Raises:
            SampleError: The encoder was trained for another type of observations.
            ValueError: `given` holds no signals.
        """
        observed = self.tokenizer.to_observed(given)
        if not self.can_encode(observed):
            raise SampleError(
                f"this encoder takes {self.metadata.settings.observations}, not observations of "
                f"type {type(observed.forward_map).__name__}; train another encoder with "
                "--set encoder.observations=..."
            )
        if not len(observed):
            raise ValueError("given must hold at least one signal, not 0")
        if windows := SeriesWindows.from_observed(self.tokenizer.config, observed):
            return self._infer_windows(windows, refine, size or [windows.length])
        size = size or self.tokenizer.signal_type.size
        batches = [
            self._infer_batch(observed[start : start + _BATCH_SIZE], refine, cameras, size)
            for start in range(0, len(observed), _BATCH_SIZE)
        ]
        return InferenceResult(*map(torch.cat, zip(*batches, strict=True)))

    def _infer_posterior_means(
        self, process: GaussianProcess, observed: Observed, size: Sequence[int]
    ) -> InferenceResult:
        signal_type = self.tokenizer.signal_type
        posteriors = [
            process.compute_posterior(observed[row : row + 1]) for row in range(len(observed))
        ]
        means, stds, _ = map(torch.stack, zip(*posteriors, strict=True))
        tokens = self.tokenizer.decoder.encode(means)
        if tuple(size) != signal_type.size:
            means, stds = (
                F.interpolate(x, tuple(size), mode="nearest-exact") for x in (means, stds)
            )
        scale = signal_type.get_offset_and_scale(stds, axis=1)[1]
        return InferenceResult(tokens, signal_type.denormalize_values(means, axis=1), stds * scale)

    def _infer_windows(
        self, windows: SeriesWindows, refine_steps: int, size: Sequence[int]
    ) -> InferenceResult:
        results = [self.infer(window, refine_steps) for window in windows]
        tokens = windows.join_tokens([result.tokens for result in results])
        std = windows.join_values([result.std for result in results])
        mean = self.tokenizer.decode(tokens, size, shape=windows.length)
        return InferenceResult(tokens, mean, F.interpolate(std, tuple(size), mode="linear"))

    def _infer_batch(
        self, observed: Observed, refine_steps: int, cameras: Any, size: Sequence[int]
    ) -> InferenceResult:
        decoder, signal_type = self.tokenizer.decoder, self.tokenizer.signal_type
        if isinstance(self.network, GaussianProcess):
            return self._infer_posterior_means(self.network, observed, size)
        distribution = predict_distribution(self.network, decoder, observed)
        tokens, token_std = distribution.compute_token_moments()
        if refine_steps:
            tokens = decoder.optimize_tokens(observed, tokens, token_std, refine_steps)
        elif (out_of_range := self.network.task.is_out_of_range(observed)).any():
            tokens[out_of_range] = decoder.optimize_tokens(
                observed[out_of_range], tokens[out_of_range], token_std[out_of_range]
            )
        shape = signal_type.size
        if len(shape) == 1 and not decoder.config.cell_size:
            shape = get_signal_shape(observed, shape)
        render_size = signal_type.get_render_size(size, shape)
        std = signal_type.render_std(
            distribution.compute_measurement_std, render_size, cameras, decoder.device
        )
        # Neighboring errors are correlated, so the filter applies to the std, not the variance.
        # Its negative lobes could give values below zero.
        min_std = std.amin(dim=tuple(range(-len(size), 0)), keepdim=True)
        std = downsample_bicubic(std, size).maximum(min_std)
        mean = self.tokenizer.decode(tokens, size, cameras, shape=shape)
        return InferenceResult(tokens, mean, std)
