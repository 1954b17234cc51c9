"""Matches the files of a directory or a tar with the rows of its metadata files."""

import logging
import posixpath
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from more_itertools import always_iterable, map_reduce, unique_everseen

from pipeline.inputs.csv.label_rows import is_signal_filename
from pipeline.inputs.metadata.rows import MetadataRow, find_file_columns, parse_metadata_rows
from pipeline.inputs.sample_refs import SampleRef, TableRow
from pipeline.inputs.shard import MetadataFile
from pipeline.inputs.table_columns import (
    LABEL_COLUMN_PATTERN,
    select_caption_column,
    select_label_column,
)
from tnf_core.config import InputSettings
from tnf_core.errors import ShardError, TnfError
from tnf_core.io.storage import split_path

log = logging.getLogger("tnf")


def _normalize_path(path: str) -> str:
    """Map the spellings of a path on any operating system to the same string."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip().replace("\\", "/")))


def _iter_path_suffixes(path: str) -> Iterator[str]:
    """Yield `a/b/c`, `b/c` and `c` for the `path` `a/b/c`."""
    names = path.split("/")
    return ("/".join(names[index:]) for index in range(len(names)))


class MetadataTable:
    """The `rows` of the metadata file at `url`, indexed by the paths that they contain."""

    def __init__(self, rows: Sequence[MetadataRow], url: str) -> None:
        self.url, self._directory_url = url, posixpath.dirname(url)
        types: dict[str, set[type]] = {}
        for row in rows:
            for name, value in row.items():
                types.setdefault(name, set()).add(type(value))
        self._text_columns = [name for name in types if types[name] & {str, list}]
        self._label_columns = [
            name
            for name in filter(LABEL_COLUMN_PATTERN.fullmatch, types)
            if name.lower() == "label" or types[name] & {str, int, bool}
        ]
        file_columns = find_file_columns(types)
        rows_by_path: dict[str, list[MetadataRow]] = {}
        for row in rows:
            for name in file_columns:
                for path in always_iterable(row.get(name) or None):
                    rows_by_path.setdefault(_normalize_path(str(path)), []).append(row)
        self.rows_by_path = {path: _merge_rows(rows) for path, rows in rows_by_path.items()}
        self._paths_by_folded_name: dict[str, list[str]] = {}
        for path in self.rows_by_path:
            name = posixpath.basename(path).casefold()
            self._paths_by_folded_name.setdefault(name, []).append(path)
        if not self.rows_by_path:
            for name, value in rows[0].items() if rows else ():
                if is_signal_filename(str(value)):
                    raise TnfError(f"{url} has file names in {name!r}; rename it to file_name")
            log.warning("%s is ignored, because it has no file_name column or no rows", url)

    def select_columns(self, settings: InputSettings) -> tuple[str | None, str | None]:
        """Return the caption column and the label column. Raises `TnfError` if one is ambiguous."""
        return (
            select_caption_column(self._text_columns, settings, self.url),
            select_label_column(self._label_columns, settings, self.url),
        )

    def find_row(self, file_url: str, has_file: Callable[[str], bool]) -> MetadataRow | None:
        """Return the row of the file at `file_url`, which is below this table's directory.

        Without a row of its relative path, one row may still identify it: a path that differs in
        letter case, lacks the extension, or has more or fewer parent directories. It must not be
        the path of another file, which `has_file` tests by URL.
        """
        path = _normalize_path(file_url.removeprefix(f"{self._directory_url}/"))
        if (row := self.rows_by_path.get(path)) is not None:
            return row
        folded_path = path.casefold()
        for candidate in (folded_path, posixpath.splitext(folded_path)[0]):
            suffixes = set(_iter_path_suffixes(candidate))
            matches = [
                row_path
                for row_path in self._paths_by_folded_name.get(posixpath.basename(candidate), ())
                if row_path.casefold() in suffixes or row_path.casefold().endswith(f"/{candidate}")
            ]
            if len(matches) == 1 and not has_file(f"{self._directory_url}/{matches[0]}"):
                return self.rows_by_path[matches[0]]
        return None


def _merge_rows(rows: Sequence[MetadataRow]) -> MetadataRow:
    """Return one row for a file that has `rows`. A column with several values becomes a list."""
    if len(rows) == 1:
        return rows[0]
    merged: dict[str, Any] = {}
    for name in unique_everseen(name for row in rows for name in row):
        values = list(unique_everseen(row[name] for row in rows if row.get(name) is not None))
        merged[name] = values if len(values) > 1 else next(iter(values), None)
    return merged


@lru_cache(maxsize=4)
def load_metadata_table(file: MetadataFile) -> MetadataTable:
    """Read `file`. Raises `TnfError` if it is malformed, and `ShardError` if it was deleted."""
    directory, filename = split_path(file.url)
    if (content := directory.read_if_present(filename)) is None:
        raise ShardError(f"{file.url} is missing, or is a broken link; restore or remove it")
    return MetadataTable(parse_metadata_rows(content, file.url), file.url)


def attach_metadata_rows(
    refs: Sequence[SampleRef],
    shard_url: str,
    tables: Sequence[MetadataTable],
    settings: InputSettings,
    has_file: Callable[[str], bool],
) -> list[SampleRef]:
    """Return `refs`, each with its row in the nearest of `tables` that is above it and has one.

    Args:
        refs: The samples of the tar or the directory at `shard_url`.
        shard_url: The URL that the names of their files are relative to.
        tables: The metadata files that may describe them.
        settings: Select the caption and label columns.
        has_file: Returns whether the input has a file at a URL.
    """
    tables_by_directory = map_reduce(
        (table for table in tables if table.rows_by_path),
        lambda table: posixpath.dirname(table.url),
        lambda table: (table, *table.select_columns(settings)),
    )

    @cache
    def list_tables(directory: str) -> list[tuple[MetadataTable, str | None, str | None]]:
        parent = directory.rpartition("/")[0]
        return [*tables_by_directory.get(directory, ()), *(list_tables(parent) if parent else ())]

    def attach_row(ref: SampleRef) -> SampleRef:
        if ref.signal_field is None:
            return ref
        file_url = f"{shard_url}/{posixpath.normpath(ref.fields[ref.signal_field].name)}"
        for table, caption_column, label_column in list_tables(posixpath.dirname(file_url)):
            if label_column:
                # Otherwise an unlabeled sample would get a class such as `images`.
                ref = ref._replace(directory_label="")
            if (values := table.find_row(file_url, has_file)) is not None:
                return ref._replace(table_row=TableRow(values, caption_column, label_column))
        return ref

    return list(map(attach_row, refs) if tables_by_directory else refs)
