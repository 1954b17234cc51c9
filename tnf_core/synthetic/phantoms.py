"""Random Shepp-Logan phantoms, as in the PONP paper.

Gaussian noise is added to each ellipse parameter of the modified phantom (Toft, 1996).
"""

import numpy as np

from tnf_core.formats.npy import write_arrays

_NOISE_STD = 0.05
# One ellipse per row: intensity, semi-axes a and b, center x0 and y0, and angle in radians.
SHEPP_LOGAN = np.array(
    [
        [1.0, 0.69, 0.92, 0, 0, 0],
        [-0.8, 0.6624, 0.874, 0, -0.0184, 0],
        [-0.2, 0.11, 0.31, 0.22, 0, -np.pi / 10],
        [-0.2, 0.16, 0.41, -0.22, 0, np.pi / 10],
        [0.1, 0.21, 0.25, 0, 0.35, 0],
        [0.1, 0.046, 0.046, 0, 0.1, 0],
        [0.1, 0.046, 0.046, 0, -0.1, 0],
        [0.1, 0.046, 0.023, -0.08, -0.605, 0],
        [0.1, 0.023, 0.023, 0, -0.606, 0],
        [0.1, 0.023, 0.046, 0.06, -0.605, 0],
    ]
)


def render_ellipses(ellipses: np.ndarray, size: int) -> np.ndarray:
    """Return the (size, size) sum of (K, 6) `ellipses`, with columns as in `SHEPP_LOGAN`.

    They are evaluated at pixel centers in [-1, 1], with x to the right and y up.
    """
    x = ((2 * np.arange(size) + 1) / size - 1).astype(np.float32)
    y, image = -x[:, None], np.zeros((size, size), np.float32)
    for intensity, a, b, x0, y0, angle in ellipses.astype(np.float32):
        u = (x - x0) * np.cos(angle) + (y - y0) * np.sin(angle)
        v = (y - y0) * np.cos(angle) - (x - x0) * np.sin(angle)
        image += intensity * ((u * b) ** 2 + (v * a) ** 2 <= (a * b) ** 2)
    return image


def sample_phantom(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return a random (size, size) float32 phantom with values in [0, 1]."""
    ellipses = SHEPP_LOGAN + _NOISE_STD * rng.standard_normal(SHEPP_LOGAN.shape)
    return render_ellipses(ellipses, size).clip(0, 1)


def generate_file(rng: np.random.Generator, size: int) -> bytes:
    """Return an .npz file whose `image` array is a random (size, size) phantom."""
    return write_arrays(image=sample_phantom(rng, size))
