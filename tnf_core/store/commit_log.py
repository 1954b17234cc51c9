"""The plans in `commits/`, and what they record about each input shard."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator

from tnf_core.errors import CorruptError
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import FORMAT_VERSION, Manifest
from tnf_core.store.parts import Part
from tnf_core.store.tables import RECOVERY_HINT

type RowRange = tuple[int, int]
"""The (start, end) of consecutive rows."""

_READ_THREAD_COUNT = 32
_MAX_COUNTED_LABELS = 1 << 15


class CommittedShard(BaseModel):
    """Consecutive parts that one commit adds from one generation of an input shard."""

    url: str
    revision: str
    folder: str | None = None
    """If the shard is a directory, the path prefix of its keys."""
    parts: list[Part]
    matched_rows: list[RowRange] | None = None
    """The earlier rows that hold its other samples. None means all earlier rows from `url`."""
    moved_from: list[str] = []
    """The URLs of earlier shards whose samples it now contains."""


class CommitPlan(BaseModel):
    """The content of a file in `commits/`, which determines every byte that the commit writes."""

    first_row: int
    """The store's row count before the commit."""
    sources: list[CommittedShard]
    label_kinds: list[str]
    """The prefixes, `NAME_PREFIX` or `NUMBER_PREFIX`, of the added labels."""
    is_final: bool = True
    """Whether the commit finishes its run."""
    index_starts: list[int]
    """The first row of each index file that the commit creates."""
    label_counts: dict[int, int] | None = None
    """The number of added rows with each label. None in format 1."""
    updates: dict[str, Any]
    """The new values of the other manifest fields that the commit changes."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, plan: Any) -> Any:
        """Convert a plan that holds the whole next manifest."""
        if not (isinstance(plan, dict) and "manifest" in plan):
            return plan
        manifest = Manifest.model_validate(plan["manifest"])
        return plan | {
            "index_starts": [row for row in manifest.index_starts if row >= plan["first_row"]],
            "updates": manifest.model_dump(
                exclude={"format_version", "config", "index_starts"}, exclude_unset=True
            ),
        }

    @property
    def parts(self) -> list[Part]:
        """The parts of all shards, in row order."""
        return [part for shard in self.sources for part in shard.parts]

    def update_manifest(self, manifest: Manifest) -> Manifest:
        """Return the manifest that this commit publishes, given the previous `manifest`."""
        index_starts = manifest.index_starts + self.index_starts
        fields = {
            "format_version": FORMAT_VERSION,
            "index_starts": index_starts,
            "label_counts": self._add_label_counts(manifest),
        }
        return Manifest.model_validate(dict(manifest) | self.updates | fields)

    def _add_label_counts(self, manifest: Manifest) -> dict[int, int] | None:
        """Return the new totals, or None if some are unknown or they would bloat the manifest."""
        if self.label_counts is None or (manifest.rows and manifest.label_counts is None):
            return None
        totals = Counter(manifest.label_counts) + Counter(self.label_counts)
        return dict(sorted(totals.items())) if len(totals) <= _MAX_COUNTED_LABELS else None


def get_plan_filename(commit_index: int) -> str:
    """Return the path, relative to the store, of the plan of the 1-based `commit_index`."""
    return f"commits/{commit_index:06d}.json"


def read_plan(store: Storage, commit_index: int) -> CommitPlan | None:
    """Return the plan of `commit_index`, or None. Raises `CorruptError` if it is invalid."""
    filename = get_plan_filename(commit_index)
    content = store.read_if_present(filename)
    try:
        return None if content is None else CommitPlan.model_validate_json(content)
    except ValidationError as error:
        raise CorruptError(
            f"{store.url}/{filename} is corrupt: not a valid commit plan; {RECOVERY_HINT}"
        ) from error


def iter_committed_plans(store: Storage, manifest: Manifest) -> Iterator[CommitPlan]:
    """Yield the plan of each commit in `manifest`. Raises `CorruptError` if one is unreadable."""
    commit_indices = range(1, manifest.commits + 1)
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as executor:
        read = partial(read_plan, store)
        plans = executor.map(read, commit_indices, buffersize=_READ_THREAD_COUNT)
        for commit_index, plan in zip(commit_indices, plans, strict=True):
            if plan is None:
                filename = get_plan_filename(commit_index)
                raise CorruptError(f"{store.url}/{filename} is missing; {RECOVERY_HINT}")
            yield plan


@dataclass(frozen=True, slots=True)
class ShardState:
    """The latest committed generation of one input shard."""

    revision: str
    folder: str | None
    last_part: Part
    first_commit: int
    """The index of the commit that started this generation."""
    matched_rows: tuple[RowRange, ...]
    added_rows: tuple[RowRange, ...] = ()
    failure_count: int = 0
    is_moved: bool = False
    """Whether a later shard replaced it, so that its failures no longer count."""

    @property
    def row_ranges(self) -> tuple[RowRange, ...]:
        """All rows that hold its samples."""
        return self.matched_rows + self.added_rows

    @property
    def is_fully_committed(self) -> bool:
        """Whether every work unit of this generation is committed."""
        return self.last_part.unit_index + 1 == self.last_part.unit_count


@dataclass
class CommitLog:
    """The accumulated content of a store's first `commit_count` plans."""

    shards: dict[str, ShardState] = field(default_factory=dict)
    """The state of each shard, by URL."""
    label_kinds: frozenset[str] = frozenset()
    commit_count: int = 0
    last_final_commit: int = 0

    @classmethod
    def read(cls, store: Storage, manifest: Manifest) -> CommitLog:
        """Read the plans of `manifest`'s commits. Raises `CorruptError` if one is unreadable."""
        commit_log = cls()
        for plan in iter_committed_plans(store, manifest):
            commit_log._add_plan(plan)
        return commit_log

    def with_plan(self, plan: CommitPlan) -> CommitLog:
        """Return a copy that includes the next commit, `plan`."""
        commit_log = replace(self, shards=dict(self.shards))
        commit_log._add_plan(plan)
        return commit_log

    def _add_plan(self, plan: CommitPlan) -> None:
        self.commit_count += 1
        self.label_kinds = self.label_kinds.union(plan.label_kinds)
        if plan.is_final:
            self.last_final_commit = self.commit_count
        start = plan.first_row
        for shard in plan.sources:
            end = start + sum(part.row_count for part in shard.parts)
            self._add_shard(shard, start, end)
            start = end

    def _add_shard(self, shard: CommittedShard, start: int, end: int) -> None:
        state, last_part = self.shards.get(shard.url), shard.parts[-1]
        if state is None or not shard.parts[0].unit_index:
            earlier_rows = state.row_ranges if state else ()
            matched_rows = earlier_rows if shard.matched_rows is None else tuple(shard.matched_rows)
            state = ShardState(
                shard.revision, shard.folder, last_part, self.commit_count, matched_rows
            )
        added_rows = state.added_rows
        if added_rows and added_rows[-1][1] == start:
            added_rows, start = added_rows[:-1], added_rows[-1][0]
        self.shards[shard.url] = replace(
            state,
            last_part=last_part,
            added_rows=(*added_rows, (start, end)) if start < end else added_rows,
            failure_count=state.failure_count + sum(part.failure_count for part in shard.parts),
        )
        for url in shard.moved_from:
            self.shards[url] = replace(self.shards[url], is_moved=True)

    def count_failures(self) -> int:
        """Return the number of samples that have no row. A generation retries all of a shard's."""
        return sum(state.failure_count for state in self.shards.values() if not state.is_moved)

    def select_committed_parts(self, parts: Iterable[Part]) -> list[Part]:
        """Return those of `parts` that no later commit can use, such as a stale worker's."""
        last_parts = {state.last_part.shard_hash: state.last_part for state in self.shards.values()}

        def is_committed(part: Part) -> bool:
            if (last_part := last_parts.get(part.shard_hash)) is None:
                return False
            if part.generation != last_part.generation:
                return part.generation < last_part.generation
            is_same_split = (part.revision_hash, part.unit_count) == (
                last_part.revision_hash,
                last_part.unit_count,
            )
            return not is_same_split or part.unit_index <= last_part.unit_index

        return list(filter(is_committed, parts))
