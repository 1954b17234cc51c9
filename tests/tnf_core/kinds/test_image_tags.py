"""TIFF pages and color tags that determine which pixels an image file stands for."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from tests import data
from tnf_core.errors import SampleError
from tnf_core.kinds import Image as ImageKind

PIXELS = np.array(Image.fromarray(data.PHOTO).resize((96, 96)))
THUMBNAIL = np.array(Image.fromarray(PIXELS).resize((24, 24)))
# From linear Display P3 to linear sRGB.
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])


def read_pixels(content):
    signal = ImageKind(size=96).read(content, "").signal.transpose(1, 2, 0)
    return signal.astype(float) * (1 if signal.dtype == np.uint8 else 255)


def encode_tiff(*pages):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for pixels, options in pages:
            writer.write(pixels, **options)
    return buffer.getvalue()


def encode_tagged_image(format_name, primaries, transfer):
    if format_name == "avif":
        return imagecodecs.avif_encode(
            PIXELS, 100, speed=10, primaries=primaries, transfer=transfer
        )
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return data.encode_image(PIXELS, pnginfo=chunks)


@pytest.mark.parametrize(
    "pages",
    [
        [(PIXELS, {}), (THUMBNAIL, {})],
        [(THUMBNAIL, {}), (PIXELS, {})],
        [(THUMBNAIL, {"subfiletype": 1}), (PIXELS, {})],
        [(THUMBNAIL, {"subfiletype": 1, "subifds": 1}), (PIXELS, {})],
    ],
)
def test_tiff_with_thumbnail_gives_full_image(pages):
    np.testing.assert_allclose(read_pixels(encode_tiff(*pages)), PIXELS, atol=0.01)


def test_smaller_page_with_other_content_is_not_a_thumbnail():
    with pytest.raises(SampleError, match="2 pages"):
        read_pixels(encode_tiff((PIXELS, {}), (THUMBNAIL[::-1], {})))


def test_tiff_truncated_before_second_page_fails():
    content = encode_tiff((PIXELS, {}), (PIXELS[::-1], {}))
    offset = tifffile.TiffFile(io.BytesIO(content)).pages[1].offset
    with pytest.raises(SampleError, match="truncated: page 2"):
        read_pixels(content[:offset])


def test_infrared_band_saved_by_tifffile_is_not_alpha():
    with pytest.raises(SampleError, match="infrared"):
        read_pixels(encode_tiff((np.dstack([PIXELS, PIXELS[..., 0] // 2 + 9]), {})))
    opaque_pixels = np.dstack([PIXELS, np.full((96, 96), 255, np.uint8)])
    np.testing.assert_array_equal(read_pixels(encode_tiff((opaque_pixels, {}))), PIXELS)


@pytest.mark.parametrize("format_name", ["png", "avif"])
def test_color_tags_are_applied(format_name):
    values = PIXELS / 255
    linear = np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)
    linear = (linear @ P3_TO_SRGB.T).clip(0, 1)
    expected = 255 * np.where(
        linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear
    )
    actual = read_pixels(encode_tagged_image(format_name, 12, 13))
    assert np.abs(actual - expected).mean() < 0.5 < 2 < np.abs(PIXELS - expected).mean()
    assert np.abs(read_pixels(encode_tagged_image(format_name, 1, 13)) - PIXELS).max() <= 1
    with pytest.raises(SampleError, match="HDR transfer function PQ"):
        read_pixels(encode_tagged_image(format_name, 9, 16))
