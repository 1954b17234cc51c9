"""Images as NumPy arrays, for the bit depths and band layouts that Pillow cannot represent."""

from typing import NamedTuple

import numpy as np

from tnf_core.errors import SampleError
from tnf_core.formats.image import Box


class ImageArray(NamedTuple):
    """An upright image, with the values and the dtype of its file."""

    pixels: np.ndarray
    """(C, H, W): gray or RGB, followed by alpha if C is 2 or 4."""
    max_value: int
    """The value of full intensity, and of opaque alpha."""
    icc_profile: bytes | None = None
    is_white_zero: bool = False
    is_premultiplied: bool = False
    """Whether the colors have been multiplied by alpha."""
    correction: str | None = None
    """How this differs from the reading of `signal.preprocessing_version=1`, if it does."""

    def get_region(self, box: Box) -> np.ndarray:
        """Return a view of the `pixels` in `box`."""
        left, top, right, bottom = box
        return self.pixels[:, top:bottom, left:right]


def parse_orientation(orientation: object) -> tuple[bool, list[int]]:
    """Return whether (C, H, W) pixels of `orientation` are transposed, and their flipped axes."""
    flips = (False, orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7))
    return orientation in (5, 6, 7, 8), [axis for axis in (1, 2) if flips[axis]]


def apply_orientation(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Return an upright view of (C, H, W) `pixels` that have the EXIF `orientation`."""
    is_transposed, flipped_axes = parse_orientation(orientation)
    return np.flip(pixels.mT if is_transposed else pixels, tuple(flipped_axes))


def validate_alpha_band(band: np.ndarray, max_value: int) -> None:
    """Raise `SampleError` unless the last `band` of an image is evidently alpha, not data.

    It is if most of its nonzero values are `max_value`, as in a mask with antialiased edges.
    """
    if 2 * np.count_nonzero(band == max_value) <= np.count_nonzero(band > 0):
        raise SampleError(
            "the last band may be alpha or data such as infrared, since most of its nonzero "
            f"values are not {max_value}; if it is alpha, save the image as PNG, and otherwise "
            "save 1 or 3 bands per file"
        )
