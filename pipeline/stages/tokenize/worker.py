"""The CPU worker of `tnf tokenize`, which fetches, decodes and writes. It does not use Ray."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import xxhash
from more_itertools import constrained_batches

from pipeline.executors.base import SubmitToDevice
from pipeline.executors.worker_process import validate_shared_storage
from pipeline.inputs.discovery import Shard
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_errors import UnexpectedSampleError
from pipeline.inputs.sample_index import SampleRef, list_samples
from pipeline.inputs.samples import Sample, read_samples
from pipeline.inputs.validation import probe_samples
from pipeline.stages.tokenize.decoding import DecodedBatch, SampleDecoder
from pipeline.stages.tokenize.field_errors import add_error_columns
from pipeline.stages.tokenize.selection import Selection, ShardScan, iter_stored_samples, scan_shard
from pipeline.stages.tokenize.work_units import (
    compute_unit_count,
    parse_work_unit,
    split_work_units,
)
from pipeline.utilization import WORKER_SECONDS, StageTimer
from tnf_core.config import Config, RunSettings
from tnf_core.errors import SampleError, ShardError
from tnf_core.io.prefetch import prefetch_items
from tnf_core.io.storage import Storage
from tnf_core.kinds import Field
from tnf_core.store.commit_log import RowRange
from tnf_core.store.manifest import MANIFEST_FILE, Manifest
from tnf_core.store.parts import Part, PartSummary, PartWriter

# The bounds of the queues of a work unit: one fetched chunk, and the batches at the encoder.
_MAX_CHUNK_BYTES = 32 << 20
_MAX_PENDING_BATCHES = 2


class WorkUnitResult(NamedTuple):
    """The part that a work unit produced, with metrics for the progress log and the manifest."""

    part: Part
    summary: PartSummary
    seconds_by_stage: dict[str, float]
    unexpected_failures: list[str]
    """The key and the message of each sample that raised `UnexpectedSampleError`."""


class TokenizeWorker:
    """Lists and tokenizes samples for the initialized `store`, with the `EncodeWorker` of `submit`.

    Methods may run in several threads, so that one computes while the others read and write.
    """

    def __init__(
        self, store: Storage, config: Config, run_settings: RunSettings, submit: SubmitToDevice
    ) -> None:
        # Deferred, so that the driver can reference this class without importing torch.
        import torch

        validate_shared_storage(store, MANIFEST_FILE)
        self._store, self._manifest = store, Manifest.read(store)
        self._config, self._run_settings, self._submit_batch = config, run_settings, submit
        self._open_shard = lru_cache(maxsize=3)(partial(open_shard, signal_type=config.signal))
        self._timer, thread_count = StageTimer(WORKER_SECONDS), torch.get_num_threads()
        self._decoder = SampleDecoder(config, self._manifest, thread_count)
        # On a single core, concurrent tasks only evict each other's data from the CPU cache.
        self._compute_semaphore = threading.Semaphore(thread_count)

    def scan_shard(
        self, shard: Shard, stored_rows: Sequence[RowRange], can_match_by_name: bool
    ) -> ShardScan | ShardError:
        """Return the result of `selection.scan_shard`, or the error if `shard` is unreadable."""
        manifest = Manifest.read(self._store) if stored_rows else self._manifest
        stored_samples = iter_stored_samples(self._store, manifest, stored_rows)
        can_match_by_name = can_match_by_name or not self._run_settings.compare_stored
        try:
            reader, refs = self._open_shard(shard), self._list_samples(shard, None)
            return scan_shard(reader, refs, stored_samples, manifest, can_match_by_name)
        except ShardError as error:
            return error

    def list_labels(self, shard: Shard, selection: Selection | None) -> set[str] | ShardError:
        """Return the labels of the selected samples, or the error if `shard` is unreadable."""
        labels = set()
        try:
            refs = [ref for ref in self._list_samples(shard, selection) if ref.signal_field]
            for sample in read_samples(self._open_shard(shard), refs, include_signals=False):
                with suppress(SampleError):
                    labels.add(sample.get_label(self._config.input))
        except ShardError as error:
            return error
        return {label for label in labels if label}

    def list_work_units(
        self, shard: Shard, selection: Selection | None, unit_count: int | None
    ) -> list[bytes] | ShardError:
        """Split the samples of `shard` that are in `selection` (None: all) into work units.

        `unit_count` is that of the shard's existing parts, or None if it has none.

        Returns at least one work unit, each a JSON list of `SampleRef` that the driver holds
        without parsing, or the `ShardError` if the shard is unreadable.
        """
        try:
            with self._timer.measure_stage("fetch"):
                refs = self._list_samples(shard, selection)
        except ShardError as error:
            return error
        max_sample_count = self._manifest.config.store.piece_size
        return split_work_units(refs, unit_count or compute_unit_count(refs, max_sample_count))

    def _list_samples(self, shard: Shard, selection: Selection | None) -> list[SampleRef]:
        if selection and not len(selection.positions):
            return []
        refs = list_samples(self._open_shard(shard), self._config)
        return selection.select_refs(shard, refs) if selection else refs

    def tokenize(self, shard: Shard, part: Part, work_unit: bytes) -> WorkUnitResult | ShardError:
        """Encode `work_unit`, an element of `list_work_units(shard)`, and write it as `part`.

        The returned part has its row and failure counts set. Returns the `ShardError` instead if
        the shard is unreadable.
        """
        writer, seconds = PartWriter(shard.url, self._manifest), Counter[str]()
        unexpected_failures = []
        # A hash selects the work units, so that their tokens do not depend on timing.
        may_defer = xxhash.xxh32_intdigest(work_unit) < self._run_settings.gpu_decode * 2**32
        try:
            chunks = self._fetch_chunks(shard, parse_work_unit(work_unit))
            for batch, rows in self._encode_chunks(chunks, may_defer, seconds):
                for key, error in batch.failures:
                    writer.add_failure(key, str(error))
                    if isinstance(error, UnexpectedSampleError):
                        unexpected_failures.append(f"{key!r}: {error}")
                if batch.signals:
                    with self._timer.measure_stage("write"):
                        *arrays, channel_errors = rows
                        if isinstance(signal_type := self._config.signal, Field):
                            add_error_columns(batch.index_rows, signal_type, channel_errors)
                        writer.add_rows(batch.index_rows, *arrays)
        except ShardError as error:
            return error
        with self._timer.measure_stage("write"):
            written_part, summary = writer.write(self._store, part)
        seconds.update(self._timer.drain_seconds())
        return WorkUnitResult(written_part, summary, dict(seconds), unexpected_failures)

    def has_usable_sample(self, shards: Sequence[Shard]) -> bool:
        """Return whether this worker can decode any one of a few samples from across `shards`."""
        return probe_samples(shards, self._config, self._decoder.decode_sample)

    def _fetch_chunks(self, shard: Shard, refs: Sequence[SampleRef]) -> Iterator[Sequence[Sample]]:
        chunks = constrained_batches(
            read_samples(self._open_shard(shard), refs),
            _MAX_CHUNK_BYTES,
            get_len=lambda sample: sum(map(len, sample.contents.values())),
            strict=False,
        )
        return prefetch_items(self._timer.measure_items("fetch", chunks), 1)

    def _encode_chunks(
        self, chunks: Iterator[Sequence[Sample]], may_defer: bool, seconds: Counter[str]
    ) -> Iterator[tuple[DecodedBatch, Any]]:
        """Yield each batch of `chunks` with its `EncodedBatch`. Adds the encoder's `seconds`."""
        pending: deque[tuple[DecodedBatch, Callable[[], Any]]] = deque()

        def collect_batches(max_pending_count: int) -> Iterator[tuple[DecodedBatch, Any]]:
            while len(pending) > max_pending_count:
                batch, wait_for_result = pending.popleft()
                rows, encoder_seconds = wait_for_result()
                seconds.update(encoder_seconds)
                if rows is None and batch.signals:
                    # Decoding each file on the CPU makes the invalid one fail alone.
                    yield from self._encode_chunks(iter([batch.samples]), False, seconds)
                else:
                    yield batch, rows

        for chunk in chunks:
            batches = self._decoder.iter_batches(chunk, may_defer)
            while submitted := self._submit_next_batch(batches):
                pending.append(submitted)
                yield from collect_batches(_MAX_PENDING_BATCHES - 1)
        yield from collect_batches(0)

    def _submit_next_batch(
        self, batches: Iterator[DecodedBatch]
    ) -> tuple[DecodedBatch, Callable[[], Any]] | None:
        with self._compute_semaphore:
            with self._timer.measure_stage("decode"):
                batch = next(batches, None)
            if batch is None:
                return None
            return batch, self._submit_batch(batch.signals) if batch.signals else lambda: (None, {})
