"""The driver side of `tnf tokenize`: encodes shards into parts, and commits the parts."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pipeline.executors.base import Executor, WorkerPool
from pipeline.inputs.discovery import Shard
from pipeline.inputs.kept_columns import infer_kept_schema
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_index import add_declared_classes
from pipeline.inputs.validation import validate_input
from pipeline.stages.tokenize.annotations import validate_stored_annotations
from pipeline.stages.tokenize.committer import Committer, ShardsOutdatedError
from pipeline.stages.tokenize.encoding import EncodeWorker
from pipeline.stages.tokenize.matching import select_new_samples
from pipeline.stages.tokenize.resume import (
    assign_parts,
    list_pending_shards,
    validate_stored_samples_present,
)
from pipeline.stages.tokenize.scheduler import WorkUnitScheduler
from pipeline.stages.tokenize.worker import TokenizeWorker
from tnf_core.config import Config, RunSettings
from tnf_core.errors import ShardError, TnfError
from tnf_core.io.storage import Storage
from tnf_core.store import tables
from tnf_core.store.commit import StoreVersion
from tnf_core.store.creation import initialize_store
from tnf_core.store.manifest import Manifest
from tnf_core.store.parts import CorruptPartError, list_parts

log = logging.getLogger("tnf")


def tokenize_shards(
    shards: Sequence[Shard],
    store: Storage,
    model_directory: Storage,
    config: Config,
    executor: Executor,
    append: bool = False,
) -> Manifest:
    """Encode each sample of `shards` that is not yet in `store`, and commit the new rows.

    The call is idempotent, and duplicate jobs may run it concurrently.

    Args:
        shards: The input.
        store: The token store to create, resume or extend.
        model_directory: The fitted decoder.
        config: The model, input and store settings.
        executor: Runs the workers.
        append: Allow `shards` to differ from the input that `store` was created from.

    Returns:
        The manifest of the complete store.

    Raises:
        ConflictError: If `store` was created with another model, other settings or other input.
        ShardError: If a shard is unreadable. The parts of the other shards are kept for a rerun.
        TnfError: If no sample is usable, or every sample that was tried failed unexpectedly.
    """
    if not store.list_names():
        validate_input(shards, config)
    input_bytes = sum(shard.size for shard in shards)
    infer_schema = partial(infer_kept_schema, shards, config)
    add_classes = partial(add_declared_classes, shards=shards, config=config)
    with initialize_store(
        store, model_directory, config, input_bytes, infer_schema, add_classes, append
    ) as config:
        version = _read_latest_version(store, executor)
        validate_stored_annotations(version, shards, config)
        if list_pending_shards(version, shards, append) or not version.manifest.is_finished:
            make_worker = partial(TokenizeWorker, store, config, executor.settings)
            make_encoder = partial(EncodeWorker, store, config, executor.settings)
            with executor.open_staged_pool(make_worker, make_encoder) as pool:
                log.info("tokenizing %d shards on %s", len(shards), pool)
                while True:
                    with suppress(ShardsOutdatedError):
                        version = _tokenize_pending_shards(pool, executor, version, shards, append)
                        break
                    log.info("another job's commit came first; listing the pending shards again")
                    version = _read_latest_version(store, executor)
        else:
            log.info("%s is up to date", store.url)
    stale_parts = version.commit_log.select_committed_parts(list_parts(store))
    store.remove([part.name for part in stale_parts])
    manifest = version.manifest
    log.info(
        "%s: %d rows, %d failures, mean PSNR %.2f dB",
        *(store.url, manifest.rows, manifest.failures, manifest.mean_psnr),
    )
    if manifest.cropped_fraction:
        log.info(
            "cropping kept %.1f%% of the average image; the index has each crop_box",
            100 * (1 - manifest.cropped_fraction),
        )
    if manifest.failures:
        failure = tables.read_table(store, tables.FAILURES_FILE).slice(0, 1).to_pylist()[0]
        log.warning("the first row of failures.parquet is %r: %s", failure["key"], failure["error"])
    return manifest


def validate_failure_rate(store: Storage, manifest: Manifest, run_settings: RunSettings) -> None:
    """Raise `TnfError` if the fraction of failed samples exceeds `run_settings.max_failures`."""
    sample_count = manifest.rows // (1 + manifest.config.store.flips) + manifest.failures
    if manifest.failures > run_settings.max_failures * sample_count:
        raise TnfError(
            f"{manifest.failures} of {sample_count} samples failed, more than --max-failures "
            f"{run_settings.max_failures:g} allows; see {store.url}/failures.parquet for the errors"
        )


def _read_latest_version(store: Storage, executor: Executor) -> StoreVersion:
    """Complete an interrupted commit, unless it lacks a part, and return the store's version."""
    version = StoreVersion.read(store)
    with suppress(CorruptPartError):
        return version.complete_pending_commits(executor.run_storage_calls)
    return version


def _tokenize_pending_shards(
    pool: WorkerPool,
    executor: Executor,
    version: StoreVersion,
    shards: Sequence[Shard],
    append: bool,
) -> StoreVersion:
    """Tokenize and commit what `version` lacks of `shards`, and return the finished version."""
    pending_shards = list_pending_shards(version, shards, append)
    select_new_samples(pool, version, shards, pending_shards)
    if not append:
        validate_stored_samples_present(version, pending_shards)
    assign_parts(version, pending_shards, list_parts(version.store), append)
    with Committer(version, pending_shards, executor) as committer:
        WorkUnitScheduler(pool, committer, shards, pending_shards).run_tasks()
        start_time = time.monotonic()
        committer.commit_remaining()
    if errors := [pending.error for pending in pending_shards if pending.error]:
        if all(isinstance(error, ShardChangedError) for error in errors):
            raise errors[0]
        raise ShardError(
            f"{errors[0]} (corrupt shards: {len(errors)}). The results of the other shards are "
            "kept; repair or remove the corrupt shards and rerun this command"
        )
    log.info("committed in %.1f s", time.monotonic() - start_time)
    return committer.version
