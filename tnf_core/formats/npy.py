"""Reading and writing of NumPy's .npy and .npz files, with pickle disabled."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO

import numpy as np

from tnf_core.errors import SampleError

MAX_ARCHIVE_BYTES = 1 << 30
"""The limit on the uncompressed size of an .npz."""


@contextmanager
def _convert_parse_errors() -> Iterator[None]:
    """Re-raise the errors of an invalid NumPy file as `SampleError`."""
    try:
        yield
    # MemoryError: a header can declare an array that is larger than the available memory.
    except (
        ValueError,
        OverflowError,
        EOFError,
        MemoryError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise SampleError(f"not a NumPy file of numbers: {error}") from error


def _validate_layout(dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if dtype.kind not in "buif" or min(shape, default=1) <= 0:
        raise SampleError(
            f"expected a nonempty array of real numbers, got dtype {dtype} and shape {shape}"
        )


def _validate_numeric(array: np.ndarray) -> np.ndarray:
    """Return `array` in native byte order. Raise `SampleError` if it is empty or not real."""
    _validate_layout(array.dtype, array.shape)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an .npy `file` up to its values. Return its shape, `fortran_order` and dtype.

    Raises `SampleError` if the header is corrupt, or the array is empty or not real.
    """
    npy = np.lib.format
    with _convert_parse_errors():
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it contains pickled objects")
    _validate_layout(dtype, shape)
    return shape, is_fortran_order, dtype


def read_array(content: bytes) -> np.ndarray:
    """Parse the .npy file `content`. Raise `SampleError` if it is corrupt, empty or not real."""
    shape, is_fortran_order, dtype = read_array_header(file := io.BytesIO(content))
    with _convert_parse_errors():
        values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
        values = values.reshape(shape, order="F" if is_fortran_order else "C")
    return values.astype(dtype.newbyteorder("="))


def read_arrays(content: bytes, *name_groups: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Parse the .npz file `content`, and return the first of `name_groups` that it has in full.

    The result maps each name in that group to its array, in the group's order.

    Raises:
        SampleError: If the file is corrupt, exceeds `MAX_ARCHIVE_BYTES` or has no complete group,
            or if one of the group's arrays is empty or not real.
    """
    with (
        _convert_parse_errors(),
        np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive,
    ):
        assert archive.zip
        byte_count = sum(member.file_size for member in archive.zip.infolist())
        if byte_count > MAX_ARCHIVE_BYTES:
            raise SampleError(
                f"the .npz is {byte_count:,} bytes uncompressed, over the limit of "
                f"{MAX_ARCHIVE_BYTES >> 30} GiB; downsample or split the sample"
            )
        for names in name_groups:
            if set(names) <= set(archive):
                return {name: _validate_numeric(np.asarray(archive[name])) for name in names}
        expected = ", or ".join(" and ".join(names) for names in name_groups)
        raise SampleError(f"the .npz has {', '.join(archive) or 'no arrays'}; expected {expected}")


def write_array(array: np.ndarray) -> bytes:
    """Encode `array` as an .npy file."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def write_arrays(**arrays: np.ndarray) -> bytes:
    """Encode `arrays` as a compressed .npz file, each under its keyword."""
    np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
    return file.getvalue()


def to_channels_first(
    array: np.ndarray, spatial_ndim: int, channel_counts: range | tuple[int, ...]
) -> np.ndarray:
    """Return `array` with shape (C, *size).

    Args:
        array: Has shape `size`, (C, *size) or (*size, C).
        spatial_ndim: The number of axes in `size`.
        channel_counts: The valid values of C, which identify the channel axis.

    Raises:
        SampleError: If the shape matches neither layout, or is ambiguous.
    """
    if array.ndim == spatial_ndim:
        return array[None]
    is_first, is_last = (
        array.ndim == spatial_ndim + 1 and array.shape[axis] in channel_counts for axis in (0, -1)
    )
    if is_first and is_last and 1 in (array.shape[0], array.shape[-1]):
        is_first, is_last = array.shape[0] == 1, array.shape[0] != 1
    if is_first == is_last:
        reason = (
            "may have its channels first or last"
            if is_first
            else f"is not a {spatial_ndim}D signal with a channel count in {list(channel_counts)}"
        )
        raise SampleError(
            f"an array of shape {array.shape} {reason}; check --preset and signal.channels"
        )
    return array if is_first else np.moveaxis(array, -1, 0)
