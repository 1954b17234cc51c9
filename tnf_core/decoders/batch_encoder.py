"""Encodes signals to tokens in the store's dtype, in batches sized for the device."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from more_itertools import map_reduce
from torch import Tensor

from tnf_core.decoders.base import Decoder
from tnf_core.forward.base import Observed, Signal
from tnf_core.forward.batching import (
    collate_by_shape,
    get_signal_shape,
    is_dense_signal,
    mark_dense_batch,
    stack_signals,
)
from tnf_core.ops.cuda import record_event
from tnf_core.ops.metrics import compute_channel_errors, convert_mse_to_psnr
from tnf_core.token_codec import TokenCodec

log = logging.getLogger("tnf")

type Shape = tuple[int, ...]

# On a CPU, a batch that fits in the cache is faster than a larger one.
_MAX_ELEMENTS_PER_CPU_THREAD = 12 << 20
_MAX_BATCH_SIZE = 512
# As a fraction of a full batch: about the fixed cost of the additional batch that padding avoids.
_MAX_PADDING_FRACTION = 1 / 48


class EncodedBatch(NamedTuple):
    """The tokens of B signals, with their statistics."""

    tokens: list[np.ndarray]
    """The (N, d) tokens of each signal, in the store's dtype. With `fNcM`, N follows its shape."""
    scales: np.ndarray
    """(B, d): the scales of `TokenCodec.encode`, or ones if that dtype has none."""
    psnr: np.ndarray
    """(B,): the reconstruction PSNR in dB, measured after rounding to that dtype."""
    moments: np.ndarray
    """(B, 2, d): each channel's mean and mean square over the N tokens."""
    channel_errors: np.ndarray | None = None
    """(B, 3, C): the result of `compute_channel_errors`, if it was requested."""


class _BatchResult(NamedTuple):
    """The fields of `EncodedBatch` for the signals at `indices`, as CPU tensors."""

    indices: list[int]
    tensors: list[Tensor]
    padded_shape: Shape


def compute_batch_size(decoder: Decoder) -> int:
    """Return the number of signals that `decoder` should encode per batch on its device."""
    if decoder.device.type == "cuda":
        # A quarter of the GPU's memory, at four bytes per element.
        max_elements = torch.cuda.get_device_properties(decoder.device).total_memory // 16
    else:
        max_elements = _MAX_ELEMENTS_PER_CPU_THREAD * torch.get_num_threads()
    return min(max(max_elements // decoder.elements_per_signal, 1), _MAX_BATCH_SIZE)


class BatchEncoder:
    """Encodes any number of signals in batches, and may be called from several threads.

    With `fNcM` tokens, signals of similar shapes share a padded batch, with unchanged results.
    On a GPU each thread has its own CUDA stream, so transfers overlap computation.

    Args:
        decoder: The decoder whose tokens to compute.
        dtype: The `store.dtype`, such as `float16`.
        batch_size: The batch size for signals of `signal.size`; batches of other shapes use as much
            memory. It is halved after an out-of-memory error. Defaults to
            `compute_batch_size(decoder)`.
        refine_pixels: Whether to apply `Decoder.refine_in_pixel_space` to dense signals.
        measure_channels: Whether to return `channel_errors`. Signals must be arrays of one shape.
    """

    def __init__(
        self,
        decoder: Decoder,
        dtype: str,
        batch_size: int | None = None,
        refine_pixels: bool = True,
        measure_channels: bool = False,
    ) -> None:
        self._measure_channels = measure_channels
        self.decoder, self._refine_pixels, self._codec = decoder, refine_pixels, TokenCodec(dtype)
        batch_size = batch_size or compute_batch_size(decoder)
        self._max_batch_size = max(batch_size, _MAX_BATCH_SIZE)
        self._max_elements = batch_size * decoder.elements_per_signal
        self._thread_local = threading.local()

    @property
    def batch_size(self) -> int:
        """The current batch size for signals of `signal.size`."""
        return self._get_batch_size(self.decoder)

    def _get_batch_size(self, decoder: Decoder) -> int:
        if decoder.uses_windows:
            return 1
        return min(max(self._max_elements // decoder.elements_per_signal, 1), self._max_batch_size)

    def __call__(self, signals: Sequence[Signal]) -> EncodedBatch:
        """Encode one or more `signals`, which may differ in shape, and keep their order.

        Raises `torch.OutOfMemoryError` if a single signal does not fit in memory.
        """
        shapes = [get_signal_shape(signal, self.decoder.config.signal.size) for signal in signals]
        is_cuda = self.decoder.device.type == "cuda"
        with torch.cuda.stream(self._get_thread_stream()) if is_cuda else nullcontext():
            results = list(self._iter_batch_results(signals, shapes))
            if is_cuda:
                record_event().synchronize()
        tokens: list[np.ndarray] = [np.empty(0)] * len(signals)
        statistics = []
        for indices, tensors, padded_shape in results:
            batch_tokens, scales, psnr, moments, *errors = (tensor.numpy() for tensor in tensors)
            for row, index in enumerate(indices):
                tokens[index] = batch_tokens[row]
                if shapes[index] != padded_shape:
                    tokens[index] = self._crop_tokens(tokens[index], padded_shape, shapes[index])
                    moments[row] *= batch_tokens.shape[1] / len(tokens[index])
            statistics.append((scales, psnr, moments, *errors))
        order = np.argsort([index for result in results for index in result.indices])
        return EncodedBatch(
            tokens, *(np.concatenate(arrays)[order] for arrays in zip(*statistics, strict=True))
        )

    def _crop_tokens(self, tokens: np.ndarray, padded_shape: Shape, shape: Shape) -> np.ndarray:
        """Return the (N, d) tokens of a signal of `shape`, from those of the padded signal."""
        config = self.decoder.config
        grid = tokens.reshape(*config.get_token_grid(padded_shape), -1)
        return grid[*map(slice, config.get_token_grid(shape))].reshape(-1, tokens.shape[1])

    def _iter_batch_results(
        self, signals: Sequence[Signal], shapes: Sequence[Shape]
    ) -> Iterator[_BatchResult]:
        """Encode `signals`, whose shapes are `shapes`, in batches that fit in memory."""

        def get_group_key(index: int) -> Shape | None:
            can_pad = self.decoder.supports_padded_batches and is_dense_signal(signals[index])
            return None if can_pad else shapes[index]

        for shape, group in map_reduce(range(len(signals)), get_group_key).items():
            pending_indices = np.array(group)
            get_grid = tuple if shape else self.decoder.config.get_token_grid
            grids = np.array([get_grid(shapes[index]) for index in group])
            while len(pending_indices):
                largest_row = grids.prod(axis=1).argmax()
                decoder = self.decoder.with_shape(shapes[pending_indices[largest_row]])
                max_padding = _MAX_PADDING_FRACTION * self._max_elements
                rows = _select_similar_grids(
                    grids, largest_row, max_padding / decoder.elements_per_signal
                )
                rows = rows[: self._get_batch_size(decoder)]
                try:
                    results = self._encode_signals(signals, shapes, pending_indices[rows].tolist())
                except torch.OutOfMemoryError:
                    if len(rows) == 1:
                        raise
                    self._max_elements = len(rows) // 2 * decoder.elements_per_signal
                    log.warning("out of memory; halving the batch size to %d", len(rows) // 2)
                else:
                    pending_indices, grids = (
                        np.delete(x, rows, 0) for x in (pending_indices, grids)
                    )
                    yield from results

    def _encode_signals(
        self, signals: Sequence[Signal], shapes: Sequence[Shape], indices: list[int]
    ) -> list[_BatchResult]:
        """Encode the signals at `indices`, as one batch for each forward map."""
        batch_shapes = [shapes[index] for index in indices]
        decoder = self.decoder.with_padded_batch(batch_shapes)
        padded_shape = tuple(map(max, zip(*batch_shapes, strict=True)))
        batch_signals, results = [signals[index] for index in indices], []
        for rows, batch in _collate_signals(decoder, batch_signals, batch_shapes):
            mark_dense_batch(batch, batch_signals)
            tensors = self._encode_batch(decoder, batch)
            results.append(_BatchResult(np.array(indices)[rows].tolist(), tensors, padded_shape))
        return results

    @torch.no_grad()
    def _encode_batch(self, decoder: Decoder, batch: Tensor | Observed) -> list[Tensor]:
        """Return the fields of `EncodedBatch` on the CPU, valid once the stream is synchronized."""
        tokens, scales = self._codec.encode(decoder.encode(batch, self._refine_pixels))
        values = self._codec.decode(tokens, scales)
        errors = []
        if isinstance(batch, Observed):
            psnr = decoder.compute_observed_psnr(values, batch)
        elif self._measure_channels:
            errors = [compute_channel_errors(decoder.render_grid(values, batch.shape[2:]) - batch)]
            square_sums, counts, _ = errors[0].sum(dim=2).unbind(dim=1)
            psnr = convert_mse_to_psnr(square_sums / counts)
        else:
            psnr = decoder.compute_psnr(values, batch)
        moments = torch.stack([values.mean(1), values.square().mean(1)], dim=1)
        if scales is None:
            scales = torch.ones_like(moments[:, 0])
        # A non-blocking copy allocates its destination in pinned memory.
        results = (tokens.contiguous(), scales, psnr, moments, *errors)
        return [result.to("cpu", non_blocking=True) for result in results]

    def _get_thread_stream(self) -> torch.cuda.Stream:
        if not hasattr(self._thread_local, "stream"):
            self._thread_local.stream = torch.cuda.Stream(self.decoder.device)
        stream: torch.cuda.Stream = self._thread_local.stream
        # The weights were last written on the default stream.
        stream.wait_stream(torch.cuda.default_stream(self.decoder.device))
        return stream


def _select_similar_grids(
    grids: np.ndarray, largest_row: np.intp, max_padding: float
) -> np.ndarray:
    """Return the rows of (count, axis_count) `grids` to pad to the largest, the closest first.

    `max_padding` bounds their total padding, as a multiple of the size of that grid.
    """
    largest = grids[largest_row]
    rows = np.flatnonzero((grids <= largest).all(axis=1))
    paddings = 1 - grids[rows].prod(axis=1) / largest.prod()
    order = paddings.argsort(stable=True)
    return rows[order[paddings[order].cumsum() <= max_padding]]


def _collate_signals(
    decoder: Decoder, signals: list[Any], shapes: Sequence[Shape]
) -> Iterable[tuple[list[int] | slice, Tensor | Observed]]:
    """Like `collate_by_shape`, but pads unequal `shapes`, and does not copy a windowed signal."""
    if len(set(shapes)) > 1:
        return [(slice(None), stack_signals(signals, decoder.device, decoder.config.signal.size))]
    if decoder.uses_windows and isinstance(signal := signals[0], np.ndarray):
        # Unlike `from_numpy`, this accepts read-only arrays. Neither supports negative strides.
        tensor = torch.from_dlpack(signal if min(signal.strides) >= 0 else signal.copy())
        return [(slice(None), tensor[None].to(decoder.device))]
    return collate_by_shape(signals, decoder.device)
