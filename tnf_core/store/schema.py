"""The columns of a store's index. docs/store.md describes each."""

import base64
from collections.abc import Sequence

import pyarrow as pa

from tnf_core.formats.fields.dataset import get_output_name
from tnf_core.kinds import Field

FORMAT_1_COLUMNS = {
    "shard": pa.string(),
    "key": pa.string(),
    "label": pa.int64(),
    "psnr": pa.float32(),
    "caption": pa.string(),
    "json": pa.string(),
    "flipped": pa.bool_(),
    "frame": pa.string(),
    "source_hash": pa.uint64(),
    "crc32c": pa.uint32(),
}
_SOURCE_COLUMNS = {"signal_hash": pa.uint64(), "split": pa.string()}
GEOMETRY_COLUMNS = {"source_size": pa.list_(pa.int32()), "crop_box": pa.list_(pa.int32())}
"""The columns whose values a signal type provides in its `Reading.frame`."""
_VARIABLE_LENGTH_COLUMNS = {
    "shape": pa.list_(pa.int32()),
    "token_offset": pa.int64(),
    "token_count": pa.int64(),
}
FIELD_COLUMNS = {
    "time": pa.string(),
    "step": pa.int64(),
    "position": pa.list_(pa.int64()),
    "mask": pa.binary(),
    "coordinates": pa.string(),
    "description": pa.string(),
}
"""The columns that locate a row of a field in its source, and hold that source's metadata."""
_SCALE_COLUMNS = {"scale": pa.list_(pa.float32())}
_COLUMN_TYPES = (
    FORMAT_1_COLUMNS
    | _SOURCE_COLUMNS
    | GEOMETRY_COLUMNS
    | _VARIABLE_LENGTH_COLUMNS
    | _SCALE_COLUMNS
)


def list_builtin_columns(is_variable_length: bool, has_scales: bool) -> list[str]:
    """Return the names of a new store's index columns, except those of `--keep-columns`."""
    return [
        *FORMAT_1_COLUMNS,
        *_SOURCE_COLUMNS,
        *GEOMETRY_COLUMNS,
        *(_VARIABLE_LENGTH_COLUMNS if is_variable_length else ()),
        *(_SCALE_COLUMNS if has_scales else ()),
    ]


def get_error_columns(variable: str) -> tuple[str, str]:
    """Return the names of the columns that have the RMSE and the maximum error of `variable`."""
    name = get_output_name(variable)
    return f"{name}_rmse", f"{name}_max_error"


def build_field_schema(signal_type: Field) -> pa.Schema:
    """Return the additional columns of a store of fields."""
    names = (column for name in signal_type.variables for column in get_error_columns(name))
    return pa.schema(FIELD_COLUMNS | dict.fromkeys(names, pa.float32()))


def serialize_schema(schema: pa.Schema) -> str:
    """Return `schema` as Arrow IPC in Base64, or "" if it has no field."""
    return base64.b64encode(schema.remove_metadata().serialize()).decode() if schema else ""


def build_index_schema(builtin_columns: Sequence[str], serialized_schema: str) -> pa.Schema:
    """Return the schema of `builtin_columns`, followed by a result of `serialize_schema`."""
    fields = [pa.field(name, _COLUMN_TYPES[name]) for name in builtin_columns]
    if serialized_schema:
        fields += pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized_schema)))
    return pa.schema(fields)
