"""Training of the prior, with an exponential moving average (EMA) of its weights."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tnf_core.learn_config import PriorSettings
from tnf_core.ops.cuda import capture_cuda_graph, copy_to_device
from tnf_core.prior.denoiser import Denoiser
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule
from tnf_core.training.muon import build_optimizers

# The EMA covers about the last tenth of the run, however short the run (Karras et al., 2024).
_EMA_POWER, _MAX_EMA_DECAY = 18, 0.9999
# Classifier-free guidance needs an unconditional prediction.
_LABEL_DROPOUT = 0.1
# Limits on the sample to which the Gaussian is fitted.
_MAX_GAUSSIAN_ELEMENTS, _MAX_GAUSSIAN_ROWS = 1 << 25, 1 << 14


def resolve_prior_settings(
    settings: PriorSettings, token_count: int, device: torch.device
) -> PriorSettings:
    """Return `settings` with the defaults for `token_count` tokens per signal on `device`."""
    if device.type == "cuda":
        batch_size = max(16384 // token_count, 8)
        return settings.apply_defaults(width=512, depth=12, group=1, batch=batch_size)
    group_size = settings.group or -(-token_count // 32)
    batch_size = min(2048 * group_size // token_count, 256) or 1
    return settings.apply_defaults(width=192, depth=5, group=group_size, batch=batch_size)


class PriorTraining(TrainingModule):
    """Trains a denoiser. The score is the held-out loss of the EMA weights.

    Args:
        denoiser: The network to train.
        settings: Prior settings with defaults applied.
        dataset: The tokens to train on.
        labels: The store's labels, in the order of the denoiser's label ids. Rows with any other
            label train the unconditional model.
    """

    learning_rate_setting = "prior.rate"
    score_name, best_checkpoint_start_step = "loss", 16

    def __init__(
        self, denoiser: Denoiser, settings: PriorSettings, dataset: TokenDataset, labels: list[int]
    ) -> None:
        self.denoiser, self.settings, self.dataset = denoiser, settings, dataset
        self.batch_size, self._device = settings.batch or 1, denoiser.levels.device
        self.ema_dit = copy.deepcopy(denoiser.dit).requires_grad_(False)
        self.model = nn.ModuleList([denoiser, self.ema_dit])
        learning_rate = settings.rate
        if denoiser.is_flow:
            matrices = denoiser.dit.list_weight_matrices()
            self.optimizers = build_optimizers(denoiser, matrices, learning_rate)
        else:
            self.optimizers = [
                torch.optim.AdamW(denoiser.parameters(), learning_rate, weight_decay=0, fused=True)
            ]
        self._label_ids = {label: label_id for label_id, label in enumerate(labels)}
        # A CUDA graph returns all gradients at once, which leaves nothing to overlap with the
        # all-reduce. That matters between hosts; within one host, the all-reduce is short.
        self._loss_function: Callable[..., Tensor] = denoiser.compute_losses
        if not distributed.is_multi_node():
            self._loss_function = capture_cuda_graph(denoiser, denoiser.compute_losses)

    def setup_training(self, step: int) -> None:
        """Reset the stream. At step 0, rank 0 first fits the normalization and the Gaussian."""
        denoiser, self._step = self.denoiser, step
        if not step and not distributed.get_rank():
            denoiser.token_mean[:], denoiser.token_std[:] = self.dataset.get_token_statistics()
            element_count = len(denoiser.gaussian.mean)
            max_rows = min(_MAX_GAUSSIAN_ELEMENTS // element_count, _MAX_GAUSSIAN_ROWS)
            # The sample is not bound to a name, so that it is freed once it is normalized.
            denoiser.gaussian.fit(
                denoiser.normalize_tokens(
                    self.dataset.sample_subset(max(max_rows, 1)).to(self._device)
                )
            )
        self.dataset.reset_stream(step)

    def compute_losses(self) -> Tensor:
        x, labels = self._prepare_batch(*self.dataset.read_batch(self.batch_size))
        is_dropped = torch.rand(len(x), device=self._device) < _LABEL_DROPOUT
        # Stratified sampling of the noise levels reduces the variance of the gradient.
        jitter = torch.rand_like(is_dropped, dtype=x.dtype)
        quantiles = (torch.arange(len(x), device=self._device) + jitter) / len(x)
        labels = labels.masked_fill(is_dropped, len(self._label_ids))
        return self._loss_function(x, labels, torch.randn_like(x), quantiles)

    def _prepare_batch(self, tokens: Tensor, labels: list[int]) -> tuple[Tensor, Tensor]:
        """Return the normalized `tokens` and the ids of `labels`, on the training device."""
        unconditional_id = len(self._label_ids)
        ids = torch.tensor(
            [self._label_ids.get(label, unconditional_id) for label in labels], dtype=torch.int64
        )
        tokens, ids = (copy_to_device(tensor, self._device) for tensor in (tokens, ids))
        return self.denoiser.normalize_tokens(tokens), ids

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        """Return the default schedule's multiplier for `flow`, and a constant 1 for `ddpm`."""
        return super().get_lr_multiplier(step, progress) if self.denoiser.is_flow else 1

    @torch.no_grad()
    def update_local_state(self, lr_multiplier: float) -> None:
        """Update the EMA weights."""
        self._step += 1
        decay = min((1 - 1 / self._step) ** _EMA_POWER, _MAX_EMA_DECAY)
        torch._foreach_lerp_(
            [*self.ema_dit.parameters()], [*self.denoiser.dit.parameters()], 1 - decay
        )

    def get_ema_denoiser(self) -> Denoiser:
        """Return a shallow copy of the denoiser that uses the EMA weights."""
        denoiser = copy.copy(self.denoiser)
        denoiser._modules = {**denoiser._modules, "dit": self.ema_dit}
        return denoiser

    @torch.no_grad()
    def evaluate(self) -> float:
        x, labels = self._prepare_batch(*self.dataset.get_held_out())
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
        quantiles = (torch.arange(len(x), device=x.device) + 0.5) / max(len(x), 1)
        inputs = (x, labels, noise, quantiles)
        batches = zip(*(tensor.split(self.batch_size) for tensor in inputs), strict=True)
        return distributed.compute_global_mean(
            [self.get_ema_denoiser().compute_losses(*batch) for batch in batches if len(x)]
        )
