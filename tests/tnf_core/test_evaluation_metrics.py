"""The measures of `tnf eval` agree with scikit-image, SciPy and closed forms."""

import numpy as np
import pytest
import scipy.linalg
import torch
from skimage.metrics import structural_similarity

from tests import data
from tnf_core.evaluation.metrics import compute_coverage, compute_frechet_distance, compute_ssim
from tnf_core.evaluation.patch_pca import PatchPCA, PcaBaseline

SSIM_OPTIONS = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}


def make_pair(*shape):
    rng = torch.Generator().manual_seed(0)
    target = torch.rand(1, *shape, generator=rng).cumsum(-1) / shape[-1]
    return target + 0.03 * torch.randn(target.shape, generator=rng), target


@pytest.mark.parametrize("shape", [(2, 40), (3, 20, 31), (1, 12, 13, 14)])
def test_ssim_equals_scikit_image(shape):
    estimate, target = make_pair(*shape)
    arrays = (x[0].double().numpy() for x in (estimate, target))
    expected = structural_similarity(*arrays, channel_axis=0, **SSIM_OPTIONS)
    assert compute_ssim(estimate, target) == pytest.approx(expected, abs=1e-4)


def test_ssim_ignores_missing_values():
    estimate, target = make_pair(1, 30, 30)
    target[..., 20:] = torch.nan
    other_estimate = estimate.where(target.isfinite(), 9)
    assert 0 < compute_ssim(estimate, target) == compute_ssim(other_estimate, target) < 1
    assert compute_ssim(target.nan_to_num(9), target) == pytest.approx(1, abs=1e-4)


def test_ssim_of_small_constant_grids_is_the_luminance_term():
    estimate, target = torch.full((1, 1, 2, 7), 0.2), torch.full((1, 1, 2, 7), 0.4)
    assert compute_ssim(estimate, target) == pytest.approx(0.1601 / 0.2001, abs=1e-4)


@pytest.mark.filterwarnings("ignore:Matrix is")
@pytest.mark.parametrize("counts", [(200, 150), (6, 9)])
def test_frechet_distance_equals_the_matrix_square_root_formula(counts):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(1, 1, (count, 12)) @ rng.normal(size=(12, 12)) for count in counts)
    first_cov, second_cov = np.cov(first.T), np.cov(second.T)
    root = scipy.linalg.sqrtm(first_cov @ second_cov).real
    expected = np.square(first.mean(0) - second.mean(0)).sum()
    expected += np.trace(first_cov + second_cov - 2 * root)
    actual = compute_frechet_distance(torch.tensor(first), torch.tensor(second))
    assert actual == pytest.approx(expected, rel=1e-5)


def test_true_intervals_cover_90_percent():
    truth = 3 * torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    coverage = compute_coverage(0 * truth, torch.full_like(truth, 3), truth, truth.isfinite())
    assert coverage == pytest.approx(0.9, abs=0.005)


def test_patch_pca_equals_the_svd_of_the_patches():
    images = data.make_images(range(230))
    patches = images.numpy().reshape(230, 3, 6, 4, 6, 4).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 48)
    singular_values = np.linalg.svd(patches - patches.mean(0), compute_uv=False)
    decoded, float_count = PatchPCA([images], (4, 4)).reconstruct_grids(
        images, 5 * len(patches) + 9
    )
    assert float_count == 5 * len(patches)
    expected = np.square(singular_values[5:]).sum()
    assert float((decoded - images).square().sum()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("size", [(10,), (5, 7), (3, 5, 4)])
@pytest.mark.parametrize("subtracts_mean_signal", [False, True])
def test_patch_pca_with_all_components_is_lossless(size, subtracts_mean_signal):
    grids = torch.rand(4, 2, *size)
    grids[..., 0] = torch.nan
    pca = PatchPCA([grids], (3,) * len(size), subtracts_mean_signal)
    decoded, _ = pca.reconstruct_grids(grids, 10**6)
    torch.testing.assert_close(decoded[..., 1:], grids[..., 1:], atol=1e-5, rtol=0)


def test_cross_validation_cannot_memorize_noise():
    signals = torch.randn(8, 1, 1, 64, generator=torch.Generator().manual_seed(0))
    baseline = PcaBaseline(list(signals), lambda size: 8, is_cross_validated=True)
    for index, signal in enumerate(signals):
        decoded, float_count = baseline.reconstruct_signal(index, signal)
        assert float_count <= 8
        assert (decoded - signal).square().mean() > 0.4
