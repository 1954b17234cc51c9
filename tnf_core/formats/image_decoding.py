"""Decodes an image file with the library that preserves its bit depth and its bands."""

import io
import re

import numpy as np
from PIL import Image

from tnf_core.formats import image as image_format
from tnf_core.formats.image_array import ImageArray, apply_orientation
from tnf_core.formats.image_png import remove_invalid_metadata

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# The signature, then IHDR with a bit depth of 16 and the color type RGB, gray-alpha or RGBA.
_16_BIT_COLOR_PNG = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10[\x02\x04\x06]", re.DOTALL)
# The header fields that declare over 8 bits, by Pillow format: maxval, Ssiz and high_bitdepth.
_HIGH_BIT_DEPTH_HEADERS = {
    "PPM": rb"\AP[36](?:(?:\s|#[^\n]*\n)+\d+){2}(?:\s|#[^\n]*\n)+(?!255\s)(?:[2-9]\d\d|\d{4,})\s",
    "JPEG2000": rb"\xff\x4f\xff\x51.{38}[\x08-\x25\x88-\xa5]",
    "AVIF": rb"av1C\x81.[\x40-\x7f\xc0-\xff]",
}


def decode_image(
    content: bytes, extension: str, reads_16_bit_color: bool = True
) -> Image.Image | ImageArray:
    """Return the upright image in the file `content`: a Pillow image only if it has 8 bits.

    Unless `reads_16_bit_color` is true, 16-bit color PNGs and TIFFs are reduced to 8 bits.

    Raises:
        SampleError: If the file is unsupported or corrupt, or has several pages or extra bands.
    """
    image_format.validate_extension(extension)
    if content.startswith(_TIFF_SIGNATURES):
        from tnf_core.formats.image_tiff import read_tiff

        with image_format.convert_decoder_errors():
            if array := read_tiff(content, reads_16_bit_color):
                return array
    if reads_16_bit_color and _16_BIT_COLOR_PNG.match(content):
        return _decode_16_bit_color_png(content)
    image = image_format.open_image(content)
    if not image_format.is_high_bit_depth(image):
        return image
    pixels = np.asarray(image)[None]
    if "transparency" in image.info and (pixels == image.info["transparency"]).any():
        alpha = (pixels != image.info["transparency"]) * np.uint16(65535)
        pixels = np.concatenate([pixels, alpha])
    return ImageArray(pixels, 1 if image.mode == "F" else 65535, image.info.get("icc_profile"))


def is_bit_depth_reduced(image: Image.Image, content: bytes) -> bool:
    """Return whether the file `content` has over 8 bits, though `decode_image` returned `image`."""
    if image.format == "TIFF":
        import tifffile

        return tifffile.TiffFile(io.BytesIO(content)).pages.first.bitspersample > 8
    pattern = _HIGH_BIT_DEPTH_HEADERS.get(image.format or "")
    return bool(pattern and re.search(pattern, content, re.DOTALL))


def _decode_16_bit_color_png(content: bytes) -> ImageArray:
    import imagecodecs

    # Pillow validates the file, and finds metadata that follows the pixel data.
    image = image_format.load_image(content)
    orientation, icc_profile = image_format.get_orientation(image), image.info.get("icc_profile")
    del image
    with image_format.convert_decoder_errors():
        pixels = imagecodecs.png_decode(remove_invalid_metadata(content)).transpose(2, 0, 1)
    return ImageArray(
        apply_orientation(pixels, orientation),
        65535,
        icc_profile,
        correction="a 16-bit color PNG is now read at its full bit depth",
    )
