"""Noise schedules and the sampling loop, for any function that denoises y = x + s * noise."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from tnf_core.prior.denoiser import DDPM_STEPS, compute_ddpm_levels

type DenoiseFunction = Callable[[Tensor, float], Tensor]
"""Maps (B, N, d) noisy tokens y and their noise level s to an estimate of x."""

_MAX_NOISE_LEVEL = 10
_RHO = 3
"""The exponent of the noise schedule in Karras et al. (2022)."""


def compute_solver_levels(step_count: int, min_level: float) -> list[float]:
    """Return `step_count` noise levels that descend to `min_level`, denser at low noise."""
    roots = torch.linspace(_MAX_NOISE_LEVEL ** (1 / _RHO), min_level ** (1 / _RHO), step_count)
    return (roots**_RHO).tolist()


def compute_ancestral_levels(step_count: int) -> list[float]:
    """Return the descending levels of `step_count` evenly spaced DDPM timesteps, at most 1000."""
    timesteps = torch.linspace(DDPM_STEPS - 1, 0, min(step_count, DDPM_STEPS)).round().long()
    return compute_ddpm_levels()[timesteps].tolist()


def run_sampler(
    denoise: DenoiseFunction,
    y: Tensor,
    levels: list[float],
    sample_noise: Callable[[], Tensor],
    second_order: bool,
) -> Tensor:
    """Run the reverse diffusion, and return the (B, N, d) estimate of x at the last level.

    As in DDPM, each step samples from the Gaussian bridge between y and the estimate of x.

    Args:
        denoise: The denoising function.
        y: (B, N, d) tokens at the noise level `levels[0]`.
        levels: Noise levels in descending order.
        sample_noise: Returns standard normal noise in the shape of `y`.
        second_order: Extrapolate from the last two estimates, which is SDE-DPM-Solver++(2M).
    """
    previous_x, previous_step = None, 0.0
    for s, next_s in pairwise(levels):
        x, step, variance_ratio = denoise(y, s), math.log(s / next_s), (next_s / s) ** 2
        target = x
        if second_order and previous_x is not None:
            target = x + (x - previous_x) * step / (2 * previous_step)
        noise_std = next_s * (1 - variance_ratio) ** 0.5
        y = target + variance_ratio * (y - target) + noise_std * sample_noise()
        previous_x, previous_step = x, step
    return denoise(y, levels[-1])
