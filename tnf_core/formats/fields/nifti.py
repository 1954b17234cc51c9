"""Reads and writes NIfTI through nibabel."""

import gzip
from collections.abc import Sequence
from typing import Any

import numpy as np

from tnf_core.errors import TnfError
from tnf_core.formats.fields.blocks import extract_variable, read_to_memory_map
from tnf_core.formats.fields.description import Description, Variable
from tnf_core.formats.fields.source import FieldSource, Region, get_float_dtype, import_extra

VARIABLE_NAME = "intensity"

_DIMS = ("x", "y", "z", "time", "component", "dim_5", "dim_6")
_MAX_NIFTI_1_LENGTH = 32767


class NiftiSource(FieldSource):
    """A NIfTI-1 or NIfTI-2 file at `path` of the fsspec file system `fs`."""

    def __init__(self, fs: Any, path: str) -> None:
        nibabel = import_extra("nibabel", "nifti")
        file = fs.open(path, "rb")
        file = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
        is_version_2 = nibabel.Nifti2Header.may_contain_header(file.read(540))
        file.seek(0)
        image = (nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image).from_stream(file)
        header, self._array = image.header, image.dataobj
        if (dtype := header.get_data_dtype()).kind not in "uif":
            raise TnfError(f"its voxels have the type {dtype}; expected real numbers")
        sizes = dict(zip(_DIMS, image.shape, strict=False))
        self.description = Description(
            format="nifti",
            sizes=sizes,
            variables={VARIABLE_NAME: Variable(dims=(*sizes,), dtype=get_float_dtype(dtype).name)},
            geometry={
                "affine": image.affine.ravel().tolist(),
                "sform_code": int(header["sform_code"]),
                "qform_code": int(header["qform_code"]),
                "zooms": list(map(float, header.get_zooms())),
                "xyzt_units": int(header["xyzt_units"]),
            },
        )
        if header["qform_code"]:
            self.description.geometry["qform"] = header.get_qform().ravel().tolist()
        self.chunks = {dim: sizes[dim] for dim in _DIMS[:3] if dim in sizes}
        self.axis_count = max(sum(length > 1 for length in image.shape[:3]), 1)

    def read_region(self, name: str, region: Region) -> np.ndarray:
        values = self._array[self.get_slices(name, region)]
        return values.astype(self.description.variables[name].dtype)


def open_nifti(fs: Any, path: str, variables: Sequence[str]) -> FieldSource:
    """Open a NIfTI file."""
    return NiftiSource(fs, path)


def write_nifti(source: FieldSource, path: str) -> None:
    """Write floats, with the axes and the affine of a NIfTI or DICOM source.

    Any other field gets the axes (*grid, step, channel) and the identity as its affine.
    Raises `TnfError` for DICOM slices that are not evenly spaced.
    """
    nibabel, description = import_extra("nibabel", "nifti"), source.description
    geometry = description.geometry
    if description.format == "dicom" and "affine" not in geometry:
        raise TnfError("NIfTI cannot hold the uneven spacing of these slices; decode to .nc")
    values = read_to_memory_map(source)
    if description.format in ("nifti", "dicom"):
        name = next(iter(description.variables))
        values = extract_variable(description, name, values)
        values = values.T if description.format == "dicom" else values
    else:
        values = np.moveaxis(values, (0, 1), (-2, -1))
        values = np.expand_dims(values, tuple(range(len(description.grid_dims), 3)))
        while values.ndim > 3 and values.shape[-1] == 1:
            values = values[..., 0]
    affine = np.reshape(geometry.get("affine", np.eye(4)), (4, 4))
    is_large = max(values.shape) > _MAX_NIFTI_1_LENGTH
    image = (nibabel.Nifti2Image if is_large else nibabel.Nifti1Image)(values, affine)
    if "sform_code" in geometry:
        image.set_sform(affine, geometry["sform_code"])
        qform = np.reshape(geometry.get("qform", affine), (4, 4))
        image.header.set_qform(qform, geometry["qform_code"])
        image.header["xyzt_units"] = geometry["xyzt_units"]
    if "zooms" in geometry:
        image.header.set_zooms(geometry["zooms"])
    image.to_filename(path)
