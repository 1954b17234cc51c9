"""The `local` decoder: `LocalModel`, with token optimization and its choice of training module."""

import math
from functools import partial

import torch
from torch import Tensor

from tnf_core.decoders.local.cells import MID_GRAY
from tnf_core.decoders.local.masks import project_masked_signals
from tnf_core.decoders.local.model import LocalModel
from tnf_core.decoders.local.training import UnrolledTraining
from tnf_core.decoders.solver import minimize_with_adam
from tnf_core.decoders.training.auto_decoding import AutoDecoderTraining
from tnf_core.forward import Observed
from tnf_core.ops.metrics import compute_mean_square
from tnf_core.training.module import TrainingDataset, TrainingModule

# In units of `LocalModel.scale`.
_PIXEL_REFINEMENT_LEARNING_RATE = 0.5


class LocalDecoder(LocalModel):
    """Adds token optimization to the weights and rendering of `LocalModel`.

    A dense signal is encoded by a linear projection, the learned gradient steps, and
    `decoder.polish` Adam steps on the pixel error. A masked grid takes the same steps, on the
    error of its observed values. For other partial observations, MAP estimation starts from the
    tokens of an initial estimate. Signal types without dense samples, such as scenes, start from
    the shared initial tokens instead, and train as an auto-decoder.
    """

    @property
    def has_differentiable_encoding(self) -> bool:
        return not self.settings.polish

    def solve_dense(self, signals: Tensor) -> Tensor:
        codes, error = self.project_signals(signals)
        network, filter_residual = self._build_filter(self.cell_mask), None
        if self.settings.exact_steps and self.grid.field_shape != signals.shape[2:]:
            filter_residual = partial(self._filter_pixel_error, signals=signals)
        update = self.refine_codes(network, codes, error, filter_residual=filter_residual)
        return self._convert_codes_to_tokens(codes + update)

    def _filter_pixel_error(self, residual: Tensor, signals: Tensor) -> Tensor:
        """Return the part of the cells' `residual` that remains in the decoded `signals`.

        The coefficients outnumber the pixels, and decoding clamps a bounded signal. Training does
        not apply this filter, which needs entire signals.
        """
        # Both conversions offset the values by mid-gray.
        errors = self.grid.to_pixels(residual, signals.shape[2:])
        if self.config.signal.is_bounded:
            errors = (signals + errors - MID_GRAY).clamp(0, 1) - signals + MID_GRAY
        return self.grid.to_cells(errors, residual.dtype)

    @torch.no_grad()
    def solve_masked(self, signals: Tensor) -> Tensor:
        if self.config.signal.infers_missing_values:
            return super().solve_masked(signals)
        codes, error, weights = project_masked_signals(self, signals)
        update = self.refine_codes(self._build_filter(self.cell_mask), codes, error, weights)
        return self._convert_codes_to_tokens(codes + update)

    def refine_in_pixel_space(self, tokens: Tensor, signals: Tensor) -> Tensor:
        """Return `tokens` after `decoder.polish` Adam steps on the pixel error for `signals`."""
        if not (step_count := self.settings.polish):
            return tokens
        # Autograd cannot differentiate through tensors that were created in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            network = self._build_filter(self.cell_mask)

        # A missing value gets infinite bounds.
        if self.config.signal.is_bounded:
            # Decoding clamps to [0, 1], so overshooting a target of 0 or 1 is not an error.
            lower_bounds = signals.where(signals > 0, -math.inf)
            upper_bounds = signals.where(signals < 1, math.inf)
        else:
            lower_bounds = signals.nan_to_num(-math.inf)
            upper_bounds = signals.nan_to_num(math.inf)

        def compute_pixel_mse(codes: Tensor) -> Tensor:
            # The learned steps fit the coefficients, which outnumber the pixels.
            pixels = self.grid.to_pixels(self._decode_codes(network, codes), signals.shape[2:])
            return compute_mean_square(pixels - pixels.detach().clamp(lower_bounds, upper_bounds))

        learning_rate = _PIXEL_REFINEMENT_LEARNING_RATE * float(self.scale)
        refined_codes = minimize_with_adam(
            compute_pixel_mse, self.to_codes_grid(tokens), step_count, learning_rate
        )
        return self._convert_codes_to_tokens(refined_codes)

    def initialize_tokens(self, observed: Observed) -> Tensor:
        if not self.config.signal.has_dense_samples:
            return super().initialize_tokens(observed)
        return self.solve_dense(observed.estimate_grid(self.config.signal.domain))

    @property
    def noise_floor(self) -> float:
        if not self.config.signal.has_dense_samples:
            return super().noise_floor
        return float(self.scale) ** 2 / 10

    def recipe(self, dataset: TrainingDataset) -> TrainingModule:
        if not self.config.signal.has_dense_samples:
            return AutoDecoderTraining(self, dataset)
        return UnrolledTraining(self, dataset)
