"""Turns pending shards into worker tasks, and passes the finished parts to the committer."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from pipeline.executors.base import WorkerPool, WorkerTask
from pipeline.inputs.discovery import Shard
from pipeline.inputs.validation import UNEXPECTED_ERROR_THRESHOLD, make_probe_error
from pipeline.progress import Progress
from pipeline.stages.tokenize.committer import Committer
from pipeline.stages.tokenize.resume import PendingShard
from pipeline.stages.tokenize.worker import WorkUnitResult
from pipeline.utilization import Utilization
from tnf_core.errors import ShardError

log = logging.getLogger("tnf")


class WorkUnitScheduler:
    """Tokenizes the unfinished work units of `pending_shards`. An unreadable shard gets an `error`.

    If the first samples all fail unexpectedly, a worker probes `shards`, which is the whole input.
    If that fails too, the job stops.

    New class names get their IDs in sorted order, whichever shard has them. So the first new name
    pauses the commits until workers have listed the names in all unfinished shards.
    """

    def __init__(
        self,
        pool: WorkerPool,
        committer: Committer,
        shards: Sequence[Shard],
        pending_shards: Sequence[PendingShard],
    ) -> None:
        self._pool, self._committer, self._shards = pool, committer, shards
        self._pending_shards = [
            pending for pending in pending_shards if not (pending.is_tokenized or pending.error)
        ]
        self._unexpected_failures: list[str] = []
        self._total_bytes = float(sum(pending.shard.size for pending in self._pending_shards))
        self._processed_bytes = self._psnr_sum = 0.0
        self._row_count = self._failure_count = 0
        self._running_label_task_count: int | None = None
        self._seconds_by_stage: Counter[str] = Counter()
        self._progress = Progress()

    def run_tasks(self) -> None:
        """Run all work units."""
        if not self._pending_shards:
            return
        self._pool.wait_for_worker()
        self._progress = Progress()
        self._pool.run_tasks(self._iter_listing_tasks())
        sample_count = self._row_count + self._failure_count
        log.info("tokenized %d samples in %.1f s", sample_count, self._progress.elapsed_seconds)
        if utilization := Utilization.from_seconds(self._seconds_by_stage):
            log.info(
                "busy: %s; the bottleneck is %s: %s",
                *(utilization, utilization.bottleneck, utilization.advice),
            )

    def _iter_listing_tasks(self) -> Iterator[WorkerTask]:
        for pending in self._pending_shards:
            if not pending.is_tokenized:
                yield WorkerTask(
                    f"listing {pending.shard.url}",
                    "list_work_units",
                    (pending.shard, pending.selection, pending.unit_count),
                    partial(self._on_shard_listed, pending),
                )

    def _on_shard_listed(
        self, pending: PendingShard, work_units: list[bytes] | ShardError
    ) -> Iterator[WorkerTask]:
        """Yield a task for each of `work_units` that has no part yet."""
        if isinstance(work_units, ShardError):
            self._record_shard_error(pending, work_units)
            return
        pending.unit_count = unit_count = pending.unit_count or len(work_units)
        for unit_index, work_unit in enumerate(work_units):
            if pending.has_unit(unit_index):
                self._total_bytes -= pending.shard.size / unit_count
            else:
                yield WorkerTask(
                    f"work unit {unit_index} of {pending.shard.url}",
                    "tokenize",
                    (pending.shard, pending.make_part(unit_index, len(work_units)), work_unit),
                    partial(self._on_unit_tokenized, pending),
                )

    def _on_unit_tokenized(
        self, pending: PendingShard, result: WorkUnitResult | ShardError
    ) -> list[WorkerTask]:
        if isinstance(result, ShardError):
            self._record_shard_error(pending, result)
            return []
        part = result.part
        self._committer.add_part(pending, part, result.summary, result.seconds_by_stage)
        self._record_seconds(Counter(result.seconds_by_stage))
        self._row_count += part.row_count
        self._failure_count += part.failure_count
        self._psnr_sum += result.summary.psnr_sum
        self._processed_bytes += pending.shard.size / part.unit_count
        mean_psnr = self._psnr_sum / max(self._row_count, 1)
        details = f"{self._failure_count} failures, PSNR {mean_psnr:.2f} dB"
        if utilization := Utilization.from_seconds(self._seconds_by_stage):
            details += f" (busy: {utilization})"
        fraction_done = max(self._processed_bytes, 1) / max(self._total_bytes, 1)
        self._progress.log_rate("tokenize", self._row_count, "rows", fraction_done, details)
        tasks = self._schedule_label_listing()
        self._committer.commit_if_due()
        return tasks + self._schedule_probe(pending.shard, result.unexpected_failures)

    def _record_seconds(self, seconds: Counter[str]) -> None:
        self._seconds_by_stage.update(seconds)
        # Fetching and writing overlap with decoding, so a worker's slowest stage sets its rate.
        worker_seconds = max(seconds["fetch"], seconds["decode"], seconds["write"])
        self._pool.record_load(worker_seconds, seconds["encode"])

    def _schedule_label_listing(self) -> list[WorkerTask]:
        """After the first new class name, return a task for each shard that may have others."""
        if not self._committer.has_new_class or self._running_label_task_count is not None:
            return []
        tasks = [
            WorkerTask(
                f"listing the labels of {pending.shard.url}",
                "list_labels",
                (pending.shard, pending.selection),
                self._on_labels_listed,
                is_urgent=True,
            )
            for pending in self._pending_shards
            if not pending.is_tokenized
        ]
        self._running_label_task_count = len(tasks)
        self._committer.is_paused |= bool(tasks)
        return tasks

    def _on_labels_listed(self, labels: set[str] | ShardError) -> None:
        if isinstance(labels, ShardError) or self._running_label_task_count is None:
            return
        self._committer.labels |= labels
        self._running_label_task_count -= 1
        self._committer.is_paused = bool(self._running_label_task_count)

    def _schedule_probe(self, shard: Shard, unexpected_failures: Sequence[str]) -> list[WorkerTask]:
        """Return a probe task if `unexpected_failures` reach the threshold before any row."""
        if self._row_count or len(self._unexpected_failures) >= UNEXPECTED_ERROR_THRESHOLD:
            return []
        self._unexpected_failures += (f"{shard.url}: {failure}" for failure in unexpected_failures)
        if len(self._unexpected_failures) < UNEXPECTED_ERROR_THRESHOLD:
            return []
        arguments = (self._shards,)
        return [WorkerTask("probing the input", "has_usable_sample", arguments, self._on_probed)]

    def _on_probed(self, has_usable_sample: bool) -> None:
        if has_usable_sample or self._row_count:
            return
        # Otherwise a rerun, after the cause is fixed, would commit these failures.
        parts = (part for pending in self._pending_shards for part, _ in pending.parts.values())
        self._committer.version.store.remove([part.name for part in parts if not part.row_count])
        raise make_probe_error(self._unexpected_failures[0])

    def _record_shard_error(self, pending: PendingShard, error: ShardError) -> None:
        if pending.error is None:
            pending.error = error
            log.warning("%s", error)
