"""Decoding, cropping, resizing and encoding of images, with Pillow."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image

from tnf_core.errors import SampleError
from tnf_core.formats.image_cicp import read_cicp_profile
from tnf_core.formats.image_png import remove_invalid_metadata

# An allowlist, because some of Pillow's other formats start external programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
SUPPORTED_EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "tif", "tiff", "bmp", "gif"),
    *("ppm", "pgm", "pbm", "pnm", "avif", "jp2"),
)
# Listed so that these images are recorded as failures instead of being skipped. They are rejected
# by extension, because Pillow would open some raw files as TIFF and return their thumbnails.
_UNSUPPORTED_EXTENSIONS = ("heic", "heif", "jxl", "dng", "cr2", "cr3", "nef", "arw", "dcm")
IMAGE_EXTENSIONS = (*SUPPORTED_EXTENSIONS, *_UNSUPPORTED_EXTENSIONS)

MAX_PIXEL_COUNT = 178_956_970
"""The limit above which Pillow raises. It warns above half of that."""
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Larger images are converted and resized in horizontal strips, so no full-size copy is made.
_STRIP_PIXEL_COUNT = 1 << 22

type Box = tuple[int, int, int, int]
"""(left, top, right, bottom), in pixels."""


def open_image(content: bytes, extension: str = "") -> Image.Image:
    """Decode the image file `content` and apply its EXIF orientation.

    Raises:
        SampleError: If `extension` or the format is unsupported, or the file is corrupt or is an
            animation.
    """
    validate_extension(extension)
    image = load_image(content)
    if (method := _TRANSPOSE_BY_ORIENTATION.get(get_orientation(image))) is None:
        return image
    upright = image.transpose(method)
    upright.format = image.format
    return upright


def validate_extension(extension: str) -> None:
    """Raise `SampleError` if `extension` is that of an image format that cannot be decoded."""
    if extension == "dcm":
        raise SampleError("dcm files are not supported as images; pass --preset volume or ct")
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise SampleError(f"{extension} files are not supported; convert them to PNG or TIFF")


def load_image(content: bytes) -> Image.Image:
    """Like `open_image`, but leave the result of `get_orientation` for the caller to apply."""
    try:
        image = _decode_with_pillow(content)
    except SampleError:
        if (repaired_content := remove_invalid_metadata(content)) == content:
            raise
        image = _decode_with_pillow(repaired_content)
    if not image.info.get("icc_profile") and (profile := read_cicp_profile(content, image.format)):
        image.info["icc_profile"] = profile
    return image


def _decode_with_pillow(content: bytes) -> Image.Image:
    with convert_decoder_errors():
        try:
            image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
        except Image.UnidentifiedImageError as error:
            raise SampleError(f"not an image in a known format ({len(content)} bytes)") from error
        # The further frames of a JPEG or TIFF may be thumbnails or gain maps.
        if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
            raise SampleError(
                f"the image is an animation of {getattr(image, 'n_frames', 2)} frames, expected 1; "
                "save each frame, or the one to use, as a separate file"
            )
        image.load()
    return image


@contextmanager
def convert_decoder_errors() -> Iterator[None]:
    """Re-raise the many exception types that decoders raise on corrupt files as `SampleError`."""
    try:
        yield
    except MemoryError, SampleError:
        raise
    except Exception as error:
        raise SampleError(f"{type(error).__name__}: {error}") from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`; 1 (upright) if it is absent or unparsable."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's EXIF parser raises many exception types
        return 1


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` is grayscale with over 8 bits, which Pillow's `convert` would clip."""
    return image.mode.startswith(("I", "F"))


def convert_to_opaque(image: Image.Image, mode: str, background: int = 255) -> Image.Image:
    """Return an 8-bit `image` in `mode` (`RGB` or `L`), composited on the gray level `background`.

    Raises:
        SampleError: If Pillow does not support the conversion.
    """
    try:
        if image.has_transparency_data:
            background_image = Image.new("RGBA", image.size, (background,) * 3)
            image = Image.alpha_composite(background_image, image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)
    except ValueError as error:
        raise SampleError(f"cannot convert image mode {image.mode} to {mode}: {error}") from error


def compute_center_crop(width: int, height: int, size: Sequence[int]) -> Box:
    """Return (left, top, right, bottom) of the largest center crop of a `width` x `height` image.

    The crop has the aspect ratio of `size`, which is (height, width).
    """
    aspect_ratio = size[1] / size[0]
    crop_width = max(1, min(width, round(height * aspect_ratio)))
    crop_height = max(1, min(height, round(width / aspect_ratio)))
    left, top = (width - crop_width) // 2, (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height


def crop_and_resize(
    image: Image.Image,
    size: Sequence[int],
    crop_box: Box | None = None,
    convert: Callable[[Image.Image], Image.Image] = lambda region: region,
    may_use_torch: bool = False,
) -> np.ndarray:
    """Crop `image` and resize it bicubically. Return a (C, *size) array.

    Args:
        image: The source image.
        size: The output (height, width).
        crop_box: Defaults to the result of `compute_center_crop`.
        convert: A per-pixel conversion, which is applied to regions of `image` before resizing.
        may_use_torch: Whether torch may resize 8-bit results of `convert`, which is faster.
    """
    crop_box = crop_box or compute_center_crop(*image.size, size)
    first_box, *other_boxes = _split_into_strips(crop_box)
    cropped = convert(image if first_box == (0, 0, *image.size) else image.crop(first_box))
    if may_use_torch and not other_boxes and (cropped.height, cropped.width) != tuple(size):
        import torch

        from tnf_core.ops.resampling import resize_uint8_image

        tensor = torch.from_dlpack(np.atleast_3d(np.asarray(cropped))).permute(2, 0, 1)
        return resize_uint8_image(tensor, (size[0], size[1])).numpy()
    if (
        other_boxes
        and tuple(size) == (image.height, image.width)
        and crop_box == (0, 0, *image.size)
    ):
        # Converting an entire image to an array would make two temporary copies of it.
        pixels = np.empty((*size, len(cropped.getbands())), np.asarray(cropped).dtype)
        for box in (first_box, *other_boxes):
            pixels[box[1] : box[3]] = np.atleast_3d(np.asarray(convert(image.crop(box))))
        return pixels.transpose(2, 0, 1)
    if other_boxes:
        # Pillow also resizes horizontally and then vertically, so the result is identical.
        first_strip = _resize_bicubic(cropped, (cropped.height, size[1]))
        cropped = Image.new(cropped.mode, (size[1], crop_box[3] - crop_box[1]))
        cropped.paste(first_strip)
        for box in other_boxes:
            strip = _resize_bicubic(convert(image.crop(box)), (box[3] - box[1], size[1]))
            cropped.paste(strip, (0, box[1] - crop_box[1]))
    cropped = _resize_bicubic(cropped, size)
    return np.atleast_3d(np.asarray(cropped)).transpose(2, 0, 1)


def crop_and_resize_floats(
    read_region: Callable[[Box], np.ndarray], size: Sequence[int], crop_box: Box
) -> np.ndarray:
    """Resize the `crop_box` of an image to (C, *size) float32, treating NaN as missing.

    `read_region` returns the (C, height, width) values in a box of the image. An output pixel is
    NaN unless observed pixels have over half of its interpolation weight.

    Raises:
        SampleError: If downsampling would more than halve the fraction of observed pixels.
    """
    value_strips, weight_strips, observed_count, value_count = [], [], 0, 0
    for box in _split_into_strips(crop_box):
        values = read_region(box)
        strip_size, is_observed = (values.shape[1], size[1]), ~np.isnan(values)
        observed_count += int(np.count_nonzero(is_observed))
        value_count += values.size
        if is_observed.all():
            value_strips.append(_resize_channels([values], strip_size))
            weight_strips.append(np.broadcast_to(np.float32(1), (1, *strip_size)))
        else:
            value_strips.append(_resize_channels([np.nan_to_num(values)], strip_size))
            mask = is_observed[:1] if (is_observed == is_observed[0]).all() else is_observed
            weight_strips.append(_resize_channels([mask], strip_size))
    resized = _resize_channels(value_strips, size)
    if observed_count == value_count:
        return resized
    del value_strips
    weights = _resize_channels(weight_strips, size)
    output_mask = weights > 0.5
    height, width = crop_box[3] - crop_box[1], crop_box[2] - crop_box[0]
    if height > size[0] and output_mask.mean() < observed_count / value_count / 2:
        raise SampleError(
            f"the mask is too fine to downsample from {height}x{width}; "
            f"provide the sample at {size[0]}x{size[1]}"
        )
    resized /= np.where(output_mask, weights, np.nan)
    return resized


def _split_into_strips(box: Box) -> list[Box]:
    left, top, right, bottom = box
    row_count = max(_STRIP_PIXEL_COUNT // (right - left), 1)
    return [
        (left, row, right, min(row + row_count, bottom)) for row in range(top, bottom, row_count)
    ]


def _resize_bicubic(image: Image.Image, size: Sequence[int]) -> Image.Image:
    if (image.height, image.width) == tuple(size):
        return image
    return image.resize((size[1], size[0]), Image.Resampling.BICUBIC)


def _resize_channels(strips: Sequence[np.ndarray], size: Sequence[int]) -> np.ndarray:
    """Concatenate the (C, height, W) `strips` vertically, and resize them to (C, *size).

    A strip with one channel is broadcast to C.
    """
    resized = np.empty((max(map(len, strips)), *size), np.float32)
    for index in range(len(resized)):
        channel = np.concatenate([strip[index % len(strip)] for strip in strips], dtype=np.float32)
        resized[index] = np.asarray(_resize_bicubic(Image.fromarray(channel), size))
    return resized


def write_png(pixels: np.ndarray) -> bytes:
    """Encode `pixels` as a PNG: (3, H, W) uint8, or (1, H, W) uint8 or uint16."""
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def write_image(signal: np.ndarray) -> bytes:
    """Encode a (C, H, W) `signal` in [0, 1] as a PNG: 8-bit RGB, or 16-bit grayscale if C is 1."""
    dtype = np.uint16 if len(signal) == 1 else np.uint8
    return write_png((signal.clip(0, 1) * np.iinfo(dtype).max).round().astype(dtype))
