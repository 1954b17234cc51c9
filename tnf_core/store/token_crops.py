"""Crops of one size from the token grids of a variable-length store."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.config import Config
from tnf_core.store.reader import TokenStore
from tnf_core.tokenizer import Tokenizer

_MAX_UPSCALED_FRACTION = 0.1
_INTERPOLATION_MODES = {1: "linear", 2: "bicubic", 3: "trilinear"}


def select_crop_shape(config: Config, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return `signal.size` in whole tokens, scaled down until it fits within 90% of `shapes`."""
    assert config.cell_size
    grid = np.array(config.get_token_grid(config.signal.size))
    scales = (np.array(shapes) // config.cell_size / grid).min(axis=1)
    scale = min(np.quantile(scales, _MAX_UPSCALED_FRACTION, method="lower"), 1)
    return tuple(max(int(length * scale + 1e-6), 1) * config.cell_size for length in grid)


def _select_region(
    lengths: Sequence[int], region_lengths: Sequence[int], rng: np.random.Generator | None
) -> list[slice]:
    """Return the slices of a random region within `lengths`, or of the central one."""
    margins = np.subtract(lengths, region_lengths)
    starts = margins // 2 if rng is None else rng.integers(margins + 1)
    return [slice(start, start + n) for start, n in zip(starts, region_lengths, strict=True)]


@torch.no_grad()
def crop_tokens(
    tokenizer: Tokenizer,
    tokens: Tensor,
    shape: Sequence[int],
    crop_shape: Sequence[int],
    rng: np.random.Generator | None,
) -> Tensor:
    """Return the tokens of a region of `crop_shape`, from the (N, d) `tokens` of an image.

    The region is random, or central if `rng` is None, and has no token that extends past the edge.
    An image whose `shape` is too small is decoded, upscaled and encoded again, because padding
    would add tokens that no image has.
    """
    config = tokenizer.config
    assert config.cell_size
    scale = min(length / crop_length for length, crop_length in zip(shape, crop_shape, strict=True))
    if scale >= 1:
        full_cells = [length // config.cell_size for length in shape]
        region = _select_region(full_cells, config.get_token_grid(crop_shape), rng)
        return tokens.unflatten(0, config.get_token_grid(shape))[*region].flatten(0, -2).clone()
    source_lengths = [math.ceil(length * scale - 1e-6) for length in crop_shape]
    region = _select_region(shape, source_lengths, rng)
    pixels = tokenizer.decode(tokens[None], shape=shape)[slice(None), slice(None), *region]
    upscaled = F.interpolate(pixels, tuple(crop_shape), mode=_INTERPOLATION_MODES[len(shape)])
    if config.signal.is_bounded:
        upscaled = upscaled.clip(0, 1)
    return tokenizer.encode(upscaled)[0].cpu()


def read_common_shape(store: TokenStore, rows: Sequence[int]) -> tuple[Tokenizer, Tensor]:
    """Return a tokenizer, and the (B, N, d) tokens of `rows` at its `signal.size`.

    The rows of a variable-length store are cropped centrally to one shape.
    """
    tokenizer = store.tokenizer
    if not store.layout.is_variable_length:
        return tokenizer, store.read(rows)
    stored_rows = store.__getitems__(rows)
    crop_shape = select_crop_shape(tokenizer.config, [row["shape"] for row in stored_rows])
    crops = [
        crop_tokens(tokenizer, row["tokens"], row["shape"], crop_shape, None) for row in stored_rows
    ]
    return Tokenizer(tokenizer.decoder.with_shape(crop_shape)), torch.stack(crops)
