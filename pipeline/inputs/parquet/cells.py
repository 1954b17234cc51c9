"""Converts one cell of a signal column to the content of a file."""

import io
import os
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.inputs.csv.label_rows import is_signal_filename
from pipeline.inputs.sample_refs import MAX_SIGNAL_BYTES
from tnf_core.errors import SampleError
from tnf_core.formats.contents import detect_array_extension
from tnf_core.formats.npy import write_array


def read_signal_cell(
    cell: pa.Scalar, column: str, local_directory: str | None
) -> tuple[bytes, str]:
    """Return the content and the lowercase extension of the signal in `cell`.

    Args:
        cell: A binary value, an array, or a struct of Hugging Face's `Image` or `Audio`.
        column: The name of its column.
        local_directory: The Parquet file's directory if it is local, for a cell with only a path.

    Raises:
        SampleError: If the cell is null or invalid, or exceeds the size limit.
    """
    if not cell.is_valid:
        raise SampleError(f"the {column} column is null")
    path = ""
    if not isinstance(cell, pa.StructScalar):
        is_array = isinstance(cell, pa.ListScalar | pa.ExtensionScalar)
        content = write_array(_convert_array(cell)) if is_array else cell.as_py()
    elif "bytes" in cell.type.names:
        path, content = cell["path"].as_py() or "", cell["bytes"].as_py()
        if content is None:
            content = _read_referenced_file(path, column, local_directory)
    else:
        content = _encode_waveform(cell)
    _validate_size(len(content), column)
    path_extension = os.path.splitext(path)[1][1:].lower()
    return content, detect_array_extension(content) or path_extension or column.lower()


def _validate_size(size: int, column: str) -> None:
    if size > MAX_SIGNAL_BYTES:
        raise SampleError(
            f"the {column} column has {size} bytes, over the limit of {MAX_SIGNAL_BYTES >> 20} MiB"
        )


def _read_referenced_file(path: str, column: str, local_directory: str | None) -> bytes:
    """Read the file of a cell that `Dataset.to_parquet` wrote without embedding its bytes."""
    full_path = os.path.join(local_directory or "", path)
    if not (local_directory and is_signal_filename(path) and os.path.isfile(full_path)):
        raise SampleError(
            f"the {column} column has no bytes, and its path {path!r} is not a local signal file "
            "of a local Parquet file; write the Parquet file with the bytes embedded"
        )
    _validate_size(os.path.getsize(full_path), column)
    try:
        with open(full_path, "rb") as file:
            return file.read()
    except OSError as error:
        raise SampleError(f"cannot read the file of the {column} column: {error}") from error


def _convert_array(cell: Any) -> np.ndarray:
    """Return a tensor or nested lists as an array, with NaN for each null element."""
    import pyarrow.compute

    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    if not cell.is_valid:
        raise SampleError("the array is null")
    values = (cell.value if isinstance(cell, pa.ExtensionScalar) else cell).values
    shape = [len(values)]
    while hasattr(values.type, "value_field"):
        lengths = pyarrow.compute.list_value_length(values).unique().to_pylist()
        if len(lengths) != 1 or None in lengths:
            raise SampleError(f"the array has rows of lengths {lengths[:4]}, expected one length")
        shape += lengths
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _encode_waveform(cell: pa.StructScalar) -> bytes:
    """Return an `{array, sampling_rate}` struct as a WAV file, without loss."""
    import soundfile

    waveform, buffer = _convert_array(cell["array"]), io.BytesIO()
    subtype = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT"}.get(waveform.dtype.name)
    samples = waveform if subtype else waveform.astype(np.float64)
    # Hugging Face stores channels first.
    soundfile.write(
        buffer, samples.T, cell["sampling_rate"].as_py(), subtype or "DOUBLE", format="WAV"
    )
    return buffer.getvalue()
