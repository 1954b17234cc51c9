"""Color profiles, bit depths, bands, pages and corrupt metadata of images and slices."""

import io
import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests import data
from tnf_core.errors import SampleError
from tnf_core.formats.npy import write_array
from tnf_core.kinds import CT
from tnf_core.kinds import Image as ImageKind

PIXELS = data.make_pixels(0)
VALUES = np.arange(576, dtype=np.uint16).reshape(24, 24) * 5
RGB16 = np.dstack([VALUES, VALUES * 7, VALUES * 22])
INFRARED = np.random.default_rng(0).integers(128, 256, (24, 24), np.uint8)
LINEAR_RGB = imagecodecs.cms_profile("linearrgb")
LINEAR_GRAY = imagecodecs.cms_profile("gray", gamma=1.0)


def read_pixels(content, extension="png", **settings):
    """Return the image as an `(H, W, C)` array in [0, 1]."""
    signal = ImageKind(**{"size": 24} | settings).read(content, extension).signal
    return signal.transpose(1, 2, 0) / (255 if signal.dtype == np.uint8 else 1)


def encode_tiff(*pages, byteorder="<", **options):
    with tifffile.TiffWriter(file := io.BytesIO(), byteorder=byteorder) as writer:
        for page in pages:
            writer.write(page, **options)
    return file.getvalue()


def apply_srgb_curve(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def insert_png_chunk(content, chunk_type, payload, crc=None):
    crc = zlib.crc32(chunk_type + payload) if crc is None else crc
    chunk = len(payload).to_bytes(4) + chunk_type + payload + crc.to_bytes(4)
    return content[:33] + chunk + content[33:]


def make_cmyk_profile():
    """Return a profile in which every color is neutral, with L* = 100 - K and no other ink."""
    lab = np.full((2, 2, 2, 2, 3), 128, np.uint8)
    lab[..., 0] = 255, 0
    matrix, curve = (np.eye(3) * 65536).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + curve * 4 + lab.tobytes()
    table += curve * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"scnrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_rgb_profile_is_converted_to_srgb_except_in_version_1(format):
    content = data.encode_image(PIXELS, format, icc_profile=LINEAR_RGB, lossless=True)
    np.testing.assert_allclose(read_pixels(content), apply_srgb_curve(PIXELS / 255), atol=0.005)
    assert np.array_equal(read_pixels(content, preprocessing_version=1), PIXELS / 255)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA"])
def test_profile_is_applied_before_compositing(mode):
    image = Image.fromarray(PIXELS).convert(mode)
    expected = apply_srgb_curve(np.array(image.convert("RGB")) / 255)
    if "A" in mode:
        image.putalpha(204)
    content = data.encode_image(image, icc_profile=LINEAR_GRAY if "L" in mode else LINEAR_RGB)
    composited = 0.8 * expected + 0.2 if "A" in mode else expected
    np.testing.assert_allclose(read_pixels(content), composited, atol=0.006)
    np.testing.assert_allclose(read_pixels(content, background=None), expected, atol=0.005)


def test_cmyk_profile_is_converted_to_srgb():
    cmyk = np.dstack([PIXELS, INFRARED - 128])
    image = Image.frombytes("CMYK", (24, 24), cmyk.tobytes())
    content = data.encode_image(image, "TIFF", icc_profile=make_cmyk_profile())
    luminance = ((100 - cmyk[..., 3:] / 2.55 + 16) / 116) ** 3
    expected = apply_srgb_curve(luminance).repeat(3, axis=2)
    np.testing.assert_allclose(read_pixels(content), expected, atol=0.01)


@pytest.mark.parametrize(("values", "profile"), [(RGB16, LINEAR_RGB), (VALUES, LINEAR_GRAY)])
def test_16_bit_profile_is_converted_to_srgb(values, profile):
    expected = apply_srgb_curve(np.atleast_3d(values) / 65535)
    actual = read_pixels(encode_tiff(values, iccprofile=profile), channels=expected.shape[2])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    "profile",
    [imagecodecs.cms_profile("srgb"), b"corrupt", LINEAR_RGB[:200], LINEAR_GRAY],
    ids=["srgb", "corrupt", "truncated", "gray"],
)
def test_srgb_corrupt_or_mismatched_profile_leaves_pixels_unchanged(profile):
    assert np.array_equal(read_pixels(data.encode_image(PIXELS, icc_profile=profile)), PIXELS / 255)


def test_preprocessing_description_depends_on_version():
    assert "ICC profile to sRGB" in ImageKind().describe_preprocessing()
    assert ImageKind(preprocessing_version=1).describe_preprocessing() == (
        "EXIF orientation, alpha over grey level 255, RGB, centre crop, Pillow bicubic to 178x178, "
        "values in [0, 1]"
    )


@pytest.mark.parametrize(
    ("chunk_type", "payload", "crc"),
    [
        (b"eXIf", b"\0\x08\0\x01" + bytes(16), None),
        (b"tEXt", b"Comment\0text", 0),
        (b"iCCP", b"name\0\0" + zlib.compress(LINEAR_RGB), 0),
        (b"iCCP", b"name\0\7" + zlib.compress(LINEAR_RGB), None),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20)), None),
    ],
    ids=["exif", "text_crc", "profile_crc", "profile_compression", "large_text"],
)
def test_png_with_invalid_metadata_is_read(chunk_type, payload, crc):
    for pixels in (PIXELS, RGB16):
        content = insert_png_chunk(imagecodecs.png_encode(pixels), chunk_type, payload, crc)
        expected = pixels / np.iinfo(pixels.dtype).max
        np.testing.assert_allclose(read_pixels(content), expected, atol=1e-6)
        with pytest.raises(SampleError):
            read_pixels(content[:-100])


def test_orientation_is_applied_despite_another_invalid_exif_tag():
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    content = insert_png_chunk(data.encode_image(np.rot90(PIXELS)), b"eXIf", exif)
    assert np.array_equal(read_pixels(content), PIXELS / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_tiff_has_the_orientation_that_pillow_gives_8_bits(orientation):
    tags = [(274, "H", 1, orientation)]
    contents = (
        encode_tiff(pixels[:16], extratags=tags) for pixels in (PIXELS, PIXELS * np.uint16(257))
    )
    expected, actual = (read_pixels(content, resize="native") for content in contents)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        imagecodecs.png_encode(RGB16),
        encode_tiff(RGB16, compression="lzw"),
        encode_tiff(RGB16, byteorder=">", tile=(16, 16)),
        encode_tiff(RGB16.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        encode_tiff(RGB16, photometric="minisblack", planarconfig="contig"),
        encode_tiff(RGB16 / 65535, photometric="rgb"),
        encode_tiff(np.dstack([RGB16, 0 * VALUES]), photometric="rgb", extrasamples=[0]),
    ],
    ids=["png", "lzw", "tiled", "planar", "gdal", "float64", "padded"],
)
def test_deep_color_keeps_its_precision(content):
    np.testing.assert_allclose(read_pixels(content), RGB16 / 65535, atol=1e-6)
    with pytest.raises(SampleError):
        read_pixels(content[:-1000])


def test_compressed_tiff_may_contain_every_16_bit_value():
    values = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    assert np.array_equal(
        CT().read(encode_tiff(values, compression="lzw"), "tif").signal[0], values
    )


def test_version_1_reads_16_bit_color_as_8_bits():
    for content in (imagecodecs.png_encode(RGB16), encode_tiff(RGB16)):
        assert np.array_equal(read_pixels(content, preprocessing_version=1), (RGB16 >> 8) / 255)


def test_12_bit_and_premultiplied_tiffs_are_scaled():
    content = encode_tiff(VALUES, bitspersample=12)
    np.testing.assert_allclose(read_pixels(content)[..., 0], VALUES / 4095, atol=1e-6)
    content = encode_tiff(np.dstack([RGB16 // 5, np.full_like(VALUES, 13107)]), extrasamples=[1])
    np.testing.assert_allclose(read_pixels(content), 0.2 * RGB16 / 65535 + 0.8, atol=1e-4)


def test_white_is_zero_is_inverted_at_16_bits():
    content = encode_tiff(65535 - VALUES, photometric="miniswhite")
    np.testing.assert_allclose(read_pixels(content)[..., 0], VALUES / 65535, atol=1e-6)
    assert np.array_equal(CT(size=24).read(content, "tif").signal[0], VALUES)
    with pytest.raises(SampleError, match="new store"):
        read_pixels(content, preprocessing_version=1)


@pytest.mark.parametrize("encode", [encode_tiff, imagecodecs.png_encode])
def test_slice_saved_as_16_bit_rgb_keeps_its_values(encode):
    content = encode(np.dstack([VALUES] * 3))
    signal, frame = CT(size=24).read(content, "tif")
    assert np.array_equal(signal[0], VALUES)
    assert frame["bits"] == 16
    with pytest.raises(SampleError, match="new store"):
        CT(size=24, preprocessing_version=1).read(content, "tif")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_tiff(RGB16), "3 different color bands"),
        (data.encode_image(PIXELS), "3 different color bands"),
        (b"P6 24 24 65535\n" + VALUES.repeat(3).astype(">u2").tobytes(), "only 8 bits"),
        (imagecodecs.jpeg2k_encode(np.dstack([VALUES] * 3)), "only 8 bits"),
        (imagecodecs.avif_encode(np.dstack([VALUES] * 3), bitspersample=12), "only 8 bits"),
    ],
    ids=["tiff", "png", "ppm", "jpeg2000", "avif"],
)
def test_slice_is_rejected_if_bands_or_bits_would_be_lost(content, message):
    with pytest.raises(SampleError, match=message):
        CT(size=24).read(content, "png")


@pytest.mark.parametrize("format", ["PNG", "PPM", "JPEG2000", "TIFF", "AVIF"])
def test_gray_slice_saved_as_8_bit_rgb_is_read(format):
    content = data.encode_image(np.dstack([INFRARED] * 3), format, quality=100)
    np.testing.assert_allclose(CT(size=24).read(content, "png").signal[0], INFRARED, atol=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_fourth_npy_band_is_alpha_only_if_it_is_a_mask(dtype):
    def encode(band):
        pixels = np.dstack([PIXELS, band])
        return write_array(pixels if dtype == np.uint8 else pixels / dtype(255))

    for band in (INFRARED, 0 * INFRARED, INFRARED * (VALUES < 500)):
        with pytest.raises(SampleError, match="infrared"):
            read_pixels(encode(band), "npy")
    alpha = np.clip(VALUES.astype(int) - 1000, 0, 255).astype(np.uint8)
    expected = 1 + (PIXELS / 255 - 1) * (alpha[..., None] / 255)
    np.testing.assert_allclose(read_pixels(encode(alpha), "npy"), expected, atol=0.004)


SIX_BANDS, FOUR_BANDS = np.dstack([PIXELS, PIXELS]), np.dstack([PIXELS, INFRARED])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_tiff(SIX_BANDS, photometric="rgb", extrasamples=[0, 0, 0]), "6 bands"),
        (encode_tiff(SIX_BANDS.T, photometric="minisblack", planarconfig="separate"), "6 bands"),
        (encode_tiff(FOUR_BANDS, photometric="rgb", extrasamples=[0]), "4 bands"),
        (encode_tiff(FOUR_BANDS, extratags=[(34735, "H", 4, (1, 1, 0, 0))]), "infrared"),
        (encode_tiff(PIXELS, PIXELS), "2 pages"),
        (encode_tiff(np.stack([VALUES] * 5), truncate=True), "5 pages"),
        (encode_tiff(np.stack([VALUES] * 5), volumetric=True, tile=(16, 16)), "5 pages"),
    ],
    ids=["six", "planar", "four", "geotiff", "pages", "truncated_stack", "volume"],
)
def test_tiff_with_more_bands_or_pages_is_rejected(content, message):
    for signal_type in (ImageKind(), CT()):
        with pytest.raises(SampleError, match=message):
            signal_type.read(content, "tif")


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_animation_is_rejected(format):
    frames = [Image.fromarray(255 - PIXELS)]
    with pytest.raises(SampleError, match="animation of 2 frames"):
        read_pixels(data.encode_image(PIXELS, format, save_all=True, append_images=frames))


def test_thumbnail_is_not_a_page():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[::2, ::2], subfiletype=1)
    assert np.array_equal(read_pixels(file.getvalue()), PIXELS / 255)
    frames = [Image.fromarray(PIXELS[::2, ::2])]
    mpo = data.encode_image(PIXELS, "MPO", save_all=True, append_images=frames)
    assert np.array_equal(read_pixels(mpo), read_pixels(data.encode_image(PIXELS, "JPEG")))


@pytest.mark.parametrize("background", [255, None])
def test_strips_give_the_same_result_in_less_memory(monkeypatch, background):
    alpha = np.zeros(data.PHOTO.shape[:2], np.uint8)
    alpha[100:] = 255
    content = data.encode_image(np.dstack([data.PHOTO, alpha]))
    expected = read_pixels(content, background=background, size="24x32")
    monkeypatch.setattr("tnf_core.formats.image._STRIP_PIXEL_COUNT", 4000)
    tracemalloc.start()
    actual = read_pixels(content, background=background, size="24x32")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(actual * 1.0, expected, atol=1e-6 if background is None else 1)
    assert peak_bytes < 4 * alpha.size


def test_slice_is_cropped_only_to_an_explicit_size(tnf, tmp_path):
    (tmp_path / "slices").mkdir()
    np.save(tmp_path / "slices/a.npy", np.arange(18 * 432).reshape(18, 432))
    arguments = ["fit", tmp_path / "slices", tmp_path / "model", "--preset", "ct", "--steps", 1]
    assert "--size 18x432" in tnf(*arguments, code=1).error
    assert "central 18x18" in tnf(*arguments, "--size", 9, "--set", "signal.crop=no", code=1).error
    tnf(*arguments, "--size", 256, *data.to_set_flags("train.batch=1", "decoder.width=8"))
    frame = CT(size=9).read((tmp_path / "slices/a.npy").read_bytes(), "npy").frame
    assert frame == {"source_size": [18, 432], "crop_box": [207, 0, 225, 18]}
