"""File contents that have no file name: their format, and the content of a signal in memory."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tnf_core.formats.image import convert_decoder_errors, get_orientation

# Images and audio are recognized by content, so only arrays need their extension.
_EXTENSIONS_BY_SIGNATURE = {b"\x93NUMPY": "npy", b"PK\x03\x04": "npz"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "F", "I", "I;16B", "I;16L")


def detect_array_extension(content: bytes) -> str | None:
    """Return `npy` or `npz` if `content` has the signature of that format."""
    for signature, extension in _EXTENSIONS_BY_SIGNATURE.items():
        if content.startswith(signature):
            return extension
    return None


def to_numpy(array: Any) -> np.ndarray:
    """Return `array`, which may be a tensor on any device, as NumPy's, with NaN where masked."""
    if hasattr(array, "is_cuda"):  # A tensor. The driver must not import torch.
        is_bfloat16 = str(array.dtype) == "torch.bfloat16"
        return (array.float() if is_bfloat16 else array).numpy(force=True)
    if np.ma.is_masked(array):
        return array.astype(np.result_type(array, np.float32)).filled(np.nan)
    return np.asarray(array)


def write_pillow_image(image: Image.Image) -> tuple[bytes, str]:
    """Return the content and the extension of an uncompressed file of `image`.

    It keeps the orientation, the ICC profile and the transparency. Raises `SampleError` if the
    file that `image` was opened from is corrupt.
    """
    with convert_decoder_errors():
        image.load()
        exif, buffer = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Orientation] = get_orientation(image)
        if image.mode in _TIFF_MODES:
            image.copy().save(buffer, "TIFF", exif=exif, compression="raw")
            return buffer.getvalue(), "tif"
        if image.mode not in _PNG_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(buffer, "PNG", exif=exif, compress_level=0)
    return buffer.getvalue(), "png"
