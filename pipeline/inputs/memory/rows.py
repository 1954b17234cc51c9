"""Converts one item of a dataset in memory to the cells of a Parquet row."""

import os
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tnf_core.errors import SampleError, TnfError
from tnf_core.formats.contents import to_numpy, write_pillow_image
from tnf_core.formats.npy import write_array

type Row = dict[str, Any]

_SIGNAL_COLUMN = "signal"


def convert_item(item: Any) -> Row:
    """Return the row of a signal, of a (signal, label) tuple, or of a mapping of columns.

    A signal is an array, a tensor, a Pillow image, the bytes of a file or a path. Raises `TnfError`
    for an item of another type.
    """
    if isinstance(item, Mapping):
        values = {str(name): _convert_value(value) for name, value in item.items()}
        # Beside a file, an array is an annotation such as a box, and not the signal.
        has_file = any(map(_is_file, values.values()))
        return {name: _to_cell(value, has_file) for name, value in values.items()}
    is_number_list = isinstance(item, tuple | list) and item and isinstance(item[0], Real)
    item = np.asarray(item) if is_number_list else item
    signal, *targets = item if isinstance(item, tuple | list) and item else [item]
    signal = _convert_value(Path(signal) if isinstance(signal, str) else signal)
    if not (_is_file(signal) or isinstance(signal, np.ndarray)):
        raise TnfError(
            f"an item of the input has a signal of type {type(signal).__name__}; expected an "
            "array, a tensor, a Pillow image, bytes or a path, alone or first in a tuple, or a dict"
        )
    return {_SIGNAL_COLUMN: _to_cell(signal), **(_convert_target(targets[0]) if targets else {})}


def _convert_target(target: Any) -> Row:
    """Return the column for the second element of a tuple, as torchvision's datasets use it."""
    target = _convert_value(target)
    if isinstance(target, Integral | str):
        return {"label": target if isinstance(target, str) else int(target)}
    if isinstance(target, list | tuple) and all(isinstance(text, str) for text in target):
        return {"caption": list(target)}
    return {"target": target} if isinstance(target, Real) else {}


def _convert_value(value: Any) -> Any:
    """Return `value` with a tensor as an array, a scalar as Python's, and an image as a file."""
    if hasattr(value, "__array__") and not isinstance(value, Image.Image):
        value = to_numpy(value)
        return value if value.ndim and value.dtype.kind in "biuf" else value.tolist()
    try:
        if isinstance(value, Image.Image):
            return {"bytes": write_pillow_image(value)[0], "path": ""}
        if isinstance(value, os.PathLike):
            return {"bytes": Path(value).read_bytes(), "path": os.fspath(value)}
    except SampleError, OSError:
        # The sample is then recorded as a failure, like any unreadable file.
        return {"bytes": b"", "path": os.fspath(value) if isinstance(value, os.PathLike) else ""}
    return value


def _is_file(value: Any) -> bool:
    is_struct = isinstance(value, dict) and ("bytes" in value or "sampling_rate" in value)
    return is_struct or isinstance(value, bytes)


def _to_cell(value: Any, is_annotation: bool = False) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if is_annotation else write_array(value)
