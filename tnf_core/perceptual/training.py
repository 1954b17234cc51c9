"""Trains a perceptual network on pairs of images and their reconstructions by a frozen decoder."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.decoders import Decoder
from tnf_core.decoders.batch_encoder import compute_batch_size
from tnf_core.forward import Observed
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import collate_by_shape
from tnf_core.ops.perceptual_loss import PerceptualLoss
from tnf_core.perceptual.losses import SPECTRUM_WINDOW_SIZES, compute_texture_losses
from tnf_core.perceptual.network import BLOCK_SIZE, PerceptualNetwork
from tnf_core.perceptual_config import PerceptualSettings
from tnf_core.training import distributed
from tnf_core.training.module import TrainingDataset, TrainingModule
from tnf_core.training.muon import build_optimizers

_CROP_SIZE = 64
# The loss drops up to one block of each crop, and needs one window of each spectrum.
_MIN_CROP_SIZE = max(SPECTRUM_WINDOW_SIZES) + BLOCK_SIZE
_BUFFER_CROPS = {"cpu": 1 << 12, "cuda": 1 << 15}
# How often each pixel is used, on average, before its image leaves the buffer.
_USES_PER_PIXEL = 4
_MAX_HELD_OUT_PIXELS = 1 << 19


def apply_device_defaults(settings: PerceptualSettings, device: torch.device) -> PerceptualSettings:
    """Return `settings` with each null replaced by its default for `device`."""
    width, block_count, batch_size = (128, 8, 64) if device.type == "cuda" else (64, 4, 8)
    defaults = {"width": width, "blocks": block_count, "batch": batch_size}
    return PerceptualSettings.model_validate(defaults | settings.model_dump(exclude_none=True))


class PerceptualTraining(TrainingModule):
    """Trains `network` on random crops from a ring buffer. The score is the held-out loss.

    Args:
        decoder: An image decoder, which is not modified.
        settings: The result of `apply_device_defaults`.
        dataset: This rank's images, of the decoder's `signal.size`.

    Raises:
        TnfError: If `settings.network` cannot be loaded.
    """

    learning_rate_setting, score_name = "perceptual.rate", "loss"

    def __init__(
        self, decoder: Decoder, settings: PerceptualSettings, dataset: TrainingDataset
    ) -> None:
        signal_type, device = decoder.config.signal, decoder.device
        self._decoder, self._settings, self._dataset = decoder, settings, dataset
        self._features = PerceptualLoss(settings.network).to(device)
        self.model = self.network = PerceptualNetwork(settings, signal_type.channels).to(device)
        matrices = self.network.list_weight_matrices()
        self.optimizers = build_optimizers(self.network, matrices, settings.rate)
        self.batch_size = settings.batch or 1

        # Pairs are padded to whole blocks, and to the smallest crop.
        self._size = [max(side + -side % BLOCK_SIZE, _MIN_CROP_SIZE) for side in signal_type.size]
        self._crop_size = [min(side, _CROP_SIZE) for side in self._size]
        self._crops_per_image = max(self._size[0] * self._size[1] / _CROP_SIZE**2, 1)
        capacity = max(int(_BUFFER_CROPS[device.type] / self._crops_per_image), 1)
        self._buffer = torch.empty(
            capacity, 2, signal_type.channels, *self._size, dtype=torch.float16, device=device
        )
        self._read_count, self._pending_count = 0, float(min(2 * self.batch_size, capacity))

    def setup_training(self, step: int) -> None:
        self._stream = self._dataset.stream_signals(step)
        max_count = _MAX_HELD_OUT_PIXELS // (self._size[0] * self._size[1]) or 1
        self._held_out = list(self._iter_pairs(self._dataset.get_held_out()[:max_count]))

    @torch.no_grad()
    def _iter_pairs(self, signals: Sequence[Signal]) -> Iterator[Tensor]:
        """Yield (B, 2, C, H, W) batches of reconstructions and their targets."""
        decoder, size = self._decoder, self._decoder.config.signal.size
        batch_size = compute_batch_size(decoder)
        for start in range(0, len(signals), batch_size):
            for _, batch in collate_by_shape(signals[start : start + batch_size], decoder.device):
                decoded = decoder.render_grid(decoder.encode(batch, False), size).clamp(0, 1)
                targets = batch.estimate_grid(size) if isinstance(batch, Observed) else batch
                padding = (0, self._size[1] - size[1], 0, self._size[0] - size[0])
                pair = (decoded, targets.where(targets.isfinite(), decoded))
                yield torch.stack([F.pad(images, padding, "replicate") for images in pair], 1)

    def _fill_buffer(self) -> None:
        """Read this step's new images. Once the buffer is full, they replace the oldest."""
        self._pending_count += self.batch_size / _USES_PER_PIXEL / self._crops_per_image
        signals = list(islice(self._stream, int(self._pending_count)))
        self._pending_count %= 1
        for pair in (pair for batch in self._iter_pairs(signals) for pair in batch):
            self._buffer[self._read_count % len(self._buffer)] = pair
            self._read_count += 1

    def _sample_crops(self) -> Tensor:
        """Return (B, 2, C, h, w) random crops of the buffer, aligned to the network's blocks."""
        bounds = [min(self._read_count, len(self._buffer))]
        bounds += (
            (side - crop) // BLOCK_SIZE + 1
            for side, crop in zip(self._size, self._crop_size, strict=True)
        )
        indices = (
            torch.rand(self.batch_size, 3, dtype=torch.float64) * torch.tensor(bounds)
        ).long()
        height, width = self._crop_size
        crops = [
            self._buffer[index]
            .narrow(2, BLOCK_SIZE * row, height)
            .narrow(3, BLOCK_SIZE * column, width)
            for index, row, column in indices.tolist()
        ]
        return torch.stack(crops).float()

    def compute_losses(self) -> Tensor:
        self._fill_buffer()
        if not self._read_count:
            return self._buffer.new_zeros(0)
        decoded, targets = self._sample_crops().unbind(1)
        noise = torch.randn_like(F.pixel_unshuffle(decoded[:, :1], BLOCK_SIZE))
        images = self.network(decoded, noise)
        # A random offset keeps the blocks from aligning with the windows of the loss.
        rows, columns = (slice(i, i - BLOCK_SIZE) for i in torch.randint(BLOCK_SIZE, (2,)).tolist())
        return self._compute_losses(images[..., rows, columns], targets[..., rows, columns], True)

    def _compute_losses(self, images: Tensor, targets: Tensor, is_randomized: bool) -> Tensor:
        pixel_weight = self._settings.pixel_weight
        return compute_texture_losses(images, targets, self._features, pixel_weight, is_randomized)

    @torch.no_grad()
    def evaluate(self) -> float:
        return distributed.compute_global_mean(
            self._compute_losses(self.network.refine_images(pairs[:, 0]), pairs[:, 1], False)
            for pairs in self._held_out
        )
