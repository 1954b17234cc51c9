"""Determines which shards a store still has to tokenize, when resuming or appending."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.inputs.discovery import Shard
from pipeline.stages.tokenize.selection import Selection
from tnf_core.errors import ConflictError, ShardError
from tnf_core.io.hashing import compute_short_hash
from tnf_core.store.commit import StoreVersion
from tnf_core.store.commit_log import CommittedShard, RowRange, ShardState
from tnf_core.store.parts import Part, PartSummary

_APPEND_HINT = (
    "Nothing was changed; choose another output, or run `tnf tokenize --append`, which adds only "
    "the samples that the store lacks"
)


@dataclass(slots=True)
class PendingShard:
    """One generation of a shard: a pass over those of its samples that have no row yet."""

    shard: Shard
    generation: int = 0
    matched_rows: Sequence[RowRange] = ()
    """The rows that hold its other samples; before a scan, those of its previous generation."""
    can_match_by_name: bool = False
    """Whether each of `matched_rows` is known to hold the sample that now has its name."""
    selection: Selection | None = None
    """The samples to tokenize, or None for all."""
    moved_from: Sequence[str] = ()
    unit_count: int | None = None
    """The number of work units, once a part or a listing has determined it."""
    committed_unit_count: int = 0
    parts: dict[int, tuple[Part, PartSummary | None]] = field(default_factory=dict)
    """Each uncommitted part by work unit index, with its summary if that has been read."""
    error: ShardError | None = None

    def make_part(self, unit_index: int, unit_count: int) -> Part:
        """Return the `Part` for work unit `unit_index` of `unit_count`, with zero rows."""
        shard_hash = compute_short_hash(self.shard.url)
        selection_hash = self.selection.moved_hash if self.selection else ""
        revision_hash = compute_short_hash(self.shard.revision + selection_hash)
        return Part(shard_hash, self.generation, revision_hash, unit_index, unit_count)

    def has_unit(self, unit_index: int) -> bool:
        """Return whether the work unit `unit_index` is committed or has a part."""
        return unit_index < self.committed_unit_count or unit_index in self.parts

    @property
    def is_tokenized(self) -> bool:
        """Whether every work unit is committed or has a part, and the shard has no error."""
        return not self.error and self.unit_count == self.committed_unit_count + len(self.parts)

    def iter_committable_parts(self) -> Iterator[tuple[Part, PartSummary]]:
        """Yield the parts that precede its first work unit without one."""
        unit_index = self.committed_unit_count
        while unit_index in self.parts and not self.error:
            part, summary = self.parts[unit_index]
            assert summary is not None
            yield part, summary
            unit_index += 1

    def to_committed_shard(self, parts: list[Part]) -> CommittedShard:
        """Return the entry of a commit plan that adds this shard's next `parts`."""
        is_first = not parts[0].unit_index
        return CommittedShard(
            url=self.shard.url,
            revision=self.shard.revision,
            folder=self.shard.relative_directory,
            parts=parts,
            matched_rows=list(self.matched_rows) if is_first else [],
            moved_from=list(self.moved_from) if is_first else [],
        )


def list_pending_shards(
    version: StoreVersion, shards: Sequence[Shard], append: bool
) -> list[PendingShard]:
    """Return the `shards` that are new, possibly changed, partly committed or had failures.

    Without `append`, raises `ConflictError` if `shards` differs from the input that the store has
    committed, and a finished store has no pending shards.
    """
    commit_log = version.commit_log
    if not append:
        _validate_same_input(version, shards)
        if version.manifest.is_finished:
            return []
    pending_shards = []
    for shard in shards:
        if (state := commit_log.shards.get(shard.url)) is None:
            pending_shards.append(PendingShard(shard))
            continue
        # A committed directory keeps its keys and its class, even under another input root.
        shard = shard._replace(relative_directory=state.folder)
        is_unchanged = state.revision == shard.revision
        # Failures are retried once in each run, however often that run is resumed.
        needs_retry = state.failure_count and state.first_commit <= commit_log.last_final_commit
        if append and state.is_fully_committed and not shard.has_exact_revision:
            generation = state.last_part.generation + 1
            pending_shards.append(PendingShard(shard, generation, state.row_ranges))
        elif not (is_unchanged and state.is_fully_committed) or needs_retry:
            pending_shards.append(_resume_shard(shard, state, version.manifest.rows))
    return pending_shards


def _resume_shard(shard: Shard, state: ShardState, row_count: int) -> PendingShard:
    """Return the rest of the generation in `state` if no row has its samples, else the next one.

    `row_count` is the store's. Rows after those of the shard may come from a copy of it.
    """
    last_part = state.last_part
    # False also if the generation matched moved samples, whose rows may have other samples' names.
    can_match_by_name = last_part.revision_hash == compute_short_hash(shard.revision)
    has_last_row = any(end == row_count for _, end in state.added_rows)
    is_resumable = has_last_row and not (state.is_fully_committed or state.matched_rows)
    if can_match_by_name and is_resumable:
        return PendingShard(
            shard,
            last_part.generation,
            unit_count=last_part.unit_count,
            committed_unit_count=last_part.unit_index + 1,
        )
    return PendingShard(shard, last_part.generation + 1, state.row_ranges, can_match_by_name)


def validate_stored_samples_present(
    version: StoreVersion, pending_shards: Iterable[PendingShard]
) -> None:
    """Raise `ConflictError` if a scanned shard has changed, and lacks a sample that it had."""
    for pending in pending_shards:
        state = version.commit_log.shards.get(pending.shard.url)
        if state is None or state.revision == pending.shard.revision:
            continue
        if _count_rows(pending.matched_rows) < _count_rows(state.row_ranges):
            raise ConflictError(
                f"{version.store.url} has committed rows of samples that {pending.shard.url} no "
                f"longer has. {_APPEND_HINT}"
            )


def _count_rows(row_ranges: Iterable[RowRange]) -> int:
    return sum(end - start for start, end in row_ranges)


def assign_parts(
    version: StoreVersion,
    pending_shards: Sequence[PendingShard],
    parts: Sequence[Part],
    append: bool,
) -> None:
    """Add each of the store's `parts` to the pending shard that it belongs to.

    Without `append`, raises `ConflictError` if that would discard all parts of a finished shard.
    """
    committed_parts = set(version.commit_log.select_committed_parts(parts))
    pending_by_hash = {compute_short_hash(pending.shard.url): pending for pending in pending_shards}
    unmatched_parts: dict[tuple[str, str], list[Part]] = {}
    # Concurrent jobs of different releases may split a shard differently; keep the coarsest split.
    for part in sorted(set(parts) - committed_parts, key=lambda part: (part.unit_count, part)):
        pending = pending_by_hash.get(part.shard_hash)
        # The first three fields are the shard hash, the generation and the revision hash.
        if pending and part[:3] == pending.make_part(0, 0)[:3]:
            if pending.unit_count in (None, part.unit_count):
                pending.unit_count = part.unit_count
                pending.parts[part.unit_index] = part, None
        else:
            unmatched_parts.setdefault((part.shard_hash, part.revision_hash), []).append(part)
    for (shard_hash, _), shard_parts in unmatched_parts.items():
        if not append and len(shard_parts) == shard_parts[0].unit_count:
            if pending := pending_by_hash.get(shard_hash):
                difference = f"{pending.shard.url} has changed since"
            else:
                difference = "this input does not have that shard"
            raise ConflictError(
                f"{version.store.url} contains the tokens of a finished shard, but {difference}. "
                f"{_APPEND_HINT}"
            )


def _validate_same_input(version: StoreVersion, shards: Sequence[Shard]) -> None:
    """Raise `ConflictError` unless `shards` has each committed shard, at the same revision.

    For a complete store, it must have no other shard. For an incomplete one, a partly committed
    shard may have another revision, since it may have been repaired.
    """
    states, is_complete = version.commit_log.shards, version.manifest.complete
    is_finished = version.manifest.is_finished

    def make_error(difference: str) -> ConflictError:
        status = "is complete" if is_complete else "has committed rows"
        return ConflictError(f"{version.store.url} {status}, and {difference}. {_APPEND_HINT}")

    for shard in shards:
        if (state := states.get(shard.url)) is None:
            if is_complete:
                raise make_error(f"was not created from {shard.url}")
        elif not (state.is_fully_committed or is_complete):
            continue
        elif state.revision != shard.revision:
            raise make_error(
                f"{shard.url} has changed since: its revision was ({state.revision}), "
                f"and is now ({shard.revision})"
            )
        elif is_finished and not state.is_fully_committed:
            raise make_error(f"has only some samples of {shard.url}")
    stored_urls = {
        url
        for url, state in states.items()
        if not state.is_moved and (state.is_fully_committed or not is_finished)
    }
    if missing_urls := stored_urls - {shard.url for shard in shards}:
        raise make_error(f"also contains {min(missing_urls)}, which this input does not have")
