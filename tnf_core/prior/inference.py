"""The public interface for sampling from a trained prior."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tnf_core.artifacts.metadata import PriorMetadata, make_sample_rng
from tnf_core.errors import TnfError
from tnf_core.forward import Observed
from tnf_core.io.urls import Location
from tnf_core.learned_models import load_learned_model
from tnf_core.prior import samplers
from tnf_core.prior.denoiser import DDPM_STEPS, Denoiser
from tnf_core.prior.guidance import make_guided_denoiser
from tnf_core.series_windows import SeriesWindows
from tnf_core.tokenizer import Tokenizer

SOLVER_STEPS = 32
# The solver's lowest noise level. Stopping at 0.12 and taking the mean gives a lower Frechet
# distance than continuing, but narrows a posterior, so posterior sampling continues to 0.02.
MIN_NOISE_LEVEL = 0.12
_MIN_POSTERIOR_NOISE_LEVEL = 0.02
_TOKENS_PER_BATCH = {"cpu": 1 << 12, "cuda": 1 << 16}
"""DiT input tokens in one batch, by device type."""


class Prior:
    """A trained generative model of a store's tokens. Create one with `Prior.load`.

    Attributes:
        denoiser: The network.
        metadata: Its settings, labels and training history.
        tokenizer: The tokenizer that decodes the sampled tokens.
    """

    def __init__(self, denoiser: Denoiser, metadata: PriorMetadata, tokenizer: Tokenizer) -> None:
        self.denoiser, self.metadata, self.tokenizer = denoiser, metadata, tokenizer
        self._device = tokenizer.decoder.device

    @classmethod
    def load(
        cls, url: Location, device: str | torch.device = "cpu", allow_kind: str | None = None
    ) -> Prior:
        """Load a prior and its tokenizer.

        Args:
            url: The output directory of `tnf learn`, or its `prior` subdirectory.
            device: The device to load the weights onto.
            allow_kind: A custom signal type that the model may import, as in `Tokenizer.load`.

        Returns:
            The prior, with frozen weights.

        Raises:
            TnfError: `url` has no trained prior.
            CorruptError: A file is corrupt, or the decoder is not the one used in training.
        """

        def build_denoiser(metadata: PriorMetadata, tokenizer: Tokenizer) -> Denoiser:
            return Denoiser(metadata.settings, tokenizer.config.tokens, len(metadata.labels))

        return cls(*load_learned_model(PriorMetadata, url, build_denoiser, device, allow_kind))

    @torch.no_grad()
    def sample(
        self,
        count: int,
        label: int | str | None = None,
        seed: int = 0,
        *,
        first: int = 0,
        guidance: float = 1,
        sampler: Literal["solver", "ddpm"] | None = None,
        steps: int | None = None,
        given: Tensor | Observed | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> Tensor:
        """Sample tokens from the prior, or from the posterior if `given` is set.

        Args:
            count: The number of samples.
            label: A class name or integer label. If None, labels are sampled at their frequencies
                in the store; with `given`, the model is unconditional instead.
            seed: The random seed. Each sample's noise depends only on `seed` and its index.
            first: The index of the first sample.
            guidance: The classifier-free guidance scale. Values above 1 give samples that are more
                typical of the label and less diverse.
            sampler: "solver" for SDE-DPM-Solver++(2M), or "ddpm" for ancestral sampling. If None,
                "solver" for the `flow` objective and "ddpm" for the `ddpm` objective.
            steps: The number of noise levels. If None, 32 for "solver" and 1000 for "ddpm".
            given: Observations of one signal, in any form that `tokenizer.encode` accepts.
                Posterior samples also depend slightly on `count`.
            on_progress: Called at each denoising step with the completed fraction.

        Returns:
            (count, N, d) tokens in the store's units, for `tokenizer.decode`. With `fNcM` tokens,
            those for a `given` series have its length as their `shape`.

        Raises:
            ValueError: `given` does not hold exactly one signal.
            TnfError: `label` is unknown, `guidance` has no label to apply to, or the samples are
                not finite.
        """
        observed = None if given is None else self.tokenizer.to_observed(given)
        if observed is not None and len(observed) != 1:
            raise ValueError(
                f"given must hold one signal's observations, not {len(observed)}; "
                "call sample once for each signal"
            )
        if sampler not in (None, "solver", "ddpm"):
            raise ValueError(f'sampler must be "solver", "ddpm" or None, not {sampler!r}')
        self.metadata.validate_guidance(guidance)
        if guidance != 1 and observed is not None and label is None:
            raise TnfError(
                f"guidance {guidance:g} has no effect, since sampling with given and without label "
                "is unconditional; pass label, or omit guidance"
            )
        is_ddpm = sampler == "ddpm" if sampler else not self.denoiser.is_flow
        if is_ddpm:
            levels = samplers.compute_ancestral_levels(steps or DDPM_STEPS)
        else:
            min_level = MIN_NOISE_LEVEL if observed is None else _MIN_POSTERIOR_NOISE_LEVEL
            levels = samplers.compute_solver_levels(steps or SOLVER_STEPS, min_level)
        rngs = [make_sample_rng(seed, index) for index in range(first, first + count)]
        windows = (
            None
            if observed is None
            else SeriesWindows.from_observed(self.tokenizer.config, observed)
        )
        contexts = list(windows) if windows else [observed]
        done_count = 0

        def count_step(batch_size: int) -> None:
            nonlocal done_count
            done_count += batch_size
            if on_progress:
                on_progress(done_count / (count * len(levels) * len(contexts)))

        label_id = self.metadata.get_label_id(label)
        results = [
            self._sample_tokens(rngs, label_id, guidance, levels, is_ddpm, context, count_step)
            for context in contexts
        ]
        tokens = windows.join_tokens(results) if windows else results[0]
        if not tokens.isfinite().all():
            raise TnfError(
                "the sampled tokens are not finite; "
                f"train the prior longer, or lower guidance (now {guidance:g})"
            )
        return tokens

    def _sample_tokens(
        self,
        all_rngs: Sequence[np.random.Generator],
        label_id: int | None,
        guidance: float,
        levels: list[float],
        is_ddpm: bool,
        observed: Observed | None,
        on_step: Callable[[int], None],
    ) -> Tensor:
        """Return (len(all_rngs), N, d) tokens in the store's units, sampled in batches."""
        token_shape = self.tokenizer.config.tokens
        tokens_per_batch = _TOKENS_PER_BATCH[self._device.type] * self.denoiser.group_size
        batch_size = max(tokens_per_batch // token_shape[0], 1)
        if observed is not None:
            batch_size = min(batch_size, self.tokenizer.batch_size)
        batches = [torch.zeros(0, *token_shape, device=self._device)]
        for rngs in batched(all_rngs, batch_size, strict=False):
            labels = self._choose_labels(label_id, rngs, sample_labels=observed is None)
            denoise = self._make_denoise_function(labels, guidance, on_step)
            if observed is not None and observed.count_observed().any():
                variance = self.metadata.decoder_mse * observed.forward_map.noise_variance_ratio
                denoise = make_guided_denoiser(
                    denoise, self.denoiser, self.tokenizer.decoder, observed, variance
                )
            x = self._sample_batch(denoise, rngs, levels, is_ddpm)
            batches.append(self.denoiser.denormalize_tokens(x))
        return torch.cat(batches)

    def _sample_batch(
        self,
        denoise: samplers.DenoiseFunction,
        rngs: Sequence[np.random.Generator],
        levels: list[float],
        is_ddpm: bool,
    ) -> Tensor:
        """Return (len(rngs), N, d) normalized tokens. Each sample uses its own generator."""
        token_shape, gaussian = self.tokenizer.config.tokens, self.denoiser.gaussian

        def sample_noise() -> Tensor:
            noise = [rng.standard_normal(token_shape, np.float32) for rng in rngs]
            return torch.from_numpy(np.stack(noise)).to(self._device)

        # The initial y includes the tokens' covariance, whose largest eigenvalues are not
        # negligible even at the highest noise level.
        y = gaussian.sample_noisy_tokens(sample_noise(), levels[0])
        return samplers.run_sampler(denoise, y, levels, sample_noise, second_order=not is_ddpm)

    def _choose_labels(
        self, label_id: int | None, rngs: Sequence[np.random.Generator], sample_labels: bool
    ) -> Tensor:
        """Return an id for each generator: `label_id`, else a sampled or the unconditional id."""
        ids = [len(self.metadata.labels) if label_id is None else label_id] * len(rngs)
        if label_id is None and self.metadata.labels and sample_labels:
            ids = list(map(self.metadata.draw_label_id, rngs))
        return torch.tensor(ids, device=self._device)

    def _make_denoise_function(
        self, labels: Tensor, guidance: float, on_step: Callable[[int], None]
    ) -> samplers.DenoiseFunction:
        """Bind the denoiser to (B,) `labels`, with classifier-free guidance of scale `guidance`."""

        def denoise_tokens(y: Tensor, s: float) -> Tensor:
            on_step(len(y))
            levels = y.new_full((len(y), 1), s)
            x = self.denoiser(y, levels, labels)
            if guidance == 1:
                return x
            unconditional_labels = torch.full_like(labels, len(self.metadata.labels))
            return self.denoiser(y, levels, unconditional_labels).lerp(x, guidance)

        return denoise_tokens
