"""PONP's six encoders (3.1, 3.2): an aggregator, an optional latent, a trunk and a head."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

from tnf_core.decoders import Decoder
from tnf_core.encoders import aggregators, calibration, kriging
from tnf_core.encoders.heads import CellHead, build_head
from tnf_core.encoders.tasks import MAX_CONTEXT_POINTS, TASKS, PointsTask, ProjectionsTask
from tnf_core.errors import TnfError
from tnf_core.forward import Observed
from tnf_core.learn_config import EncoderSettings
from tnf_core.ops.fields import ContinuousField
from tnf_core.ops.layers import build_mlp, enable_autocast, list_linear_weights

_LATENT_DIM, _GLOBAL_MIXING_RANK = 32, 32


class Prediction(NamedTuple):
    """The output of `EncoderNetwork`."""

    tokens: Tensor
    """The (B, N, d) mean of the tokens."""
    token_std: Tensor
    """Their (B, N, d) standard deviation."""
    std_field: ContinuousField
    """The field from which `ForwardMap.compute_std` derives each measurement's std."""


class MixerBlock(nn.Module):
    """Residual block for (B, prod(shape), width) features.

    Adds a depthwise convolution and a rank-32 global mixing term to the normalized input, then
    applies a per-position MLP.
    """

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.shape, kernel_size = shape, 9 if len(shape) == 1 else 3
        conv_class = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 1]
        # The depthwise convolution.
        self.near = conv_class(width, width, kernel_size, padding=kernel_size // 2, groups=width)
        # The down and up projections of the global mixing term, over positions.
        position_count = math.prod(shape)
        self.gather = nn.Parameter(
            torch.randn(_GLOBAL_MIXING_RANK, position_count) / position_count**0.5
        )
        self.scatter = nn.Parameter(torch.zeros(position_count, _GLOBAL_MIXING_RANK))
        self.far = build_mlp(width, 2 * width, width)  # The MLP of the global mixing term.
        self.own = build_mlp(width, 2 * width, width)  # The per-position MLP.

    def forward(self, x: Tensor) -> Tensor:
        normalized = F.layer_norm(x, x.shape[-1:]).to(x.dtype)
        channels_first = normalized.unflatten(1, self.shape).movedim(-1, 1)
        local_term = self.near(channels_first).movedim(1, -1).flatten(1, -2)
        down, up = (weights.expand(len(x), -1, -1) for weights in (self.gather, self.scatter))
        return x + self.own(normalized + local_term + up.bmm(self.far(down.bmm(normalized))))


def _expand_scalar_calibration(
    _network: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Upgrade a `state` of encoder format 1, which has one factor for all context sizes."""
    state[f"{prefix}calibration"] = state[f"{prefix}calibration"].expand(calibration.KNOT_COUNT)


class EncoderNetwork(nn.Module):
    """Predicts tokens and standard deviations from observations.

    Args:
        settings: Encoder settings with defaults applied.
        decoder: The frozen decoder. It is not stored but passed to each `forward` call, so that
            its weights are not in this module's `state_dict`.
        decoder_mse: The decoder's reconstruction error, used as the observation noise variance.

    Raises:
        TnfError: `settings.kind`, `settings.observations` and the decoder are incompatible.
    """

    def __init__(self, settings: EncoderSettings, decoder: Decoder, decoder_mse: float) -> None:
        super().__init__()
        assert settings.kind and settings.observations and settings.width and settings.depth
        self.settings, width, signal_type = settings, settings.width, decoder.config.signal
        signal_type.validate_observations(settings.observations)
        self.task = TASKS[settings.observations](signal_type, settings.context, decoder_mse**0.5)
        pixel_count = math.prod(signal_type.size)
        if isinstance(self.task, PointsTask):
            self.task.allows_dense_context = (
                settings.kind == "conv" or pixel_count <= MAX_CONTEXT_POINTS
            )
        self.slots = build_head(decoder, width)  # The output head.
        # The position embedding.
        self.places = nn.Parameter(0.5 * torch.randn(math.prod(self.slots.shape), width))
        self.gatherer = self._build_aggregator(width, settings.heads or 1)  # The aggregator.
        is_small = (
            pixel_count <= kriging.MAX_PIXELS and signal_type.channels <= kriging.MAX_CHANNELS
        )
        self.kriging = None
        if is_small and isinstance(self.gatherer, aggregators.PatchAggregator):
            self.kriging = kriging.Kriging(signal_type.size, signal_type.channels, decoder_mse)
        self.is_latent = settings.kind.endswith("lnp")
        if self.is_latent:
            self.latent = aggregators.MeanAggregator(self.task, width, 2 * _LATENT_DIM)
            self.embed_latent = build_mlp(_LATENT_DIM, 2 * width, width)
        self.trunk = nn.Sequential(
            *(MixerBlock(self.slots.shape, width) for _ in range(settings.depth))
        )
        # The (N, d) mean and the (d,) standard deviation of the training tokens.
        self.centre = nn.Buffer(torch.zeros(decoder.config.tokens))
        self.unit = nn.Buffer(torch.ones(decoder.config.tokens[1]))
        # The factors on the std of measurements that `EncoderTraining.finish_training` sets.
        self.calibration = nn.Buffer(torch.ones(calibration.KNOT_COUNT))
        self.register_load_state_dict_pre_hook(_expand_scalar_calibration)
        # The log of a factor on the std of auxiliary targets. It starts below 1, since errors
        # partly cancel along a ray.
        self.log_gain = nn.Parameter(torch.tensor(-1.0))

    def _build_aggregator(self, width: int, head_count: int) -> nn.Module | None:
        """Return the aggregator for `settings.kind`. `lnp` has none: it uses only its latent."""
        encoder_type, task, head = self.settings.kind, self.task, self.slots
        if encoder_type in ("cnp", "lnp"):
            return aggregators.MeanAggregator(task, width, width) if encoder_type == "cnp" else None
        if encoder_type == "vit" and self.settings.observations == "points":
            raise TnfError(
                "encoder.kind=vit takes views or projections, but encoder.observations is points; "
                "use --set encoder.kind=attn-cnp"
            )
        if encoder_type != "conv":
            self_attention_depth = 2 if encoder_type == "vit" else 0
            return aggregators.AttentionAggregator(
                task, width, head_count, self_attention_depth, head.shape
            )
        if isinstance(head, CellHead) and isinstance(task, PointsTask):
            return aggregators.PatchAggregator(task, width, head.grid)
        if isinstance(head, CellHead) and isinstance(task, ProjectionsTask):
            return aggregators.BackProjectionAggregator(task, width, head.grid)
        decoder_type = "the `local`" if isinstance(head, CellHead) else "a cross-attention"
        raise TnfError(
            "encoder.kind=conv takes points or projections with the `local` decoder, not "
            f"{self.settings.observations} with {decoder_type} decoder; "
            "use --set encoder.kind=attn-cnp"
        )

    def encode_latents(self, observed: Observed) -> Normal:
        """Return the (B, _LATENT_DIM) latent distribution given `observed`. Needs `is_latent`."""
        with enable_autocast(self.places.device):
            mean, std_logit = self.latent(observed)[:, 0].float().chunk(2, dim=1)
        return Normal(mean, 0.02 + torch.sigmoid(std_logit - 2), validate_args=False)

    def forward(
        self, decoder: Decoder, observed: Observed, latents: Tensor | None = None
    ) -> Prediction:
        """Predict the tokens of `decoder` from the B contexts in `observed`.

        With (L, B, _LATENT_DIM) `latents`, the prediction has L * B rows.
        """
        base_tokens: Tensor = self.centre
        aggregator_inputs = [observed, self.places]
        if isinstance(self.gatherer, aggregators.PatchAggregator):
            if self.kriging:
                estimate = self.kriging(observed)
            else:
                estimate = observed.estimate_grid(self.task.signal_type.size)
            aggregator_inputs.append(estimate)
            # With this base, a fully observed signal starts from the solver's tokens.
            base_tokens = decoder.solve_dense(estimate.detach())
        with enable_autocast(self.places.device) as dtype:
            x = self.places + (self.gatherer(*aggregator_inputs) if self.gatherer else 0)
            if latents is not None:
                x = (x + self.embed_latent(latents)[:, :, None]).flatten(0, 1)
            x = self.trunk(x.to(dtype))
        features = F.layer_norm(x.float(), x.shape[-1:])
        offset, log_std = self.slots.predict_tokens(features, decoder)
        token_std = self.unit * (log_std.clamp(-8, 4) - 1).exp()
        tokens = base_tokens + self.unit * offset
        return Prediction(tokens, token_std, self.slots.predict_std_field(features))

    def list_weight_matrices(self) -> list[nn.Parameter]:
        """Return the linear weights of the trunk and the aggregators, which Muon optimizes."""
        modules = [self.trunk, *([self.gatherer] if self.gatherer else [])]
        return list_linear_weights(*modules, *([self.latent] if self.is_latent else []))
