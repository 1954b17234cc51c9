"""A separable Lanczos-4 basis, which defines a continuous field from a grid of coefficients."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LOBE_COUNT = 4
_BICUBIC_OPTIONS: dict[str, Any] = {"mode": "bicubic", "antialias": True}
_TAP_CHUNK_SIZE = 1 << 22


def _compute_kernel(distances: Tensor) -> Tensor:
    """Return sinc(x) * sinc(x / 4) of `distances`. `torch.sinc` is not vectorized on CPUs."""
    angles = torch.pi * distances.where(distances != 0, 1e-9)
    lobe_angles = angles / _LOBE_COUNT
    return (angles.sin() / angles) * (lobe_angles.sin() / lobe_angles)


def compute_taps(coords: Tensor, coefficient_count: int) -> tuple[Tensor, Tensor]:
    """Return the (..., 8) coefficient indices and weights that interpolate at 1D `coords`.

    `coords` has any shape and lies in [0, 1], which `coefficient_count` coefficients span. The
    weights of each coordinate sum to 1.
    """
    positions = coords[..., None] * coefficient_count - 0.5
    offsets = torch.arange(1 - _LOBE_COUNT, _LOBE_COUNT + 1, device=coords.device)
    indices = positions.detach().floor() + offsets
    weights = _compute_kernel(positions - indices)
    # Out-of-range indices are reflected at both boundaries.
    indices = indices.long() % (2 * coefficient_count)
    indices = torch.minimum(indices, 2 * coefficient_count - 1 - indices)
    return indices, weights / weights.sum(-1, keepdim=True)


def sample_points(coefficients: Tensor, coords: Tensor) -> Tensor:
    """Return the (B, K, C) values of (B, C, *size) `coefficients` at (B or 1, K, D) `coords`."""
    batch_size, channel_count, *size = coefficients.shape
    chunks = []
    chunk_size = _TAP_CHUNK_SIZE // (2 * _LOBE_COUNT) ** len(size) // max(batch_size, 1)
    for points in coords.split(max(chunk_size, 1), dim=1):
        indices, weights = compute_taps(points[..., 0], size[0])
        for axis, length in enumerate(size[1:], 1):
            axis_indices, axis_weights = compute_taps(points[..., axis], length)
            indices = (indices[..., None] * length + axis_indices[..., None, :]).flatten(2)
            weights = (weights[..., None] * axis_weights[..., None, :]).flatten(2)
        flat_indices = indices.flatten(1)[:, None].expand(batch_size, channel_count, -1)
        neighbors = coefficients.flatten(2).gather(2, flat_indices).unflatten(2, weights.shape[1:])
        chunks.append((neighbors * weights[:, None].to(neighbors.dtype)).sum(-1).mT)
    return torch.cat(chunks, dim=1)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def make_synthesis_matrix(
    pixel_count: int, coefficient_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the (pixel_count, coefficient_count) matrix from coefficients to pixel values."""
    centers = (torch.arange(pixel_count, dtype=torch.float64) + 0.5) / pixel_count
    indices, weights = compute_taps(centers, coefficient_count)
    matrix = weights.new_zeros(pixel_count, coefficient_count).scatter_add_(1, indices, weights)
    return matrix.to(device, dtype)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def make_analysis_matrix(
    coefficient_count: int, pixel_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the (coefficient_count, pixel_count) right inverse of the synthesis matrix.

    It maps pixel values to coefficients whose field interpolates them exactly: Lanczos upsampling,
    plus the minimum-norm correction of its residual.
    """
    cpu = torch.device("cpu")
    upsampling = make_synthesis_matrix(coefficient_count, pixel_count, torch.float64, cpu)
    synthesis = make_synthesis_matrix(pixel_count, coefficient_count, torch.float64, cpu)
    residual = torch.eye(pixel_count) - synthesis @ upsampling
    matrix = upsampling + synthesis.T @ torch.linalg.solve(synthesis @ synthesis.T, residual)
    # Entries far from the diagonal would be denormal numbers, which CPUs multiply slowly.
    return matrix.where(matrix.abs() > 1e-9, 0).to(device, dtype)


def resample_series(coefficients: Tensor, length: int) -> Tensor:
    """Return the (B, C, length) series of (B, C, coefficient_count) `coefficients`.

    Equivalent to applying `make_synthesis_matrix`, whose matrix is too large for long series.
    """
    if coefficients.shape[2] == length:
        return coefficients
    return sample_points(coefficients, _make_centers(length, coefficients.device)[None, :, None]).mT


def _make_centers(length: int, device: torch.device) -> Tensor:
    return (torch.arange(length, device=device, dtype=torch.float64) + 0.5) / length


def compute_series_coefficients(series: Tensor, coefficient_count: int) -> Tensor:
    """Return (B, C, coefficient_count) coefficients that approximate (B, C, length) `series`.

    Replaces `make_analysis_matrix` for long series, by iterative refinement: each iteration adds a
    bicubic resize of the residual.
    """
    length = series.shape[2]
    if length == coefficient_count:
        return series
    indices, weights = compute_taps(_make_centers(length, series.device), coefficient_count)
    size = (series.shape[1], coefficient_count)
    coefficients = F.interpolate(series[:, None], size, **_BICUBIC_OPTIONS)[:, 0]
    weights = weights.to(coefficients.dtype)
    for _ in range(5):
        table = coefficients.flatten(0, 1).T.contiguous()
        values = F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
        residual = series - values.T.view(series.shape)
        coefficients = (
            coefficients + F.interpolate(residual[:, None], size, **_BICUBIC_OPTIONS)[:, 0]
        )
    return coefficients
