"""The torchcodec and torch paths of `preprocess_sample`, against Pillow."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from skimage import data as photographs

from tnf_core.errors import SampleError
from tnf_core.kinds import Reading
from tnf_core.kinds.image import Image as ImageKind

PHOTOGRAPH = Image.fromarray(photographs.astronaut()[:300:2, :400:2])


def encode_image(image=PHOTOGRAPH, file_format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def read_with_pillow(content, size, mode="RGB"):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert(mode)
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.crop((left, top, left + side, top + side))
    pixels = np.asarray(square.resize((size, size), Image.Resampling.BICUBIC), int)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


FILES = {
    **{f"orientation-{index}": encode_image(orientation=index) for index in range(1, 10)},
    "progressive": encode_image(progressive=True),
    "subsampling-444": encode_image(subsampling=0),
    "rgb-coded": encode_image(keep_rgb=True),
    "gray": encode_image(PHOTOGRAPH.convert("L")),
    "cmyk": encode_image(PHOTOGRAPH.convert("CMYK")),
    "trailer": encode_image() + b"trailer",
    "xmp-orientation": encode_image(xmp=b'<x tiff:Orientation="6"/>'),
    "png": encode_image(file_format="PNG"),
    "one-pixel": encode_image(PHOTOGRAPH.resize((1, 1))),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("size", "mode"), [(37, "RGB"), (150, "RGB"), (260, "RGB"), (64, "L")])
def test_pixels_are_within_two_levels_of_pillow(name, size, mode):
    signal_type = ImageKind(size=size, channels=len(mode))
    pixels, frame = signal_type.preprocess_sample(FILES[name], "jpg")
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, read_with_pillow(FILES[name], size, mode), atol=2, rtol=0)
    assert frame == signal_type.read_for_validation(FILES[name], "jpg").frame


def test_only_plain_jpegs_are_decoded_in_batches():
    names = {name for name in FILES if not ImageKind().read_header(FILES[name], "jpg")}
    assert names == {"cmyk", "trailer", "png"}


@pytest.mark.parametrize("length", [3, 100, 700, 3000, -2])
def test_truncated_jpeg_fails(length):
    with pytest.raises(SampleError):
        ImageKind().preprocess_sample(encode_image()[:length], "jpg")


def test_jpeg_that_ends_after_its_thumbnail_fails():
    content = encode_image(comment=b"\xff\xd9")
    with pytest.raises(SampleError):
        ImageKind().preprocess_sample(content[: content.index(b"\xff\xd9") + 2], "jpg")


def test_subclass_that_overrides_read_is_not_decoded_in_batches():
    class InvertedImage(ImageKind):
        def read(self, data, extension):
            return Reading(255 - super().read(data, extension).signal)

    signal_type, content = InvertedImage(size=32), encode_image()
    assert signal_type.read_header(content, "jpg") is None
    pixels = signal_type.preprocess_sample(content, "jpg").signal
    np.testing.assert_allclose(pixels, 255 - read_with_pillow(content, 32), atol=2, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_nvjpeg_is_close_to_pillow():
    signal_type = ImageKind(size=64)
    headers = {content: signal_type.read_header(content, "jpg") for content in FILES.values()}
    items = {content: header[0] for content, header in headers.items() if header}
    images = signal_type.decode_batch(list(items.values()), torch.device("cuda"))
    for content, pixels in zip(items, images, strict=True):
        assert np.abs(pixels.cpu().numpy() - read_with_pillow(content, 64)).mean() < 1.5
