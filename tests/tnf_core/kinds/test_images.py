"""Reading and preprocessing of image files and NumPy arrays."""

import io

import numpy as np
import pytest
from PIL import Image

from tests import data
from tnf_core.errors import SampleError
from tnf_core.formats.image import write_image
from tnf_core.formats.npy import write_array
from tnf_core.kinds import Image as ImageKind

IMAGE_KIND = ImageKind(size=24)
PIXELS = data.make_pixels(0)


def read_signal(content, signal_type, extension="png"):
    return signal_type.preprocess_sample(content, extension).signal


def read_pixels(content, signal_type=IMAGE_KIND):
    """Return the preprocessed image as an `(H, W, C)` array."""
    return read_signal(content, signal_type).transpose(1, 2, 0)


def test_image_is_center_cropped_and_resized():
    expected = Image.fromarray(data.PHOTO[:100, 25:125]).resize((24, 24), Image.Resampling.BICUBIC)
    actual = read_pixels(data.encode_image(data.PHOTO[:100, :150]))
    np.testing.assert_allclose(actual.astype(int), np.array(expected), atol=1, rtol=0)
    wide = read_pixels(data.encode_image(data.PHOTO[:50, :40]), ImageKind(size="20x40"))
    assert np.array_equal(wide, data.PHOTO[15:35, :40])


@pytest.mark.parametrize(
    ("orientation", "quarter_turns", "is_flipped"),
    [(1, 0, 0), (2, 0, 1), (3, 2, 0), (4, 2, 1), (5, 3, 1), (6, 1, 0), (7, 1, 1), (8, 3, 0)],
)
def test_exif_orientation_is_applied(orientation, quarter_turns, is_flipped):
    stored, exif = np.rot90(PIXELS, quarter_turns), Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(
        read_pixels(data.encode_image(stored[:, ::-1] if is_flipped else stored, exif=exif)), PIXELS
    )


def test_alpha_is_composited_on_background():
    content = data.encode_image(np.dstack([PIXELS, np.full((24, 24), 51, np.uint8)]))
    np.testing.assert_allclose(read_pixels(content), 0.2 * PIXELS + 0.8 * 255, atol=1)
    on_gray = read_pixels(content, ImageKind(size=24, background=100))
    np.testing.assert_allclose(on_gray, 0.2 * PIXELS + 0.8 * 100, atol=1)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_image_keeps_precision(format):
    pixels = np.arange(576, dtype=np.uint16).reshape(24, 24) * 113
    signal = read_signal(data.encode_image(pixels, format), ImageKind(size=24, channels=1))
    np.testing.assert_allclose(signal[0], pixels / 65535, atol=1e-6)
    assert np.array_equal(read_signal(write_image(signal), ImageKind(size=24, channels=1)), signal)


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "PNG"), ("P", "GIF"), ("1", "PNG"), ("CMYK", "TIFF")]
)
def test_non_rgb_mode_is_converted_to_rgb(mode, format):
    image = Image.fromarray(PIXELS).convert(mode)
    assert np.array_equal(read_pixels(data.encode_image(image, format)), image.convert("RGB"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (data.encode_image(data.PHOTO, "JPEG")[:9000], "truncated"),
        (b"", "not an image"),
        (data.encode_image(np.full((4, 4), 900, np.float32), "TIFF"), "outside 0 to 1"),
        (b"P5 20000 20000 255 ", "exceeds limit"),
    ],
    ids=["truncated", "empty", "float_out_of_range", "too_many_pixels"],
)
def test_unreadable_image_raises_sample_error_with_reason(content, message):
    with pytest.raises(SampleError, match=message):
        read_pixels(content)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    "array", [PIXELS, PIXELS.astype(">u2") * 257, PIXELS / 255], ids=["uint8", "uint16", "float"]
)
def test_npy_array_is_read_as_image_for_any_dtype_and_channel_order(array, channels_first):
    stored = array.astype(">u2") if array.dtype == np.uint16 else array
    signal = read_signal(
        write_array(np.moveaxis(stored, 2, 0) if channels_first else stored), IMAGE_KIND, "npy"
    )
    np.testing.assert_allclose(
        signal / (255 if array is PIXELS else 1), PIXELS.transpose(2, 0, 1) / 255, atol=1e-6
    )


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 9, 3)), "channels first or last"),
        (PIXELS.astype(float), "outside 0 to 1"),
        (np.zeros(140), "--preset"),
        (np.array([print]), "not a NumPy file of numbers"),
    ],
)
def test_ambiguous_or_invalid_array_is_rejected(array, message):
    np.save(file := io.BytesIO(), array)
    with pytest.raises(SampleError, match=message):
        read_signal(file.getvalue(), IMAGE_KIND, "npy")


def test_single_pixel_and_extreme_aspect_ratio_are_readable():
    for shape in ((1, 1, 3), (2, 5000, 3)):
        content = data.encode_image(np.full(shape, 77, np.uint8), "JPEG", progressive=True)
        assert (read_pixels(content) == 77).all()


def test_transparent_pixels_without_background_are_unobserved():
    alpha = np.random.default_rng(0).integers(0, 2, (24, 24), np.uint8) * 255
    observed = read_signal(
        data.encode_image(np.dstack([PIXELS, alpha])), ImageKind(size=24, background=None)
    )
    expected = np.where(alpha[..., None], PIXELS / 255, np.nan)
    np.testing.assert_allclose(observed.transpose(1, 2, 0), expected, atol=1e-6)
