"""Random functions on [0, 1] from a Gaussian process of variance 1 (TNF Section 4.1)."""

from functools import lru_cache

import numpy as np

from tnf_core.formats.npy import write_array

# The paper does not specify length scales.
_LENGTH_SCALES = {"rbf": 0.05, "matern": 0.1}


def compute_covariance(kernel: str, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
    """Return the (M, N) covariance between the (M,) positions `x1` and the (N,) positions `x2`.

    `kernel` is `rbf`, or `matern` for the Matern kernel with nu = 3/2.
    """
    r = np.abs(x1[:, None] - x2) / _LENGTH_SCALES[kernel]
    return np.exp(-(r**2) / 2) if kernel == "rbf" else (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)


@lru_cache(maxsize=2)
def _compute_cholesky_factor(kernel: str, length: int) -> np.ndarray:
    centers = (np.arange(length) + 0.5) / length
    return np.linalg.cholesky(compute_covariance(kernel, centers, centers) + 1e-10 * np.eye(length))


def generate_file(kernel: str, rng: np.random.Generator, length: int) -> bytes:
    """Return the .npy file of one function from `kernel`, at `length` evenly spaced positions."""
    values = _compute_cholesky_factor(kernel, length) @ rng.standard_normal(length)
    return write_array(values.astype(np.float32))
