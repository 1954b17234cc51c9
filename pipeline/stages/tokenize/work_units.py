"""Splits the samples of a shard into work units, and serializes them."""

import heapq
import json
import math
from collections.abc import Sequence
from itertools import groupby

from more_itertools import divide, flatten

from pipeline.inputs.sample_refs import (
    FIELD_SIGNAL,
    Member,
    SampleRef,
    TableRow,
    count_sidecar_bytes,
)

# A worker keeps the sidecars of a work unit in memory until it writes the part.
_MAX_SIDECAR_BYTES_PER_UNIT = 8 << 20
# Whole grids can be so large that a count of them would leave one work unit for all workers.
_MAX_FIELD_BYTES_PER_UNIT = 64 << 20
# A Parquet row group of more than this multiple of `store.piece_size` rows is split, so that
# several workers share it.
_MAX_ROW_GROUP_FACTOR = 4


def compute_unit_count(refs: Sequence[SampleRef], max_sample_count: int) -> int:
    """Return a count of at least 1 for `split_work_units` that bounds the size of each work unit.

    A work unit has at most `max_sample_count` samples, unless it is one Parquet row group. The
    sidecars of all but its largest sample have at most `_MAX_SIDECAR_BYTES_PER_UNIT` bytes.
    """
    group_sizes = list(map(len, _group_by_row_group(refs)))
    if refs and refs[0].signal_field == FIELD_SIGNAL:
        sample_bytes = refs[0].fields[FIELD_SIGNAL].size
        max_sample_count = min(max_sample_count, max(_MAX_FIELD_BYTES_PER_UNIT // sample_bytes, 1))
    if not refs or refs[0].row_group is None:
        unit_count = max(math.ceil(len(refs) / max_sample_count), 1)
    elif max(group_sizes) > _MAX_ROW_GROUP_FACTOR * max_sample_count:
        unit_count = sum(math.ceil(size / max_sample_count) for size in group_sizes)
    else:
        unit_count = math.ceil(len(group_sizes) / max(max_sample_count // max(group_sizes), 1))
    while any(
        sum(sizes) - max(sizes, default=0) > _MAX_SIDECAR_BYTES_PER_UNIT
        for sizes in ([*map(count_sidecar_bytes, unit)] for unit in _split_refs(refs, unit_count))
    ):
        unit_count = min(2 * unit_count, len(refs))
    return unit_count


def split_work_units(refs: Sequence[SampleRef], unit_count: int) -> list[bytes]:
    """Return `unit_count` serialized work units: whole row groups, or equal parts of one.

    A part's name records only its unit index and `unit_count`, so for a rerun to resume from it,
    the boundaries must depend on nothing but `refs` and `unit_count`, and must never change.
    """
    return [json.dumps(unit_refs).encode() for unit_refs in _split_refs(refs, unit_count)]


def parse_work_unit(work_unit: bytes) -> list[SampleRef]:
    """Return the samples of one element of the result of `split_work_units`."""
    return [
        ref._replace(
            fields={name: Member(*member) for name, member in ref.fields.items()},
            table_row=ref.table_row and TableRow(*ref.table_row),
        )
        for ref in map(SampleRef._make, json.loads(work_unit))
    ]


def _group_by_row_group(refs: Sequence[SampleRef]) -> list[list[SampleRef]]:
    """Return the samples of each row group. Those of a tar or a directory are one group."""
    return [list(group) for _, group in groupby(refs, lambda ref: ref.row_group)]


def _split_refs(refs: Sequence[SampleRef], unit_count: int) -> list[list[SampleRef]]:
    groups = _group_by_row_group(refs) or [[]]
    if unit_count <= len(groups):
        return [list(flatten(unit_groups)) for unit_groups in divide(unit_count, groups)]
    # Each additional unit goes to the group whose units are the largest.
    counts = [1] * len(groups)
    heap = sorted((-float(len(group)), index) for index, group in enumerate(groups))
    for _ in range(unit_count - len(groups)):
        index = heap[0][1]
        counts[index] += 1
        heapq.heapreplace(heap, (-len(groups[index]) / counts[index], index))
    return [list(unit) for unit in flatten(map(divide, counts, groups, strict=True))]
