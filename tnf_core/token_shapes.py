"""Derives the shape of a row from `ratio`, or from `tokens`, which is `NxD`, `fNcM` or `auto`."""

import math
import re
from collections.abc import Sequence
from typing import Any

from tnf_core.kinds import Kind
from tnf_core.settings import split_dimensions

_GRID_TOKENS_PATTERN = re.compile(r"f(\d{1,9})c(\d{1,9})", re.IGNORECASE)
_DEFAULT_GRID_TOKENS = "f8c16"
_MAX_TOKEN_COUNT, _MAX_TOKEN_DIM, _MAX_PIXELS_PER_TOKEN = 65536, 4096, 1 << 15
# With `ratio`, a token grows to this side, but to at least the short and at most about the long
# dimension.
_MIN_RATIO_TOKEN_SIDE, _SHORT_TOKEN_DIM, _LONG_TOKEN_DIM = 8, 16, 96
# Within these limits, all tokens of a shared grid are global.
_MAX_GLOBAL_COMPONENTS, _MAX_GLOBAL_VALUES, _MAX_GLOBAL_ELEMENTS = 1024, 1 << 16, 1 << 25


def parse_token_shape(tokens: Any) -> tuple[int, int]:
    """Return (N, d) from `NxD` or a pair. Raises `ValueError` if either is out of range."""
    if len(lengths := split_dimensions(tokens)) != 2:
        raise ValueError(
            "expected two numbers, as in 512x32, or a factor and channels, as in f8c16"
        )
    token_count, token_dim = (
        int(length) if str(length).strip().isdecimal() else 0 for length in lengths
    )
    if not (0 < token_count <= _MAX_TOKEN_COUNT and 0 < token_dim <= _MAX_TOKEN_DIM):
        raise ValueError(
            "the token count and the token dimension must be positive integers, of at most "
            f"{_MAX_TOKEN_COUNT} and {_MAX_TOKEN_DIM}"
        )
    return token_count, token_dim


def parse_grid_tokens(tokens: Any, signal: Kind | None) -> tuple[int, int] | None:
    """Return the factor and the channel count if `tokens` is or defaults to `fNcM`, else None."""
    if tokens in (None, "auto") and signal and signal.has_variable_shape:
        tokens = _DEFAULT_GRID_TOKENS
    match = _GRID_TOKENS_PATTERN.fullmatch(str(tokens).strip())
    return (int(match[1]), int(match[2])) if match else None


def compute_grid_token_shape(
    cell_size: int, token_dim: int, size: Sequence[int]
) -> tuple[int, int]:
    """Return the (N, d) of `fNcM` tokens for a signal of `size`, which is empty if unknown."""
    if not (cell_size and 0 < token_dim <= _MAX_TOKEN_DIM):
        raise ValueError(
            "the factor and the channel count must be positive, and the channel count at most "
            f"{_MAX_TOKEN_DIM}"
        )
    if (pixel_count := cell_size ** max(len(size), 1)) > _MAX_PIXELS_PER_TOKEN:
        raise ValueError(
            f"a token would cover {pixel_count} grid points, more than {_MAX_PIXELS_PER_TOKEN}; "
            "use a smaller factor"
        )
    return math.prod(-(-side // cell_size) for side in size or [0]), token_dim


def compute_default_token_shape(signal: Kind | None, is_auto: bool) -> tuple[int, int]:
    """Return (N, d) for `tokens=auto`, or for unset `tokens`; (0, 0) if the size is unknown."""
    if signal and signal.default_ratio:
        return compute_ratio_token_shape(signal, signal.default_ratio)
    if not is_auto and signal and len(signal.size) > 1:
        return min(math.prod(-(-side // 8) for side in signal.size), 512), 32
    element_count = math.prod(signal.domain or [0]) * signal.channels if signal else 0
    # The tokens have a quarter as many elements as the signal.
    return (min(math.ceil(element_count / 32), _MAX_TOKEN_COUNT), 8) if element_count else (0, 0)


def count_global_tokens(signal: Kind, token_shape: tuple[int, int]) -> int:
    """Return how many of the (N, d) tokens hold global components, on a shared grid.

    The shapes of a model's weights depend on this, so it must not change.
    """
    (token_count, token_dim), value_count = token_shape, math.prod(signal.size) * signal.channels
    component_count = token_count * token_dim
    is_small = (
        component_count <= _MAX_GLOBAL_COMPONENTS
        and value_count <= _MAX_GLOBAL_VALUES
        and component_count * value_count <= _MAX_GLOBAL_ELEMENTS
    )
    return token_count if is_small else min(token_count - 1, 1)


def compute_ratio_token_shape(signal: Kind, ratio: float) -> tuple[int, int]:
    """Return an (N, d) with at most one element for each `ratio` values of `signal`.

    It is (0, 0) if the size is unknown. Raises `ValueError` if no such shape exists.
    """
    if signal.has_variable_shape or not signal.has_dense_samples:
        raise ValueError("--ratio needs signals on a grid of one size; pass --tokens instead")
    if not (value_count := math.prod(signal.size or [0]) * signal.channels):
        return 0, 0
    if not (budget := int(value_count // ratio)):
        raise ValueError(
            f"ratio={ratio:g} leaves no token value for a signal of {value_count} values; "
            "lower --ratio, or use a larger --tile"
        )
    # An int8 row has one scale for each channel, so a small row gets few channels.
    token_dim = min(1 << max(budget // 64, 1).bit_length() - 1, 8)
    token_shape = (budget // token_dim, token_dim)
    if signal.has_shared_grid and count_global_tokens(signal, token_shape) == token_shape[0]:
        return token_shape
    # A token's sides are powers of two, which divide typical tiles without resampling.
    sides = [1] * len(signal.size)
    min_values = min(signal.channels * _MIN_RATIO_TOKEN_SIDE ** len(sides), _LONG_TOKEN_DIM * ratio)
    while signal.channels * math.prod(sides) < max(min_values, _SHORT_TOKEN_DIM * ratio):
        axes = [axis for axis, length in enumerate(signal.size) if sides[axis] < length]
        if not axes:
            break
        sides[min(reversed(axes), key=sides.__getitem__)] *= 2
    token_count = math.prod(
        -(-length // side) for length, side in zip(signal.size, sides, strict=True)
    )
    token_count = min(token_count + signal.has_shared_grid, _MAX_TOKEN_COUNT, budget)
    return token_count, min(budget // token_count, _MAX_TOKEN_DIM)
