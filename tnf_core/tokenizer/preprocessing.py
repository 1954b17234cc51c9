"""Converts files, arrays and Pillow images to a batch, as the pipeline reads samples."""

import os
from collections.abc import Iterable
from typing import TypeGuard

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from tnf_core.formats.contents import detect_array_extension, to_numpy, write_pillow_image
from tnf_core.formats.npy import write_array
from tnf_core.forward import Observed
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import collate_by_shape, get_signal_shape, restore_grid
from tnf_core.io.urls import Location
from tnf_core.kinds import Kind
from tnf_core.kinds.loading import read_signal_path

type Source = PIL.Image.Image | Tensor | np.ndarray | bytes | Location


def preprocess_sources(
    signal_type: Kind,
    sources: Source | Iterable[Source],
    extension: str | None,
    device: torch.device,
) -> Tensor | Observed:
    """Return the result of `Tokenizer.preprocess`, on `device`."""
    is_single = isinstance(sources, str | bytes | bytearray | memoryview) or (
        _is_numeric_array(sources) and sources.ndim <= len(signal_type.size) + 1
    )
    items = list(sources) if isinstance(sources, Iterable) and not is_single else [sources]
    signals = [restore_grid(_read_source(signal_type, item, extension)) for item in items]
    if not signals:
        raise ValueError("sources must hold at least one signal, not 0")
    batches = [batch for _, batch in collate_by_shape(signals, device)]
    if len(batches) > 1:
        shapes = sorted({get_signal_shape(signal, signal_type.size) for signal in signals})
        raise ValueError(
            f"the signals differ in their sensors or their shapes ({str(shapes[:4])[1:-1]}), so "
            "they cannot share a batch; preprocess and encode each one separately"
        )
    if isinstance(batch := batches[0], Observed):
        return batch
    return signal_type.denormalize_values(batch, axis=1)


def _is_numeric_array(value: object) -> TypeGuard[Tensor | np.ndarray]:
    # Ray Data passes a column of bytes or paths as an array too.
    is_numpy = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_numpy or isinstance(value, Tensor)


def _read_source(signal_type: Kind, source: object, extension: str | None) -> Signal:
    if _is_numeric_array(source):
        return signal_type.preprocess_sample(write_array(to_numpy(source)), "npy").signal
    if isinstance(source, str | os.PathLike):
        return read_signal_path(signal_type, source).signal
    if isinstance(source, PIL.Image.Image):
        return signal_type.preprocess_sample(*write_pillow_image(source)).signal
    if not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(
            f"a source must be a Pillow image, an array, bytes or a path, "
            f"not {type(source).__name__}"
        )
    content = bytes(source)
    extension = extension or detect_array_extension(content) or ""
    return signal_type.preprocess_sample(content, extension.lower().lstrip(".")).signal
