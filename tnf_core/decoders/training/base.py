"""The base class of the training modules of decoders."""

import torch
from torch import Tensor

from tnf_core.decoders.base import Decoder
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.training import distributed
from tnf_core.training.module import TrainingDataset, TrainingModule


class DecoderTraining(TrainingModule):
    """Trains `decoder` on `dataset`. The score is the mean PSNR of the held-out signals."""

    learning_rate_setting = "train.rate"

    def __init__(self, decoder: Decoder, dataset: TrainingDataset) -> None:
        self.model, self.dataset, self.config = decoder, dataset, decoder.config
        settings = self.config.train
        self.batch_size = settings.gpu_batch if decoder.device.type == "cuda" else settings.batch
        if settings.token_noise:
            # PSNR is then not the objective, so it must not select the final weights.
            self.best_checkpoint_start_step = None
        # Evaluation is frequent, and pixel-space refinement would take much of the budget.
        self._encoder = BatchEncoder(decoder, self.config.store.dtype, refine_pixels=False)

    def evaluate(self) -> float:
        signals = self.dataset.get_held_out()
        psnr_batches = [torch.from_numpy(self._encoder(signals).psnr)] if signals else []
        return distributed.compute_global_mean(psnr_batches)

    def add_token_noise(self, tokens: Tensor) -> Tensor:
        """Return (B, ..., d) `tokens` plus Gaussian noise, of a random level for each of the B.

        The RMS level is `train.token_noise` times the standard deviation of each channel. Levels
        range down to zero, so that the decoder also learns from clean tokens.
        """
        if not (noise_level := self.config.train.token_noise):
            return tokens
        levels = 3**0.5 * noise_level * torch.rand_like(tokens[:, *[slice(1)] * (tokens.ndim - 1)])
        channel_std = tokens.flatten(0, -2).std(dim=0, correction=0)
        return tokens + levels * channel_std * torch.randn_like(tokens)
