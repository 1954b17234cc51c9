"""Validates the arguments of `Tokenizer` methods, and converts them to a decoder's inputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tnf_core.decoders import Decoder

Size = int | Sequence[int] | None

AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}
_ANY_SHAPE_ADVICE = "fit a model for any shape with fNcM tokens, as in --tokens f8c16"


def prepare_signals(decoder: Decoder, signals: Tensor) -> Tensor:
    """Validate `signals`, move them to the device, and normalize them unless they are uint8."""
    signals = torch.as_tensor(signals, device=decoder.device)
    _validate_signal_shape(decoder, signals.shape)
    if not decoder.config.signal.is_bounded:
        if signals.isinf().any():
            raise ValueError("signals must be finite, but contain inf; use NaN where missing")
        return decoder.config.signal.normalize_values(signals.double(), axis=1).float()
    if signals.dtype != torch.uint8 and len(signals):
        low, high = (float(bound) for bound in signals.detach().aminmax())
        if math.isnan(low):
            low, high = (float(bound) for bound in signals.detach().nan_to_num().aminmax())
        # The margin allows for resampling overshoot, but rejects [-1, 1] and [0, 255] scaling.
        if not (low >= -0.25 and high <= 1.25):
            raise ValueError(
                f"float images must lie in [0, 1], but signals range from {low} to {high}; "
                "rescale them or pass uint8"
            )
    return signals if signals.dtype == torch.uint8 else signals.float()


def _validate_signal_shape(decoder: Decoder, batch_shape: Sequence[int]) -> None:
    """Raise `ValueError` unless `encode` takes a tensor of `batch_shape`."""
    channels, *size = decoder.config.signal.get_dense_shape(batch_shape)
    has_valid_axes = len(batch_shape) == len(size) + 2 and batch_shape[1] == channels
    if decoder.config.cell_size:
        is_valid = has_valid_axes and min(batch_shape[2:]) > 0
    else:
        is_valid = has_valid_axes and list(batch_shape[2:]) == size
    if is_valid:
        return
    lengths = AXIS_NAMES[len(size)] if decoder.config.cell_size else ", ".join(map(str, size))
    advice = "; tokenizer.preprocess converts a single signal, or channels last"
    if has_valid_axes:
        advice = "" if decoder.config.cell_size else f"; resize them, or {_ANY_SHAPE_ADVICE}"
    raise ValueError(
        f"this model takes signals of shape (B, {channels}, {lengths}), "
        f"not {tuple(batch_shape)}{advice}"
    )


def prepare_tokens(decoder: Decoder, tokens: Tensor, shape: Size) -> tuple[Decoder, Tensor]:
    """Return the decoder for signals of `shape`, and `tokens` as float32 on its device."""
    tokens = torch.as_tensor(tokens, device=decoder.device)
    if tokens.dtype == torch.int8:
        raise ValueError(
            "tokens is int8, so it lacks the scales of its rows; multiply each row by its "
            "`scale`, or open the store with a floating-point dtype"
        )
    return select_decoder(decoder, tokens.shape, shape), tokens.float()


def select_decoder(decoder: Decoder, token_shape: Sequence[int], shape: Size) -> Decoder:
    """Return the decoder for `shape`. Raise `ValueError` unless it takes `token_shape`."""
    shape = resolve_lengths("shape", shape, decoder.config.signal.size)
    config = decoder.config
    decoder = decoder.with_shape(shape)
    # With `NxD` tokens, a series of any length is resampled to `signal.size`.
    if shape != decoder.config.signal.size and len(shape) > 1:
        raise ValueError(
            f"shape is {shape}, but tokens={config.format_tokens()} encodes only signals "
            f"of {config.signal.size}; pass size to resize the output, "
            f"or {_ANY_SHAPE_ADVICE}"
        )
    if tuple(token_shape[1:]) != decoder.config.tokens:
        token_count, token_dim = decoder.config.tokens
        advice = f", for signals of shape {shape}; pass the encoded signal's shape as `shape`"
        if len(token_shape) > 3:
            advice = "; convert a grid with from_grid"
        elif len(token_shape) < 3:
            advice = "; add a batch axis"
        raise ValueError(
            f"this model takes tokens of shape (B, {token_count}, {token_dim}), not "
            f"{tuple(token_shape)}{advice if config.cell_size else ''}"
        )
    return decoder


def prepare_coords(decoder: Decoder, coords: Tensor, batch_size: int) -> Tensor:
    """Validate the `coords` of `batch_size` fields, and return them as float32 on the device."""
    axis_count = len(decoder.config.signal.domain)
    coords = torch.as_tensor(coords, device=decoder.device).float()
    if coords.ndim != 3 or len(coords) not in (1, batch_size) or coords.shape[2] != axis_count:
        raise ValueError(
            f"coords must have shape ({batch_size}, K, {axis_count}), not {tuple(coords.shape)}"
        )
    if axis_count <= 3 and not ((coords > -1e-4) & (coords < 1 + 1e-4)).all():
        raise ValueError(
            f"coords must lie in [0, 1], but range from {coords.min().item():g} to "
            f"{coords.max().item():g}; the center of pixel i of S is at (i + 0.5) / S"
        )
    return coords


def resolve_lengths(name: str, value: Size, default: Sequence[int]) -> tuple[int, ...]:
    """Return one positive length for each axis of `default`, from the argument called `name`."""
    if value is None:
        return tuple(default)
    lengths = value.tolist() if isinstance(value, Tensor) else np.asarray(value).tolist()
    if not isinstance(lengths, list):
        lengths = [lengths] * len(default)
    elif lengths and isinstance(lengths[0], list) and lengths.count(lengths[0]) == len(lengths):
        lengths = lengths[0]  # The collated shapes of a batch.
    is_valid = all(isinstance(length, int) and length > 0 for length in lengths)
    if len(lengths) != len(default) or not is_valid:
        raise ValueError(
            f"{name} must be a positive integer or a sequence of {len(default)}, not {value}"
        )
    return tuple(lengths)
