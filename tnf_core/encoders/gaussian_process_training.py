"""Fits the `gp` encoder to the decoded rows of a store."""

import torch
from torch import Tensor

from tnf_core.covariance.ensemble import compute_max_signal_count
from tnf_core.decoders import Decoder
from tnf_core.decoders.batch_encoder import compute_batch_size
from tnf_core.decoders.shared_grid.model import SharedGridModel
from tnf_core.encoders.gaussian_process import GaussianProcess
from tnf_core.forward import observe_masked_grid
from tnf_core.ops.metrics import compute_psnr
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule

_MAX_EVALUATION_COUNT, _MAX_EVALUATION_VALUES = 16, 1 << 20


class GaussianProcessTraining(TrainingModule):
    """Fits `process` on rank 0, in at most `max_steps`. The score is the completions' PSNR."""

    is_closed_form = True
    optimizers = ()

    def __init__(
        self,
        process: GaussianProcess,
        decoder: Decoder,
        dataset: TokenDataset,
        max_steps: int | None,
    ) -> None:
        self.model = self._process = process
        self._decoder, self._dataset, self._max_steps = decoder, dataset, max_steps
        self._max_row_count = compute_max_signal_count(len(process.mean))
        self._tokens = torch.empty(0)

    def setup_training(self, step: int) -> None:
        if not distributed.get_rank():
            self._tokens = self._dataset.sample_subset(self._max_row_count)
            signals = self._decode_rows(self._tokens)
            self._process.fit_covariance(signals, self._max_steps)
            self._process.fit_statistics(signals)

    def evaluate(self) -> float:
        return distributed.broadcast_object(self._compute_held_out_psnr)

    def finish_training(self) -> None:
        """Fit the statistics again with the held-out rows, whose score has been recorded."""
        if not distributed.get_rank() and self._dataset.is_held_out:
            held_out = self._dataset.read_rows(
                self._dataset.held_out_rows[: self._max_row_count // 8]
            )
            self._process.fit_statistics(self._decode_rows(torch.cat([self._tokens, held_out])))

    def _compute_held_out_psnr(self) -> float:
        task, value_count = self._process.task, len(self._process.mean)
        count = min(max(_MAX_EVALUATION_VALUES // value_count, 1), _MAX_EVALUATION_COUNT)
        scores = []
        for signal in self._decode_rows(
            self._dataset.read_rows(self._dataset.held_out_rows[:count])
        ).split(1):
            context = signal.where(torch.rand_like(signal[:, :1]) < task.max_context, torch.nan)
            mean = self._process.compute_posterior(observe_masked_grid(context)).mean
            scores.append(compute_psnr(mean[None], signal))
        return float(torch.cat(scores).mean())

    @torch.no_grad()
    def _decode_rows(self, tokens: Tensor) -> Tensor:
        """Return the signals of (n, N, d) `tokens`, plus an estimate of their residuals."""
        decoder, size = self._decoder, self._process.shape[1:]
        batches = tokens.to(decoder.device).split(compute_batch_size(decoder))
        signals = torch.cat([decoder.render_grid(batch, size) for batch in batches])
        if not isinstance(decoder, SharedGridModel):
            return signals + self._process.task.noise_std * torch.randn_like(signals)
        signals += decoder.find_residuals(tokens.to(decoder.device))
        return signals.masked_fill_(~decoder.basis.is_valid.view(self._process.shape), torch.nan)
