"""Converts the color space codes (ITU-T H.273) of a PNG or an AVIF to an ICC profile."""

import re
from functools import cache

from tnf_core.errors import SampleError

# By Pillow format: the start of the pixel data, and the (primaries, transfer) codes before it.
_TAG_PATTERNS = {
    "PNG": (b"IDAT", re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)),
    "AVIF": (b"mdat", re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)),
}
# The xy chromaticities of red, green and blue: BT.709, BT.2020 and Display P3.
_PRIMARIES_BY_CODE = {
    1: (0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    9: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    12: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_SRGB_PRIMARIES_CODE = 1
_D65_WHITE_POINT = (0.3127, 0.329)
# All other standard-range transfer functions are treated as sRGB's.
_GAMMA_BY_TRANSFER_CODE = {4: 2.2, 5: 2.8, 8: 1.0}
_HDR_NAMES_BY_TRANSFER_CODE = {16: "PQ", 18: "HLG"}


def read_cicp_profile(content: bytes, format_name: str | None) -> bytes | None:
    """Return an ICC profile for the `cICP` or `nclx` tag in `content`, or None for sRGB or no tag.

    Raises:
        SampleError: If the tag has an HDR transfer function, which sRGB cannot represent.
    """
    if format_name not in _TAG_PATTERNS:
        return None
    data_marker, pattern = _TAG_PATTERNS[format_name]
    if not (match := pattern.search(content, 0, max(content.find(data_marker), 0))):
        return None
    primaries_code, transfer_code = map(ord, match.groups())
    if hdr_name := _HDR_NAMES_BY_TRANSFER_CODE.get(transfer_code):
        raise SampleError(
            f"the image has the HDR transfer function {hdr_name}, which exceeds the range of sRGB; "
            "tone-map it to sRGB"
        )
    if primaries_code not in _PRIMARIES_BY_CODE:
        primaries_code = _SRGB_PRIMARIES_CODE
    gamma = _GAMMA_BY_TRANSFER_CODE.get(transfer_code)
    if primaries_code == _SRGB_PRIMARIES_CODE and gamma is None:
        return None
    return _build_profile(primaries_code, gamma)


@cache
def _build_profile(primaries_code: int, gamma: float | None) -> bytes:
    import imagecodecs

    return imagecodecs.cms_profile(
        "rgb",
        whitepoint=_D65_WHITE_POINT,
        primaries=_PRIMARIES_BY_CODE[primaries_code],
        transferfunction=None if gamma else "srgb",
        gamma=gamma,
    )
