"""The loss of the perceptual decoder. Images are (B, C, H, W), in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.ops.metrics import compute_mean_square
from tnf_core.ops.perceptual_loss import PerceptualLoss

SPECTRUM_WINDOW_SIZES = (8, 24)
_MIN_POWER = 1e-4
_SPECTRAL_WEIGHT = 8
# The range of the factor by which each axis is resized for the feature distance.
_MIN_SCALE, _MAX_SCALE = 0.9, 1.5


def compute_local_spectra(images: Tensor, window_size: int) -> Tensor:
    """Return the square roots of the gray images' Fourier magnitudes, in overlapping windows."""
    taper = torch.sin(
        torch.pi * (torch.arange(window_size, device=images.device) + 0.5) / window_size
    )
    stride = window_size // 2
    windows = images.mean(1).unfold(1, window_size, stride).unfold(2, window_size, stride)
    windows = (windows - windows.mean((-2, -1), keepdim=True)) * taper.outer(taper)
    spectra = torch.view_as_real(torch.fft.rfft2(windows * (8 / window_size)))
    return (spectra.square().sum(-1) + _MIN_POWER) ** 0.25


def compute_spectral_distances(images: Tensor, targets: Tensor) -> Tensor:
    """Return the (B,) distances of local spectra. Blur and periodic patterns both increase them."""
    distances = [
        compute_mean_square(
            compute_local_spectra(images, size) - compute_local_spectra(targets, size)
        )
        for size in SPECTRUM_WINDOW_SIZES
    ]
    return torch.stack(distances).mean(0)


def compute_texture_losses(
    images: Tensor,
    targets: Tensor,
    features: PerceptualLoss,
    pixel_weight: float,
    is_randomized: bool,
) -> Tensor:
    """Return the (B,) sums of the distances in `features`, in local spectra and in pixels.

    If `is_randomized`, `features` sees the images at a random scale. At a fixed one, the network
    outputs the periodic patterns to which the strided filters of `features` respond most.
    """
    scaled = [images, targets]
    if is_randomized:
        # Steps of 4 pixels bound the number of shapes, for each of which convolutions are planned.
        sides = torch.tensor(images.shape[2:]) * torch.empty(2).uniform_(_MIN_SCALE, _MAX_SCALE)
        size = [4 * round(side / 4) for side in sides.tolist()]
        scaled = [F.interpolate(batch, size, mode="bilinear") for batch in scaled]
    return (
        features.compute_distances(*scaled)
        + _SPECTRAL_WEIGHT * compute_spectral_distances(images, targets)
        + pixel_weight * compute_mean_square(images - targets)
    )
