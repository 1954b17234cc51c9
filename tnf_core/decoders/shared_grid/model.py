"""The weights and the rendering of the decoder of a shared grid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tnf_core.config import Config
from tnf_core.decoders.base import Decoder
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.decoders.shared_grid.basis import GlobalBasis
from tnf_core.forward import Observed
from tnf_core.ops.fields import ContinuousField
from tnf_core.ops.resampling import resample_lanczos
from tnf_core.token_shapes import count_global_tokens

_MAX_RESIDUAL_COUNT, _MAX_RESIDUAL_ELEMENTS = 256, 1 << 23
_RESIDUAL_KEY_LENGTH = 32


class SharedGridModel(Decoder):
    """A per-cell mean, plus global components, plus a `LocalDecoder` of their residual.

    The first `count_global_tokens` tokens hold the global components. On a small grid that is all
    of them, and there is no local decoder. This class is abstract; see `SharedGridDecoder`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        signal_type, (token_count, token_dim) = config.signal, config.tokens
        self._global_token_count = global_count = count_global_tokens(signal_type, config.tokens)
        self.basis = GlobalBasis(signal_type, global_count * token_dim, global_count == token_count)
        self.local = None
        if local_count := token_count - global_count:
            self.local = LocalDecoder(
                config.model_copy(update={"tokens": (local_count, token_dim)})
            )
        count = min(_MAX_RESIDUAL_ELEMENTS // math.prod(self.basis.shape), _MAX_RESIDUAL_COUNT)
        # The reconstruction errors of some training signals: the detail that decoded signals lack,
        # which a model of real observations needs.
        self.residuals = nn.Buffer(torch.zeros(max(count, 1), *self.basis.shape).bfloat16())
        # The first token values of each of those signals.
        key_length = min(token_count * token_dim, _RESIDUAL_KEY_LENGTH)
        self.residual_keys = nn.Buffer(torch.zeros(len(self.residuals), key_length))

    @torch.no_grad()
    def record_residual(self, index: int, signal: Tensor) -> None:
        """Set row `index` of `residuals` to the reconstruction error of a (1, C, *size) signal."""
        tokens = self.solve_dense(signal)
        self.residuals[index] = (signal - self.render_grid(tokens, signal.shape[2:])).nan_to_num()
        self.residual_keys[index] = tokens.flatten()[: self.residual_keys.shape[1]]

    def find_residuals(self, tokens: Tensor) -> Tensor:
        """Return the (B, C, *size) residuals of the recorded signals nearest to `tokens`."""
        keys = tokens.flatten(1)[:, : self.residual_keys.shape[1]]
        return self.residuals[torch.cdist(keys, self.residual_keys).argmin(dim=1)]

    @property
    def has_differentiable_encoding(self) -> bool:
        return self.local is None or self.local.has_differentiable_encoding

    def solve_dense(self, signals: Tensor) -> Tensor:
        if self.local is None:
            return self.basis.encode_signals(signals).unflatten(1, self.config.tokens)
        values, residuals = self.basis.split_signals(signals)
        global_tokens = values.unflatten(1, (self._global_token_count, -1))
        return torch.cat([global_tokens, self.local.encode(residuals, refine_pixels=False)], dim=1)

    def solve_masked(self, signals: Tensor) -> Tensor:
        return self.solve_dense(signals)

    def refine_in_pixel_space(self, tokens: Tensor, signals: Tensor) -> Tensor:
        if self.local is None or not self.local.settings.polish:
            return tokens
        global_tokens, local_tokens = tokens.tensor_split([self._global_token_count], dim=1)
        residuals = self.basis.split_signals(signals)[1]
        return torch.cat(
            [global_tokens, self.local.refine_in_pixel_space(local_tokens, residuals)], dim=1
        )

    def initialize_tokens(self, observed: Observed) -> Tensor:
        return self.solve_dense(observed.estimate_grid(self.config.signal.size))

    def render_grid(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        global_tokens, local_tokens = tokens.tensor_split([self._global_token_count], dim=1)
        values = self.basis.decode_values(global_tokens.flatten(1))
        if self.local is not None:
            values = values + self.local.render_grid(local_tokens, values.shape[2:]) - 0.5
        return resample_lanczos(values.maximum(self.basis.lower_bounds), size)

    def query(self, tokens: Tensor, coords: Tensor) -> Tensor:
        return ContinuousField.from_grid(self.render_grid(tokens, self.config.signal.size)).at(
            coords
        )

    @property
    def elements_per_signal(self) -> int:
        return 6 * len(self.basis.mean) + (self.local.elements_per_signal if self.local else 0)

    def list_weight_matrices(self) -> list[nn.Parameter]:
        return self.local.list_weight_matrices() if self.local else []

    def compile_kernels(self) -> None:
        if self.local:
            self.local.compile_kernels()
