"""The driver side of `tnf fit`: reserves the model directory and starts the training workers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pipeline.executors.base import Executor
from pipeline.inputs.discovery import Shard
from pipeline.inputs.kept_columns import infer_kept_schema
from pipeline.inputs.validation import validate_input
from pipeline.undertraining import log_training_result
from tnf_core.artifacts.filenames import (
    CHECKPOINT_FILE,
    FIT_REQUEST_FILE,
    LABELS_FILE,
    LOGS_DIRECTORY,
    METADATA_FILE,
    PARENT_MODEL_DIRECTORY,
    PLAN_FILE,
    STATISTICS_FILE,
)
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.artifacts.requests import Request, parse_stored_settings, reserve_output
from tnf_core.config import Config
from tnf_core.errors import ConflictError
from tnf_core.io.hashing import compute_short_hash
from tnf_core.io.storage import Storage

log = logging.getLogger("tnf")


def fit_decoder(
    shards: Sequence[Shard],
    model_directory: Storage,
    config: Config,
    executor: Executor,
    parent_model: Storage | None = None,
    allow_fewer_shards: bool = False,
    start_time: float | None = None,
) -> list[str]:
    """Fit a decoder on `shards`, or resume an interrupted fit. A finished model is left as it is.

    Args:
        shards: The training data.
        model_directory: Receives the checkpoints and the model.
        config: The model and training settings.
        executor: Runs the workers.
        parent_model: The directory of a model that provides the initial weights.
        allow_fewer_shards: Accept an existing model whose shards are a superset of `shards`.
        start_time: The `time.time()` from which `train.minutes` counts.

    Returns:
        The error message of each shard that training skipped.

    Raises:
        ConflictError: If `model_directory` was created from other shards or settings.
    """
    parent_metadata = DecoderMetadata.read(parent_model) if parent_model else None
    if not model_directory.list_names():
        validate_input(shards, config)
        infer_kept_schema(shards, config)  # Otherwise `tnf run` would fail only after fitting.
    shard_errors = []
    settings = config.model_dump(mode="json", exclude={"store"})
    settings["--from"] = parent_metadata and parent_metadata.fingerprint[:16]
    with reserve_model_directory(model_directory, shards, settings, allow_fewer_shards):
        if METADATA_FILE in model_directory.list_names():
            log.info("%s is already fitted", model_directory.url)
        else:
            if parent_model and parent_metadata:
                parent_weights = parent_metadata.read_weights(parent_model)
                parent_metadata.write(model_directory / PARENT_MODEL_DIRECTORY, parent_weights)
            train = partial(
                _run_worker,
                shards,
                model_directory,
                config,
                executor.settings,
                bool(parent_model),
                start_time=start_time,
            )
            errors_by_rank = executor.run_training(
                train, lambda: model_directory.get_revision(CHECKPOINT_FILE)
            )
            shard_errors = sorted({error for errors in errors_by_rank for error in errors})
    model_directory.remove([CHECKPOINT_FILE, PLAN_FILE, LABELS_FILE, STATISTICS_FILE])
    log_training_result(model_directory, DecoderMetadata.read(model_directory))
    return shard_errors


@contextmanager
def reserve_model_directory(
    model_directory: Storage,
    shards: Sequence[Shard],
    settings: Request,
    allow_fewer_shards: bool = False,
    advice: str | None = None,
) -> Iterator[None]:
    """Record `settings` and `shards` in the request file, or validate them against it.

    `advice` replaces that of a `ConflictError`.
    """
    # Shards are compared by URL only, so that a corrupt one can be repaired and the command rerun.
    urls_by_hash = {compute_short_hash(shard.url): shard.url for shard in shards}
    with reserve_output(
        model_directory,
        FIT_REQUEST_FILE,
        {"settings": settings, "shards": list(urls_by_hash)},
        [
            f"{LOGS_DIRECTORY}/*",
            PLAN_FILE,
            LABELS_FILE,
            STATISTICS_FILE,
            f"{PARENT_MODEL_DIRECTORY}/*",
        ],
        [CHECKPOINT_FILE, METADATA_FILE],
        lambda request: parse_stored_settings(Config, request["settings"]),
        advice,
    ) as stored_request:
        stored_hashes = stored_request["shards"]
        new_urls = sorted(
            urls_by_hash[url_hash] for url_hash in urls_by_hash.keys() - stored_hashes
        )
        if new_urls or (len(urls_by_hash) < len(stored_hashes) and not allow_fewer_shards):
            difference = (
                f"and {new_urls[0]} is not among them" if new_urls else f"not {len(urls_by_hash)}"
            )
            advice = advice or (
                "choose another output, or add shards to a store with `tnf tokenize --append`"
            )
            raise ConflictError(
                f"{model_directory.url} was created from other data: {len(stored_hashes)} shards, "
                f"{difference}. Nothing was changed; {advice}"
            )
        yield


def _run_worker(*arguments: Any, **options: Any) -> list[str]:
    # Deferred, so that the driver does not import torch.
    from pipeline.stages.fit.worker import run_fit_worker

    return run_fit_worker(*arguments, **options)
