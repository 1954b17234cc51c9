"""The values that shard readers return: references to samples, and their content."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

SIDECAR_FIELDS = ("cls", "json", "txt")
COLUMN_FIELD_PREFIX = "column:"
"""Precedes the name of a Parquet column, other than the signal's, in `SampleRef.fields`."""
FIELD_SIGNAL = "field:values"
"""The `SampleRef.signal_field` of a time step or a tile of a field."""
MAX_SIGNAL_BYTES = 512 << 20
MAX_SIDECAR_BYTES = 16 << 20


class Member(NamedTuple):
    """One file of a shard, or one column of a Parquet row."""

    name: str
    offset: int
    """The byte offset of its content in the uncompressed tar; otherwise 0."""
    size: int
    """Its size in bytes, or -1 if its content is unavailable, as for a link out of the archive.

    In Parquet, it is 0 for the signal, and the mean over the row group for another column.
    """


class TableRow(NamedTuple):
    """A sample's row in a Parquet file or a metadata file."""

    values: dict[str, Any]
    """The values by column name."""
    caption_column: str | None = None
    label_column: str | None = None
    class_name: str | None = None
    """The name of the label, if `label_column` is a Hugging Face `ClassLabel`."""


class SampleRef(NamedTuple):
    """A reference to a sample that has not been read yet. Its values are JSON-serializable."""

    key: str
    signal_field: str | None
    """The field that contains the signal, or None if there is none."""
    fields: dict[str, Member]
    """The sample's files by field name, such as `jpg`, `cls` or `seg.png`."""
    directory_label: str
    """The class name derived from the sample's directory, or ""."""
    has_companion_name: bool = False
    """Whether its signal file is named like another tool's cache for another sample."""
    split: str | None = None
    """The split that its path names."""
    table_row: TableRow | None = None
    """In Parquet, it lacks the values of `fields` until the sample is read."""
    sidecar_error: str | None = None
    """The reason why its sidecar files must not be stored."""
    row_group: int | None = None
    """In Parquet, the index of its row group; in a field, that of its block."""
    row_index: int = 0
    """In Parquet, its index within `row_group`."""


class SampleContent(NamedTuple):
    """What a reader read for one `SampleRef`."""

    contents: dict[str, bytes]
    """The content by field name. Unreadable, oversized and unused fields are absent."""
    table_row: TableRow | None
    signal_extension: str
    """The format of the signal, as a lowercase file extension."""
    signal_error: str | None = None
    """The reason why the signal is absent from `contents`, if its `Member` does not show it."""
    index_columns: Mapping[str, Any] = MappingProxyType({})
    """The values of the columns that this shard format adds to the index."""
    is_empty: bool = False
    """Whether it is a tile without any value, which gets neither a row nor a failure."""


def get_max_bytes(field: str) -> int:
    """Return the size limit of the file `field` of a sample."""
    return MAX_SIDECAR_BYTES if field in SIDECAR_FIELDS else MAX_SIGNAL_BYTES


def count_sidecar_bytes(ref: SampleRef) -> int:
    """Return the approximate size of what is read for `ref` besides its signal."""
    sizes = (
        member.size
        for field, member in ref.fields.items()
        if field in SIDECAR_FIELDS or field.startswith(COLUMN_FIELD_PREFIX)
    )
    row_bytes = len(repr(ref.table_row.values)) if ref.table_row else 0
    return row_bytes + sum(size for size in sizes if 0 <= size <= MAX_SIDECAR_BYTES)
