"""The signal type of CT slices and other single-channel 2D arrays, in any units."""

import io
from typing import Annotated, Any, Self

import numpy as np
import PIL.Image
from pydantic import Field

from tnf_core.errors import SampleError, TnfError
from tnf_core.formats import image as image_format
from tnf_core.formats.fields.dicom import read_slice
from tnf_core.formats.image import Box
from tnf_core.formats.image_array import ImageArray
from tnf_core.formats.image_decoding import decode_image, is_bit_depth_reduced
from tnf_core.formats.npy import read_array, read_arrays, to_channels_first
from tnf_core.kinds import observations
from tnf_core.kinds.base import Frame, Kind, Reading, Statistics
from tnf_core.kinds.image import make_crop_frame
from tnf_core.settings import Size2D

DEFAULT_SIZE = (256, 256)
# The difference between the 8-bit bands of a gray image that lossy compression may introduce.
_MAX_CHROMA_NOISE = 4


class CT(Kind):
    """A slice, read from a grayscale image, DICOM, an array, a sinogram or scattered points."""

    extensions = (*image_format.IMAGE_EXTENSIONS, "npy", "npz")
    observations = "projections"

    kind: str = "ct"
    size: Size2D = DEFAULT_SIZE
    channels: Annotated[int, Field(ge=1, le=1)] = 1
    crop: bool | None = None
    """Whether to crop slices of another aspect ratio. If null, only if `size` is not 256."""

    def read(self, data: bytes, extension: str) -> Reading:
        frame: Frame = {}
        if extension == "npz":
            arrays = read_arrays(
                data, observations.SINOGRAM_ARRAY_NAMES, observations.POINT_ARRAY_NAMES, ("image",)
            )
            if "sinogram" in arrays:
                return Reading(observations.parse_projections(self, *arrays.values()))
            if "coords" in arrays:
                return Reading(observations.parse_points(self, *arrays.values()))
            values = to_channels_first(arrays["image"], 2, (1,))
        elif extension == "npy":
            values = to_channels_first(read_array(data), 2, (1,))
        elif extension == "dcm":
            values = _read_dicom_file(data)
        else:
            values, frame = self._read_image_file(data, extension)
        self.validate_reading(Reading(values))
        crop_box = self._compute_crop_box(*values.shape[1:])
        resized = image_format.crop_and_resize_floats(
            ImageArray(values, 1).get_region, self.size, crop_box
        )
        # Bicubic resizing overshoots, which would widen the range that PSNR uses as its peak.
        low, high = np.array([np.fmin.reduce(values, None), np.fmax.reduce(values, None)], float)
        return Reading(
            resized.clip(low, high), {**frame, **make_crop_frame(values.shape[1:], crop_box)}
        )

    def with_explicit_size(self) -> Self:
        """Return a copy that crops to `size` also if it is the default, unless `crop` is false."""
        return self.model_copy(update={"crop": self.crop is not False})

    def _read_image_file(self, content: bytes, extension: str) -> tuple[np.ndarray, Frame]:
        """Return the (1, H, W) values, with NaN where transparent, and a frame with their depth."""
        image = decode_image(content, extension)
        if isinstance(image, PIL.Image.Image):
            image = _convert_8_bit_image(image, content)
        elif image.correction or len(image.pixels) > 1:
            correction = image.correction or "a 16-bit PNG's transparent value is now missing"
            self.validate_preprocessing_version(2, correction)
        values = image.pixels[:1]
        other_colors = image.pixels[1:3] if len(image.pixels) >= 3 else ()
        if not all(np.array_equal(values[0], band, equal_nan=True) for band in other_colors):
            raise _make_color_error()
        is_unsigned = values.dtype in (np.uint8, np.uint16)
        frame = {"bits": 8 * values.itemsize} if is_unsigned else {}
        if is_unsigned and image.is_white_zero:
            values = image.max_value - values
        if len(image.pixels) in (2, 4):
            values = np.where(image.pixels[-1] > image.max_value / 2, values, np.float32("nan"))
        return values, frame

    def _compute_crop_box(self, height: int, width: int) -> Box:
        """Return the center crop. Raise `SampleError` if it discards values without `crop`."""
        crop_box = image_format.compute_center_crop(width, height, self.size)
        allows_crop = self.size != DEFAULT_SIZE if self.crop is None else self.crop
        if crop_box != (0, 0, width, height) and not allows_crop:
            left, top, right, bottom = crop_box
            raise SampleError(
                f"the slice is {height}x{width}, so signal.size={self.size[0]}x{self.size[1]} "
                f"would keep only its central {bottom - top}x{right - left}; if all slices have "
                f"that shape, fit with --size {height}x{width}, or else allow cropping with "
                "--set signal.crop=true"
            )
        return crop_box

    def write(self, values: np.ndarray, frame: Frame) -> tuple[str, bytes]:
        if "bits" not in frame:
            return super().write(values, frame)
        dtype = np.uint8 if frame["bits"] == 8 else np.uint16
        pixels = values.round().clip(0, np.iinfo(dtype).max).astype(dtype)
        return "png", image_format.write_png(pixels)

    def compute_sample_statistics(self, reading: Reading) -> Statistics:
        signal, frame = reading
        if not isinstance(signal, np.ndarray) and signal.values.shape[2] > 1:
            # Means along rays underestimate the range, so use a slice reconstructed from them.
            reading = Reading(signal.estimate_grid(self.size)[0].numpy())
        bit_depth = np.array(frame.get("bits", np.nan), float)
        return super().compute_sample_statistics(reading) | {"bits": bit_depth}

    def infer_settings(self, minima: Statistics, maxima: Statistics) -> dict[str, Any]:
        if minima["bits"] < maxima["bits"]:
            raise TnfError(
                "the slices mix 8-bit and 16-bit files, whose values are in different units; "
                "convert them or, if the units are the same, set signal.range"
            )
        return super().infer_settings(minima, maxima)


def _read_dicom_file(content: bytes) -> np.ndarray:
    """Return the (1, H, W) values. Raise `SampleError` unless it is one valid grayscale slice."""
    try:
        values = read_slice(io.BytesIO(content))
    except Exception as error:  # pydicom and its codecs raise many types.
        raise SampleError(f"cannot read the DICOM file: {error}") from error
    if values.ndim != 2:
        raise SampleError(f"the DICOM file has several frames or colors: shape {values.shape}")
    return values[None]


def _convert_8_bit_image(image: PIL.Image.Image, content: bytes) -> ImageArray:
    """Return `image` as gray and alpha. Raise `SampleError` if that loses colors or bits."""
    if is_bit_depth_reduced(image, content):
        raise SampleError(
            f"only 8 bits of this {image.format} file's values can be decoded; save the slice as a "
            "16-bit grayscale PNG or TIFF"
        )
    if PIL.Image.getmodebase(image.mode) != "L":
        colors = np.asarray(image.convert("RGBA"))
        if (np.ptp(colors[..., :3], axis=2)[colors[..., 3] > 127] > _MAX_CHROMA_NOISE).any():
            raise _make_color_error()
    pixels = np.asarray(image.convert("LA")).transpose(2, 0, 1)
    return ImageArray(pixels if image.has_transparency_data else pixels[:1], 255)


def _make_color_error() -> SampleError:
    return SampleError(
        "the image has 3 different color bands, but a slice has 1; save each band as a grayscale "
        "file, or use --preset image"
    )
