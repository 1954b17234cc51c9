"""Collation of individual signals into batches on a device."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from more_itertools import map_reduce
from torch import Tensor

from tnf_core.forward.base import Observed, Signal
from tnf_core.forward.points import Pixels, restore_masked_grid
from tnf_core.ops.masks import mark_dense


def to_unit_range(signals: Tensor) -> Tensor:
    """Return `signals` as float32, scaled from [0, 255] to [0, 1] if they are uint8."""
    if signals.dtype != torch.uint8:
        return signals.float()
    return signals.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def stack_signals(
    signals: Sequence[np.ndarray | Tensor], device: torch.device, size: Sequence[int] | None = None
) -> Tensor:
    """Stack (C, *size) `signals` into a (B, C, *size) float32 tensor in [0, 1] on `device`.

    If all are uint8, they are converted after the transfer to `device`, which is then smaller.
    If `size` is given, smaller arrays are padded to it by repeating their last values.
    """
    arrays = [signal for signal in signals if isinstance(signal, np.ndarray)]
    if len(arrays) == len(signals):
        batch = stage_arrays(arrays, size, is_pinned=device.type == "cuda")
        return to_unit_range(batch.to(device, non_blocking=True))
    # Tensors were decoded on `device` already.
    batches = [
        to_unit_range(signal[None])
        if isinstance(signal, Tensor)
        else stack_signals([signal], device)
        for signal in signals
    ]
    return torch.cat(batches)


def stage_arrays(
    arrays: Sequence[np.ndarray], size: Sequence[int] | None, is_pinned: bool
) -> Tensor:
    """Copy the `arrays` of `stack_signals` into one CPU tensor. torch reuses pinned memory."""
    first, all_uint8 = arrays[0], all(array.dtype == np.uint8 for array in arrays)
    # Images are decoded with their channels last. Copying is fastest between equal layouts.
    is_channels_last = first.ndim == 3 and first.strides[0] < abs(first.strides[2])
    batch = torch.empty(
        (len(arrays), len(first), *(size or first.shape[1:])),
        dtype=torch.uint8 if all_uint8 else torch.float32,
        pin_memory=is_pinned,
        memory_format=torch.channels_last if is_channels_last else torch.contiguous_format,
    )
    for row, array in zip(batch.numpy(), arrays, strict=True):
        values = array if all_uint8 or array.dtype != np.uint8 else array / np.float32(255)
        if size is None:
            row[...] = values
        else:
            _copy_with_edge_padding(values, row)
    return batch


def _copy_with_edge_padding(source: np.ndarray, destination: np.ndarray) -> None:
    """Copy `source` to the start of `destination`, and repeat its last values along each axis."""
    region = [slice(length) for length in source.shape]
    destination[*region] = source
    for axis, length in reversed(list(enumerate(source.shape))):
        region[axis] = slice(None)
        lines = destination[*region].swapaxes(0, axis)
        lines[length:] = lines[length - 1]


def mark_dense_batch(batch: Tensor | Observed, signals: Sequence[Signal]) -> None:
    """Spare a GPU the search for NaNs in `batch`, if none of its source `signals` has one."""
    if isinstance(batch, Tensor) and batch.is_cuda and all(map(is_dense_signal, signals)):
        mark_dense(batch)


def is_dense_signal(signal: Signal) -> bool:
    """Return whether `signal` is an array without missing values."""
    return isinstance(signal, np.ndarray) and (
        signal.dtype == np.uint8 or not np.isnan(signal).any()
    )


def get_signal_shape(signal: Signal, default: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a dense or masked `signal` without channels, and otherwise `default`."""
    if not isinstance(signal, Observed):
        return signal.shape[1:]
    return signal.forward_map.size if isinstance(signal.forward_map, Pixels) else tuple(default)


def restore_grid(signal: Signal) -> Signal:
    """Return a masked grid as a (C, *size) array with NaNs, and any other `signal` unchanged."""
    if isinstance(signal, Observed) and isinstance(signal.forward_map, Pixels):
        return restore_masked_grid(signal, signal.forward_map.size)[0].numpy()
    return signal


def collate_by_shape(
    signals: Sequence[Signal], device: torch.device
) -> Iterator[tuple[list[int] | slice, Tensor | Observed]]:
    """Group dense `signals` by shape and the others by forward map, and batch each group.

    Yields:
        A group's indices in `signals` (`slice(None)` if it is the only group), and its batch on
        `device`.
    """

    def get_group_key(index: int) -> Hashable:
        signal = signals[index]
        return signal.forward_map if isinstance(signal, Observed) else signal.shape

    groups = map_reduce(range(len(signals)), get_group_key)
    for indices in groups.values():
        group: list = [signals[index] for index in indices]  # type: ignore[type-arg]
        collate = Observed.concat_batches if isinstance(group[0], Observed) else stack_signals
        yield indices if len(groups) > 1 else slice(None), collate(group, device)
