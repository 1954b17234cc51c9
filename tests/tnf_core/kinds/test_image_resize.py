"""The `crop`, `bucket` and `native` modes of `signal.resize`."""

import numpy as np
import pytest
from PIL import Image

from tests import data
from tnf_core.formats.image_shapes import compute_native_shape, select_bucket
from tnf_core.formats.npy import write_array
from tnf_core.kinds import Image as ImageKind

PIXELS = data.PHOTO[:101, :150]
BICUBIC = Image.Resampling.BICUBIC
RANDOM_SHAPES = np.exp(np.random.default_rng(0).uniform(0, 9, (3000, 2))).astype(int).tolist()


@pytest.mark.parametrize(
    ("settings", "crop_box", "shape"),
    [
        ({"size": 24}, [24, 0, 125, 101], (24, 24)),
        ({"resize": "bucket", "size": 80}, [0, 0, 150, 100], (64, 96)),
        ({"resize": "native"}, [0, 0, 150, 101], (101, 150)),
        ({"resize": "native", "max_pixels": 15150}, [0, 0, 150, 101], (101, 150)),
        ({"resize": "native", "max_pixels": 3750}, [0, 0, 150, 101], (50, 74)),
    ],
)
def test_each_mode_resizes_the_recorded_crop_box(settings, crop_box, shape):
    signal_type = ImageKind(**settings)
    assert signal_type.has_variable_shape == ("resize" in settings)
    expected = np.array(Image.fromarray(PIXELS).crop(crop_box).resize(shape[::-1], BICUBIC))
    expected = expected.transpose(2, 0, 1)
    for content, extension, scale, tolerance in [
        (data.encode_image(PIXELS), "png", 1, 0.01),
        (write_array(PIXELS), "npy", 1, 0.01),
        (write_array(PIXELS / 255), "npy", 255, 0.5),
    ]:
        signal, frame = signal_type.preprocess_sample(content, extension)
        assert frame == {"source_size": [101, 150], "crop_box": crop_box}
        assert np.abs(signal * float(scale) - expected).mean() <= tolerance


@pytest.mark.parametrize(("resize", "shape"), [("bucket", (64, 96)), ("native", (101, 150))])
def test_transparency_is_a_mask_of_the_output_shape(resize, shape):
    alpha = np.full((101, 150), 255, np.uint8)
    alpha[:, :75] = 0
    signal_type = ImageKind(size=80, resize=resize, background=None)
    content = data.encode_image(np.dstack([PIXELS, alpha]))
    signal = signal_type.preprocess_sample(content, "png").signal
    is_missing = np.isnan(signal).transpose(1, 2, 0)
    assert is_missing[:, : shape[1] // 2].all()
    assert not is_missing[:, shape[1] // 2 :].any()


@pytest.mark.parametrize("size", [256, 512, 1024])
def test_large_images_use_few_buckets_of_similar_area(size):
    buckets = set()
    for aspect_ratio in np.geomspace(0.25, 4, 500):
        height, width = select_bucket((5000, round(5000 * aspect_ratio)), size**2)
        assert 0.85 < width / height / aspect_ratio < 1 / 0.85
        assert height * width == pytest.approx(size**2, rel=0.11)
        assert height % 16 == width % 16 == 0
        buckets.add((height, width))
    assert len(buckets) == 15
    assert select_bucket((size, size), size**2) == (size, size)


def test_bucket_never_upscales():
    for height, width in RANDOM_SHAPES:
        bucket = select_bucket((height, width), 256**2)
        assert min(height, 256, width) / 4 <= bucket[0] <= height
        assert min(height, 256, width) / 4 <= bucket[1] <= width
    assert select_bucket((240, 240), 256**2) == (176, 176)


def test_native_shape_is_within_max_pixels_and_keeps_the_aspect_ratio():
    for height, width in RANDOM_SHAPES:
        new_height, new_width = compute_native_shape((height, width), 10_000)
        assert min(height * width, 2500) <= new_height * new_width <= 10_000
        assert new_width / new_height == pytest.approx(width / height, rel=0.01)
    assert compute_native_shape((1, 50_000), 100) == (1, 100)


def test_max_pixels_is_rejected_without_native(tnf, tmp_path):
    error = tnf("fit", tmp_path, tmp_path / "model", "--max-pixels", "1e6", code=1).error
    assert "signal.max_pixels has no effect" in error
