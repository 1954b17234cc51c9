"""`tnf fit-perceptual`: trains the perceptual decoder of a fitted model, in its subdirectory."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pipeline.executors.base import Executor
from pipeline.executors.worker_process import validate_shared_storage
from pipeline.inputs.discovery import Shard
from pipeline.inputs.validation import validate_input
from pipeline.stages.fit.driver import reserve_model_directory
from pipeline.undertraining import log_training_result
from tnf_core.artifacts.filenames import (
    CHECKPOINT_FILE,
    FIT_REQUEST_FILE,
    METADATA_FILE,
    PERCEPTUAL_DIRECTORY,
    PLAN_FILE,
)
from tnf_core.artifacts.metadata import DecoderMetadata, PerceptualMetadata
from tnf_core.config import Config
from tnf_core.errors import ConflictError
from tnf_core.io.storage import Storage
from tnf_core.perceptual_config import PerceptualSettings

if TYPE_CHECKING:
    import torch

log = logging.getLogger("tnf")


def fit_perceptual_decoder(
    shards: Sequence[Shard],
    model_directory: Storage,
    config: Config,
    settings: PerceptualSettings,
    executor: Executor,
    start_time: float | None = None,
) -> list[str]:
    """Train a perceptual decoder on `shards`, or resume training it. The decoder is not modified.

    Args:
        shards: The training images.
        model_directory: The fitted decoder.
        config: The decoder's settings, with this command's budget, input and image size.
        settings: The perceptual decoder's settings.
        executor: Runs the workers.
        start_time: The `time.time()` from which `train.minutes` counts.

    Returns:
        The error message of each shard that training skipped.

    Raises:
        ConflictError: If the model has a perceptual decoder from other shards or settings.
    """
    directory, shard_errors = model_directory / PERCEPTUAL_DIRECTORY, []
    names = directory.list_names()
    if not names:
        validate_input(shards, config)
    request = config.model_dump(mode="json", include={"signal", "train", "input"})
    request["perceptual"] = settings.model_dump(mode="json")
    request["the decoder"] = DecoderMetadata.read(model_directory).fingerprint[:16]
    advice = f"to train another perceptual decoder, first delete {directory.url}"
    if names and FIT_REQUEST_FILE not in names:
        raise ConflictError(f"{directory.url} already exists. Nothing was changed; {advice}")
    with reserve_model_directory(directory, shards, request, advice=advice):
        if METADATA_FILE in names:
            log.info("%s is already fitted", directory.url)
        else:
            errors_by_rank = executor.run_training(
                partial(
                    _run_worker, shards, model_directory, config, settings, start_time=start_time
                ),
                lambda: directory.get_revision(CHECKPOINT_FILE),
            )
            shard_errors = sorted({error for errors in errors_by_rank for error in errors})
    directory.remove([CHECKPOINT_FILE, PLAN_FILE])
    log_training_result(directory, PerceptualMetadata.read(directory))
    return shard_errors


def _run_worker(
    shards: Sequence[Shard],
    model_directory: Storage,
    config: Config,
    settings: PerceptualSettings,
    device: torch.device,
    start_time: float | None,
) -> list[str]:
    """Train as one rank, and return the errors of its shards. Rank 0 writes the network."""
    # Deferred, so that the driver does not import torch.
    import safetensors.torch
    import torch

    from pipeline.stages.fit.dataset import ShardDataset
    from pipeline.training_loop import load_or_compute_json, train_and_log
    from tnf_core.perceptual.training import PerceptualTraining, apply_device_defaults
    from tnf_core.tokenizer.model_directory import load_decoder
    from tnf_core.training import distributed

    directory = model_directory / PERCEPTUAL_DIRECTORY
    validate_shared_storage(directory, FIT_REQUEST_FILE)
    decoder_metadata = DecoderMetadata.read(model_directory)
    decoder = load_decoder(model_directory, decoder_metadata, config).to(device)
    settings = PerceptualSettings.model_validate(
        load_or_compute_json(
            directory, PLAN_FILE, apply_device_defaults(settings, device).model_dump
        )
    )
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    dataset = ShardDataset(shards, config, rank, world_size, torch.get_num_threads())
    torch.manual_seed(config.train.seed)
    module = PerceptualTraining(decoder, settings, dataset)
    history = train_and_log(
        module, config.train, "perceptual", directory, dataset.is_held_out, start_time
    )
    if not rank:
        metadata = PerceptualMetadata(
            decoder_fingerprint=decoder_metadata.fingerprint,
            settings=settings,
            history=history,
            is_held_out=dataset.is_held_out,
        )
        metadata.write(directory, safetensors.torch.save(module.network.state_dict()))
    return list(dataset.shard_errors.values())
