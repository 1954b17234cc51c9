"""Looks up labels in `input.label_table`, a CSV file of sample keys and their labels."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from pipeline.inputs.csv.label_rows import LabelRow, is_signal_filename, read_label_rows
from pipeline.inputs.pack_keys import strip_pack_prefix
from tnf_core.errors import SampleError, TnfError
from tnf_core.io.storage import split_path


def _normalize_path(key: str) -> str:
    """Map a file's path on any operating system, and its `tnf pack` name, to the same string."""
    key = unicodedata.normalize("NFC", key.replace("\\", "/").removeprefix("./"))
    return key.replace(".", "_")


def _normalize_key(key: str) -> str:
    """Return the normalized path of `key` without its file extension."""
    return _normalize_path(re.sub(r"(?<=[^/\\])\.[^\W\d_]\w*$", "", key))


def _fold_key(key: str) -> str:
    """Remove the letter case of `key`, and the leading zeros of each number in it."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", key.casefold())


def _list_candidates(key: str) -> list[str]:
    """Return the normalized keys that may identify the sample `key`, most specific first."""
    # A key in a tar has no extension, so its last dot may be part of the name.
    names = [] if is_signal_filename(key) else [_normalize_path(key)]
    names.append(_normalize_key(key))
    paths = [*names, *map(strip_pack_prefix, names)]
    return [*paths, *map(os.path.basename, paths)]


class _LabelTable:
    """The rows of the label table at `url`, indexed by key."""

    def __init__(self, url: str) -> None:
        directory, filename = split_path(url)
        if (content := directory.read_if_present(filename)) is None:
            raise TnfError(f"the label table {url} does not exist; check input.label_table")
        self._rows_by_key: dict[str, LabelRow] = {}
        self._rows_by_folded_key: dict[str, list[LabelRow]] = {}
        rows = read_label_rows(content, url)
        if not rows:
            raise TnfError(f"the label table {url} has no rows; check input.label_table")
        if all(row.label is None for row in rows):
            raise TnfError(f"the label table {url} has no labels; add a column of labels")
        self.last_row = rows[-1]
        for row in rows:
            key = _normalize_key(row.key)
            if (first_row := self._rows_by_key.setdefault(key, row)) is row:
                self._rows_by_folded_key.setdefault(_fold_key(key), []).append(row)
            elif first_row.label != row.label:
                raise TnfError(
                    f"{url}, line {row.line_number}: {row.key!r} has two labels, "
                    f"{first_row.label!r} and {row.label!r}; remove one"
                )

    def find_rows(self, key: str) -> list[LabelRow]:
        """Return the exact row of `key`, or else the rows that differ in case or leading zeros."""
        candidates = _list_candidates(key)
        if exact_row := next(filter(None, map(self._rows_by_key.get, candidates)), None):
            return [exact_row]
        folded_keys = map(_fold_key, candidates)
        return next(filter(None, map(self._rows_by_folded_key.get, folded_keys)), [])


@lru_cache(maxsize=1)
def _load_table(url: str) -> _LabelTable:
    return _LabelTable(url)


def has_label_row(url: str, key: str) -> bool:
    """Return whether any row of the table at `url` matches the sample `key`."""
    return bool(_load_table(url).find_rows(key))


def lookup_label(url: str, key: str) -> str | None:
    """Return the label of the sample `key` in the table at `url`, or None if its label is empty.

    The full key is tried before its basename, each with and then without the `tnf pack` prefix.
    If none of them has a row, letter case and leading zeros are ignored.

    Raises:
        SampleError: If `key` matches no row, or several rows with different labels.
        TnfError: If the table is missing or malformed.
    """
    table = _load_table(url)
    if not (rows := table.find_rows(key)):
        raise SampleError(
            f"the label table {url} has no row for {key!r} (line {table.last_row.line_number} has "
            f"the key {table.last_row.key!r}); add a row, with an empty label if it is unlabeled"
        )
    if other_row := next((row for row in rows if row.label != rows[0].label), None):
        raise SampleError(
            f"{key!r} matches both {rows[0].key!r} and {other_row.key!r} in the label table {url}, "
            "which have different labels; use the sample's letter case and leading zeros"
        )
    return rows[0].label


def validate_sample_keys(url: str, keys: Iterable[str]) -> None:
    """Check that each row of the table at `url` identifies one sample among the sample `keys`.

    Raises `TnfError` if two keys match the same row, but differ in letter case, leading zeros or
    directory.
    """
    table = _load_table(url)
    first_keys: dict[LabelRow, str] = {}
    for key in keys:
        for row in table.find_rows(key):
            first_key = first_keys.setdefault(row, key)
            if first_key != key and _list_paths(first_key).isdisjoint(_list_paths(key)):
                raise TnfError(
                    f"{url}, line {row.line_number}: {row.key!r} matches both {first_key!r} and "
                    f"{key!r}; add one row for each, with its directory, letter case and leading "
                    "zeros"
                )


def _list_paths(key: str) -> set[str]:
    """Return the candidates of `key` that include its directory."""
    candidates = _list_candidates(key)
    return set(candidates[: len(candidates) // 2])
