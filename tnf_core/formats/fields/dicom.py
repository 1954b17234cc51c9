"""Reads a directory of DICOM slices through pydicom.

The description has only the geometry and the modality. No other header value is copied, because
any of them may identify the patient.
"""

import posixpath
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from more_itertools import map_reduce

from tnf_core.errors import TnfError
from tnf_core.formats.fields.description import Description, Variable
from tnf_core.formats.fields.nifti import VARIABLE_NAME
from tnf_core.formats.fields.registry import split_extension
from tnf_core.formats.fields.source import FieldSource, Region, import_extra

_CONVERSION_HINT = "convert the series to NIfTI, for example with dcm2niix"
# The largest distance of a slice from its position in an evenly spaced series, in slices.
_MAX_SPACING_ERROR = 0.05
_LPS_TO_RAS = np.diag([-1, -1, 1, 1])
_SCANNER_SPACE_CODE, _MILLIMETER_CODE = 1, 2

type _Slice = tuple[str, Any]
"""A file's path and its header."""


class DicomSource(FieldSource):
    """One series of `slices` as the variable `name`, ordered along the slices' normal."""

    axis_count = 3

    def __init__(self, fs: Any, slices: Sequence[_Slice], name: str) -> None:
        self._fs, first = fs, slices[0][1]
        for path, header in slices:
            _validate_slice(posixpath.basename(path), header, first)
        row_direction, column_direction = np.array(first.ImageOrientationPatient, float).reshape(
            2, 3
        )
        normal = np.cross(row_direction, column_direction)
        positions = np.array([header.ImagePositionPatient for _, header in slices], float)
        order = np.argsort(positions @ normal)
        self._paths, positions = [slices[index][0] for index in order], positions[order]
        if (np.diff(positions @ normal) < 1e-4).any():
            raise TnfError(f"several slices have one position, as in a 4D scan; {_CONVERSION_HINT}")
        row_spacing, column_spacing = map(float, first.PixelSpacing)
        step = (positions[-1] - positions[0]) / (len(slices) - 1) if len(slices) > 1 else normal
        columns = (row_direction * column_spacing, column_direction * row_spacing, step)
        affine = np.vstack([np.stack([*columns, positions[0]], axis=1), [0, 0, 0, 1]])
        geometry = {
            "affine": (_LPS_TO_RAS @ affine).ravel().tolist(),
            "sform_code": _SCANNER_SPACE_CODE,
            "qform_code": _SCANNER_SPACE_CODE,
            "xyzt_units": _MILLIMETER_CODE,
        }
        offsets = positions - positions[0] - np.outer(np.arange(len(slices)), step)
        is_even = np.abs(offsets).max() <= _MAX_SPACING_ERROR * np.linalg.norm(step)
        coords = {
            "z": positions @ normal,
            "y": positions[0] @ column_direction + row_spacing * np.arange(first.Rows),
            "x": positions[0] @ row_direction + column_spacing * np.arange(first.Columns),
        }
        attrs = {"units": "HU"} if first.get("Modality") == "CT" else {}
        self.description = Description(
            format="dicom",
            sizes={dim: len(values) for dim, values in coords.items()},
            variables={name: Variable(dims=(*coords,), dtype="float32", attrs=attrs)},
            coords={
                dim: Variable.from_values((dim,), values, {"units": "mm"})
                for dim, values in coords.items()
            },
            attrs={"modality": str(first.get("Modality", ""))},
            geometry=geometry if is_even else {},
        )
        self.chunks = {"y": first.Rows, "x": first.Columns}

    def read_region(self, name: str, region: Region) -> np.ndarray:
        z_slice, *slices = self.get_slices(name, region)
        return np.stack([self._read_slice(path)[*slices].copy() for path in self._paths[z_slice]])

    def _read_slice(self, path: str) -> np.ndarray:
        with self._fs.open(path, "rb") as file:
            return read_slice(file)


def read_slice(file: IO[bytes]) -> np.ndarray:
    """Return the pixels of a DICOM `file` after its slope and intercept, with NaN for padding."""
    dataset = import_extra("pydicom", "dicom").dcmread(file)
    pixels = dataset.pixel_array
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    values: np.ndarray = (pixels * float(slope) + float(intercept)).astype(np.float32)
    if (padding := dataset.get("PixelPaddingValue")) is not None:
        values[pixels == padding] = np.nan
    return values


def _validate_slice(filename: str, header: Any, first: Any) -> None:
    if int(header.get("NumberOfFrames") or 1) > 1 or header.get("SamplesPerPixel", 1) != 1:
        raise TnfError(f"{filename} has several frames or colors; {_CONVERSION_HINT}")
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        if not header.get(keyword):
            raise TnfError(f"{filename} has no {keyword}, so it is not a slice of a volume")
    for keyword in ("Rows", "Columns", "ImageOrientationPatient", "PixelSpacing"):
        actual, expected = (np.array(item.get(keyword), float) for item in (header, first))
        if not np.allclose(actual, expected, atol=1e-3):
            raise TnfError(f"{filename} differs from its series in {keyword}; move it elsewhere")


def _iter_slices(fs: Any, directory: str) -> Iterator[_Slice]:
    pydicom = import_extra("pydicom", "dicom")
    for entry in sorted(fs.ls(directory, detail=True), key=lambda entry: entry["name"]):
        path = entry["name"]
        if entry["type"] == "directory" or posixpath.basename(path).startswith("."):
            continue
        has_dicom_extension = split_extension(path)[1] == "dicom"
        try:
            with fs.open(path, "rb", block_size=1 << 16) as file:
                header = pydicom.dcmread(file, stop_before_pixels=True)
        except pydicom.errors.InvalidDicomError as error:
            if has_dicom_extension:
                raise ValueError(f"{posixpath.basename(path)} is not a DICOM file") from error
            continue
        # Reports and DICOMDIR have no pixels.
        if "Rows" in header:
            yield path, header


def open_dicom(fs: Any, path: str, variables: Sequence[str]) -> FieldSource:
    """Open the series in the directory `path`. A variable `series_N` selects one of several."""
    series = list(
        map_reduce(_iter_slices(fs, path), lambda x: x[1].get("SeriesInstanceUID")).values()
    )
    if not series:
        raise ValueError("it has no DICOM image")
    if len(series) == 1 and not (variables and variables[0].startswith("series_")):
        return DicomSource(fs, series[0], VARIABLE_NAME)
    names = [f"series_{slices[0][1].get('SeriesNumber')}" for slices in series]
    if len(variables) != 1 or names.count(variables[0]) != 1:
        choices = ", ".join(f"{x} ({len(y)} files)" for x, y in zip(names, series, strict=True))
        raise TnfError(
            f"it has {len(series)} DICOM series: {choices}; select one with --variables, or move "
            "each to its own directory"
        )
    return DicomSource(fs, series[names.index(variables[0])], variables[0])
