"""Decodes plain JPEGs with torchcodec: by libjpeg-turbo on a CPU, and by nvJPEG on a GPU."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image, JpegImagePlugin

from tnf_core.errors import SampleError
from tnf_core.formats.image import Box, convert_decoder_errors, get_orientation
from tnf_core.formats.image_array import parse_orientation
from tnf_core.formats.image_color import needs_srgb_conversion

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Pillow resizes a larger image in strips, which takes less memory.
_MAX_PIXEL_COUNT = 1 << 25
_START_MARKER, _END_MARKER = b"\xff\xd8\xff", b"\xff\xd9"
_EXIF_IDENTIFIER = b"Exif\0\0"


class PlainJpeg(NamedTuple):
    """An 8-bit sRGB or grayscale JPEG that ends with its end marker, and the part of it to keep."""

    content: bytes
    orientation: int
    source_shape: tuple[int, int]
    """The upright height and width."""
    crop_box: Box = (0, 0, 0, 0)
    shape: tuple[int, int] = (0, 0)
    """The height and width to which `crop_box` is resized."""


def parse_plain_jpeg(content: bytes, channel_count: int) -> PlainJpeg | None:
    """Return the file `content` if it is a plain JPEG with at most `channel_count` channels."""
    # nvJPEG does not report a truncated file.
    if not (content.startswith(_START_MARKER) and content.endswith(_END_MARKER)):
        return None
    try:
        with convert_decoder_errors():
            image = JpegImagePlugin.JpegImageFile(file := io.BytesIO(content))
    except SampleError:
        return None
    if (
        image.mode not in ("RGB", "L")
        or Image.getmodebands(image.mode) > channel_count
        or image.width * image.height > _MAX_PIXEL_COUNT
        or needs_srgb_conversion(image.info.get("icc_profile"), image.mode)
    ):
        return None
    # torchcodec applies EXIF segments that Pillow ignores, such as those between scans.
    if content.find(_EXIF_IDENTIFIER, header_end := file.tell()) >= 0:
        return None
    if "exif" in image.info:
        content = content[:header_end].replace(_EXIF_IDENTIFIER, b"None\0\0") + content[header_end:]
    orientation = get_orientation(image)
    is_transposed, _ = parse_orientation(orientation)
    height, width = image.size if is_transposed else image.size[::-1]
    return PlainJpeg(content, orientation, (height, width))


def decode_jpegs(
    jpegs: Sequence[PlainJpeg], channel_count: int, device: torch.device
) -> list[Tensor]:
    """Return the upright, cropped and resized (channel_count, *shape) uint8 pixels on `device`.

    Raises `SampleError` if any of `jpegs` is corrupt, or if `device` cannot process it.
    """
    import torch
    from torchcodec.decoders import decode_jpeg

    # With `bytes`, torchcodec changes the warning filters, which is not thread-safe.
    contents = [torch.frombuffer(bytearray(jpeg.content), dtype=torch.uint8) for jpeg in jpegs]
    # Resizing on a GPU fails too if it runs out of memory, or if the scale factor is too large.
    with convert_decoder_errors():
        images = decode_jpeg(contents, mode="RGB" if channel_count == 3 else "GRAY", device=device)
        return list(map(_transform_pixels, jpegs, images, strict=True))


def _transform_pixels(jpeg: PlainJpeg, pixels: Tensor) -> Tensor:
    """Orient, crop and resize the decoded (C, H, W) `pixels` of `jpeg`."""
    from tnf_core.ops.resampling import resize_uint8_image

    is_transposed, flipped_axes = parse_orientation(jpeg.orientation)
    pixels = pixels.mT if is_transposed else pixels
    pixels = pixels.flip(flipped_axes) if flipped_axes else pixels
    left, top, right, bottom = jpeg.crop_box
    return resize_uint8_image(pixels[:, top:bottom, left:right], jpeg.shape)
