"""Auto-decoder training (TNF 3.4): a table of tokens, optimized jointly with the decoder."""

import torch
from torch import Tensor

from tnf_core.decoders.base import Decoder
from tnf_core.decoders.training.base import DecoderTraining
from tnf_core.decoders.training.token_table import TokenTable
from tnf_core.forward import Observed, observe_all_points
from tnf_core.forward.batching import collate_by_shape
from tnf_core.training import distributed
from tnf_core.training.module import TrainingDataset
from tnf_core.training.muon import build_optimizers


class AutoDecoderTraining(DecoderTraining):
    """Trains `decoder` and the tokens of `decoder.table_size` signals of `dataset`.

    The signals are partitioned over the ranks. `table` holds the tokens of this rank's signals,
    as offsets from `decoder.start`. All ranks must construct this together.
    """

    has_local_gradients = True

    def __init__(self, decoder: Decoder, dataset: TrainingDataset) -> None:
        super().__init__(decoder, dataset)
        self.decoder, self.settings = decoder, decoder.config.decoder
        learning_rate = self.config.train.rate
        if self.settings.decay is None:
            matrices = decoder.list_weight_matrices()
            self.optimizers = build_optimizers(decoder, matrices, learning_rate)
        else:
            self.optimizers = [torch.optim.Adam(decoder.parameters(), learning_rate, fused=True)]
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        local_signals = dataset.sample_subset(self.settings.table_size, rank, world_size)
        self._signals = list(local_signals.values())
        self.table = TokenTable(list(local_signals), self.config.tokens, decoder.device)
        signal_count = sum(distributed.all_gather_object(len(local_signals)))
        self._steps_per_epoch = max(signal_count / (self.batch_size * world_size), 1)
        # The table rows of the current batch, and those left in the current epoch.
        self._batch_indices = self._remaining_indices = torch.zeros(0, dtype=torch.int64)
        self._batch_offsets = torch.zeros(0)

    def setup_training(self, step: int) -> None:
        self._remaining_indices = self._remaining_indices[:0]

    def compute_losses(self) -> Tensor:
        if not self._signals:
            return torch.zeros(0, device=self.decoder.device)
        if not len(self._remaining_indices):
            self._remaining_indices = torch.randperm(len(self._signals))
        self._batch_indices = self._remaining_indices[: self.batch_size]
        self._remaining_indices = self._remaining_indices[self.batch_size :]
        self._batch_offsets = self.table.values[self._batch_indices].requires_grad_()
        tokens = self.add_token_noise(self.decoder.start + self._batch_offsets)
        signals = [self._signals[index] for index in self._batch_indices.tolist()]
        losses = []
        for indices, batch in collate_by_shape(signals, self.decoder.device):
            observed = batch if isinstance(batch, Observed) else observe_all_points(batch)
            subset = observed.subsample_measurements(self.settings.points)
            losses.append(subset.compute_mse(self.decoder.to_field(tokens[indices])))
        return torch.cat(losses)

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        """Return `decoder.decay` to the power of the epoch, or the default schedule if unset."""
        if self.settings.decay is None:
            return super().get_lr_multiplier(step, progress)
        return float(self.settings.decay ** (step // self._steps_per_epoch))

    def update_local_state(self, lr_multiplier: float) -> None:
        """Update the batch's table rows, and `decoder.spread`, a moving average of their RMS."""
        offsets = self._batch_offsets
        if offsets.grad is not None:
            learning_rate = lr_multiplier * self.settings.token_rate
            self.table.step(self._batch_indices, offsets.grad, learning_rate)
            assert isinstance(self.decoder.spread, Tensor)
            self.decoder.spread.lerp_(offsets.detach().square().mean().sqrt(), 0.02)

    def get_local_state(self) -> dict[str, Tensor]:
        return self.table.get_state()

    def load_local_state(self, state: dict[str, Tensor]) -> None:
        self.table.load_state(state)
