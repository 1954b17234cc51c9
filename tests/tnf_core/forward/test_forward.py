"""Forward maps, compared with closed forms, scikit-image and finite differences."""

import math

import numpy as np
import pytest
import torch
from skimage.filters import gaussian
from skimage.transform import iradon, radon

from tnf_core.formats.cameras import build_cameras
from tnf_core.formats.npy import write_arrays
from tnf_core.forward import (
    Observed,
    Points,
    Projection,
    Views,
    VolumeRendering,
    observe_masked_grid,
)
from tnf_core.forward.volume import compute_color, compute_density
from tnf_core.kinds import CT
from tnf_core.ops.fields import ContinuousField, make_grid_coords
from tnf_core.synthetic import phantoms

CPU = torch.device("cpu")
ANGLES = torch.tensor([0, 0.4, math.pi / 2, 2.5])[None, :, None]


def make_2d_field(array):
    return ContinuousField.from_grid(torch.as_tensor(array)[None, None])


def test_masked_grid_mse_covers_only_observed_pixels():
    truth, estimate = torch.rand(2, 2, 3, 5, 7)
    mask = torch.rand_like(truth) < 0.4
    errors = observe_masked_grid(truth.where(mask, torch.nan)).compute_mse(
        ContinuousField.from_grid(estimate)
    )
    expected = [(estimate[n][mask[n]] - truth[n][mask[n]]).square().mean() for n in range(2)]
    torch.testing.assert_close(errors, torch.stack(expected))


def test_projection_matches_scikit_image_radon():
    image = phantoms.render_ellipses(phantoms.SHEPP_LOGAN, 129)
    expected = radon(image, np.degrees(ANGLES.flatten().numpy())).T / 129
    forward_map = Projection((129, 129), 129)
    np.testing.assert_allclose(forward_map(make_2d_field(image), ANGLES)[0], expected, atol=1e-4)
    batched = forward_map(
        ContinuousField.from_grid(torch.tensor(image).expand(2, 1, -1, -1)), ANGLES.repeat(2, 1, 1)
    )
    np.testing.assert_allclose(batched[1], expected, atol=1e-4)


def test_ellipse_projection_matches_closed_form():
    a, b, x, y, rotation = 0.5, 0.2, 0.2, -0.3, 0.7
    image = phantoms.render_ellipses(np.array([[1, a, b, x, y, rotation]]), 256)
    s = (2 * torch.arange(100) + 1) / 100 - 1 - x * ANGLES.cos() - y * ANGLES.sin()
    squared_half_width = (a * (ANGLES - rotation).cos()) ** 2 + (b * (ANGLES - rotation).sin()) ** 2
    half_chords = a * b / squared_half_width * (squared_half_width - s**2).clamp_min(0).sqrt()
    assert (
        Projection((256, 256), 100)(make_2d_field(image), ANGLES) - half_chords
    ).abs().mean() < 1e-3


def test_initial_estimate_matches_filtered_back_projection():
    image, degrees = phantoms.render_ellipses(phantoms.SHEPP_LOGAN, 65), np.arange(0.0, 180, 6)
    sinogram = radon(image, degrees)
    observed = Observed.of(Projection((65, 65), 65), np.radians(degrees)[:, None], sinogram.T / 65)
    interior = (slice(12, 53),) * 2
    np.testing.assert_allclose(
        observed.estimate_grid((65, 65))[0, 0][interior],
        iradon(sinogram, degrees).clip(0)[interior],
        atol=1e-3,
    )


def test_volume_rendering_of_homogeneous_medium_matches_closed_form():
    values = torch.tensor([0.58, 0.1, 0.5, 0.9], requires_grad=True)
    field = ContinuousField.from_grid(values.view(1, 4, 1, 1, 1).expand(1, 4, 8, 8, 8))
    diagonal_component = 3**-0.5
    rays = [
        (-3, 0.2, 0, 1, 0, 0),
        (-2, -2, -2, diagonal_component, diagonal_component, diagonal_component),
        (0, 0, 0.5, 0, 0, 1),
        (-3, 2, 0, 1, 0, 0),
    ]
    transmittance = torch.exp(
        -compute_density(values[0]) * torch.tensor([2, 2 / diagonal_component, 0.5, 0])
    )[:, None]
    expected = compute_color(values[1:]) * (1 - transmittance) + transmittance
    rendered = VolumeRendering(8)(field, torch.tensor([rays]))[0]
    torch.testing.assert_close(rendered, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(colors.sum(), values) for colors in (rendered, expected)),
        rtol=1e-3,
        atol=1e-4,
    )


def test_volume_rendering_nearer_slab_occludes_farther_slab():
    volume = torch.zeros(1, 4, 16, 16, 16)
    volume[0, :2, 2:6], volume[0, [0, 3], 10:14] = 3, 3
    rays = torch.tensor([[[-3.0, 0, 0, 1, 0, 0], [3, 0, 0, -1, 0, 0], [0, -3, 0, 0, 1, 0]]])
    red, blue, background = VolumeRendering(16)(ContinuousField.from_grid(volume), rays)[0]
    assert red[0] > 0.7 > 0.2 > red[2] and blue[2] > 0.7 > 0.2 > blue[0]
    assert background.min() > 0.99


def test_camera_ray_reprojects_to_its_pixel():
    pose = np.array([[[0, 0, 1, -4], [1, 0, 0, 0.25], [0, 1, 0, 0.2]]])
    camera = torch.tensor(build_cameras(pose, np.array([30, 20, 4, 3]), (6, 10), (6, 10)))
    rays = Views(Points(), (6, 10), 2)(
        ContinuousField.from_function(lambda rays: rays, CPU), camera[None]
    )
    origins, directions = rays.view(60, 6).double().numpy().reshape(60, 2, 3).transpose(1, 0, 2)
    x, y, z = ((2 * origins + 3 * directions - pose[0, :, 3]) @ pose[0, :, :3]).T
    pixels = np.stack([20 * y / z + 3, 30 * x / z + 4], axis=1)
    np.testing.assert_allclose(pixels, make_grid_coords((6, 10)) * torch.tensor([6, 10]), atol=1e-4)


@pytest.mark.parametrize("forward_map", [Projection((6, 6), 5), VolumeRendering(4), Points()])
def test_forward_map_gradient_matches_finite_differences(forward_map):
    torch.manual_seed(0)
    shape, sensors = {
        Projection: ((1, 6, 6), ANGLES),
        VolumeRendering: ((4, 4, 4, 4), torch.tensor([[[-2, 0.1, -0.4, 0.8, 0, 0.6]]])),
        Points: ((2, 6, 6), torch.rand(1, 9, 2)),
    }[type(forward_map)]
    values, direction = 0.5 + 0.1 * torch.rand(2, 1, *shape)

    def sum_measurements(values):
        return forward_map(ContinuousField.from_grid(values), sensors).sum()

    finite_difference = (
        sum_measurements(values + 1e-3 * direction) - sum_measurements(values - 1e-3 * direction)
    ) / 2e-3
    (gradient,) = torch.autograd.grad(sum_measurements(values.requires_grad_()), values)
    assert float((gradient * direction).sum()) == pytest.approx(float(finite_difference), rel=0.02)


def test_subsampled_measurements_are_independent_of_batch():
    observations = [
        Observed.of(Points(), torch.rand(point_count, 1), torch.rand(point_count, 2))
        for point_count in (5, 40, 90)
    ]
    batched = Observed.concat_batches(observations, CPU).subsample_measurements(
        16, torch.Generator().manual_seed(0)
    )
    unbatched = observations[1].subsample_measurements(16, torch.Generator().manual_seed(0))
    assert torch.equal(batched.values[1], unbatched.values[0])
    assert batched.count_observed().tolist() == [10, 32, 32]


@pytest.mark.parametrize("producer", ["scikit-image", "tnf"])
def test_even_size_sinogram_is_read_identically_for_either_rotation_axis(producer):
    image = gaussian(phantoms.render_ellipses(np.array([[1, 0.5, 0.2, 0.2, -0.3, 0.7]]), 64), 1.5)
    angles = ANGLES.flatten().numpy()
    expected = Projection((64, 64), 64)(make_2d_field(image), ANGLES)[0].numpy()
    sinogram = expected if producer == "tnf" else radon(image, np.degrees(angles)).T / 64
    observed = (
        CT(size=64).preprocess_sample(write_arrays(sinogram=sinogram, angles=angles), "npz").signal
    )
    np.testing.assert_allclose(observed.values[0], expected, atol=2e-3)
