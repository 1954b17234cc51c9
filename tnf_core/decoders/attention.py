"""The decoder of the TNF paper: coordinates query the tokens by cross-attention (3.2, 3.3)."""

import math
from abc import abstractmethod
from itertools import pairwise

import torch
from torch import Tensor, nn

from tnf_core.config import AttentionSettings, Config
from tnf_core.decoders.base import Decoder
from tnf_core.decoders.training.auto_decoding import AutoDecoderTraining
from tnf_core.ops.layers import (
    apply_attention,
    compute_attention_map,
    embed_sinusoidal,
    enable_autocast,
)
from tnf_core.training.module import TrainingDataset, TrainingModule

# Coordinates per forward pass, summed over the batch.
_CPU_QUERY_CHUNK_SIZE = 1 << 15
_GPU_QUERY_CHUNK_SIZE = 1 << 20


class Sine(nn.Linear):
    """The layer sin(Wx + b). W is uniform in [-bound, bound]; the default `bound` is SIREN's."""

    def __init__(self, in_features: int, out_features: int, bound: float | None = None) -> None:
        super().__init__(in_features, out_features)
        bound = bound or math.sqrt(6 / in_features)
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).sin()


class CrossAttentionDecoder(Decoder):
    """The base class of the paper's two decoders, which both train as auto-decoders."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.decoder, AttentionSettings)
        self.settings = config.decoder
        # The (N, index_width) sinusoidal embedding of each token's index.
        self.code = nn.Buffer(
            embed_sinusoidal(torch.arange(config.tokens[0]), self.settings.index_width),
            persistent=False,
        )
        self.add_initial_tokens()

    @abstractmethod
    def compute_context(self, indexed_tokens: Tensor) -> Tensor:
        """Return the (B, N, features) context that queries attend to.

        `indexed_tokens` is (B, N, d + index_width): each token followed by its index embedding.
        """

    @abstractmethod
    def compute_outputs(self, coords: Tensor, context: Tensor) -> Tensor:
        """Return the (B, K, C) outputs at (B or 1, K, D) `coords`, before the final activation."""

    @abstractmethod
    def compute_attention_weights(self, coords: Tensor, context: Tensor) -> Tensor:
        """Return the (B, K, N) attention weights from (B or 1, K, D) `coords` to the tokens."""

    def query(self, tokens: Tensor, coords: Tensor, return_attention: bool = False) -> Tensor:
        """Return the (B, K, C) values of (B, N, d) `tokens` at (B or 1, K, D) `coords`.

        If `return_attention` is true, return the (B, K, N) attention weights instead.
        """
        indexed_tokens = torch.cat([tokens, self.code.expand(len(tokens), -1, -1)], dim=-1)
        context = self.compute_context(indexed_tokens)
        max_query_count = _GPU_QUERY_CHUNK_SIZE if tokens.is_cuda else _CPU_QUERY_CHUNK_SIZE
        chunks = coords.split(max(max_query_count // max(len(tokens), 1), 256), dim=1)
        compute_chunk = self.compute_attention_weights if return_attention else self.compute_outputs
        values = torch.cat([compute_chunk(chunk, context) for chunk in chunks], dim=1)
        if return_attention:
            return values
        # An unbounded test signal may exceed the training set's range, so it has no sigmoid.
        return torch.sigmoid(values) if self.config.signal.is_bounded else values / 4 + 0.5

    def recipe(self, dataset: TrainingDataset) -> TrainingModule:
        return AutoDecoderTraining(self, dataset)

    @property
    def elements_per_signal(self) -> int:
        settings = self.settings
        point_count = min(settings.points or math.inf, math.prod(self.config.signal.size))
        features_per_point = settings.mlp_layers * settings.mlp_width + 4 * settings.width
        return int(point_count) * features_per_point // 2


class AttentionDecoder(CrossAttentionDecoder):
    """The `attention` decoder: one cross-attention layer, then an MLP with sine activations."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        settings, axis_count = self.settings, len(config.signal.domain)
        self.embed_tokens = Sine(config.tokens[1] + settings.index_width, settings.width)
        self.token_norm = nn.LayerNorm(settings.width)
        self.keys_values = nn.Linear(settings.width, 2 * settings.width)
        self.embed_coords = Sine(axis_count, settings.width, bound=1 / axis_count)
        self.residual_norm = nn.LayerNorm(settings.width)
        widths = [settings.width, *[settings.mlp_width] * (settings.mlp_layers - 1)]
        self.mlp = nn.Sequential(
            *(Sine(in_features, out_features) for in_features, out_features in pairwise(widths)),
            nn.Linear(widths[-1], config.signal.channels),
        )

    def compute_context(self, indexed_tokens: Tensor) -> Tensor:
        return self.keys_values(self.token_norm(self.embed_tokens(indexed_tokens)))  # K and V

    def compute_outputs(self, coords: Tensor, context: Tensor) -> Tensor:
        Q = self._embed_queries(coords, len(context))
        K, V = context.chunk(2, dim=-1)
        with enable_autocast(Q.device, not self.settings.float32):
            attended = apply_attention(Q, K, V, self.settings.heads)
            hidden = self.mlp[:-1](self.residual_norm(attended + Q))
        return self.mlp[-1](hidden.float())

    def compute_attention_weights(self, coords: Tensor, context: Tensor) -> Tensor:
        Q = self._embed_queries(coords, len(context))
        K, _ = context.chunk(2, dim=-1)
        return compute_attention_map(Q, K, self.settings.heads)

    def _embed_queries(self, coords: Tensor, batch_size: int) -> Tensor:
        # Runs in float32, since bfloat16 cannot distinguish the coordinates of adjacent pixels.
        queries = self.embed_coords(self.settings.frequency * (2 * coords - 1))
        return queries.expand(batch_size, -1, -1)

    def list_weight_matrices(self) -> list[nn.Parameter]:
        return []
