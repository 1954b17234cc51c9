"""Commits the finished prefix of the input while tokenizing continues."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

from more_itertools import peekable

from pipeline.executors.base import Executor, run_in_threads
from pipeline.stages.tokenize.resume import PendingShard
from tnf_core.artifacts.labels import NAME_PREFIX
from tnf_core.errors import TnfError
from tnf_core.store.commit import StoreVersion
from tnf_core.store.parts import CorruptPartError, Part, PartSummary, read_part_table
from tnf_core.store.planning import CommitRequest

# A commit rewrites the last token object and index file, and adds a plan that a resumed run reads.
# So the interval grows with the cost of a commit and with the age of the run. It is
# ignored once `_COMMIT_THRESHOLD_BYTES` are ready to be committed.
_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_SECONDS = 60.0
_INTERVAL_PER_COMMIT_SECOND = 10
_INTERVAL_PER_RUN_SECOND = 0.02
_COMMIT_THRESHOLD_BYTES = 128 << 20
# The rows of a commit exist twice until it ends, so it takes at most this fraction of the store.
_MAX_COMMIT_FRACTION = 1 / 16
_COMMIT_BYTES_BOUNDS = (1 << 20, 16 << 30)


class ShardsOutdatedError(Exception):
    """A concurrent job committed other work units of a pending shard."""


class _PrefixSize(NamedTuple):
    """The size of the committable parts of the first `shard_count` queued shards."""

    shard_count: int = 0
    row_count: int = 0
    byte_count: int = 0


class Committer:
    """Commits the parts of `pending_shards` in order, one commit at a time.

    Unless the `executor` is inline, a commit runs in a background thread, which leaving the context
    waits for. All methods must be called from one thread. They raise the errors of
    `StoreVersion.commit_parts`, and `ShardsOutdatedError`.
    """

    def __init__(
        self, version: StoreVersion, pending_shards: Sequence[PendingShard], executor: Executor
    ) -> None:
        self.version, self._executor = version, executor
        self._layout = version.manifest.layout
        self._queue = list(pending_shards)
        self._tokenized_prefix_size = _PrefixSize()
        self._thread = ThreadPoolExecutor(1)
        self._running_commit: Future[StoreVersion] | None = None
        self._started_at = self._finished_at = time.monotonic()
        self._commit_seconds = 0.0
        self._uncommitted_bytes = 0
        self._seconds_by_stage: Counter[str] = Counter()
        self.labels: set[str] = set()
        """The labels that this run has found so far."""
        self.has_new_class = False
        """Whether one of `labels` is a class name that the store did not have."""
        self._known_labels = {NAME_PREFIX + name for name in version.manifest.classes}
        self.is_paused = False
        """Whether `commit_if_due` must wait, since the labels of later parts are unknown."""
        self._read_missing_summaries()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def _read_missing_summaries(self) -> None:
        """Summarize the parts that an earlier run wrote. A corrupt one is tokenized again."""
        store, layout = self.version.store, self._layout

        def read_summary(part: Part) -> PartSummary | None:
            try:
                return PartSummary.from_table(read_part_table(store, layout, part))
            except CorruptPartError:
                return None

        items = [(pending, part) for pending in self._queue for part, _ in pending.parts.values()]
        summaries = run_in_threads([partial(read_summary, part) for _, part in items])
        for (pending, part), summary in zip(items, summaries, strict=True):
            del pending.parts[part.unit_index]
            if summary:
                self.add_part(pending, part, summary, {})

    def add_part(
        self, pending: PendingShard, part: Part, summary: PartSummary, seconds: dict[str, float]
    ) -> None:
        """Record a written `part` of `pending`, and the worker time that it took by stage."""
        if pending.has_unit(part.unit_index):
            return
        pending.parts[part.unit_index] = part, summary
        self._uncommitted_bytes += self._count_bytes(part, summary)
        self._seconds_by_stage.update(seconds)
        self.labels |= summary.labels
        new_labels = summary.labels - self._known_labels
        self.has_new_class |= any(label[0] == NAME_PREFIX for label in new_labels)

    def commit_if_due(self) -> None:
        """Start a commit if the previous one has ended, and enough time has passed since."""
        if self._running_commit and not self._running_commit.done():
            return
        try:
            self._collect_commit()
            if self.is_paused:
                return
            now = time.monotonic()
            interval = max(
                _INTERVAL_PER_COMMIT_SECOND * self._commit_seconds,
                _INTERVAL_PER_RUN_SECOND * (now - self._started_at),
            )
            interval = min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
            _, row_count, byte_count = self._measure_prefix()
            is_due = byte_count >= _COMMIT_THRESHOLD_BYTES or now - self._finished_at >= interval
            if is_due and row_count and (request := self._build_request(may_finish=False)):
                self._start_commit(request)
        except CorruptPartError:
            # A stored plan needs a part that this run may yet write. `commit_remaining` retries.
            self.is_paused = True

    def commit_remaining(self) -> None:
        """Commit every part that precedes the first missing one. If none is, finish the run.

        Removes the parts and raises `TnfError` if the store would be empty.
        """
        with suppress(CorruptPartError):
            self._collect_commit()
        if all(pending.is_tokenized for pending in self._queue):
            self._validate_has_rows()
        elif self.has_new_class:
            # The unreadable shard may have class names that sort before the known ones.
            return
        while request := self._build_request(may_finish=True):
            self._start_commit(request)
            self._collect_commit()

    def _iter_prefix(self) -> Iterator[tuple[PendingShard, Part, PartSummary]]:
        """Yield the parts that precede the first work unit without one."""
        for pending in self._queue:
            for part, summary in pending.iter_committable_parts():
                yield pending, part, summary
            if not pending.is_tokenized:
                return

    def _count_bytes(self, part: Part, summary: PartSummary) -> int:
        return part.item_count * self._layout.item_bytes + summary.index_bytes

    def _measure_prefix(self) -> _PrefixSize:
        """Return the size of `_iter_prefix()`. That of its tokenized shards is cached."""
        size = self._tokenized_prefix_size
        for index in range(size.shard_count, len(self._queue)):
            parts = list(self._queue[index].iter_committable_parts())
            size = _PrefixSize(
                index + 1,
                size.row_count + sum(part.row_count for part, _ in parts),
                size.byte_count + sum(self._count_bytes(*pair) for pair in parts),
            )
            if not self._queue[index].is_tokenized:
                break
            self._tokenized_prefix_size = size
        return size

    def _build_request(self, may_finish: bool) -> CommitRequest | None:
        """Return the next commit, or None if there is nothing to commit yet."""
        manifest = self.version.manifest
        store_bytes = manifest.item_count * self._layout.item_bytes + self._uncommitted_bytes
        min_bytes, max_bytes = _COMMIT_BYTES_BOUNDS
        remaining_bytes = min(max(_MAX_COMMIT_FRACTION * store_bytes, min_bytes), max_bytes)
        groups: dict[str, tuple[PendingShard, list[Part]]] = {}
        summaries: dict[Part, PartSummary] = {}
        prefix, has_rows = peekable(self._iter_prefix()), False
        while prefix and (remaining_bytes > 0 or not has_rows):
            pending, part, summary = next(prefix)
            groups.setdefault(pending.shard.url, (pending, []))[1].append(part)
            summaries[part] = summary
            remaining_bytes -= self._count_bytes(part, summary)
            has_rows |= bool(part.row_count)
        is_final = may_finish and not prefix and all(item.is_tokenized for item in self._queue)
        if is_final and not summaries and manifest.is_finished:
            return None
        # Failures alone may yet be rejected as a whole.
        if not (is_final or has_rows):
            return None
        sources = [pending.to_committed_shard(parts) for pending, parts in groups.values()]
        seconds, self._seconds_by_stage = self._seconds_by_stage, Counter()
        return CommitRequest(sources, summaries, is_final, frozenset(self.labels), seconds)

    def _validate_has_rows(self) -> None:
        store, manifest = self.version.store, self.version.manifest
        if manifest.rows or self._measure_prefix().row_count:
            return
        parts = [part for _, part, _ in self._iter_prefix()]
        message = "the input has no usable sample"
        if parts and parts[0].failure_count:
            errors = read_part_table(store, self._layout, parts[0])["error"]
            message += f"; the first failure is: {errors[0]}"
        store.remove([part.name for part in parts])
        raise TnfError(message)

    def _start_commit(self, request: CommitRequest) -> None:
        def run_commit() -> StoreVersion:
            start_time = time.monotonic()
            version = self.version.commit_parts(request, self._executor.run_storage_calls)
            self._finished_at = time.monotonic()
            self._commit_seconds = self._finished_at - start_time
            return version

        if self._executor.is_inline:
            self._set_version(run_commit())
        else:
            self._running_commit = self._thread.submit(run_commit)

    def _collect_commit(self) -> None:
        """Wait for the running commit, if any."""
        commit, self._running_commit = self._running_commit, None
        if commit:
            self._set_version(commit.result())

    def _set_version(self, version: StoreVersion) -> None:
        """Advance to `version`, and forget the parts that this job or another has committed."""
        previous_states, self.version = self.version.commit_log.shards, version
        states = version.commit_log.shards
        for pending in self._queue:
            state = states.get(pending.shard.url)
            if state is None or state is previous_states.get(pending.shard.url):
                continue
            last_part = state.last_part
            is_same_split = pending.unit_count in (None, last_part.unit_count)
            if last_part[:3] != pending.make_part(0, 0)[:3] or not is_same_split:
                raise ShardsOutdatedError
            pending.unit_count = last_part.unit_count
            for unit_index in range(pending.committed_unit_count, last_part.unit_index + 1):
                part, summary = pending.parts.pop(unit_index, (None, None))
                if part and summary:
                    self._uncommitted_bytes -= self._count_bytes(part, summary)
            pending.committed_unit_count = last_part.unit_index + 1
        self._queue = [item for item in self._queue if item.committed_unit_count != item.unit_count]
        self._tokenized_prefix_size = _PrefixSize()
