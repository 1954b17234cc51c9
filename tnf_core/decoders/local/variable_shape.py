"""The `local` decoder with `fNcM` tokens, whose weights do not depend on the signal's shape."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from tnf_core.config import Config
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.decoders.local.windows import Window, plan_windows
from tnf_core.forward import Observed, Pixels, observe_masked_grid
from tnf_core.forward.batching import to_unit_range
from tnf_core.forward.points import restore_masked_grid
from tnf_core.ops.masks import has_missing_values
from tnf_core.ops.metrics import convert_mse_to_psnr
from tnf_core.ops.resampling import resample_lanczos

# On a CPU, in the units of `elements_per_signal`. With f8c16, it is about 2.8 megapixels.
_MAX_WINDOW_ELEMENTS = 64 << 20


class VariableShapeDecoder(LocalDecoder):
    """Encodes and decodes signals of the shape that `with_shape` selects, large ones in windows.

    The windows overlap by the network's receptive field, so the learned steps and decoding give
    the result of a single pass. Adam steps (`decoder.polish`, series with gaps) and the
    interpolation of missing values have an unbounded receptive field, and give tokens of about
    equal error instead.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert config.cell_size
        self.cell_size = config.cell_size
        self._is_window = False
        # For a padded batch, the (B, axis_count) shapes of its signals.
        self._signal_shapes: Tensor | None = None

    def with_shape(self, shape: Sequence[int]) -> Self:
        if (shape := tuple(shape)) == self.config.signal.size:
            return self
        config = self.config
        # A shallow copy shares the dictionaries of parameters, buffers and submodules.
        decoder = copy.copy(self)
        decoder.config = config.model_copy(
            update={
                "signal": config.signal.model_copy(update={"size": shape}),
                "tokens": (math.prod(config.get_token_grid(shape)), config.tokens[1]),
            }
        )
        decoder.grid = decoder._build_grid()
        return decoder

    @property
    def supports_padded_batches(self) -> bool:
        # The pixel error of `decoder.polish` would include the padding.
        return not self.settings.polish

    def with_padded_batch(self, shapes: Sequence[Sequence[int]]) -> Self:
        if len(set(map(tuple, shapes))) == 1:
            return self.with_shape(shapes[0])
        decoder = copy.copy(self.with_shape(list(map(max, *shapes, strict=True))))
        decoder._signal_shapes = torch.tensor(shapes).to(self.device, non_blocking=True)
        token_mask = decoder._build_mask(decoder.grid.token_grid_shape, self.cell_size)
        for axis, count in enumerate(self.grid.cells_per_token, 1):
            token_mask = token_mask.repeat_interleave(count, dim=axis)
        decoder.cell_mask = token_mask[..., None]
        return decoder

    def _build_mask(self, grid_shape: Sequence[int], stride: int) -> Tensor:
        """Return (B, *grid_shape) booleans: true for the blocks of `stride` pixels in a signal."""
        assert self._signal_shapes is not None
        mask = torch.ones(len(self._signal_shapes), dtype=torch.bool, device=self.device)
        for axis, length in enumerate(grid_shape):
            offsets = torch.arange(0, length * stride, stride, device=self.device)
            is_inside = offsets < self._signal_shapes[:, axis, None]
            mask = mask[..., None] & is_inside.view(len(mask), *[1] * axis, length)
        return mask

    @property
    def uses_windows(self) -> bool:
        return not self._is_window and self.elements_per_signal > self._max_window_elements

    @property
    def _max_window_elements(self) -> int:
        if self.device.type != "cuda":
            return _MAX_WINDOW_ELEMENTS
        # A sixteenth of the GPU's memory, at four bytes per element.
        return torch.cuda.get_device_properties(self.device).total_memory // 64

    def encode(self, signals: Tensor | Observed, refine_pixels: bool = True) -> Tensor:
        if self._signal_shapes is not None:
            token_mask = self._build_mask(self.grid.token_grid_shape, self.cell_size)
            return super().encode(signals, False) * token_mask.flatten(1)[..., None]
        if not self._can_split(signals):
            return super().encode(signals, refine_pixels)
        grids = self._convert_to_grids(signals)
        tokens = torch.empty(len(signals), *self.config.tokens, device=self.device)
        token_grid = self._unflatten_tokens(tokens)
        # Each learned step applies the network and its transpose.
        pass_count = 2 * (self.settings.steps + self.settings.exact_steps)
        for decoder, window, pixel_window in self._iter_windows(pass_count):
            values = to_unit_range(grids[:, :, *pixel_window.extent])
            batch = observe_masked_grid(values) if isinstance(signals, Observed) else values
            window_grid = decoder._unflatten_tokens(decoder.encode(batch, refine_pixels))
            token_grid[:, *window.core] = window_grid[:, *window.local_core]
        return tokens

    def render_grid(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        if not self.uses_windows:
            return super().render_grid(tokens, size)
        signal_type = self.config.signal
        coefficients = tokens.new_empty(len(tokens), signal_type.channels, *signal_type.size)
        for pixel_window, values in self._iter_decoded_windows(tokens):
            coefficients[:, :, *pixel_window.core] = values
        return resample_lanczos(coefficients, size)

    def compute_psnr(self, tokens: Tensor, signals: Tensor) -> Tensor:
        if self._signal_shapes is not None:
            errors = self._compute_squared_errors(
                self.render_grid(tokens, signals.shape[2:]), signals
            )
            sums = (errors.mean(dim=1) * self._build_mask(signals.shape[2:], 1)).flatten(1).sum(1)
            return convert_mse_to_psnr(sums / self._signal_shapes.prod(dim=1))
        if not self.uses_windows:
            return super().compute_psnr(tokens, signals)
        return self._compute_windowed_psnr(tokens, signals, has_missing_values(signals))

    def compute_observed_psnr(self, tokens: Tensor, observed: Observed) -> Tensor:
        if not self._can_split(observed):
            return super().compute_observed_psnr(tokens, observed)
        return self._compute_windowed_psnr(tokens, self._convert_to_grids(observed), is_masked=True)

    def _compute_windowed_psnr(self, tokens: Tensor, grids: Tensor, is_masked: bool) -> Tensor:
        """Return the (B,) PSNR for (B, C, *size) `grids`, without their NaNs if `is_masked`."""
        squared_errors, counts = tokens.new_zeros(2, len(tokens))
        axes = tuple(range(1, grids.ndim))
        for pixel_window, values in self._iter_decoded_windows(tokens):
            targets = to_unit_range(grids[:, :, *pixel_window.core])
            errors = self._compute_squared_errors(values, targets)
            squared_errors += errors.nansum(axes) if is_masked else errors.sum(axes)
            counts += targets.isfinite().sum(axes) if is_masked else targets[0].numel()
        return convert_mse_to_psnr(squared_errors / counts)

    def _compute_squared_errors(self, values: Tensor, targets: Tensor) -> Tensor:
        """Return the squared errors of decoded `values`, which are overwritten."""
        if self.config.signal.is_bounded:
            values.clamp_(0, 1)
        return values.sub_(targets).square_()

    def _can_split(self, signals: Tensor | Observed) -> bool:
        """Return whether `signals` are processed in windows, which only grids can be."""
        is_grid = not isinstance(signals, Observed) or isinstance(signals.forward_map, Pixels)
        return is_grid and self.uses_windows

    def _convert_to_grids(self, signals: Tensor | Observed) -> Tensor:
        if isinstance(signals, Observed):
            return restore_masked_grid(signals, self.config.signal.size)
        return signals

    def _unflatten_tokens(self, tokens: Tensor) -> Tensor:
        """Return (B, N, d) `tokens` as (B, *token_grid_shape, d)."""
        return tokens.unflatten(1, self.grid.token_grid_shape)

    def _iter_decoded_windows(self, tokens: Tensor) -> Iterator[tuple[Window, Tensor]]:
        """Yield each window in units of pixels, and the (B, C, *core_shape) values of its core."""
        token_grid = self._unflatten_tokens(tokens)
        for decoder, window, pixel_window in self._iter_windows(1):
            window_tokens = token_grid[:, *window.extent].flatten(1, -2)
            values = decoder.render_grid(window_tokens, decoder.config.signal.size)
            yield pixel_window, values[:, :, *pixel_window.local_core]

    def _iter_windows(self, pass_count: int) -> Iterator[tuple[Self, Window, Window]]:
        """Yield each window's decoder, and the window in units of tokens and of pixels.

        The halo is the receptive field of `pass_count` consecutive passes through the network.
        """
        # The input convolution and each block extend the receptive field by one cell.
        halo_cells = pass_count * (self.settings.blocks + 1)
        halo = [-(-halo_cells // count) for count in self.grid.cells_per_token]
        max_tokens = self._max_window_elements * self.config.tokens[0] // self.elements_per_signal
        for window in plan_windows(self.grid.token_grid_shape, halo, max_tokens):
            pixel_window = window.convert_to_pixels(self.cell_size)
            spans = zip(pixel_window.extent, self.config.signal.size, strict=True)
            shape = [min(span.stop, length) - span.start for span, length in spans]
            decoder = copy.copy(self.with_shape(shape))
            decoder._is_window = True
            yield decoder, window, pixel_window
