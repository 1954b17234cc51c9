"""The perceptual decoder's network and spectral loss."""

import numpy as np
import pytest
import torch
from scipy.signal import windows

from tests import data
from tnf_core.perceptual.losses import compute_local_spectra, compute_spectral_distances
from tnf_core.perceptual.network import PerceptualNetwork
from tnf_core.perceptual_config import PerceptualSettings


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)
    torch.manual_seed(0)
    network = PerceptualNetwork(PerceptualSettings(width=8, blocks=2), 3).requires_grad_(False)
    for matrix in network.list_weight_matrices():
        matrix.normal_(std=0.2)
    return network


def test_windows_give_the_result_of_one_pass(network, monkeypatch):
    images = torch.from_numpy(data.PHOTO[:510, :381]).permute(2, 0, 1)[None] / 255
    expected, call_shapes = network.refine_images(images), []
    network.register_forward_pre_hook(lambda _, inputs: call_shapes.append(inputs[0].shape))
    monkeypatch.setattr("tnf_core.perceptual.network._MAX_WINDOW_BLOCKS", 4000)
    torch.testing.assert_close(network.refine_images(images), expected, atol=1e-5, rtol=0)
    assert len(call_shapes) >= 4 and (expected - images).abs().mean() > 0.01


@pytest.mark.parametrize("shape", [(1, 1), (3, 9), (8, 8), (25, 14)])
def test_image_does_not_depend_on_its_batch(network, shape):
    images = data.make_images(range(3), 32)[..., : shape[0], : shape[1]]
    expected = torch.cat([network.refine_images(image) for image in images.split(1)])
    assert expected.shape == images.shape
    torch.testing.assert_close(network.refine_images(images), expected, atol=1e-5, rtol=0)


def test_local_spectra_equal_those_of_numpy():
    images = data.make_images([5], 32)
    window = images[0].mean(0).numpy()[4:12, 8:16]
    taper = np.outer(windows.cosine(8), windows.cosine(8))
    power = np.abs(np.fft.rfft2((window - window.mean()) * taper)) ** 2
    actual = compute_local_spectra(images, 8)[0, 1, 2]
    np.testing.assert_allclose(actual, (power + 1e-4) ** 0.25, atol=1e-5)


def test_spectral_distance_prefers_other_noise_to_blur_and_to_hatching():
    torch.manual_seed(0)
    target, other_noise = 0.1 * torch.randn(2, 1, 1, 96, 96)
    hatching = 0.14 * torch.cos(torch.pi / 2 * (torch.arange(96) + torch.arange(96)[:, None]))
    candidates = torch.cat([other_noise, 0 * target, hatching[None, None]])
    distances = compute_spectral_distances(candidates, target)
    assert 2 * distances[0] < distances[1:].min()
