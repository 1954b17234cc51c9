"""Compares one shard with its stored rows, to select the samples that an append must tokenize."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_index import SampleRef
from pipeline.inputs.samples import read_samples
from pipeline.inputs.shard import Shard, ShardFormat
from tnf_core.io.storage import Storage
from tnf_core.store import tables
from tnf_core.store.commit_log import RowRange
from tnf_core.store.manifest import Manifest


class Selection(NamedTuple):
    """The samples of a shard that have no row."""

    positions: np.ndarray
    """Their indices in the shard's listing."""
    listing_hash: int
    moved_hash: str = ""
    """Identifies the samples that were found in other shards' rows, or "" if there is none."""

    def select_refs(self, shard: Shard, refs: Sequence[SampleRef]) -> list[SampleRef]:
        """Return the selected `refs`. Raises `ShardChangedError` if they are another listing."""
        if _compute_listing_hash(refs) != self.listing_hash:
            raise ShardChangedError(f"{shard.url} changed while it was read; rerun the command")
        return [refs[position] for position in self.positions.tolist()]


class ShardScan(NamedTuple):
    """The result of `scan_shard`. The hashes are those of the selected samples."""

    selection: Selection
    source_hashes: np.ndarray
    name_hashes: np.ndarray
    matched_rows: list[RowRange]
    """The rows that hold the other samples."""


class StoredSample(NamedTuple):
    """An index row, without its flipped copy."""

    row: int
    key: str
    source_hash: int


def compute_name_hash(key: str, is_directory: bool) -> int:
    """Return the hash of the part of `key` that stays the same when its shard is moved."""
    name = posixpath.basename(key) if is_directory else key
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogateescape"))


def _compute_listing_hash(refs: Iterable[SampleRef]) -> int:
    return xxhash.xxh3_64_intdigest(
        "\0".join(ref.key for ref in refs).encode(errors="surrogateescape")
    )


def to_row_ranges(rows: np.ndarray, manifest: Manifest) -> list[RowRange]:
    """Return the ranges that consist of `rows` and their flipped copies."""
    step, rows = 1 + manifest.config.store.flips, np.sort(rows)
    if not len(rows):
        return []
    breaks = np.flatnonzero(np.diff(rows) > step)
    starts, ends = rows[np.r_[0, breaks + 1]], rows[np.r_[breaks, -1]] + step
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def iter_stored_samples(
    store: Storage, manifest: Manifest, row_ranges: Iterable[RowRange]
) -> Iterator[StoredSample]:
    """Yield the samples in `row_ranges`. Each index file is read once."""
    rows = np.unique(np.concatenate([np.arange(0), *(np.arange(*pair) for pair in row_ranges)]))
    file_indices = np.searchsorted(manifest.index_starts, rows, side="right") - 1
    for file_index in np.unique(file_indices).tolist():
        file_rows = rows[file_indices == file_index]
        columns = ["key", "source_hash", "flipped"]
        table = tables.read_index_file(store, manifest, file_index, columns)
        values = table.take(file_rows - manifest.index_starts[file_index]).to_pydict().values()
        for row, key, source_hash, is_flipped in zip(file_rows.tolist(), *values, strict=True):
            if not is_flipped:
                yield StoredSample(row, key, source_hash)


def scan_shard(
    reader: ShardReader,
    refs: Sequence[SampleRef],
    stored_samples: Iterable[StoredSample],
    manifest: Manifest,
    can_match_by_name: bool,
) -> ShardScan:
    """Match each of `refs` with one of `stored_samples` that has its name and its content.

    If `can_match_by_name`, a unique name matches without the sample being read.
    Raises `ShardError` if the shard is unreadable.
    """
    is_directory = reader.shard.format is ShardFormat.DIRECTORY
    stored_by_name = defaultdict(list)
    for stored in stored_samples:
        stored_by_name[compute_name_hash(stored.key, is_directory)].append(stored)
    name_hashes = [compute_name_hash(ref.key, is_directory) for ref in refs]
    name_counts = Counter(name_hashes)
    matched_rows, unresolved_positions = [], []
    for position, name_hash in enumerate(name_hashes):
        if can_match_by_name and name_counts[name_hash] == len(stored_by_name[name_hash]) == 1:
            matched_rows.append(stored_by_name[name_hash].pop().row)
        else:
            unresolved_positions.append(position)
    new_positions, source_hashes = [], []
    samples = read_samples(reader, [refs[position] for position in unresolved_positions])
    for position, sample in zip(unresolved_positions, samples, strict=True):
        candidates, source_hash = stored_by_name[name_hashes[position]], sample.source_hash
        if match := next((row for row in candidates if row.source_hash == source_hash), None):
            candidates.remove(match)
            matched_rows.append(match.row)
        else:
            new_positions.append(position)
            source_hashes.append(source_hash)
    return ShardScan(
        Selection(np.array(new_positions, np.int64), _compute_listing_hash(refs)),
        np.array(source_hashes, np.uint64),
        np.array(name_hashes, np.uint64)[new_positions],
        to_row_ranges(np.array(matched_rows, np.int64), manifest),
    )
