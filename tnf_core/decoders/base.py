"""The base class of decoders.

In shapes, B is the batch size, N the token count, d the token dimension, K the number of
coordinates, D their dimension, and C the number of signal channels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from tnf_core.config import Config
from tnf_core.decoders.solver import minimize_with_adam
from tnf_core.forward import Observed, observe_all_points, observe_masked_grid
from tnf_core.ops.fields import ContinuousField
from tnf_core.ops.masks import has_missing_values
from tnf_core.ops.metrics import compute_psnr, convert_mse_to_psnr
from tnf_core.training.module import TrainingDataset, TrainingModule

INITIAL_TOKEN_STD = 0.01
_WHITENED_LEARNING_RATE = 0.1


class Decoder(nn.Module, ABC):
    """A field f(x) = D(x, T) on the unit box (TNF 3.1), and the optimization of its tokens T.

    `config` gives the signal type, the token shape and the decoder's settings. Signal values are
    normalized to [0, 1].
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        # The standard deviation of the token prior about `initialize_tokens`. Of the values from
        # 0.04 to 1, about 0.4 was best for masked signals.
        self.spread: Tensor | float = 0.4

    def add_initial_tokens(self) -> None:
        """Register the state that auto-decoder training needs.

        `start` is the (N, d) initial tokens of every signal. `spread` becomes a buffer, in which
        training tracks the RMS offset of the tokens from `start`.
        """
        noise = INITIAL_TOKEN_STD * torch.randn(self.config.tokens)
        self.start = nn.Parameter(noise, self.config.decoder.learned_start)
        del self.spread
        self.spread = nn.Buffer(torch.ones(()))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def with_shape(self, shape: Sequence[int]) -> Self:
        """Return the decoder for signals of `shape`, which shares this decoder's weights.

        With `fNcM` tokens, its `config` has that `signal.size` and the matching token count. With
        `NxD` tokens, it is this decoder.
        """
        return self

    @property
    def supports_padded_batches(self) -> bool:
        """Whether `with_padded_batch` accepts several shapes."""
        return False

    def with_padded_batch(self, shapes: Sequence[Sequence[int]]) -> Self:
        """Return the decoder for one batch of dense signals, whose `shapes` may differ.

        Its `encode` and `compute_psnr` take the batch from `stack_signals`, padded to its
        `signal.size`. Each signal gets the results that it would get alone, and zeros as the
        tokens of its padding.
        """
        return self.with_shape(shapes[0])

    @property
    def uses_windows(self) -> bool:
        """Whether a signal is processed in windows, which also accept uint8 signals."""
        return False

    @property
    def has_differentiable_encoding(self) -> bool:
        """Whether `encode` is differentiable in dense signals."""
        return False

    @abstractmethod
    def query(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Return the (B, K, C) values of (B, N, d) `tokens` at (B or 1, K, D) `coords`."""

    @abstractmethod
    def recipe(self, dataset: TrainingDataset) -> TrainingModule:
        """Build the training module that trains this decoder.

        Args:
            dataset: This rank's view of the training and held-out signals.

        Returns:
            A module to pass to `Trainer`, which then updates this decoder's weights in place.
        """

    @property
    @abstractmethod
    def elements_per_signal(self) -> int:
        """The approximate memory that encoding one signal uses, in tensor elements."""

    @abstractmethod
    def list_weight_matrices(self) -> list[nn.Parameter]:
        """Return the weight matrices that Muon trains. Adam trains all other parameters."""

    def compile_kernels(self) -> None:
        """Apply `torch.compile` to the methods that benefit from it. By default there are none."""

    def render_grid(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        """Return the (B, C, *size) values of (B, N, d) `tokens` at the pixel centers of a grid."""
        return ContinuousField.from_function(partial(self.query, tokens), tokens.device).grid(size)

    def to_field(self, tokens: Tensor) -> ContinuousField:
        """Return the batch of fields that (B, N, d) `tokens` represent."""
        return ContinuousField(
            partial(self.query, tokens), partial(self.render_grid, tokens), tokens.device
        )

    def solve_dense(self, signals: Tensor) -> Tensor:
        """Return the (B, N, d) tokens of fully observed (B, C, *size) `signals`.

        A signal's tokens do not depend on the other signals in the batch.
        """
        return self.optimize_tokens(observe_all_points(signals), prior_std=math.inf)

    def solve_masked(self, signals: Tensor) -> Tensor:
        """Return the (B, N, d) tokens of (B, C, *size) `signals`, of which some have NaNs.

        The signals without NaNs get the tokens of `solve_dense`.
        """
        tokens = signals.new_empty(len(signals), *self.config.tokens)
        is_masked = signals.isnan().flatten(1).any(dim=1)
        tokens[is_masked] = self.optimize_tokens(observe_masked_grid(signals[is_masked]))
        if not is_masked.all():
            tokens[~is_masked] = self.solve_dense(signals[~is_masked])
        return tokens

    def initialize_tokens(self, observed: Observed) -> Tensor:
        """Return the (B, N, d) tokens from which `optimize_tokens` starts for `observed`."""
        return self.start.detach().repeat(len(observed), 1, 1)

    @property
    def noise_floor(self) -> float:
        """The mean squared error below which this decoder only fits noise."""
        return 1e-6

    def optimize_tokens(
        self,
        observed: Observed,
        initial_tokens: Tensor | None = None,
        prior_std: Tensor | float | None = None,
        steps: int | None = None,
    ) -> Tensor:
        """Compute the MAP estimate of the tokens, for measurements through any forward map.

        The likelihood is Gaussian with unknown variance, and the token prior is Gaussian.

        Args:
            observed: The measurements of B signals.
            initial_tokens: The (B, N, d) starting point and prior mean. Defaults to
                `initialize_tokens(observed)`.
            prior_std: The prior's standard deviation: a scalar, or a tensor that broadcasts to
                (B, N, d). `math.inf` disables the prior. Defaults to `self.spread`.
            steps: The number of Adam steps. Defaults to `decoder.solve_steps`.

        Returns:
            The (B, N, d) tokens.
        """
        settings, rng = self.config.decoder, torch.Generator().manual_seed(0)
        prior_mean = self.initialize_tokens(observed) if initial_tokens is None else initial_tokens
        prior_std = self.spread if prior_std is None else prior_std
        step_count = steps or settings.solve_steps
        mse_floor = self.noise_floor * observed.forward_map.noise_variance_ratio
        observed_counts = observed.count_observed().clamp_min(1)

        def compute_losses(tokens: Tensor) -> Tensor:
            subset = observed.subsample_measurements(settings.points, rng)
            rmse = (subset.compute_mse(self.to_field(tokens)) + mse_floor).sqrt()
            penalty = ((tokens - prior_mean) / prior_std).square().sum(dim=(1, 2)) / observed_counts
            # This has the gradient of log(rmse^2) + penalty, multiplied by rmse, which keeps the
            # gradient's magnitude stable for Adam.
            return 2 * rmse + rmse.detach() * penalty

        if not isinstance(prior_std, Tensor) or not prior_std.ndim:
            return minimize_with_adam(compute_losses, prior_mean, step_count, settings.solve_rate)
        # Optimizes in units of each element's prior standard deviation.
        whitened_offsets = minimize_with_adam(
            lambda offsets: compute_losses(prior_mean + prior_std * offsets),
            0 * prior_mean,
            step_count,
            _WHITENED_LEARNING_RATE,
        )
        return prior_mean + prior_std * whitened_offsets

    def refine_in_pixel_space(self, tokens: Tensor, signals: Tensor) -> Tensor:
        """Return the (B, N, d) `tokens` of `solve_dense`, refined on (B, C, *size) `signals`.

        This is for optimization that is too slow for evaluation during training. The default
        returns `tokens` unchanged.
        """
        return tokens

    def encode(self, signals: Tensor | Observed, refine_pixels: bool = True) -> Tensor:
        """Return the (B, N, d) tokens of (B, C, *size) `signals`, or of measurements.

        NaNs are missing values. If `refine_pixels` is false, grids skip `refine_in_pixel_space`.
        """
        if isinstance(signals, Observed):
            return self.optimize_tokens(signals)
        tokens = (self.solve_masked if has_missing_values(signals) else self.solve_dense)(signals)
        return self.refine_in_pixel_space(tokens, signals) if refine_pixels else tokens

    def compute_psnr(self, tokens: Tensor, signals: Tensor) -> Tensor:
        """Return the (B,) PSNR in dB of decoded (B, N, d) `tokens` for (B, C, *size) `signals`."""
        values = self.render_grid(tokens, signals.shape[2:])
        if self.config.signal.is_bounded:
            values.clamp_(0, 1)
        return compute_psnr(values, signals)

    def compute_observed_psnr(self, tokens: Tensor, observed: Observed) -> Tensor:
        """Return the (B,) PSNR in dB of (B, N, d) `tokens` over the measurements in `observed`."""
        mse = observed.compute_mse(self.to_field(tokens), self.config.signal.is_bounded)
        return convert_mse_to_psnr(mse)
