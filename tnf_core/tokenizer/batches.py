"""Runs a decoder on validated arguments, in batches that fit in memory and without autocast."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from tnf_core.decoders import Decoder
from tnf_core.decoders.attention import CrossAttentionDecoder
from tnf_core.decoders.batch_encoder import compute_batch_size
from tnf_core.forward import Observed
from tnf_core.forward.batching import get_signal_shape, to_unit_range
from tnf_core.ops.fields import ContinuousField
from tnf_core.ops.masks import compute_weights, has_missing_values
from tnf_core.ops.resampling import downsample_bicubic


class _RejectBackward(torch.autograd.Function):
    """Attaches tokens to the graph of their signals, so that a missing gradient is an error."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, signals: Tensor) -> Tensor:
        return tokens.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "encode has no gradient for an iterative solver, or for signals with missing values; "
            "encode signals.detach(), or use decoder.kind=local with decoder.polish=0 and fill "
            "the NaNs"
        )


def encode_batches(decoder: Decoder, signals: Tensor | Observed) -> Tensor:
    """Return the (B, N, d) float32 tokens of measurements, or of a result of `prepare_signals`."""
    if isinstance(signals, Observed):
        shape, values = get_signal_shape(signals, decoder.config.signal.size), signals.values
    else:
        shape, values = signals.shape[2:], signals
    decoder = decoder.with_shape(shape)
    is_dense = isinstance(signals, Tensor) and not has_missing_values(signals)
    if (
        isinstance(signals, Tensor)
        and not is_dense
        and not compute_weights(values.detach()).flatten(1).sum(dim=1).all()
    ):
        raise ValueError("a signal has only NaNs; every signal needs at least one observed value")
    needs_gradient = values.requires_grad and torch.is_grad_enabled()
    is_differentiable = is_dense and decoder.has_differentiable_encoding
    tokens = torch.empty(len(signals), *decoder.config.tokens, device=decoder.device)
    batch_size = compute_batch_size(decoder)
    with (
        torch.autocast(tokens.device.type, enabled=False),
        torch.set_grad_enabled(needs_gradient and is_differentiable),
    ):
        for start in range(0, len(signals), batch_size):
            rows = slice(start, start + batch_size)
            batch = signals[rows]
            if isinstance(batch, Observed):
                tokens[rows] = decoder.encode(batch.to(tokens.device))
            else:
                batch = batch if decoder.uses_windows else to_unit_range(batch)
                tokens[rows] = decoder.encode(batch)
    if needs_gradient and not is_differentiable:
        return _RejectBackward.apply(tokens, values)
    return tokens


def decode_batches(
    decoder: Decoder, tokens: Tensor, size: Sequence[int], shape: Sequence[int], cameras: Any
) -> Tensor:
    """Return the signals of `Tokenizer.decode`, from the results of `prepare_tokens`."""
    signal_type = decoder.config.signal
    if not len(tokens):
        return tokens.new_zeros(0, *signal_type.get_output_shape(size, cameras))
    render_size = signal_type.get_render_size(size, shape)
    batches = []
    with torch.autocast(tokens.device.type, enabled=False):
        for field in map(decoder.to_field, tokens.split(compute_batch_size(decoder))):
            batch = signal_type.render_field(field, render_size, cameras)
            # Clipping a large image in place halves the peak memory.
            overwrites_batch = decoder.uses_windows and signal_type.is_bounded
            if tuple(render_size) != tuple(size):
                if signal_type.is_bounded:
                    batch = batch.clip_(0, 1) if overwrites_batch else batch.clip(0, 1)
                batch = downsample_bicubic(batch, size)
            if overwrites_batch:
                batches.append(batch.clip_(0, 1))
            else:
                batches.append(signal_type.denormalize_values(batch, axis=1))
        return torch.cat(batches) if len(batches) > 1 else batches[0].contiguous()


def compute_token_maps(
    decoder: Decoder,
    tokens: Tensor,
    token_indices: list[int],
    size: Sequence[int],
    shape: Sequence[int],
    cameras: Any,
) -> Tensor:
    """Return the maps of `Tokenizer.token_maps`, from the results of `prepare_tokens`."""
    channel_axis = -len(size) - 1
    if isinstance(decoder, CrossAttentionDecoder):
        query_attention = partial(decoder.query, tokens, return_attention=True)
        field = ContinuousField.from_function(
            lambda coords: query_attention(coords)[..., token_indices], tokens.device
        )
        with torch.autocast(tokens.device.type, enabled=False):
            return decoder.config.signal.render_field(field, size, cameras)
    decode_tokens = partial(decode_batches, decoder, size=size, shape=shape, cameras=cameras)
    baseline, maps = decode_tokens(tokens), []
    for index in token_indices:
        ablated = tokens.index_fill(1, tokens.new_tensor([index]).long(), 0)
        maps.append((decode_tokens(ablated) - baseline).norm(dim=channel_axis))
    return torch.stack(maps, dim=channel_axis)
