"""Attention, MLP and embedding layers shared by the decoders, the prior and the encoders."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.ops.devices import select_compute_dtype


@contextmanager
def enable_autocast(device: torch.device, enabled: bool = True) -> Iterator[torch.dtype]:
    """Autocast to bfloat16 if `enabled` and `device` supports it. Yields the compute dtype."""
    dtype = select_compute_dtype(device) if enabled else torch.float32
    with torch.autocast(device.type, torch.bfloat16, dtype != torch.float32, cache_enabled=False):
        yield dtype


def make_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Return a linear layer whose weight and bias are initialized to zero."""
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def embed_sinusoidal(positions: Tensor, width: int) -> Tensor:
    """Return the (..., width) sinusoidal embedding of `positions`, which may have any shape."""
    frequencies = 10_000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)[..., :width]


def _split_heads(features: Tensor, head_count: int) -> Tensor:
    """Reshape (B, length, width) to (B, head_count, length, width / head_count)."""
    return features.unflatten(-1, (head_count, -1)).transpose(1, 2)


def _compute_attention_weights(Q: Tensor, K: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return softmax(Q K^T / sqrt(d) + bias) for (B, head_count, length, d) `Q` and `K`."""
    logits = Q @ (K.mT / math.sqrt(Q.shape[-1]))
    return (logits if bias is None else logits + bias.to(logits.dtype)).softmax(dim=-1)


def apply_attention(
    Q: Tensor, K: Tensor, V: Tensor, head_count: int, bias: Tensor | None = None
) -> Tensor:
    """Return the (B, L, width) output of multi-head attention.

    Args:
        Q: (B, L, width) queries.
        K: (B, M, width) keys.
        V: (B, M, width) values.
        head_count: Number of heads. Must divide `width`.
        bias: Added to the logits. Must broadcast to (B, head_count, L, M).
    """
    Q, K, V = (_split_heads(features, head_count) for features in (Q, K, V))
    if Q.is_cuda:
        output = F.scaled_dot_product_attention(Q, K, V, bias if bias is None else bias.to(V.dtype))
    else:
        # On a CPU the fused kernel is several times slower than this.
        output = _compute_attention_weights(Q, K, bias) @ V
    return output.transpose(1, 2).flatten(2)


def compute_attention_map(Q: Tensor, K: Tensor, head_count: int) -> Tensor:
    """Return the (B, L, M) weights of `apply_attention`, averaged over the heads."""
    Q, K = _split_heads(Q, head_count), _split_heads(K, head_count)
    return _compute_attention_weights(Q, K).mean(dim=1)


def build_mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Return an MLP with layer sizes `widths`, from input to output, and no final activation.

    Use the default ReLU unless a paper specifies otherwise: on a CPU, GELU costs as much as the
    matrix products.
    """
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class AttentionBlock(nn.Module):
    """Pre-norm transformer block: cross- or self-attention, then a feed-forward layer."""

    def __init__(self, width: int, head_count: int, activation: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.head_count = head_count
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.queries, self.keys_values = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = build_mlp(width, 2 * width, width, activation=activation)

    def forward(
        self, x: Tensor, context: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Return (B, L, width) `x` after attending to (B, M, width) `context` (default: itself).

        `bias` is added to the attention logits, as in `apply_attention`.
        """
        normalized = self.norms[0](x)
        K, V = self.keys_values(normalized if context is None else context).chunk(2, dim=-1)
        x = x + self.output(apply_attention(self.queries(normalized), K, V, self.head_count, bias))
        return x + self.feed_forward(self.norms[1](x))

    def compute_attention_weights(self, x: Tensor, context: Tensor) -> Tensor:
        """Return the (B, L, M) weights with which `x` attends to `context`, averaged over heads."""
        Q, K = self.queries(self.norms[0](x)), self.keys_values(context).chunk(2, dim=-1)[0]
        return compute_attention_map(Q, K, self.head_count)


def list_linear_weights(*modules: nn.Module) -> list[nn.Parameter]:
    """Return the weight matrix of every `nn.Linear` in `modules` and their submodules."""
    layers = (layer for module in modules for layer in module.modules())
    return [layer.weight for layer in layers if isinstance(layer, nn.Linear)]  # type: ignore[misc]
