"""Finds the signal, key, caption and label columns in the schema of a Parquet file."""

import json
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from pipeline.inputs.sample_refs import SIDECAR_FIELDS
from pipeline.inputs.table_columns import (
    LABEL_COLUMN_PATTERN,
    SPLIT_COLUMNS,
    select_caption_column,
    select_label_column,
    select_single_column,
)
from tnf_core.config import Config
from tnf_core.errors import TnfError

_KEY_COLUMNS = ("__key__", "key", "file_name", "filename", "id", "image_id")
# An extension that a signal type must have to read each of Hugging Face's media features.
_FEATURE_EXTENSIONS = {"Image": "png", "Audio": "wav", "Video": "mp4", "Pdf": "pdf", "Nifti": "nii"}


class ColumnSelection(NamedTuple):
    """The columns of a Parquet file that a command uses."""

    signal: str
    key_paths: list[str]
    """The columns, or fields such as `image.path`, that may name a row, by precedence."""
    caption: str | None
    label: str | None
    sidecars: list[str]
    """All columns that are read in addition to `signal`."""


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values of `data_type`, without dictionary or extension wrappers."""
    if types.is_dictionary(data_type):
        return data_type.value_type
    return data_type.storage_type if isinstance(data_type, pa.BaseExtensionType) else data_type


def _get_leaf_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the innermost elements of a list type, or else `data_type`."""
    data_type = get_storage_type(data_type)
    return _get_leaf_type(data_type.value_type) if hasattr(data_type, "value_field") else data_type


def _is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(data_type: pa.DataType) -> bool:
    return get_storage_type(data_type) in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_binary_sidecar(field: pa.Field) -> bool:
    """Return whether `field` holds text as bytes, as WebDataset's `txt`, `cls` and `json` do."""
    return field.name in SIDECAR_FIELDS and _is_binary(field.type)


def _is_identifier(data_type: pa.DataType) -> bool:
    return _is_text(data_type := get_storage_type(data_type)) or types.is_integer(data_type)


def _is_array(data_type: pa.DataType) -> bool:
    leaf_type = _get_leaf_type(data_type)
    is_numeric = types.is_integer(leaf_type) or types.is_floating(leaf_type)
    return is_numeric and leaf_type != get_storage_type(data_type)


def get_struct_fields(data_type: pa.DataType) -> dict[str, pa.DataType]:
    """Return the type of each field of a struct type. Other types have no fields."""
    return {field.name: field.type for field in data_type} if types.is_struct(data_type) else {}


def is_file_column(data_type: pa.DataType) -> bool:
    """Return whether `data_type` holds files: as binary values, or as Hugging Face's structs."""
    fields = get_struct_fields(data_type)
    return _is_binary(data_type) or any(
        fields.keys() >= names for names in ({"bytes", "path"}, {"array", "sampling_rate"})
    )


def read_features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the Hugging Face feature of each column that has one."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if "_type" in feature}
    except AttributeError, LookupError, TypeError, ValueError:
        return {}


def read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column, in order of their IDs."""
    return {
        name: list(map(str, feature["names"]))
        for name, feature in read_features(schema).items()
        if feature["_type"] == "ClassLabel" and feature.get("names") and name in schema.names
    }


def select_columns(schema: pa.Schema, config: Config, url: str) -> ColumnSelection:
    """Return the columns that `config` selects in the Parquet file at `url`.

    Raises `TnfError` if it has no signal column, or if a column is ambiguous.
    """
    signal, settings = _select_signal_column(schema, config, url), config.input
    for name in settings.keep_columns:
        if name.partition(".")[0] == signal:
            raise TnfError(
                f"--keep-columns names {name!r}, but {signal!r} is the signal column of {url}, "
                "which the index does not store; omit it"
            )
    column_types = {
        field.name: pa.string() if _is_binary_sidecar(field) else field.type
        for field in schema
        if field.name != signal
    }
    text_columns = [name for name in column_types if _is_text(_get_leaf_type(column_types[name]))]
    label_columns = [
        name
        for name in filter(LABEL_COLUMN_PATTERN.fullmatch, column_types)
        if _is_identifier(column_types[name])
        or (name.lower() == "label" and not is_file_column(column_types[name]))
    ]
    caption = select_caption_column(text_columns, settings, url)
    label = select_label_column(list(read_class_names(schema)) or label_columns, settings, url)
    requested = [caption, label, *SPLIT_COLUMNS, "json", *settings.keep_columns]
    # A dotted name may select a field of a struct column.
    names = {*requested, *(name.partition(".")[0] for name in filter(None, requested))}
    keys = [name for name in _KEY_COLUMNS if _is_identifier(column_types.get(name, pa.null()))]
    if _is_text(get_struct_fields(schema.field(signal).type).get("path", pa.null())):
        keys.insert(sum(name.strip("_") == "key" for name in keys), f"{signal}.path")
    sidecars = [name for name in column_types if name in names]
    return ColumnSelection(signal, keys, caption, label, sidecars)


def _select_signal_column(schema: pa.Schema, config: Config, url: str) -> str:
    if len(set(schema.names)) < len(schema.names):
        raise TnfError(f"{url} has two columns of the same name; rename one")
    file_columns = [
        field.name
        for field in schema
        if is_file_column(field.type) and not _is_binary_sidecar(field)
    ]
    array_columns = [field.name for field in schema if _is_array(field.type)]
    if requested := config.input.field:
        candidates = [name for name in file_columns + array_columns if name.lower() == requested]
        expected = f"binary or array column {requested!r}"
    else:
        extensions, features = config.signal.list_extensions(), read_features(schema)
        feature_types = {name: features.get(name, {}).get("_type", "") for name in file_columns}
        media_columns = [
            name for name in file_columns if feature_types[name] in _FEATURE_EXTENSIONS
        ]
        candidates = (
            [
                name
                for name in media_columns
                if _FEATURE_EXTENSIONS[feature_types[name]] in extensions
            ]
            or [name for name in file_columns if name not in media_columns]
            or ([] if media_columns else array_columns)
        )
        expected = f"{config.signal.kind} column"
    if signal := select_single_column(candidates, url, "signal", "input.field="):
        return signal
    raise TnfError(
        f"{url} has no {expected} among: {', '.join(schema.names[:24])}. The file must contain the "
        "signals themselves, not their URLs; check --preset and input.field"
    )
