"""The signal type of RGB and grayscale images."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import PIL.Image
from pydantic import BeforeValidator, Field, PositiveInt

from tnf_core.errors import SampleError
from tnf_core.formats import image as image_format
from tnf_core.formats.image import Box
from tnf_core.formats.image_array import ImageArray, validate_alpha_band
from tnf_core.formats.image_color import convert_floats_to_srgb, convert_to_srgb
from tnf_core.formats.image_decoding import decode_image
from tnf_core.formats.image_jpeg import PlainJpeg, decode_jpegs, parse_plain_jpeg
from tnf_core.formats.image_shapes import Shape, compute_native_shape, select_bucket
from tnf_core.formats.npy import read_array, read_arrays, to_channels_first
from tnf_core.kinds import observations
from tnf_core.kinds.base import Frame, Kind, Reading
from tnf_core.settings import Size2D

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def _parse_digits(value: Any) -> Any:
    """Convert a string of digits to `int`, which Pydantic does not do for a `Literal` field."""
    return int(value) if isinstance(value, str) and value.isdigit() else value


class Image(Kind):
    """An image with values in [0, 1], read from an image file, an array or scattered points."""

    extensions: ClassVar[Sequence[str]] = image_format.IMAGE_EXTENSIONS
    fallback_extensions: ClassVar[Sequence[str]] = ("npy", "npz")
    is_bounded = True

    kind: str = "image"
    size: Size2D = (178, 178)
    """Height x width that every image is cropped and resized to; one number for a square."""
    resize: Literal["crop", "bucket", "native"] = "crop"
    """`crop` to `size`; `bucket`, to one of a few shapes of that area; or `native`."""
    max_pixels: PositiveInt = 4096 * 4096
    """With `resize=native`, the pixel count above which an image is scaled down."""
    channels: Annotated[Literal[1, 3], BeforeValidator(_parse_digits)] = 3
    """3 for RGB, 1 for grayscale."""
    range: tuple[()] = Field(default=(), exclude=True)
    background: Annotated[int, Field(ge=0, le=255)] | None = 255
    """The gray level behind transparent pixels. If null, they are treated as missing values."""

    def read(self, data: bytes, extension: str) -> Reading:
        if header := self._read_jpeg_header(data, extension):
            import torch

            # Pillow decides about a file that torchcodec rejects.
            with suppress(SampleError):
                (pixels,) = self.decode_batch([header[0]], torch.device("cpu"))
                return Reading(pixels.numpy(), header[1])
        # A format-1 store has only Pillow's pixels.
        return self._read_file(data, extension, may_use_torch=self.preprocessing_version >= 2)

    def read_for_validation(self, data: bytes, extension: str) -> Reading:
        if self._overrides_read:
            return self.read(data, extension)
        return self._read_file(data, extension, may_use_torch=False)

    def read_header(self, data: bytes, extension: str) -> tuple[PlainJpeg, Frame] | None:
        return None if self._overrides_read else self._read_jpeg_header(data, extension)

    @property
    def _overrides_read(self) -> bool:
        return type(self).read is not Image.read

    def _read_jpeg_header(self, data: bytes, extension: str) -> tuple[PlainJpeg, Frame] | None:
        if self.preprocessing_version < 2 or extension not in image_format.SUPPORTED_EXTENSIONS:
            return None
        if not (jpeg := parse_plain_jpeg(data, self.channels)):
            return None
        shape, crop_box = self._compute_geometry(jpeg.source_shape)
        frame = make_crop_frame(jpeg.source_shape, crop_box)
        return jpeg._replace(crop_box=crop_box, shape=shape), frame

    def decode_batch(self, items: Sequence[PlainJpeg], device: torch.device) -> list[Tensor]:
        return decode_jpegs(items, self.channels, device)

    def _read_file(self, data: bytes, extension: str, may_use_torch: bool) -> Reading:
        if extension == "npz":
            coords, values = read_arrays(data, observations.POINT_ARRAY_NAMES).values()
            _validate_range(values, max_value := _get_max_value(values))
            values = values.astype(np.float32) / max_value
            return Reading(observations.parse_points(self, coords, values))
        if extension == "npy":
            source = _read_npy_image(data)
        else:
            source = decode_image(data, extension, self.preprocessing_version >= 2)
        if isinstance(source, PIL.Image.Image):
            return self._read_8_bit_image(source, may_use_torch)
        if source.correction:
            self.validate_preprocessing_version(2, source.correction)
        return self._read_image_array(source)

    @property
    def has_variable_shape(self) -> bool:
        return self.resize != "crop"

    def _read_8_bit_image(self, image: PIL.Image.Image, may_use_torch: bool) -> Reading:
        shape, crop_box = self._compute_geometry((image.height, image.width))
        frame = make_crop_frame((image.height, image.width), crop_box)
        icc_profile = image.info.get("icc_profile") if self.preprocessing_version >= 2 else None
        if self.background is None and image.has_transparency_data:

            def read_region(box: Box) -> np.ndarray:
                region = convert_to_srgb(image.crop(box), icc_profile).convert("RGBA")
                rgba = np.asarray(region).transpose(2, 0, 1) / np.float32(255)
                return self._apply_alpha(rgba[:3], rgba[3])

            return Reading(self._resize_floats(read_region, shape, crop_box), frame)

        def convert_region(region: PIL.Image.Image) -> PIL.Image.Image:
            mode = "RGB" if self.channels == 3 else "L"
            region = convert_to_srgb(region, icc_profile)
            return image_format.convert_to_opaque(region, mode, self.background or 0)

        pixels = image_format.crop_and_resize(image, shape, crop_box, convert_region, may_use_torch)
        return Reading(pixels, frame)

    def _read_image_array(self, image: ImageArray) -> Reading:
        _validate_range(image.pixels, image.max_value)
        shape, crop_box = self._compute_geometry(image.pixels.shape[1:])
        icc_profile = image.icc_profile if self.preprocessing_version >= 2 else None

        def read_region(box: Box) -> np.ndarray:
            colors, alpha = image.get_region(box).astype(np.float32) / image.max_value, None
            if len(colors) in (2, 4):
                colors, alpha = colors[:-1], colors[-1]
                if image.is_premultiplied:
                    colors = (colors / alpha.clip(1e-6)).clip(0, 1)
            colors = 1 - colors if image.is_white_zero else colors
            return self._apply_alpha(convert_floats_to_srgb(colors, icc_profile), alpha)

        frame = make_crop_frame(image.pixels.shape[1:], crop_box)
        return Reading(self._resize_floats(read_region, shape, crop_box), frame)

    def _compute_geometry(self, source_shape: Shape) -> tuple[Shape, Box]:
        """Return the output shape and the crop box for an image of `source_shape`."""
        height, width = source_shape
        if self.resize == "native":
            return compute_native_shape(source_shape, self.max_pixels), (0, 0, width, height)
        is_bucket = self.resize == "bucket"
        shape = select_bucket(source_shape, math.prod(self.size)) if is_bucket else self.size
        return shape, image_format.compute_center_crop(width, height, shape)

    def _apply_alpha(self, colors: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
        """Composite or mask (C, H, W) `colors` in [0, 1], and reduce C to at most `channels`."""
        if alpha is not None:
            if self.background is None:
                colors = np.where(alpha > 0.5, colors, np.nan)
            else:
                colors = colors * alpha + self.background / 255 * (1 - alpha)
        if len(colors) > self.channels:
            return np.tensordot(_LUMA_WEIGHTS, colors, 1)[None]
        return colors

    def _resize_floats(
        self, read_region: Callable[[Box], np.ndarray], shape: Shape, crop_box: Box
    ) -> np.ndarray:
        resized = image_format.crop_and_resize_floats(read_region, shape, crop_box)
        resized.clip(0, 1, out=resized)
        return resized if len(resized) == self.channels else np.repeat(resized, self.channels, 0)

    def write(self, values: np.ndarray, frame: Frame) -> tuple[str, bytes]:
        return "png", image_format.write_image(values)

    def restore_layout(self, values: np.ndarray, frame: Frame) -> np.ndarray:
        return values[0] if len(values) == 1 else values.transpose(1, 2, 0)

    def with_observation_settings(self) -> Self:
        # An encoder and a prior are trained at one size.
        return self.model_copy(update={"background": None, "resize": "crop"})

    def list_channel_names(self) -> list[str]:
        return ["red", "green", "blue"] if self.channels == 3 else ["gray"]

    def describe_preprocessing(self) -> str:
        alpha = "as a mask" if self.background is None else f"over grey level {self.background}"
        size = f"{self.size[0]}x{self.size[1]}"
        geometry = {
            "crop": f"centre crop, Pillow bicubic to {size}",
            "bucket": f"centre crop, Pillow bicubic to a bucket of about {size} pixels or fewer",
            "native": f"native size, or Pillow bicubic to at most {self.max_pixels} pixels",
        }[self.resize]
        color = "ICC profile to sRGB, " if self.preprocessing_version >= 2 else ""
        return (
            f"EXIF orientation, {color}alpha {alpha}, {'RGB' if self.channels == 3 else 'grey'}, "
            f"{geometry}, values in [0, 1]"
        )


def make_crop_frame(source_shape: Sequence[int], crop_box: Box) -> Frame:
    """Return the frame entries that record which part of a source image was kept."""
    return {"source_size": list(source_shape), "crop_box": list(crop_box)}


def _read_npy_image(content: bytes) -> PIL.Image.Image | ImageArray:
    """Parse an .npy file like `decode_image`. Raise `SampleError` if a band would be lost."""
    pixels = to_channels_first(read_array(content), 2, (1, 3, 4))
    if len(pixels) == 4:
        validate_alpha_band(pixels[3], _get_max_value(pixels))
    if pixels.dtype != np.uint8:
        return ImageArray(pixels, _get_max_value(pixels))
    return PIL.Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _get_max_value(values: np.ndarray) -> int:
    """Return the value of full intensity for the dtype of `values`."""
    return {"uint8": 255, "uint16": 65535}.get(values.dtype.name, 1)


def _validate_range(values: np.ndarray, max_value: int) -> None:
    """Raise `SampleError` if any of `values` is outside 0 to `max_value`."""
    low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    if low < 0 or high > max_value:
        raise SampleError(
            f"values range from {low} to {high}, outside 0 to {max_value}; rescale them, or "
            "convert values of 0 to 255 to uint8"
        )
