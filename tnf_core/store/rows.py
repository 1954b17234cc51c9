"""The rows that a store gives to a DataLoader, and how its default collate function joins them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from tnf_core.store.manifest import Manifest
from tnf_core.store.row_fetcher import StoredRows
from tnf_core.store.schema import GEOMETRY_COLUMNS
from tnf_core.token_codec import TokenCodec

type Row = dict[str, Any]
"""`tokens`, `label` and `key`; `shape` in a variable-length store; and any requested columns."""

_DEFAULT_NAMES = ["label", "key"]
_HUGE_PAGE_BYTES = 2 << 20
_COLLATED_TYPES = (Tensor, np.ndarray, np.number, int, float)


class ColumnRow(dict[str, Any]):
    """A `Row` with further columns, which `collate_rows` joins."""


def collate_rows(rows: Sequence[Row], *, collate_fn_map: Any = None) -> Row:
    """Join `rows` into a batch, in which numbers, tensors and tuples become tensors.

    The values of any other column, such as strings or lists, are returned as a list.

    Raises:
        ValueError: The rows have different shapes.
    """
    batch: Row = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if name == "tokens" and isinstance(values[0], Tensor):
            _validate_same_shape(values)
        if all(isinstance(value, _COLLATED_TYPES) for value in values):
            batch[name] = collate(values, collate_fn_map=collate_fn_map)
        elif all(isinstance(value, tuple) for value in values):
            batch[name] = torch.tensor(values)
        else:
            batch[name] = values
    return batch


def _validate_same_shape(tokens: Sequence[Tensor]) -> None:
    if len(shapes := {tuple(row.shape) for row in tokens}) > 1:
        raise ValueError(
            f"cannot batch rows whose tokens have the shapes {sorted(shapes)[:4]}; use a "
            "TokenStream with the DataLoader's batch_size, or pass a TokenBatchSampler as its "
            "batch_sampler"
        )


default_collate_fn_map[ColumnRow] = collate_rows


def _make_converter(field: pa.Field) -> Callable[[Any], Any] | None:
    """Return the function that makes a value of `field` collatable, or None if it already is."""
    value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if field.name in _DEFAULT_NAMES:
        return None
    if field.name == "scale":
        return torch.tensor
    if field.name == "shape" or field.name in GEOMETRY_COLUMNS:
        return lambda value: None if value is None else tuple(value)
    if pa.types.is_uint64(value_type):
        # A Python int of 2**63 or more does not fit the int64 tensor that it would become.
        return lambda value: np.array(value or 0, np.uint64)
    null_value: Any
    if pa.types.is_integer(value_type):
        null_value = -1
    elif pa.types.is_floating(value_type):
        null_value = math.nan
    elif pa.types.is_boolean(value_type):
        null_value = False
    elif value_type in (pa.string(), pa.large_string(), pa.string_view()):
        null_value = ""
    else:
        return None
    return lambda value: null_value if value is None else value


class RowBuilder:
    """Converts `StoredRows` to tensors of `dtype`, or of the stored type if it is None.

    Attributes:
        names: The index columns that `build_rows` needs.

    Raises:
        ValueError: The index lacks one of `columns`, or `dtype` is not a floating-point type.
    """

    def __init__(
        self, manifest: Manifest, columns: Sequence[str], dtype: torch.dtype | None
    ) -> None:
        schema = manifest.index_schema
        if unknown_names := [name for name in columns if name not in schema.names]:
            raise ValueError(
                f"columns has {unknown_names[0]!r}, but the store's index has only {schema.names}"
            )
        if "tokens" in columns:
            raise ValueError(
                "columns has 'tokens', which would replace each row's tokens; read that column "
                "from store.index"
            )
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise ValueError(
                "dtype must be a floating-point torch.dtype, or None to keep the stored type, "
                f"not {dtype!r}"
            )
        self._dtype, self._codec = dtype, TokenCodec(manifest.layout.dtype)
        names = [*_DEFAULT_NAMES, *(["shape"] if manifest.layout.is_variable_length else [])]
        names += ["scale"] if self._codec.has_scales and dtype is None else []
        self.names = list(dict.fromkeys([*names, *columns]))
        self._converters = [_make_converter(schema.field(name)) for name in self.names]
        self._row_type = dict if self.names == _DEFAULT_NAMES else ColumnRow

    def build_tokens(self, stored: StoredRows) -> Tensor:
        """Return the (B, N, d) tokens of `stored`, whose rows have one length, in a new buffer."""
        return self._convert_values(stored.values, stored.columns.get("scale"))

    def _convert_values(self, values: Any, scales: Any) -> Tensor:
        """Return (..., N, d) `values` in a new buffer. The arguments are arrays or lists."""
        if self._dtype is None:
            return torch.from_numpy(np.array(values, order="C"))
        tensor = torch.from_numpy(array := np.asarray(values))
        if self._codec.has_scales:
            return self._codec.decode(tensor, torch.from_numpy(np.array(scales))).to(self._dtype)
        if array.nbytes < _HUGE_PAGE_BYTES:
            return tensor.to(self._dtype, copy=True)
        # NumPy, unlike torch, asks for huge pages, which take far fewer page faults.
        buffer = torch.from_numpy(np.empty(array.size * self._dtype.itemsize, np.uint8))
        return buffer.view(self._dtype).view(array.shape).copy_(tensor)

    def build_row(self, values: np.ndarray, fields: list[Any]) -> Row:
        """Return the `Row` of (N, d) floating-point `values` and the `fields` of `names`."""
        tokens = torch.from_numpy(values)
        row = self._row_type(tokens=tokens.to(self._dtype) if self._dtype else tokens)
        for name, convert, value in zip(self.names, self._converters, fields, strict=True):
            row[name] = convert(value) if convert else value
        return row

    def build_rows(self, stored: StoredRows) -> list[Row]:
        """Return a `Row` for each of `stored`. Rows of one length are views of one buffer."""
        values = stored.values
        tokens: Iterable[Tensor]
        if len(values) > 1 and (isinstance(values, np.ndarray) or len({*map(len, values)}) == 1):
            tokens = self.build_tokens(stored).unbind()
        else:
            scales = stored.columns.get("scale") or [None] * len(values)
            tokens = [self._convert_values(values[i], scale) for i, scale in enumerate(scales)]
        rows: list[Row] = [self._row_type(tokens=row_tokens) for row_tokens in tokens]
        for name, convert in zip(self.names, self._converters, strict=True):
            column = stored.columns[name]
            for row, value in zip(rows, map(convert, column) if convert else column, strict=True):
                row[name] = value
        return rows
