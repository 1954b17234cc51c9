"""Trains the `local` decoder by backpropagating through the steps that compute its tokens."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.decoders.local.augmentation import augment_grids
from tnf_core.decoders.local.masks import project_masked_signals
from tnf_core.decoders.local.model import LocalModel
from tnf_core.decoders.training.base import DecoderTraining
from tnf_core.forward import Observed
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import collate_by_shape, mark_dense_batch
from tnf_core.ops.cuda import capture_cuda_graph
from tnf_core.ops.devices import select_compute_dtype
from tnf_core.ops.masks import fill_missing_values, has_missing_values
from tnf_core.ops.metrics import compute_mean_square
from tnf_core.training.module import TrainingDataset
from tnf_core.training.muon import build_optimizers

# The number of cells along each side of a crop, by the number of grid axes. Larger crops, or a
# loss on pixels, gain too little validation PSNR for their cost.
_CROP_LENGTHS = {1: 32, 2: 8, 3: 4}
_PCA_CELL_COUNT = 1 << 15
_MAX_PCA_ELEMENTS = 1 << 24
_MAX_BUFFER_BATCHES = 32
_MAX_BUFFER_BYTES = {"cpu": 128 << 20, "cuda": 4 << 30}
# Reading a signal costs more than training on a crop of it, so each is used several times.
_MIN_CROPS_PER_SIGNAL = 4
# Keeps constant crops, whose error is near zero, from dominating the logarithmic loss. In units
# of the square of `LocalModel.scale`.
_MSE_FLOOR = 0.1
# A larger training set is not memorized, and keeps its orientation and its alignment to the cells.
_MAX_AUGMENTED_VALUES, _MAX_AUGMENTED_SIGNALS = 1 << 24, 4096
# The fraction of the budget after which a new decoder also unrolls its exact steps, which make a
# training step two to three times as slow.
_EXACT_STEPS_PROGRESS = 0.85


class UnrolledTraining(DecoderTraining):
    """Trains `decoder` on the reconstruction error after its learned gradient steps.

    There is no token table. The signals of `dataset` stream through a ring buffer that holds the
    results of `project_signals`, and each example is a random crop of a buffered signal.
    """

    best_checkpoint_start_step = 1

    def __init__(self, decoder: LocalModel, dataset: TrainingDataset) -> None:
        super().__init__(decoder, dataset)
        self.decoder, grid, settings = decoder, decoder.grid, self.config.train
        self.optimizers = build_optimizers(decoder, decoder.list_weight_matrices(), settings.rate)

        is_single_layer = len(grid.shape) == 3 and grid.shape[0] == 1
        crop_length = _CROP_LENGTHS[len(grid.shape) - is_single_layer]
        self._crop_shape = [min(crop_length, length) for length in grid.shape]
        cells_per_crop = math.prod(self._crop_shape)
        # If a crop has fewer cells than a full 2D crop, a larger batch compensates.
        self.batch_size *= max(min(_CROP_LENGTHS[2] ** 2 // cells_per_crop, 4), 1)
        crops_per_signal = max(2 * grid.cell_count // cells_per_crop, _MIN_CROPS_PER_SIGNAL)
        self._new_signals_per_step = max(self.batch_size // crops_per_signal, 1)

        device, dtype = decoder.device, select_compute_dtype(decoder.device)
        bytes_per_signal = grid.cell_count * grid.cell_element_count * dtype.itemsize
        max_signal_count = _MAX_BUFFER_BYTES[device.type] // bytes_per_signal
        capacity = max(min(self.batch_size * _MAX_BUFFER_BATCHES, max_signal_count), 1)
        self._code_buffer = torch.empty(capacity, *grid.shape, grid.code_dim, device=device)
        self._error_buffer = torch.empty(
            capacity, *grid.shape, grid.cell_element_count, device=device, dtype=dtype
        )
        # The weights of `project_masked_signals`, allocated when the first masked signal is read.
        self._weight_buffer: Tensor | None = None
        self._is_augmented = False
        self._stream: Iterator[Signal] = iter(())
        # The numbers of signals that have been read from the stream, and that are due to be read.
        self._read_count = self._pending_count = 0

        self._build_loss_graph(skips_exact_steps=False)

    def _build_loss_graph(self, skips_exact_steps: bool) -> None:
        self._skips_exact_steps = skips_exact_steps
        self._run_loss_graph = capture_cuda_graph(self.decoder, self._compute_crop_losses)

    def setup_training(self, step: int) -> None:
        # `scale` is 1 until the basis is fitted, so a pretrained decoder keeps its basis.
        is_fine_tuning = not step and self.decoder.scale != 1
        if not step and not is_fine_tuning:
            self._initialize_linear_basis()
        if (signal_type := self.config.signal).uses_augmentation:
            value_count = signal_type.channels * math.prod(signal_type.size)
            count = min(-(-_MAX_AUGMENTED_VALUES // value_count), _MAX_AUGMENTED_SIGNALS)
            self._is_augmented = len(self.dataset.sample_subset(count)) < count
        self._stream = self.dataset.stream_signals(step)
        rates = self.decoder.exact_rates
        if rates is not None and not (is_fine_tuning or rates.any()):
            self._build_loss_graph(skips_exact_steps=True)

    def compute_losses(self) -> Tensor:
        if self._skips_exact_steps and self.progress >= _EXACT_STEPS_PROGRESS:
            self._build_loss_graph(skips_exact_steps=False)
        self._fill_buffers()
        buffered_count = min(self._read_count, len(self._code_buffer))
        if not buffered_count:
            return torch.zeros(0, device=self.decoder.device)
        cell_indices = self._sample_crop_indices(buffered_count)
        buffers = (self._code_buffer, self._error_buffer, self._weight_buffer)
        crops = (F.embedding(cell_indices, x.flatten(0, -2)) for x in buffers if x is not None)
        return self._run_loss_graph(*crops)

    def _sample_crop_indices(self, signal_count: int) -> Tensor:
        """Return (B, *crop_shape) flat cell indices: random crops of `signal_count` buffer rows."""
        batch_size, device = self.batch_size, self.decoder.device
        indices = torch.randint(signal_count, (batch_size,), device=device)
        lengths = zip(self.decoder.grid.shape, self._crop_shape, strict=True)
        for axis, (length, crop_length) in enumerate(lengths):
            # The range extends one cell past each border, which crops would otherwise rarely touch.
            starts = torch.randint(-1, length - crop_length + 2, (batch_size, 1), device=device)
            starts = starts.clamp(0, length - crop_length)
            positions = starts + torch.arange(crop_length, device=device)
            indices = indices[..., None] * length + positions.view(batch_size, *[1] * axis, -1)
        return indices

    def _compute_crop_losses(
        self, codes: Tensor, error: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Return the (B,) losses of crops of the results of `project_masked_signals`."""
        decoder, settings = self.decoder, self.config.train
        add_noise = self.add_token_noise if settings.token_noise else None
        residuals = decoder.compute_residuals(
            codes, error, add_noise, weights, self._skips_exact_steps
        )
        # The loss is logarithmic, since PSNR is averaged in decibels.
        return (compute_mean_square(residuals) + _MSE_FLOOR * decoder.scale**2).log()

    @torch.no_grad()
    def _fill_buffers(self) -> None:
        """Read this step's new signals. Once the buffers are full, they replace the oldest."""
        capacity = len(self._code_buffer)
        is_full = self._read_count >= capacity
        self._pending_count += self._new_signals_per_step if is_full else self.batch_size
        if self._pending_count < min(4, self.batch_size):
            return
        new_signals = islice(self._stream, self._pending_count)
        for signals in batched(new_signals, min(self._encoder.batch_size, capacity), strict=False):
            for batch in self._iter_dense_batches(signals):
                mark_dense_batch(batch, signals)
                indices = torch.arange(len(batch), device=batch.device)
                indices = (indices + self._read_count) % capacity
                self._write_buffers(indices, batch)
                self._read_count += len(batch)
        self._pending_count = 0

    def _write_buffers(self, indices: Tensor, signals: Tensor) -> None:
        """Store the projections of (B, C, *size) `signals` in the buffer rows at `indices`."""
        if self._is_augmented:
            signals = augment_grids(signals, self.decoder.grid.cell_shape)
        if self._weight_buffer is None and has_missing_values(signals):
            self._weight_buffer = torch.ones_like(self._error_buffer)
        if self._weight_buffer is None:
            codes, error = self.decoder.project_signals(signals)
        else:
            codes, error, self._weight_buffer[indices] = project_masked_signals(
                self.decoder, signals
            )
        self._code_buffer[indices], self._error_buffer[indices] = codes, error

    def _initialize_linear_basis(self) -> None:
        """Fit the decoder's linear basis to cells from a fixed subset of the training signals."""
        grid = self.decoder.grid
        signal_count = min(max(_PCA_CELL_COUNT // grid.cell_count, 256), 4096)
        signals = self.dataset.sample_subset(signal_count).values()
        max_cell_count = min(_PCA_CELL_COUNT, _MAX_PCA_ELEMENTS // grid.cell_element_count)
        cells_per_signal = max(max_cell_count // len(signals), 1)
        sampled_cells = []
        for signal in signals:
            values = next(self._iter_dense_batches([signal]))
            values = fill_missing_values(values) if has_missing_values(values) else values
            cells = grid.to_cells(values).flatten(0, -2)
            # With a `centre`, all cells are kept in order, since each has its own mean.
            if self.decoder.centre is None:
                cells = cells[torch.randperm(len(cells))[:cells_per_signal]]
            sampled_cells.append(cells)
        self.decoder.fit_linear_basis(torch.stack(sampled_cells))

    def _iter_dense_batches(self, signals: Sequence[Signal]) -> Iterator[Tensor]:
        """Yield `signals` as (B, C, *size) batches, one for each shape or forward map.

        Masked grids keep their NaNs. An `Observed` is replaced by its initial estimate, in training
        only: tokenization fits just the observed values.
        """
        for _, batch in collate_by_shape(signals, self.decoder.device):
            if isinstance(batch, Observed):
                yield batch.estimate_grid(self.config.signal.domain)
            else:
                yield batch
