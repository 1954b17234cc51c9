"""Infers the types of the columns that `input.keep_columns` copies into a store's index."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from more_itertools import unique_everseen

from pipeline.inputs.metadata.table import load_metadata_table
from pipeline.inputs.parquet.columns import get_storage_type, get_struct_fields
from pipeline.inputs.readers.parquet import ParquetReader
from pipeline.inputs.samples import Sample, convert_json_value
from pipeline.inputs.sampling import MAX_SAMPLED_SHARDS, iter_sampled_sidecars, select_evenly_spaced
from pipeline.inputs.shard import Shard, ShardFormat
from pipeline.inputs.table_columns import get_nested_value
from tnf_core.config import Config, InputSettings
from tnf_core.errors import SampleError, ShardError, TnfError
from tnf_core.kinds import Field
from tnf_core.store.schema import build_field_schema

_BUILTIN_COLUMNS = frozenset(
    [
        "shard",
        "key",
        "label",
        "psnr",
        "caption",
        "json",
        "flipped",
        "frame",
        "source_hash",
        "signal_hash",
        "crc32c",
        "split",
        "source_size",
        "crop_box",
        "shape",
        "token_offset",
        "token_count",
        "scale",
        "error",
        "tokens",
    ]
)


def infer_kept_schema(shards: Sequence[Shard], config: Config) -> pa.Schema:
    """Return the columns of `config.input.keep_columns` that are not built-in index columns.

    A field has no columns to keep, and gets those of `build_field_schema` instead.

    Types come from Parquet schemas, from all rows of metadata files, and from a sample of JSON
    files. Integers and floats in one column are floats. JSON objects are text.

    Raises:
        TnfError: If a name is not found, has values of incompatible types, or is the name of a
            built-in column that stores something else.
    """
    if not (names := config.input.keep_columns):
        return (
            build_field_schema(signal)
            if isinstance(signal := config.signal, Field)
            else pa.schema([])
        )
    parquet_shards = [shard for shard in shards if shard.format is ShardFormat.PARQUET]
    schemas = list(_iter_parquet_schemas(parquet_shards))
    other_shards = [shard for shard in shards if shard.format is not ShardFormat.PARQUET]
    files = list(unique_everseen(file for shard in shards for file in shard.metadata_files))
    values: dict[str, list[Any]] = {name: [] for name in names}
    available_names = dict.fromkeys(name for schema in schemas for name in schema.names)
    for file in select_evenly_spaced(files, MAX_SAMPLED_SHARDS):
        for row in load_metadata_table(file).rows_by_path.values():
            available_names |= dict.fromkeys(row)
            for name in names:
                values[name].append(convert_json_value(get_nested_value(row, name)))
    first_failure = ""
    for sample in iter_sampled_sidecars([*parquet_shards[:1], *other_shards], config):
        try:
            _validate_builtin_names(sample, config.input)
            available_names |= dict.fromkeys(sample.list_column_names())
            for name in names if sample.ref.row_group is None else ():
                values[name].append(sample.get_kept_value(name))
        except SampleError as error:
            first_failure = first_failure or f". Cannot read {sample.ref.key!r}: {error}"
    fields = []
    for name in names:
        data_types = [_find_type(schema, name) for schema in schemas]
        data_types.append(_infer_json_type(name, values[name]))
        if name not in available_names and all(map(pa.types.is_null, data_types)):
            actual = ", ".join(list(available_names)[:24]) or "none"
            raise TnfError(
                f"--keep-columns names {name!r}, but the input has no such column or JSON field; "
                f"its columns are: {actual}{first_failure}"
            )
        if name not in _BUILTIN_COLUMNS:
            fields.append(pa.field(name, _merge_types(name, data_types)))
    return pa.schema(fields)


def _iter_parquet_schemas(shards: Sequence[Shard]) -> Iterator[pa.Schema]:
    for shard in select_evenly_spaced(shards, MAX_SAMPLED_SHARDS):
        with suppress(ShardError):  # Tokenizing reports it.
            yield ParquetReader(shard).read_schema()


def _validate_builtin_names(sample: Sample, settings: InputSettings) -> None:
    """Raise `TnfError` if a kept column of `sample` differs from the built-in one of its name."""
    for name in _BUILTIN_COLUMNS.intersection(settings.keep_columns):
        if (value := sample.get_column_value(name)) is None:
            continue
        if name == "label":
            sources = ("auto", "json.label", "column.label")
            is_stored = settings.label in sources and not settings.label_table
        elif name == "caption":
            is_stored = settings.caption in ("auto", "caption")
        else:
            is_stored = name in ("split", "json") or (name, str(value)) == ("key", sample.ref.key)
        if not is_stored:
            raise TnfError(
                f"--keep-columns names {name!r}, but the index has a built-in column of that name "
                "with other values; rename the column in the input, or omit it"
            )


def _find_type(schema: pa.Schema, name: str) -> pa.DataType:
    """Return the type of the column or dotted struct field `name`, or null if there is none."""
    data_type = pa.struct(schema)
    for field_name in [name] if name in schema.names else name.split("."):
        data_type = get_struct_fields(data_type).get(field_name, pa.null())
    return get_storage_type(data_type)


def _infer_json_type(name: str, values: Sequence[Any]) -> pa.DataType:
    """Return the type that holds all `values`, which `convert_json_value` returned."""
    # Arrow would accept Booleans among floats, and a string as a list of characters.
    examples = {float if type(value) is int else type(value): value for value in values}
    examples.pop(type(None), None)
    errors = (pa.ArrowException, OverflowError)
    for data_type in (None, pa.uint64()) if len(examples) < 2 else ():
        if data_type is None or all(isinstance(value, int | None) for value in values):
            with suppress(*errors):
                return pa.array(values, data_type).type
    raise TnfError(
        f"--keep-columns names {name!r}, but no column type holds all of its values, such as "
        f"{' and '.join(repr(value)[:40] for value in examples.values())}; convert them to one type"
    )


def _merge_types(name: str, data_types: Sequence[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema({name: data_type}) for data_type in unique_everseen(data_types)]
    try:
        data_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException as error:
        raise TnfError(
            f"--keep-columns names {name!r}, whose type differs between shards ({error}); "
            "convert it to one type"
        ) from error
    defaults = {pa.null(): pa.string(), pa.list_(pa.null()): pa.list_(pa.string())}
    return defaults.get(data_type, data_type)
