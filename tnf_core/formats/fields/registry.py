"""Selects the reader or the writer of a field by its file name."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tnf_core.errors import ShardError, StorageError, TnfError
from tnf_core.formats.fields.source import FieldSource
from tnf_core.io.failures import Failure, classify_failure
from tnf_core.io.urls import get_protocol, resolve_url

ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")


class FieldFormat(NamedTuple):
    """A file format of fields."""

    extensions: tuple[str, ...]
    """In lowercase and without the dot. The first is the one that `tnf decode` writes."""
    reader: str
    """The import path, within this package, of a callable of `fs`, `path` and `variables`."""
    writer: str | None
    """That of a function of a `FieldSource` and a local path, or None if it is only read."""


FORMATS = {
    "netcdf": FieldFormat(
        ("nc", "nc4", "cdf", "h5", "hdf5", "he5"),
        "netcdf:open_netcdf",
        "netcdf_writers:write_netcdf",
    ),
    "zarr": FieldFormat(("zarr",), "netcdf:open_zarr", "netcdf_writers:write_zarr"),
    "geotiff": FieldFormat(("tif", "tiff"), "geotiff:GeoTiffSource", "geotiff:write_geotiff"),
    "nifti": FieldFormat(("nii.gz", "nii"), "nifti:open_nifti", "nifti:write_nifti"),
    "dicom": FieldFormat(("dcm", "dicom", "ima"), "dicom:open_dicom", None),
    "video": FieldFormat(
        ("mp4", "m4v", "mov", "mkv", "webm", "avi"), "video:open_video", "video:write_video"
    ),
    "npy": FieldFormat(("npy",), "arrays:open_npy", "arrays:write_npy"),
}


def split_extension(filename: str) -> tuple[str, str | None]:
    """Return `filename` without a field format's extension, and that format's name or None."""
    for format_name, field_format in FORMATS.items():
        for extension in field_format.extensions:
            if filename.lower().endswith(f".{extension}"):
                return filename[: -len(extension) - 1], format_name
    return filename, None


@contextmanager
def convert_source_errors(url: str) -> Iterator[None]:
    """Add `url` to the block's `TnfError`, and re-raise a library's error as `ShardError`.

    A transient error of object storage becomes `StorageError` instead.
    """
    try:
        yield
    except ShardError, StorageError, MemoryError:
        raise
    except TnfError as error:
        raise TnfError(f"{url}: {error}") from error
    except Exception as error:
        if get_protocol(url) != "file" and classify_failure(error) is Failure.TRANSIENT:
            raise StorageError(f"storage failed at {url}: {error}") from error
        raise ShardError(f"cannot read {url}: {type(error).__name__}: {error}") from error


def open_source(url: str, variables: Sequence[str] = ()) -> FieldSource:
    """Open the file, Zarr or directory of DICOM files at `url`, without reading its values.

    `variables` select the group or the series, in a source that has several.
    Call it within `convert_source_errors`.
    """
    fs, path = resolve_url(url)
    format_name = split_extension(path)[1]
    if format_name != "zarr" and fs.isdir(path):
        is_zarr = any(fs.exists(f"{path}/{name}") for name in ZARR_METADATA_FILES)
        format_name = "zarr" if is_zarr else "dicom"
    reader = FORMATS[format_name or "dicom"].reader
    return pkgutil.resolve_name(f"{__package__}.{reader}")(fs, path, variables)


def get_output_extension(format_name: str) -> str:
    """Return the extension with which a source of the format `format_name` is restored."""
    return FORMATS["nifti" if format_name == "dicom" else format_name].extensions[0]


def get_writer(filename: str) -> Callable[[FieldSource, str], None]:
    """Return the writer for the extension of `filename`. Raises `TnfError` if it has none."""
    format_name = split_extension(filename)[1]
    # WebM does not allow H.264.
    if not (format_name and FORMATS[format_name].writer) or filename.lower().endswith(".webm"):
        extensions = (f".{item.extensions[0]}" for item in FORMATS.values() if item.writer)
        raise TnfError(f"cannot write {filename}; expected one of {', '.join(extensions)}")
    return pkgutil.resolve_name(f"{__package__}.{FORMATS[format_name].writer}")
