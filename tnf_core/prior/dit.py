"""The diffusion transformer (Peebles and Xie), with adaLN-Zero, over a set of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.learn_config import PriorSettings
from tnf_core.ops.layers import (
    apply_attention,
    build_mlp,
    embed_sinusoidal,
    enable_autocast,
    list_linear_weights,
    make_zero_linear,
)

_TIME_EMBEDDING_DIM = 128


def _apply_adaptive_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


class DiTBlock(nn.Module):
    """A residual block of self-attention with `head_count` heads and an MLP, with adaLN-Zero."""

    def __init__(self, width: int, head_count: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.output = nn.Linear(width, width)
        self.feed_forward = build_mlp(width, 4 * width, width, activation=activation)
        # Initialized to zero, so that each block starts as the identity.
        self.modulation = make_zero_linear(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """Transform (B, N, width) features `x`, given a (B, 1, width) `condition`."""
        modulation = self.modulation(condition)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=-1)
        normalized = _apply_adaptive_norm(x, shift, scale)
        Q, K, V = (layer(normalized) for layer in self.qkv)
        x = torch.addcmul(x, gate, self.output(apply_attention(Q, K, V, self.head_count)))
        normalized = _apply_adaptive_norm(x, mlp_shift, mlp_scale)
        return torch.addcmul(x, mlp_gate, self.feed_forward(normalized))


class DiT(nn.Module):
    """A transformer conditioned on a diffusion time and a label.

    Args:
        token_count: N, the sequence length.
        input_dim: Features of each input token.
        output_dim: Features of each output token.
        class_count: The number of labels. The label id `class_count` means unconditional.
        settings: Prior settings with defaults applied.
    """

    def __init__(
        self,
        token_count: int,
        input_dim: int,
        output_dim: int,
        class_count: int,
        settings: PriorSettings,
    ) -> None:
        super().__init__()
        width, block_count, head_count = settings.width, settings.depth, settings.heads
        assert width and block_count and head_count
        activation = nn.GELU if settings.objective == "ddpm" else nn.ReLU
        self.embed = nn.Linear(input_dim, width)
        # The position embedding.
        self.places = nn.Parameter(embed_sinusoidal(torch.arange(token_count), width))
        self.embed_time = build_mlp(_TIME_EMBEDDING_DIM, width, width, activation=nn.SiLU)
        # The label embedding. Its last row is for unconditional prediction.
        self.labels = nn.Parameter(0.02 * torch.randn(class_count + 1, width))
        self.blocks = nn.ModuleList(
            DiTBlock(width, head_count, activation) for _ in range(block_count)
        )
        self.modulation = make_zero_linear(width, 2 * width)
        self.head = make_zero_linear(width, output_dim)

    def forward(self, tokens: Tensor, times: Tensor, labels: Tensor) -> Tensor:
        """Map (B, N, input_dim) `tokens` to (B, N, output_dim).

        `times` is (B,), in [0, 1000], and `labels` is (B,) label ids.
        """
        time_embedding = self.embed_time(embed_sinusoidal(times, _TIME_EMBEDDING_DIM))
        condition = time_embedding + F.embedding(labels, self.labels)
        condition = F.silu(condition)[:, None]  # (B, 1, width)
        x = self.embed(tokens) + self.places
        with enable_autocast(x.device) as dtype:
            # The deeper GPU models keep the residual stream in float32. On a CPU, the casts that
            # this needs are too slow.
            x = x if x.is_cuda else x.to(dtype)
            for block in self.blocks:
                x = block(x, condition)
        x = _apply_adaptive_norm(x.float(), *self.modulation(condition).chunk(2, dim=-1))
        return self.head(x)

    def list_weight_matrices(self) -> list[nn.Parameter]:
        """Return the attention and MLP weight matrices, which Muon optimizes."""
        blocks = (block for block in self.blocks if isinstance(block, DiTBlock))
        return list_linear_weights(
            *(layer for block in blocks for layer in (block.qkv, block.output, block.feed_forward))
        )
