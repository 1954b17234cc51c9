"""Output heads, which map (B, S, width) features to tokens and standard deviations.

A head's `shape` is the grid of its S feature positions.
"""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from tnf_core.decoders import Decoder
from tnf_core.decoders.attention import Sine
from tnf_core.decoders.local.cells import CellGrid
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.ops import lanczos
from tnf_core.ops.fields import ContinuousField
from tnf_core.ops.layers import AttentionBlock, make_zero_linear

_SERIES_PATCH_SIZE, _MAX_SERIES_PATCHES = 4, 256


class TokenHead(nn.Module):
    """The head for a cross-attention `decoder`, with one feature position for each token."""

    def __init__(self, decoder: Decoder, width: int) -> None:
        super().__init__()
        (token_count, token_dim), signal_type = decoder.config.tokens, decoder.config.signal
        self.shape: tuple[int, ...] = (token_count,)
        self.head = make_zero_linear(width, 2 * token_dim)
        self.embed_coords = Sine(
            len(signal_type.domain), width, bound=signal_type.encoder_defaults.coordinate_frequency
        )
        self.block = AttentionBlock(width, 1)
        self.spread_head = make_zero_linear(width, signal_type.channels)  # Outputs the std field.

    def predict_tokens(self, features: Tensor, decoder: Decoder) -> tuple[Tensor, Tensor]:
        """Return the offset of the normalized tokens and their log std, both (B, N, d)."""
        offset, log_std = self.head(features).chunk(2, dim=-1)
        return offset, log_std

    def predict_std_field(self, features: Tensor) -> ContinuousField:
        """Return the field for `ForwardMap.compute_std`, centered on 0.5 (PONP 3.3)."""

        def query_field(coords: Tensor) -> Tensor:
            queries = self.embed_coords(coords).expand(len(features), -1, -1)
            return 0.5 + self.spread_head(self.block(queries, features)) / 8

        return ContinuousField.from_function(query_field, features.device)


class CellHead(nn.Module):
    """The head for a `local` decoder, with one feature position for each cell.

    The decoder may cover a series with a single cell, so for a series the head has its own finer
    grid, on which it predicts values that it then projects onto tokens.
    """

    def __init__(self, decoder: LocalDecoder, width: int) -> None:
        super().__init__()
        grid, signal_type = decoder.grid, decoder.config.signal
        self.is_series = len(grid.shape) == 1
        if self.is_series:
            length = signal_type.size[0]
            patch_count = min(-(-length // _SERIES_PATCH_SIZE), _MAX_SERIES_PATCHES)
            patch_size = -(-length // patch_count)
            grid = CellGrid((patch_count,), (patch_size,), (1,), 1, signal_type.channels)
            # Outputs the tokens' log std.
            self.token_spread = make_zero_linear(width, math.prod(decoder.config.tokens))
        self.grid, self.shape = grid, grid.shape
        output_dim = grid.cell_element_count if self.is_series else 2 * grid.code_dim
        self.head = make_zero_linear(width, output_dim)
        self._std_grid = grid
        if std_cell_shape := signal_type.encoder_defaults.std_cell_shape:
            self._std_grid = replace(grid, cell_shape=std_cell_shape, padding=None)
        # Outputs the std field.
        self.spread_head = make_zero_linear(width, self._std_grid.cell_element_count)

    def predict_tokens(self, features: Tensor, decoder: Decoder) -> tuple[Tensor, Tensor]:
        """Return the offset of the normalized tokens and their log std, both (B, N, d)."""
        assert isinstance(decoder, LocalDecoder)
        cells, token_shape = self.head(features).unflatten(1, self.shape), decoder.config.tokens
        if self.is_series:
            series = self.grid.to_pixels(cells / 4, decoder.grid.field_shape)
            codes = decoder.grid.to_cells(series) @ decoder.components.T
            log_std = self.token_spread(features.mean(dim=1)).unflatten(1, token_shape)
            return decoder.grid.pack_tokens(codes @ decoder.to_tokens, token_shape), log_std
        halves = cells.chunk(2, dim=-1)
        offset, log_std = (self.grid.pack_tokens(half, token_shape) for half in halves)
        return offset, log_std

    def predict_std_field(self, features: Tensor) -> ContinuousField:
        """Return the field for `ForwardMap.compute_std`, centered on 0.5 (PONP 3.3)."""
        cells = self.spread_head(features).unflatten(1, self.shape) / 8
        render_grid = partial(self._std_grid.to_pixels, cells)
        size = self._std_grid.field_shape
        return ContinuousField(
            lambda coords: lanczos.sample_points(render_grid(size), coords),
            render_grid,
            features.device,
        )


def build_head(decoder: Decoder, width: int) -> TokenHead | CellHead:
    """Return the head that matches `decoder`, for features of dimension `width`."""
    if isinstance(decoder, LocalDecoder):
        return CellHead(decoder, width)
    return TokenHead(decoder, width)
