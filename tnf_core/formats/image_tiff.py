"""Validation of a TIFF's pages and bands, and decoding of the TIFFs that Pillow misreads."""

import io
import logging
from functools import partial

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from tnf_core.errors import SampleError
from tnf_core.formats.image import MAX_PIXEL_COUNT
from tnf_core.formats.image_array import ImageArray, apply_orientation, validate_alpha_band

_MAX_DECODED_BYTES = 1 << 30
_MIN_THUMBNAIL_CORRELATION = 0.95
_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)

# Otherwise its warnings about metadata, which name no file, go to stderr.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(content: bytes, reads_16_bit_color: bool) -> ImageArray | None:
    """Decode the TIFF file `content`, or return None if it is valid and left to Pillow.

    16-bit RGB is left to Pillow, which keeps 8 bits, unless `reads_16_bit_color` is true.

    Raises:
        SampleError: If it has several pages, has bands other than color and alpha, or is too large.
        Exception: tifffile and its codecs raise many types on a corrupt file.
    """
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = _select_page(file)
        is_first_page = page.offset == file.pages.first.offset
        color_count = _count_color_bands(page)
        has_alpha = _validate_extra_bands(page, color_count, file.is_geotiff or file.is_shaped)
        if is_first_page and _is_read_by_pillow(page, reads_16_bit_color):
            return None
        if not is_first_page and page.photometric not in (*_GRAY_PHOTOMETRICS, PHOTOMETRIC.RGB):
            raise SampleError(
                "the TIFF's first page is a thumbnail; save the full image as one page"
            )
        pixels = _decode_bands(page)[: color_count + has_alpha]
        # tifffile also reports MINISWHITE if the tag is absent.
        is_white_zero = page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE
        is_unchanged = (
            page.samplesperpixel == 1
            and not is_white_zero
            and page.bitspersample in (16, 32)
            and pixels.dtype != np.float16
        )
        correction = None if is_unchanged else "this TIFF's bit depth and bands are now applied"
        return ImageArray(
            apply_orientation(pixels, page.tags.valueof("Orientation")),
            _get_max_value(page),
            page.iccprofile,
            is_white_zero,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            correction=correction if is_first_page else "this TIFF's thumbnail is now skipped",
        )


def _select_page(file: tifffile.TiffFile) -> TiffPage:
    """Return the one image of `file` that is not a thumbnail or a mask, or raise `SampleError`."""
    pages = [page.aspage() for page in file.pages]
    file.filehandle.seek(file.pages.next_page_offset or 0)
    offset_bytes = file.filehandle.read(file.tiff.offsetsize)
    next_offset = int.from_bytes(offset_bytes, "little" if file.byteorder == "<" else "big")
    if next_offset + file.tiff.tagnosize > file.filehandle.size:
        raise SampleError(
            f"the TIFF is truncated: page {len(pages) + 1} starts at byte {next_offset}, but the "
            f"file has {file.filehandle.size} bytes; restore it from a complete copy"
        )
    if pages[0].is_reduced:
        # In TIFF/EP, the full image is a child of its thumbnail.
        pages += (page.aspage() for page in pages[0].pages or ())
    images = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    largest = max(images, key=lambda page: page.imagewidth)
    page_count = largest.imagedepth + sum(
        page is not largest and not _is_downscaled_copy(page, largest) for page in images
    )
    if (
        page_count == 1
        and largest is pages[0]
        and (file.is_imagej or file.is_shaped or file.is_stk)
    ):
        # These formats may store a stack behind the header of its first image.
        page_count = file.series[0].size // max(largest.size, 1)
    if page_count > 1:
        raise SampleError(
            f"the TIFF has {page_count} pages, expected 1; save each page as a separate file"
        )
    return largest


def _is_downscaled_copy(page: TiffPage, full_page: TiffPage) -> bool:
    """Return whether `page` shows `full_page` at half its size or less, whatever its tags say."""
    scale = page.imagewidth / full_page.imagewidth
    if scale > 0.51 or abs(page.imagelength - scale * full_page.imagelength) > 2:
        return False
    previews = []
    for bands in map(_decode_bands, (page, full_page)):
        step = max(max(bands.shape[1:]) // 1024, 1)
        gray = Image.fromarray(bands[:3, ::step, ::step].mean(0, np.float32))
        preview = np.asarray(gray.resize((16, 16), Image.Resampling.BICUBIC), float)
        previews.append(preview - preview.mean())
    first, second = previews
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return bool((first * second).sum() > _MIN_THUMBNAIL_CORRELATION * norm_product)


def _count_color_bands(page: TiffPage) -> int:
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return 4
    if page.photometric in (*_GRAY_PHOTOMETRICS, PHOTOMETRIC.PALETTE):
        # GDAL labels RGB as grayscale with two extra bands, unless it has 8 bits.
        return 3 if page.samplesperpixel == 3 and not any(page.extrasamples) else 1
    return min(page.samplesperpixel, 3)


def _validate_extra_bands(page: TiffPage, color_count: int, is_array: bool) -> bool:
    """Return whether `page` has alpha. Raise `SampleError` if its extra bands contain data."""
    if page.samplesperpixel == color_count:
        return False
    if page.samplesperpixel == color_count + 1:
        if page.extrasamples != (EXTRASAMPLE.UNSPECIFIED,):
            # GDAL and tifffile label an array's fourth band as alpha, also if it is infrared.
            if not page.extrasamples or (
                is_array and page.extrasamples[0] != EXTRASAMPLE.ASSOCALPHA
            ):
                validate_alpha_band(_decode_bands(page)[-1], _get_max_value(page))
            return True
        extra_band = _decode_bands(page)[-1]
        if extra_band.min() == extra_band.max():  # padding, as in RGBX
            return False
    raise SampleError(
        f"the TIFF has {page.samplesperpixel} bands, expected grayscale or RGB with optional "
        "alpha; save 1 or 3 bands per file"
    )


def _is_read_by_pillow(page: TiffPage, reads_16_bit_color: bool) -> bool:
    is_unsigned = page.sampleformat == tifffile.SAMPLEFORMAT.UINT
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
    if page.photometric == PHOTOMETRIC.RGB:
        if page.bitspersample == 16 and is_interleaved and not reads_16_bit_color:
            return is_unsigned
        return is_unsigned and page.bitspersample == 8
    if page.photometric in _GRAY_PHOTOMETRICS:
        is_gray_and_alpha = is_interleaved and page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
        is_supported_layout = page.samplesperpixel == 1 or is_gray_and_alpha
        return is_unsigned and page.bitspersample <= 8 and is_supported_layout
    return True


def _decode_bands(page: TiffPage) -> np.ndarray:
    """Return the (C, H, W) values of `page`."""
    if page.imagelength * page.imagewidth > MAX_PIXEL_COUNT or page.nbytes > _MAX_DECODED_BYTES:
        raise SampleError(
            f"the TIFF has {page.imagelength}x{page.imagewidth} pixels in {page.nbytes:,} bytes, "
            f"which exceeds limit of {MAX_PIXEL_COUNT:,} pixels or 1 GiB; downsample or tile it"
        )
    if not page.dtype or page.dtype.kind not in "uif" or not page.size:
        raise SampleError(f"expected a nonempty TIFF of real numbers, got {page.dtype}{page.shape}")
    # tifffile pads incomplete strips and tiles, so the result then depends on the fill value.
    decode = partial(page.asarray, squeeze=False, maxworkers=1)
    rare_value = np.iinfo(page.dtype).max - 2 if page.dtype.kind in "iu" else -12_344
    values = decode(fillvalue=rare_value)
    is_suspect = values == rare_value
    if is_suspect.any() and not decode(fillvalue=0)[is_suspect].all():
        raise SampleError("the TIFF is truncated or corrupt: a strip or tile is incomplete")
    # The axes are (plane, depth, row, column, sample); either the first or the last has length 1.
    values = values[:, 0]
    return values[..., 0] if len(values) > 1 else values[0].transpose(2, 0, 1)


def _get_max_value(page: TiffPage) -> int:
    """Return the value of full intensity. Signed and 32-bit integers hold 16-bit intensities."""
    if page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP:
        return 1
    return (1 << min(page.bitspersample, 16)) - 1
