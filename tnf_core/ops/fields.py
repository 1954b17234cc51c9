"""Continuous fields on the unit box [0, 1]^D, which are the input of forward maps."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tnf_core.ops import lanczos


class ContinuousField(NamedTuple):
    """A batch of B fields with C channels, which can be evaluated at points or on a grid."""

    at: Callable[[Tensor], Tensor]
    """Maps (B, K, D) or shared (1, K, D) coordinates to (B, K, C) values."""
    grid: Callable[[Sequence[int]], Tensor]
    """Maps a grid size to the (B, C, *size) values at its pixel centers."""
    device: torch.device

    def cache_grids(self) -> ContinuousField:
        """Return the same fields with `grid` memoized by size."""
        cached_grid = cache(self.grid)
        return self._replace(grid=lambda size: cached_grid(tuple(size)))

    def map_values(self, function: Callable[[Tensor], Tensor]) -> ContinuousField:
        """Return these fields with the elementwise `function` applied to their values."""
        return ContinuousField(
            lambda x: function(self.at(x)), lambda size: function(self.grid(size)), self.device
        )

    @classmethod
    def from_function(cls, at: Callable[[Tensor], Tensor], device: torch.device) -> ContinuousField:
        """Return the fields that `at` evaluates, from (1 or B, K, D) coordinates to (B, K, C)."""

        def evaluate_grid(size: Sequence[int]) -> Tensor:
            return at(make_grid_coords(size, device)[None]).mT.unflatten(2, tuple(size))

        return cls(at, evaluate_grid, device)

    @classmethod
    def from_grid(cls, values: Tensor) -> ContinuousField:
        """Return the Lanczos interpolation of (B, C, *size) `values`."""
        field = cls.from_function(
            lambda coords: lanczos.sample_points(values, coords), values.device
        )
        return field._replace(
            grid=lambda size: values if tuple(size) == values.shape[2:] else field.grid(size)
        )


def make_grid_coords(size: Sequence[int], device: torch.device | None = None) -> Tensor:
    """Return the (prod(size), D) pixel centers of a grid on [0, 1]^D, in row-major order."""
    axes = [(torch.arange(length, device=device) + 0.5) / length for length in size]
    return torch.cartesian_prod(*axes).view(-1, len(size))
