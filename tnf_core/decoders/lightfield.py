"""The paper's decoder for scenes: rays query the tokens through stacked cross-attention (4.3)."""

import torch
from torch import Tensor, nn

from tnf_core.config import Config
from tnf_core.decoders.attention import CrossAttentionDecoder, Sine
from tnf_core.forward.views import compute_nearest_points
from tnf_core.ops.layers import AttentionBlock, build_mlp, enable_autocast, list_linear_weights


class LightFieldDecoder(CrossAttentionDecoder):
    """The `lightfield` decoder, which maps a ray to its color.

    A coordinate has 6 values: the ray's origin, in units of `signal.extent`, and its unit
    direction. Attention weights are averaged over the blocks.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        settings, width = self.settings, self.settings.width
        if settings.frequency:
            self.embed_rays: nn.Module = Sine(6, width, bound=1 / 3)
        else:
            # One MLP for the origin, and one for the direction.
            output_widths = (width // 2, width - width // 2)
            self.embed_rays = nn.ModuleList(
                build_mlp(3, width, width, output_width) for output_width in output_widths
            )
        indexed_token_dim = config.tokens[1] + settings.index_width
        self.embed_tokens = build_mlp(indexed_token_dim, width, width, width)
        self.token_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            AttentionBlock(width, settings.heads, nn.GELU) for _ in range(settings.blocks)
        )
        hidden_widths = [settings.mlp_width] * (settings.mlp_layers - 1)
        self.mlp = build_mlp(width, *hidden_widths, config.signal.channels)

    def compute_context(self, indexed_tokens: Tensor) -> Tensor:
        return self.token_norm(self.embed_tokens(indexed_tokens))

    def compute_outputs(self, coords: Tensor, context: Tensor) -> Tensor:
        x = self._embed_queries(coords, len(context))
        with enable_autocast(x.device, not self.settings.float32):
            for block in self.blocks:
                x = block(x, context)
            x = self.mlp[:-1](x)
        return self.mlp[-1](x.float())

    def compute_attention_weights(self, coords: Tensor, context: Tensor) -> Tensor:
        x = self._embed_queries(coords, len(context))
        weights_by_block = []
        for block in self.blocks:
            assert isinstance(block, AttentionBlock)
            weights_by_block.append(block.compute_attention_weights(x, context))
            x = block(x, context)
        return torch.stack(weights_by_block).mean(dim=0)

    def _embed_queries(self, rays: Tensor, batch_size: int) -> Tensor:
        origins, directions = rays.chunk(2, dim=-1)
        if isinstance(self.embed_rays, nn.ModuleList):
            embed_origins, embed_directions = self.embed_rays
            features = torch.cat([embed_origins(origins), embed_directions(directions)], dim=-1)
        else:
            positions = self.settings.frequency * compute_nearest_points(rays)
            features = self.embed_rays(torch.cat([positions, directions], dim=-1))
        return features.expand(batch_size, -1, -1)

    def list_weight_matrices(self) -> list[nn.Parameter]:
        return list_linear_weights(self.embed_tokens[2:], self.blocks, self.mlp[:-1])

    @property
    def elements_per_signal(self) -> int:
        return super().elements_per_signal * self.settings.blocks
