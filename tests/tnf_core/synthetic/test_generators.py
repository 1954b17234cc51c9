"""The synthetic data generators, compared with independent references."""

import numpy as np
import pytest
from scipy.special import gamma, kv
from skimage.data import shepp_logan_phantom

from tnf_core.formats.npy import read_array
from tnf_core.synthetic import GENERATORS, cars, phantoms


def compute_matern_kernel(r, nu=1.5):
    z = (2 * nu) ** 0.5 * r.clip(1e-9)
    return 2 ** (1 - nu) / gamma(nu) * z**nu * kv(nu, z)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("gp-rbf", lambda r: np.exp(-((r / 0.05) ** 2) / 2)),
        ("gp-matern", lambda r: compute_matern_kernel(r / 0.1)),
    ],
)
def test_gaussian_process_sample_covariance_matches_kernel(name, kernel):
    rng = np.random.default_rng(0)
    functions = np.stack([read_array(GENERATORS[name].generate_file(rng, 40)) for _ in range(4000)])
    distances = np.abs(np.arange(40)[:, None] - np.arange(40)) / 40
    np.testing.assert_allclose(np.cov(functions.T), kernel(distances), atol=0.08)


def test_shepp_logan_phantom_matches_scikit_image():
    difference = phantoms.render_ellipses(phantoms.SHEPP_LOGAN, 400) - shepp_logan_phantom()
    assert (np.abs(difference) > 0.01).mean() < 0.01


def test_ray_tracing_matches_ray_marching():
    rng = np.random.default_rng(3)
    parts, origin = list(cars.sample_car(rng)), np.array([1.5, 1.8, 0.9])
    directions = (rng.uniform(-0.7, 0.7, (300, 3)) * [1, 0.6, 0.6] - origin).astype(np.float32)
    points = origin + np.linspace(0.5, 1.6, 1500)[:, None, None] * directions
    is_inside = np.stack([(points @ part.normals.T <= part.offsets).all(-1) for part in parts])
    is_hit = is_inside.any(axis=(0, 1))
    first_part_index = is_inside[:, is_inside.any(axis=0).argmax(axis=0), range(300)].argmax(axis=0)
    colors = cars.trace_rays(parts, origin, directions.T).T
    assert 0.2 < is_hit.mean() < 0.9
    assert ((colors < 1).any(axis=1) == is_hit).mean() > 0.99
    body_colors = colors[is_hit & (first_part_index == 0)]
    hues = body_colors / body_colors.sum(axis=1, keepdims=True)
    expected_hue = parts[0].colors[0] / parts[0].colors[0].sum()
    assert np.isclose(hues, expected_hue, atol=1e-4).all(1).mean() > 0.97
