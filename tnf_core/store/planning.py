"""Computes the plan of a commit: its class IDs, its index files, and the store's new totals."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tnf_core.artifacts.labels import NAME_PREFIX, NUMBER_PREFIX, extend_classes, to_class_ids
from tnf_core.errors import ConflictError
from tnf_core.store.commit_log import CommitLog, CommitPlan, CommittedShard
from tnf_core.store.manifest import Manifest, Totals
from tnf_core.store.parts import Part, PartSummary

_MAX_INDEX_FILE_ROWS = 32768
_TARGET_INDEX_FILE_BYTES = 32 << 20


@dataclass
class CommitRequest:
    """What a job wants to add to a store."""

    sources: list[CommittedShard]
    summaries: Mapping[Part, PartSummary]
    """The summary of each part of `sources`, in row order."""
    is_final: bool
    upcoming_labels: Iterable[str] = ()
    """Labels of the run's later commits, so that all of its new classes get IDs in sorted order."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """Worker time by activity, to add to `Manifest.seconds`."""


def _validate_label_kinds(store_url: str, label_kinds: Iterable[str]) -> None:
    """Raise `ConflictError` if `label_kinds` has the prefixes of both names and numbers."""
    if set(label_kinds) == {NAME_PREFIX, NUMBER_PREFIX}:
        raise ConflictError(
            f"{store_url} would have both numbers and names as labels, whose ids would collide; "
            "tokenize into a new store, with one source of labels (--set input.label=...)"
        )


def plan_commit(
    store_url: str, manifest: Manifest, commit_log: CommitLog, request: CommitRequest
) -> CommitPlan:
    """Return the plan of the commit that follows `manifest` and `commit_log`.

    Raises `ConflictError` if the store would have both numbers and names as labels.
    """
    label_counts: Counter[str] = Counter()
    for summary in request.summaries.values():
        label_counts.update(summary.label_counts)
    labels = set(label_counts)
    added_kinds = {label[0] for label in labels}
    labels.update(request.upcoming_labels)
    label_kinds = commit_log.label_kinds.union(label[0] for label in labels)
    _validate_label_kinds(store_url, label_kinds)
    # The class names inherited from the model do not apply to numeric labels.
    classes = [] if NUMBER_PREFIX in label_kinds else extend_classes(manifest.classes, labels)
    index_starts, last_index_bytes = _plan_index_files(manifest, request.summaries)
    plan = CommitPlan(
        first_row=manifest.rows,
        sources=request.sources,
        label_kinds=sorted(added_kinds),
        is_final=request.is_final,
        index_starts=index_starts,
        label_counts=dict(
            zip(to_class_ids(classes, label_counts), label_counts.values(), strict=True)
        ),
        updates={},
    )
    last_complete = manifest.last_complete or manifest
    is_appending = manifest.complete and not request.is_final
    plan.updates = {
        **_add_to_totals(manifest, request.summaries),
        **({} if classes == manifest.classes else {"classes": classes}),
        "commits": manifest.commits + 1,
        "complete": manifest.complete or request.is_final,
        "last_complete": (
            last_complete.model_dump(include=set(Totals.model_fields) - {"label_counts"})
            if is_appending
            else None
        ),
        "failures": commit_log.with_plan(plan).count_failures(),
        "last_index_bytes": last_index_bytes,
        "seconds": {
            activity: manifest.seconds.get(activity, 0) + request.seconds.get(activity, 0)
            for activity in {**manifest.seconds, **request.seconds}
        },
    }
    return plan


def _add_to_totals(totals: Manifest, summaries: Mapping[Part, PartSummary]) -> dict[str, Any]:
    """Return the fields of `Totals`, except `failures`, after the parts are added."""
    row_count = totals.rows + sum(part.row_count for part in summaries)
    if row_count == totals.rows:
        return {}
    token_count = totals.token_count + sum(part.token_count for part in summaries)
    moments: Any = sum(summary.moments for summary in summaries.values())
    psnr_sum = sum(summary.psnr_sum for summary in summaries.values())
    cropped_sum = sum(summary.cropped_fraction_sum for summary in summaries.values())
    if totals.rows:
        mean, std = np.array(totals.token_mean), np.array(totals.token_std)
        moments = moments + totals.item_count * np.stack([mean, mean**2 + std**2])
    mean, mean_square = moments / (token_count or row_count)
    return {
        "rows": row_count,
        "token_count": token_count,
        "token_mean": mean.tolist(),
        "token_std": np.sqrt(np.maximum(mean_square - mean**2, 0)).tolist(),
        "mean_psnr": ((totals.mean_psnr or 0) * totals.rows + psnr_sum) / row_count,
        "cropped_fraction": (totals.cropped_fraction * totals.rows + cropped_sum) / row_count,
    }


def _plan_index_files(
    manifest: Manifest, summaries: Mapping[Part, PartSummary]
) -> tuple[list[int], int]:
    """Return the first row of each new index file, and the size in memory of the last file."""
    starts: list[int] = []
    previous_starts: Sequence[int] = manifest.index_starts
    row, file_bytes = manifest.rows, manifest.last_index_bytes
    file_end = previous_starts[-1] + _MAX_INDEX_FILE_ROWS if previous_starts else 0
    for part, summary in summaries.items():
        part_end = row + part.row_count
        while row < part_end:
            if row >= file_end or file_bytes >= _TARGET_INDEX_FILE_BYTES:
                starts.append(row)
                file_end, file_bytes = row + _MAX_INDEX_FILE_ROWS, 0
            row_count = min(part_end, file_end) - row
            file_bytes += summary.index_bytes * row_count // part.row_count
            row += row_count
    return starts, file_bytes
