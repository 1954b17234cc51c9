"""Forward maps that sample the field directly: at scattered points, or at the pixels of a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.forward.base import ForwardMap, Observed, sample_stratified_indices
from tnf_core.ops.fields import ContinuousField, make_grid_coords

_INTERPOLATION_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class Points(ForwardMap):
    """Point sampling. A sensor is a coordinate in [0, 1]^D, and measures the field's C channels."""

    def __call__(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        return field.at(sensors)

    def subsample_measurements(
        self, observed: Observed, count: int, rng: torch.Generator | None
    ) -> Observed:
        if observed.shape[1] <= count:
            return observed
        # Without padding, all signals have the same total and share one row of indices.
        totals = observed.count_measurements()[: None if observed.counts is not None else 1]
        indices = sample_stratified_indices(totals, count, rng)
        return replace(observed.gather_measurements(indices), forward_map=Points())

    def rough(self, observed: Observed, size: Sequence[int]) -> Tensor:
        """Return the (B, C, *size) mean of the values in each pixel, interpolating empty pixels."""
        return _compute_filled_means(*self.accumulate_pixels(observed, size))

    def accumulate_pixels(self, observed: Observed, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the (B, C, *size) sums and counts of the `observed` values in each pixel."""
        indices = compute_pixel_indices(observed.sensors, size)[..., None].expand(observed.shape)
        zeros = observed.sensors.new_zeros(len(observed), math.prod(size), observed.shape[2])
        sums, counts = (
            zeros.scatter_add(1, indices, terms).mT.unflatten(2, tuple(size))
            for terms in (observed.fill_missing(), observed.values.isfinite().float())
        )
        return sums, counts


@dataclass(frozen=True)
class Pixels(Points):
    """Point sampling at the pixel centers of a grid of `size`.

    The `local` decoder evaluates a grid much faster than arbitrary points.
    """

    size: tuple[int, ...]

    def __call__(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        values = field.grid(self.size).flatten(2).mT
        return values.take_along_dim(compute_pixel_indices(sensors, self.size)[..., None], dim=1)


def observe_masked_grid(grids: Any) -> Observed:
    """Return (B, C, *size) `grids`, with NaN for missing values, as `Pixels` measurements."""
    grids = torch.as_tensor(grids)
    size = tuple(grids.shape[2:])
    return Observed(Pixels(size), make_grid_coords(size, grids.device)[None], grids.flatten(2).mT)


def restore_masked_grid(observed: Observed, size: Sequence[int]) -> Tensor:
    """Return `Pixels` measurements as (B, C, *size) grids; inverts `observe_masked_grid`."""
    batch_size, _, channel_count = observed.shape
    grids = observed.values.new_full((batch_size, channel_count, math.prod(size)), torch.nan)
    for index, grid in enumerate(grids):
        row = observed[index : index + 1]
        for sensors, values in zip(
            row.sensors[0].split(_CHUNK_SIZE), row.values[0].split(_CHUNK_SIZE), strict=True
        ):
            # Padding repeats a sensor with NaN values, which must not replace its measurement.
            is_observed = values.isfinite().any(dim=1)
            grid[:, compute_pixel_indices(sensors[is_observed], size)] = values[is_observed].T
    return grids.unflatten(2, tuple(size))


def observe_all_points(grids: Tensor) -> Observed:
    """Return (B, C, *size) `grids` as `Points` measurements, one at each pixel center."""
    return replace(observe_masked_grid(grids), forward_map=Points())


def compute_pixel_indices(coords: Tensor, size: Sequence[int]) -> Tensor:
    """Return the row-major index of the nearest pixel to each of (..., D) `coords` in [0, 1]^D."""
    indices = torch.zeros_like(coords[..., 0], dtype=torch.int64)
    for axis, length in enumerate(size):
        indices = indices * length + (coords[..., axis] * length).long().clamp(0, length - 1)
    return indices


def _compute_filled_means(sums: Tensor, counts: Tensor) -> Tensor:
    """Return (B, C, *size) `sums / counts`, filling empty pixels recursively from half the size."""
    size = sums.shape[2:]
    if max(size) == 1:
        fill_values = torch.full_like(sums, 0.5)
    else:
        pool = getattr(F, f"adaptive_avg_pool{len(size)}d")
        half_size = [(length + 1) // 2 for length in size]
        coarse_means = _compute_filled_means(pool(sums, half_size), pool(counts, half_size))
        fill_values = F.interpolate(coarse_means, size, mode=_INTERPOLATION_MODES[len(size)])
    return torch.where(counts > 0, sums / counts.clamp_min(1e-12), fill_values)
