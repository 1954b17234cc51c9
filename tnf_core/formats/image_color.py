"""Conversion of pixels from an embedded ICC profile to sRGB, with Little CMS."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# Variants of the sRGB profile differ by rounding. Their pixels are left unchanged.
_SRGB_TOLERANCE = 2
_GRAY_MODES = ("1", "L", "LA")
_PROBE_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return the 8-bit `image`, whose color space is `icc_profile`, in sRGB. Alpha is kept.

    `image` is returned unchanged if the profile is absent, sRGB, corrupt, or for another mode.
    """
    mode = "L" if image.mode in _GRAY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
    if not (transform := _find_transform(icc_profile, mode)):
        return image
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    converted = transform.apply(image if image.mode == mode else image.convert(mode))
    if alpha:
        converted.putalpha(alpha)
    return converted


def convert_floats_to_srgb(pixels: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    """Like `convert_to_srgb`, for (1 or 3, H, W) `pixels` in [0, 1], in which NaN is kept."""
    if not needs_srgb_conversion(icc_profile, "L" if len(pixels) == 1 else "RGB"):
        return pixels
    import imagecodecs

    assert icc_profile
    converted = imagecodecs.cms_transform(
        np.nan_to_num(pixels[0] if len(pixels) == 1 else np.dstack(list(pixels))),
        icc_profile,
        imagecodecs.cms_profile("srgb"),
        colorspace="gray" if len(pixels) == 1 else "rgb",
        outcolorspace="rgb",
        planar=False,
    )
    converted = converted.transpose(2, 0, 1)[: len(pixels)].clip(0, 1)
    return np.where(np.isnan(pixels), np.nan, converted)


def needs_srgb_conversion(icc_profile: object, mode: str) -> bool:
    """Return whether `convert_to_srgb` changes an image of `mode` that has `icc_profile`."""
    return _find_transform(icc_profile, mode) is not None


def _find_transform(icc_profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    # A TIFF tag of the wrong type gives a value other than bytes.
    return _build_transform(icc_profile, mode) if isinstance(icc_profile, bytes) else None


@lru_cache(maxsize=64)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `mode` to sRGB, or None if it is invalid or the identity."""
    # Little CMS's optimized grayscale transform is inaccurate in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    colors = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.array(transform.apply(probe), int) - np.array(probe.convert("RGB"))
    return transform if np.abs(difference).max() > _SRGB_TOLERANCE else None
