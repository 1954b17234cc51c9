"""Finds the samples of an append that the store already has, wherever their files now are.

A stored row is unclaimed if no sample of the input has it under the same path. A new sample with
the content of an unclaimed row is that row's sample, moved, unless it may be an unrelated sample
that happens to be identical: one with another name, in a shard that otherwise has nothing in common
with a stored shard that this input omits, while most unclaimed rows match no sample.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline.executors.base import WorkerPool, WorkerTask
from pipeline.inputs.shard import Shard, ShardFormat
from pipeline.stages.tokenize.resume import PendingShard
from pipeline.stages.tokenize.selection import (
    ShardScan,
    compute_name_hash,
    iter_stored_samples,
    to_row_ranges,
)
from tnf_core.errors import ConflictError, ShardError
from tnf_core.store import tables
from tnf_core.store.commit import StoreVersion
from tnf_core.store.commit_log import RowRange

log = logging.getLogger("tnf")

_NO_MATCH = -1


class _RangeLookup:
    """Maps a row to the index of a group of row ranges that contains it."""

    def __init__(self, groups: Iterable[Iterable[RowRange]]) -> None:
        ranges = [(*pair, index) for index, group in enumerate(groups) for pair in group]
        # Clipped so that they do not overlap, after an empty range that precedes every row.
        disjoint_ranges = [(0, 0, _NO_MATCH)]
        for start, end, index in sorted(ranges):
            if end > (previous_end := disjoint_ranges[-1][1]):
                disjoint_ranges.append((max(start, previous_end), end, index))
        self._starts, self._ends, self._group_indices = np.array(disjoint_ranges).T.copy()
        self.row_count = int((self._ends - self._starts).sum())

    def find_groups(self, rows: np.ndarray) -> np.ndarray:
        """Return the group index of each of `rows`, or `_NO_MATCH`."""
        indices = np.searchsorted(self._starts, rows, side="right") - 1
        return np.where(rows < self._ends[indices], self._group_indices[indices], _NO_MATCH)


class _Candidates(NamedTuple):
    """The unclaimed rows that have the content of a new sample."""

    rows: np.ndarray
    source_hashes: np.ndarray
    name_hashes: np.ndarray


def select_new_samples(
    pool: WorkerPool,
    version: StoreVersion,
    shards: Sequence[Shard],
    pending_shards: Sequence[PendingShard],
) -> None:
    """Set the `selection` and `matched_rows` of the `pending_shards` of the input `shards`.

    A shard without stored rows is read only if some row is unclaimed. An unreadable shard gets an
    `error`. Raises `ConflictError` if a sample has changed since its row was stored.
    """
    states = version.commit_log.shards
    previous_rows = {pending.shard.url: pending.matched_rows for pending in pending_shards}
    scans: dict[str, ShardScan] = {}
    _scan_shards(pool, [pending for pending in pending_shards if pending.matched_rows], scans)
    claimed = _RangeLookup(
        scans[shard.url].matched_rows if shard.url in scans else states[shard.url].row_ranges
        for shard in shards
        if shard.url in states
    )
    if claimed.row_count >= version.manifest.rows:
        return
    unscanned_shards = [
        pending
        for pending in pending_shards
        if not (pending.shard.url in scans or pending.committed_unit_count or pending.error)
    ]
    _scan_shards(pool, unscanned_shards, scans)
    scanned_shards = [pending for pending in pending_shards if pending.shard.url in scans]
    if not any(len(scan.source_hashes) for scan in scans.values()):
        return
    input_urls = {shard.url for shard in shards}
    absent_urls = [url for url in states if url not in input_urls and not states[url].is_moved]
    ordered_scans = [scans[pending.shard.url] for pending in scanned_shards]
    previously_matched = _RangeLookup(previous_rows.values())
    matched_rows, moved_from = _match_samples(
        version, ordered_scans, claimed, previously_matched, absent_urls
    )
    all_matched_rows = np.concatenate(matched_rows)
    all_matched_rows = np.sort(all_matched_rows[all_matched_rows != _NO_MATCH])
    claimed_now = _RangeLookup([to_row_ranges(all_matched_rows, version.manifest)])
    for pending, scan, rows, urls in zip(
        scanned_shards, ordered_scans, matched_rows, moved_from, strict=True
    ):
        is_new = rows == _NO_MATCH
        if is_new.any():
            row_ranges = [*previous_rows[pending.shard.url]]
            row_ranges += (pair for url in urls for pair in states[url].row_ranges)
            _reject_modified_samples(
                version, pending.shard, scan.name_hashes[is_new], row_ranges, [claimed, claimed_now]
            )
        if not is_new.all():
            moved_rows = to_row_ranges(rows[~is_new], version.manifest)
            pending.matched_rows, pending.moved_from = scan.matched_rows + moved_rows, urls
            pending.selection = scan.selection._replace(
                positions=scan.selection.positions[is_new],
                moved_hash=xxhash.xxh3_64_hexdigest(is_new.tobytes()),
            )
    if len(all_matched_rows):
        log.info(
            "%d samples are already stored under other paths; their rows keep key and label",
            len(all_matched_rows),
        )


def _scan_shards(
    pool: WorkerPool, pending_shards: Sequence[PendingShard], scans: dict[str, ShardScan]
) -> None:
    """Scan `pending_shards` on `pool`, and add the results to `scans` by URL."""

    def record_scan(pending: PendingShard, scan: ShardScan | ShardError) -> None:
        if isinstance(scan, ShardError):
            pending.error = scan
        else:
            scans[pending.shard.url] = scan
            pending.selection, pending.matched_rows = scan.selection, scan.matched_rows

    if pending_shards:
        log.info("comparing %d shards with the stored rows", len(pending_shards))
    pool.run_tasks(
        WorkerTask(
            f"comparing {pending.shard.url}",
            "scan_shard",
            (pending.shard, pending.matched_rows, pending.can_match_by_name),
            partial(record_scan, pending),
        )
        for pending in pending_shards
    )


def _match_samples(
    version: StoreVersion,
    scans: Sequence[ShardScan],
    claimed: _RangeLookup,
    previously_matched: _RangeLookup,
    absent_urls: Sequence[str],
) -> tuple[list[np.ndarray], list[list[str]]]:
    """Return, for each of `scans`, its samples' rows or `_NO_MATCH`, and its `moved_from`.

    `previously_matched` has the rows of the scanned shards' previous generations, and
    `absent_urls` are the stored shards that the input omits.
    """
    sample_counts = np.array([len(scan.source_hashes) for scan in scans])
    scan_indices = np.repeat(np.arange(len(scans)), sample_counts)
    source_hashes = np.concatenate([scan.source_hashes for scan in scans])
    name_hashes = np.concatenate([scan.name_hashes for scan in scans])
    candidates = _read_candidates(version, np.unique(source_hashes), claimed)
    absent_ranges = [version.commit_log.shards[url].row_ranges for url in absent_urls]
    owners = _RangeLookup(absent_ranges).find_groups(candidates.rows)
    owners[previously_matched.find_groups(candidates.rows) != _NO_MATCH] = _NO_MATCH

    matches = _pair_equal_values(
        source_hashes ^ name_hashes, candidates.source_hashes ^ candidates.name_hashes
    )
    has_same_name = matches != _NO_MATCH
    remaining = np.setdiff1d(np.arange(len(owners)), matches)
    # Rows that left a shard of this input come first, since any name may match them.
    remaining = remaining[np.argsort(owners[remaining] != _NO_MATCH, kind="stable")]
    renamed = _pair_equal_values(source_hashes[~has_same_name], candidates.source_hashes[remaining])
    matches[~has_same_name] = np.append(remaining, _NO_MATCH)[renamed]

    # The appended elements make `_NO_MATCH` a valid index.
    rows, owners = (np.append(values, _NO_MATCH)[matches] for values in (candidates.rows, owners))
    is_matched, has_owner = rows != _NO_MATCH, owners != _NO_MATCH
    step = 1 + version.manifest.config.store.flips
    owner_sizes = [sum(end - start for start, end in ranges) // step for ranges in absent_ranges]
    is_moved_owner = _is_mostly_matched(
        owners[has_owner], source_hashes[has_owner], has_same_name[has_owner], owner_sizes
    )
    is_moved_scan = _is_mostly_matched(
        scan_indices[is_matched],
        source_hashes[is_matched],
        has_same_name[is_matched],
        sample_counts,
    )
    is_moved_store = _is_mostly_matched(
        np.zeros(is_matched.sum(), int),
        source_hashes[is_matched],
        has_same_name[is_matched],
        [(version.manifest.rows - claimed.row_count) // step],
    )
    has_moved_owner = np.append(is_moved_owner, False)[owners]
    is_moved = has_same_name | has_moved_owner | is_moved_scan[scan_indices] | is_moved_store
    rows[has_owner & ~is_moved] = _NO_MATCH
    boundaries = np.cumsum(sample_counts)[:-1]
    moved_owners = np.split(np.where(has_moved_owner, owners, _NO_MATCH), boundaries)
    moved_from = [
        [absent_urls[owner] for owner in np.unique(scan_owners) if owner != _NO_MATCH]
        for scan_owners in moved_owners
    ]
    return np.split(rows, boundaries), moved_from


def _is_mostly_matched(
    group_indices: np.ndarray,
    source_hashes: np.ndarray,
    has_same_name: np.ndarray,
    group_sizes: Sequence[int] | np.ndarray,
) -> np.ndarray:
    """Return whether over half of each group's samples are among the matched samples.

    Matches that all have one content and other names, such as blank signals, are no evidence.
    """
    group_count = len(group_sizes)
    reference_hashes = np.zeros(group_count, np.uint64)
    reference_hashes[group_indices] = source_hashes
    is_evidence = has_same_name | (source_hashes != reference_hashes[group_indices])
    has_evidence = np.bincount(group_indices[is_evidence], minlength=group_count) > 0
    return has_evidence & (2 * np.bincount(group_indices, minlength=group_count) > group_sizes)


def _pair_equal_values(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return, for each of `left`, the index of an equal value in `right`, or `_NO_MATCH`.

    The n-th occurrence of a value in `left` is paired with its n-th occurrence in `right`.
    """
    left_order, right_order = (np.argsort(values, kind="stable") for values in (left, right))
    sorted_left, sorted_right = left[left_order], right[right_order]
    occurrences = np.arange(len(left)) - np.searchsorted(sorted_left, sorted_left)
    positions = np.searchsorted(sorted_right, sorted_left) + occurrences
    is_paired = positions < np.searchsorted(sorted_right, sorted_left, side="right")
    matches = np.full(len(left), _NO_MATCH)
    matches[left_order[is_paired]] = right_order[positions[is_paired]]
    return matches


def _read_candidates(
    version: StoreVersion, sorted_hashes: np.ndarray, claimed: _RangeLookup
) -> _Candidates:
    """Return the rows that are not `claimed` and whose `source_hash` is in `sorted_hashes`."""
    manifest, states = version.manifest, version.commit_log.shards
    file_candidates = [_Candidates(np.arange(0), sorted_hashes[:0], sorted_hashes[:0])]
    for file_index, file_range in enumerate(pairwise([*manifest.index_starts, manifest.rows])):
        rows = np.arange(*file_range)
        if not (is_candidate := claimed.find_groups(rows) == _NO_MATCH).any():
            continue
        columns = ["source_hash", "flipped", "shard", "key"]
        table = tables.read_index_file(version.store, manifest, file_index, columns)
        hashes = np.from_dlpack(table["source_hash"].combine_chunks())
        positions = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
        is_candidate &= sorted_hashes[positions] == hashes
        is_candidate &= ~np.from_dlpack(table["flipped"].cast("uint8").combine_chunks()).view(bool)
        name_hashes = [
            compute_name_hash(row["key"], states[row["shard"]].folder is not None)
            for row in table.select(["shard", "key"]).filter(is_candidate).to_pylist()
        ]
        file_candidates.append(
            _Candidates(rows[is_candidate], hashes[is_candidate], np.array(name_hashes, np.uint64))
        )
    return _Candidates(*map(np.concatenate, zip(*file_candidates, strict=True)))


def _reject_modified_samples(
    version: StoreVersion,
    shard: Shard,
    new_name_hashes: np.ndarray,
    row_ranges: Sequence[RowRange],
    claims: Sequence[_RangeLookup],
) -> None:
    """Raise `ConflictError` if a row in `row_ranges` that none of `claims` has, has a new name."""
    rows = np.concatenate([np.arange(0), *(np.arange(*pair) for pair in row_ranges)])
    for claim in claims:
        rows = rows[claim.find_groups(rows) == _NO_MATCH]
    unclaimed_ranges = [(row, row + 1) for row in rows.tolist()]
    new_names, is_directory = set(new_name_hashes.tolist()), shard.format is ShardFormat.DIRECTORY
    for stored in iter_stored_samples(version.store, version.manifest, unclaimed_ranges):
        if compute_name_hash(stored.key, is_directory) in new_names:
            raise ConflictError(
                f"{shard.url}: sample {stored.key!r} has changed since it was stored, and rows are "
                "never rewritten; rename the sample, or choose another output"
            )
