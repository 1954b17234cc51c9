"""Views match their cameras, and each field of a camera file is applied or rejected."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.tnf_core.encoders.test_encoders import build_encoder_and_decoder
from tnf_core import Encoder, Tokenizer
from tnf_core.errors import SampleError
from tnf_core.formats.scene import read_scene_path
from tnf_core.kinds.loading import read_signal_path
from tnf_core.kinds.scene import Radiance

# An OpenGL camera on the x axis that looks at the origin, with z up.
POSE = [[0, 0, 1, 4], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
MASK = np.pad(np.ones((16, 16), bool), [(4, 4), (12, 4)])


def write_scene(directory, pixels=PIXELS, orientation=1, frame=None, **fields):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(directory / "0.png", exif=exif)
    frames = [{"file_path": "0.png", "transform_matrix": POSE, **(frame or {})}]
    scene = {"camera_angle_x": 2 * np.arctan(0.5), "frames": frames, **fields}
    (directory / "transforms.json").write_text(json.dumps(scene))
    return directory


def read_scene_arrays(path):
    return np.load(io.BytesIO(read_scene_path(path)))


@pytest.mark.parametrize(
    ("orientation", "size", "expected"),
    [
        (6, {}, PIXELS),
        (3, {"w": 32, "h": 24}, PIXELS),
        (6, {"w": 65, "h": 48}, PIXELS),
        (6, {"w": 24, "h": 32}, np.rot90(PIXELS, -1)),
    ],
)
def test_view_has_the_orientation_of_its_camera(tmp_path, orientation, size, expected):
    arrays = read_scene_arrays(write_scene(tmp_path, orientation=orientation, **size))
    np.testing.assert_array_equal(arrays["images"][0, ..., :3], expected)
    height, width = expected.shape[:2]
    np.testing.assert_allclose(arrays["intrinsics"], [[width, width, width / 2, height / 2]])


@pytest.mark.parametrize(
    "mask",
    [
        MASK,
        MASK.astype(np.uint8),
        MASK * np.uint16(65535),
        MASK.repeat(2, 0).repeat(2, 1) * np.uint8(255),
        np.dstack([np.ones_like(MASK), MASK]) * np.uint8(255),
    ],
)
def test_masked_pixels_are_missing(tmp_path, mask):
    Image.fromarray(mask).save(tmp_path / "mask.png")
    write_scene(tmp_path, frame={"mask_path": "mask.png"})
    values = read_signal_path(Radiance(size=(24, 32)), tmp_path).signal.values.view(24, 32, 3)
    expected = np.where(MASK[..., None], PIXELS / 255, np.nan)
    np.testing.assert_allclose(values, expected, atol=1e-3)


def test_masked_colors_do_not_reach_the_tokens(tmp_path):
    network, decoder = build_encoder_and_decoder("radiance", None)
    tokenizer, results = Tokenizer(decoder), []
    Image.fromarray(MASK).save(tmp_path / "mask.png")
    for pixels in (PIXELS, PIXELS * MASK[..., None]):
        views = tokenizer.read(write_scene(tmp_path, pixels, frame={"mask_path": "mask.png"}))
        inferred = Encoder(network, None, tokenizer).infer(views).tokens
        results.append(torch.cat([tokenizer.encode(views), inferred]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"camera_angle_y": np.pi / 2}, [32, 12]),
        ({"fl_x": 50, "fl_y": 60, "frame": {"camera_angle_x": np.pi / 2}}, [16, 16]),
        ({"camera_model": "FULL_OPENCV", "k1": 0.5, "k4": 0.5}, [32, 32]),
    ],
)
def test_focal_lengths(tmp_path, fields, expected):
    arrays = read_scene_arrays(write_scene(tmp_path, **fields))
    np.testing.assert_allclose(arrays["intrinsics"][0, :2], expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"frame": {"distortion_params": [-0.5, 0, 0, 0, 0, 0]}}, "undistort"),
        ({"camera_model": "FULL_OPENCV", "k5": 1}, "undistort"),
        ({"sk_x": 3}, "undistort"),
        ({"camera_model": "ORTHOPHOTO"}, "not a pinhole camera"),
        ({"latlong": True}, "not a pinhole camera"),
        ({"w": 24, "h": 32}, "0.png is 32x24"),
        ({"frame": {"mask_path": "absent.png"}}, "absent.png is missing"),
        ({"frames": [{"time": 0}, {"time": 1}]}, "must be static"),
    ],
)
def test_unsupported_camera_field_is_rejected(tmp_path, fields, message):
    with pytest.raises(SampleError, match=message):
        read_scene_path(write_scene(tmp_path, **fields))


def test_train_filenames_selects_frames(tmp_path):
    frames = [{"file_path": name, "transform_matrix": POSE} for name in ("./0.png", "test.png")]
    write_scene(tmp_path, frames=frames, train_filenames=["0.png"])
    assert len(read_scene_arrays(tmp_path)["images"]) == 1


def test_srn_camera_file_selects_its_directory(tnf, tmp_path):
    for name in ("rgb", "pose"):
        (tmp_path / name).mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "rgb/0.png")
    np.savetxt(tmp_path / "pose/0.txt", POSE)
    (camera_file := tmp_path / "intrinsics.txt").write_text("40 16 12 0\n0 0 0\n1\n24 32\n")
    np.testing.assert_array_equal(read_scene_arrays(camera_file)["intrinsics"], [[40, 40, 16, 12]])
    assert "packed 1 shards" in tnf("pack", camera_file, tmp_path / "shards").error
