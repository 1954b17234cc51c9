"""Reads samples: the signal file, and the sidecar files with its label, caption and JSON."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import xxhash

from pipeline.inputs.companions import is_foreign_archive
from pipeline.inputs.label_table import lookup_label
from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.sample_errors import SkippedSampleError, convert_sample_errors
from pipeline.inputs.sample_index import describe_missing_signal
from pipeline.inputs.sample_refs import (
    FIELD_SIGNAL,
    SIDECAR_FIELDS,
    SampleRef,
    TableRow,
    get_max_bytes,
)
from pipeline.inputs.table_columns import get_nested_value, get_split_value
from tnf_core.artifacts.labels import NAME_PREFIX, NUMBER_PREFIX
from tnf_core.config import Config, InputSettings
from tnf_core.errors import SampleError, TnfError
from tnf_core.kinds import Reading

PACKED_CLASS_FIELD = "tnf_class"
"""The JSON field in which `tnf pack` stores the class name."""

_ASCII_DIGITS = {0xFF10 + digit: str(digit) for digit in range(10)}  # From fullwidth digits.
_INTEGER_PATTERN = re.compile(r"(\d{1,18})(\.0*)?", re.ASCII)


@dataclass
class Sample:
    """A sample whose files have been read but not decoded. See `SampleContent`."""

    ref: SampleRef
    contents: dict[str, bytes]
    table_row: TableRow | None
    signal_extension: str
    signal_error: str | None
    index_columns: Mapping[str, Any] = MappingProxyType({})
    is_empty: bool = False

    @property
    def source_hash(self) -> int:
        """The 64-bit XXH3 hash of the contents, in order of field name."""
        digest = xxhash.xxh3_64()
        for field in sorted(self.contents):
            digest.update(self.contents[field])
        return digest.intdigest()

    @property
    def signal_hash(self) -> int | None:
        """The 64-bit XXH3 hash of the signal file alone, or None if that was not read."""
        content = self.contents.get(self.ref.signal_field or "")
        return None if content is None else xxhash.xxh3_64_intdigest(content)

    def decode_signal(
        self, config: Config, preprocess: bool = True, is_driver: bool = False
    ) -> Reading:
        """Decode the signal file with the signal type `config.signal`.

        If `preprocess` is true, the signal is preprocessed for the model; otherwise it is only
        validated. Raises `SampleError` if it is missing or unreadable, or if decoding raises.
        For another tool's cache file or an empty tile, that error is a `SkippedSampleError`.
        `is_driver` selects `Kind.read_for_validation`.
        """
        field = self.ref.signal_field
        if field is None:
            raise SampleError(describe_missing_signal([self.ref], config))
        if self.is_empty:
            raise SkippedSampleError("all values of the tile are missing")
        if self.signal_error:
            raise SampleError(self.signal_error)
        signal_type = config.signal
        content, extension = self._get_content(field), self.signal_extension
        try:
            with convert_sample_errors():
                if preprocess:
                    return _validate_shape(
                        signal_type.preprocess_sample(content, extension), config
                    )
                read = signal_type.read_for_validation if is_driver else signal_type.read
                return signal_type.validate_reading(read(content, extension))
        except SampleError as error:
            if self.ref.has_companion_name and is_foreign_archive(content):
                raise SkippedSampleError(str(error)) from error
            raise

    def _get_content(self, field: str) -> bytes:
        """Return the content of `field`, or raise `SampleError` with the reason it was not read."""
        if field in self.contents:
            return self.contents[field]
        if (size := self.ref.fields[field].size) < 0:
            raise SampleError(f"the {field} file is a broken link")
        if size > (max_bytes := get_max_bytes(field)):
            raise SampleError(
                f"the {field} file has {size} bytes, over the limit of {max_bytes >> 20} MiB"
            )
        raise SampleError(f"cannot read the {field} file: permission denied")

    def get_index_columns(self, settings: InputSettings) -> dict[str, Any]:
        """Return the sample's values for the store's index, as `settings` select them.

        Raises `SampleError` if a sidecar file is unreadable or invalid.
        """
        label, path_split = self.get_label(settings), self.ref.split
        # `tnf pack` writes a class named `train` to a directory of that name.
        is_class = label == f"{NAME_PREFIX}{path_split}" and self.get_column_value(
            PACKED_CLASS_FIELD
        )
        if is_class and self.ref.key.split("/").count(path_split or "") == 1:
            path_split = None
        columns = {name: self.get_kept_value(name) for name in settings.keep_columns}
        row_values = self.table_row.values if self.table_row else {}
        return columns | {
            **self.index_columns,
            "key": self.ref.key,
            "label": label,
            "caption": self.get_caption(settings),
            "json": self._decode_text("json") or _format_text(row_values.get("json")),
            "split": _format_text(columns.get("split") or get_split_value(row_values))
            or path_split,
            "source_hash": self.source_hash,
            "signal_hash": self.signal_hash,
        }

    def get_column_value(self, name: str) -> Any:
        """Return the value `name`, which may be dotted, of the JSON file or else the table row."""
        value = get_nested_value(self._parsed_json, name)
        if value is None and self.table_row:
            return get_nested_value(self.table_row.values, name)
        return value

    def get_kept_value(self, name: str) -> Any:
        """Return `get_column_value(name)` as the index stores it."""
        value = self.get_column_value(name)
        return convert_json_value(value) if self.ref.row_group is None else value

    def list_column_names(self) -> list[str]:
        """Return the top-level names that `get_column_value` accepts."""
        json_names = self._parsed_json if isinstance(self._parsed_json, dict) else {}
        return [*json_names, *(self.table_row.values if self.table_row else ())]

    def get_caption(self, settings: InputSettings) -> str | None:
        """Return the caption from the source `settings.caption`, or None if it is absent."""
        if settings.caption == "none":
            return None
        if settings.caption in ("auto", "txt") and "txt" in self.ref.fields:
            return self._decode_text("txt")
        if settings.caption != "auto":
            return _format_text(self.get_column_value(settings.caption))
        if (row := self.table_row) and row.caption_column:
            return _format_text(row.values.get(row.caption_column))
        is_kept = "caption" in settings.keep_columns
        return _format_text(self.get_column_value("caption")) if is_kept else None

    # An invalid label table raises `TnfError`, and concerns the whole job.
    @convert_sample_errors(TnfError)
    def get_label(self, settings: InputSettings) -> str | None:
        """Return the label from `settings.label_table`, or else from the source `settings.label`.

        Returns:
            The label with `NUMBER_PREFIX` or `NAME_PREFIX`, or None if it is absent or -1.

        Raises:
            SampleError: If a sidecar is invalid, or the label is an array or an object.
        """
        if self.ref.sidecar_error:
            raise SampleError(self.ref.sidecar_error)
        if self.table_row and self.table_row.class_name is not None:
            return NAME_PREFIX + self.table_row.class_name
        table_url = settings.label_table
        if self.ref.signal_field == FIELD_SIGNAL and not table_url:
            return None
        for source in self._list_label_sources(settings):
            value = lookup_label(table_url, self.ref.key) if table_url else self._read_label(source)
            if isinstance(value, list | dict):
                raise SampleError(
                    f"the label {source} is a {type(value).__name__}, expected a number or a "
                    "name; set input.label to another field, or to none"
                )
            if not (text := (_format_text(value) or "").strip()):
                continue
            if source in ("folder", f"json.{PACKED_CLASS_FIELD}"):
                return NAME_PREFIX + text
            if integer_match := _INTEGER_PATTERN.fullmatch(text.translate(_ASCII_DIGITS)):
                return NUMBER_PREFIX + integer_match[1]
            return None if text in ("-1", "-1.0") else NAME_PREFIX + text
        return None

    def _list_label_sources(self, settings: InputSettings) -> list[str]:
        """Return the sources that `settings` take the label from, in decreasing precedence."""
        if settings.label_table:
            return ["table"]
        if settings.label != "auto":
            return [settings.label]
        column = self.table_row and self.table_row.label_column
        column_sources = [f"column.{column}"] if column else []
        return [f"json.{PACKED_CLASS_FIELD}", "cls", "json.label", *column_sources, "folder"]

    def _read_label(self, source: str) -> Any:
        """Return the raw value of an `input.label` source, such as `cls` or `json.a.b`."""
        if source in ("folder", "none"):
            return self.ref.directory_label if source == "folder" else None
        if source in self.ref.fields and source in SIDECAR_FIELDS:
            return self._decode_text(source)
        if source in SIDECAR_FIELDS:
            return self.table_row and self.table_row.values.get(source)
        return self.get_column_value(source.partition(".")[2])

    @cached_property
    def _parsed_json(self) -> Any:
        try:
            return None if (text := self._decode_text("json")) is None else json.loads(text)
        except RecursionError as error:
            raise SampleError("the json file is nested too deeply") from error
        except ValueError as error:
            raise SampleError(f"the json file is not valid JSON: {error}") from error

    def _decode_text(self, field: str) -> str | None:
        if field not in self.ref.fields:
            return None
        content = self._get_content(field)
        # Windows PowerShell writes UTF-16 by default. UTF-32's little-endian BOM starts alike.
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        is_utf16 = is_utf16 and not content.startswith(codecs.BOM_UTF32_LE)
        try:
            return content.decode("utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise SampleError(f"the {field} file is not UTF-8: {error}") from error


def _format_text(value: Any) -> str | None:
    """Return `value` as text that UTF-8 can encode, or None if it is None or NaN.

    Each element of a list, such as the captions of one image, becomes a line.
    """
    if value is None or value != value:
        return None
    if isinstance(value, list):
        return "\n".join(filter(None, map(_format_text, value))) or None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else value
    # A JSON string can contain an unpaired surrogate.
    return str(text).encode(errors="backslashreplace").decode()


def convert_json_value(value: Any) -> Any:
    """Return a JSON `value` as a column stores it: a scalar, a list of one type, or JSON text.

    Objects become text, because their keys may differ between samples.
    """
    if isinstance(value, list):
        element_types = {type(element) for element in value if element is not None}
        if element_types <= {int, float} or element_types in ({str}, {bool}):
            return list(map(convert_json_value, value))
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _format_text(value) if isinstance(value, str) else value


def read_samples(
    reader: ShardReader, refs: Sequence[SampleRef], *, include_signals: bool = True
) -> Iterator[Sample]:
    """Yield a `Sample` for each of `refs`, reading from `reader` in chunks of about 32 MiB.

    If `include_signals` is false, only the sidecars are read. Raises `ShardError` if the shard is
    corrupt, or has changed since it was listed.
    """
    for ref, content in zip(refs, reader.read_samples(refs, include_signals), strict=True):
        yield Sample(ref, *content)


def _validate_shape(reading: Reading, config: Config) -> Reading:
    """Return `reading`. Raise `SampleError` if its shape would change a fixed token count."""
    if config.cell_size and not config.has_variable_shape:
        from tnf_core.forward.batching import get_signal_shape

        size = config.signal.size
        if (shape := get_signal_shape(reading.signal, size)) != size:
            raise SampleError(
                f"the signal has shape {shape}, but signal.size is {size}, and "
                f"tokens={config.format_tokens()} does not resample it; resize it, or set --size"
            )
    return reading
