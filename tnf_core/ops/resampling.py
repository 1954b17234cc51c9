"""Separable resampling of tensors, in memory proportional to the input and the output."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.ops import lanczos

_MAX_GATHERED_ELEMENTS = 1 << 22


def downsample_bicubic(values: Tensor, size: Sequence[int]) -> Tensor:
    """Reduce the last `len(size)` axes of `values` to `size`. Differentiable in `values`.

    The filter is the antialiased bicubic filter of Pillow's `resize`.
    """
    for axis, length in enumerate(size, -len(size)):
        if length < values.shape[axis]:
            values = _apply_taps(values, axis, *_compute_bicubic_taps(values.shape[axis], length))
    return values.contiguous()


def resize_uint8_image(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (C, H, W) uint8 `pixels` to (C, *size), with Pillow's bicubic filter.

    On a CPU, the result is within 2 gray levels of Pillow's, and is contiguous with its channels
    last, so that Ray can pass it without a copy.
    """
    if pixels.is_cuda:  # CUDA has no uint8 kernel.
        resized = F.interpolate(pixels[None].float(), size, mode="bicubic", antialias=True)
        return resized[0].round_().clamp_(0, 255).byte()
    # The vectorized kernel needs contiguous channels-last pixels. NumPy copies them, since torch
    # would start a team of threads in each of the threads that decode.
    channels_last = np.require(pixels.permute(1, 2, 0).numpy(), requirements=["C", "W"])
    batch = torch.from_numpy(channels_last[None]).permute(0, 3, 1, 2)
    if pixels.shape[1:] == size:
        return batch[0]
    return F.interpolate(batch, size, mode="bicubic", antialias=True)[0]


def resample_lanczos(coefficients: Tensor, size: Sequence[int]) -> Tensor:
    """Evaluate the Lanczos field of the last `len(size)` axes at the pixel centers of `size`."""
    for axis, length in enumerate(size, -len(size)):
        if length != coefficients.shape[axis]:
            centers = (torch.arange(length, dtype=torch.float64) + 0.5) / length
            taps = lanczos.compute_taps(centers, coefficients.shape[axis])
            coefficients = _apply_taps(coefficients, axis, *taps)
    return coefficients


def _apply_taps(values: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Filter `axis` of `values` with (output_length, tap_count) input `indices` and `weights`."""
    values, indices, weights = (
        values.movedim(axis, -1),
        indices.to(values.device),
        weights.to(values),
    )
    elements_per_output = max(values[..., 0].numel() * indices.shape[1], 1)
    chunk_length = max(_MAX_GATHERED_ELEMENTS // elements_per_output, 1)
    output = values.new_empty(*values.shape[:-1], len(indices))
    for start in range(0, len(indices), chunk_length):
        chunk = slice(start, start + chunk_length)
        output[..., chunk] = (values[..., indices[chunk]] * weights[chunk]).sum(-1)
    return output.movedim(-1, axis)


def _compute_bicubic_taps(input_length: int, output_length: int) -> tuple[Tensor, Tensor]:
    """Return the (output_length, tap_count) input indices and weights of each output value."""
    scale = input_length / output_length
    centers = (torch.arange(output_length, dtype=torch.float64)[:, None] + 0.5) * scale - 0.5
    indices = (centers - 2 * scale).ceil().long() + torch.arange(int(4 * scale) + 1)
    # Keys' cubic kernel with a = -0.5, widened by `scale`. Taps outside the input are dropped.
    x = ((indices - centers) / scale).abs().clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, -0.5 * (x - 1) * (x - 2) ** 2)
    weights = weights * ((indices >= 0) & (indices < input_length))
    return indices.clamp(0, input_length - 1), weights / weights.sum(-1, keepdim=True)
