"""The driver side of `tnf learn`: reserves the output directories and starts the workers."""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pipeline.executors.base import Executor
from pipeline.undertraining import log_training_result
from tnf_core.artifacts.filenames import (
    CHECKPOINT_FILE,
    LEARN_REQUEST_FILE,
    LOGS_DIRECTORY,
    METADATA_FILE,
    PLAN_FILE,
)
from tnf_core.artifacts.metadata import EncoderMetadata, PriorMetadata
from tnf_core.artifacts.requests import parse_stored_settings, reserve_output
from tnf_core.io.storage import Storage
from tnf_core.io.versioned_json import validate_same_settings
from tnf_core.learn_config import LearnConfig
from tnf_core.store.manifest import Manifest

log = logging.getLogger("tnf")

_DECODER_REFERENCE_KEY = "the store's decoder"
# The time of writing the report, relative to that of importing torch. Both grow with the load.
_REPORT_TIME_IN_IMPORTS = 1.5
_METADATA_CLASSES: dict[str, Any] = {"prior": PriorMetadata, "encoder": EncoderMetadata}


def train_networks(
    store: Storage,
    output_directory: Storage,
    network_names: Sequence[str],
    config: LearnConfig,
    executor: Executor,
    start_time: float | None = None,
) -> None:
    """Train networks on the tokens in `store`, one after the other, or resume training them.

    Args:
        store: A complete token store.
        output_directory: Receives one subdirectory per network.
        network_names: "prior", "encoder" or both. They divide `config.train.minutes` equally.
        config: The network and training settings.
        executor: Runs the workers.
        start_time: The `time.time()` from which `train.minutes` counts.

    Raises:
        ConflictError: If `output_directory` was created from another store or other settings.
    """
    manifest = Manifest.read(store).validate_complete(store)
    minutes = config.train.minutes and config.train.minutes / len(network_names)
    train_settings = config.train.model_copy(update={"minutes": minutes})
    config = config.model_copy(update={"train": train_settings})
    output_directory.validate_directory()
    _validate_same_decoder(output_directory, manifest)
    directories = {name: output_directory / name for name in network_names}
    with ExitStack() as reservations:
        for name, directory in directories.items():
            reservations.enter_context(
                _reserve_network_directory(directory, name, manifest, config)
            )
        pending_names = [
            name for name in network_names if METADATA_FILE not in directories[name].list_names()
        ]
        if pending_names:
            checkpoint_paths = [f"{name}/{CHECKPOINT_FILE}" for name in network_names]
            executor.run_training(
                partial(
                    _run_worker,
                    store,
                    output_directory,
                    pending_names,
                    config,
                    start_time=start_time,
                ),
                lambda: [output_directory.get_revision(path) for path in checkpoint_paths],
            )
    for name, directory in directories.items():
        directory.remove([CHECKPOINT_FILE, PLAN_FILE])
        log_training_result(directory, _METADATA_CLASSES[name].read(directory))
    if "encoder" in directories:
        log.info(
            "the encoder completes partial observations, in `tnf infer`; tokens come from the "
            "tokenizer, %s/model",
            store.url,
        )


def _validate_same_decoder(output_directory: Storage, manifest: Manifest) -> None:
    """Raise `ConflictError` if either network in `output_directory` is for another decoder."""
    for name in _METADATA_CLASSES:
        if content := output_directory.read_if_present(f"{name}/{LEARN_REQUEST_FILE}"):
            validate_same_settings(
                (output_directory / name).url,
                {_DECODER_REFERENCE_KEY: json.loads(content)[_DECODER_REFERENCE_KEY]},
                {_DECODER_REFERENCE_KEY: manifest.fingerprint[:16]},
            )


@contextmanager
def _reserve_network_directory(
    directory: Storage, network_name: str, manifest: Manifest, config: LearnConfig
) -> Iterator[None]:
    """Record the store and the settings in the request file, or validate them against it."""
    request = {
        _DECODER_REFERENCE_KEY: manifest.fingerprint[:16],
        "the store's rows": f"{manifest.rows}, of mean PSNR {manifest.mean_psnr:.6f}",
        **config.model_dump(mode="json", include={network_name, "train"}),
    }

    def extract_settings(stored_request: dict[str, Any]) -> dict[str, Any]:
        settings = parse_stored_settings(LearnConfig, stored_request)
        minutes = settings["train"]["minutes"]
        # A finished network was given all of train.minutes or half of it, depending on --only.
        is_finished = METADATA_FILE in directory.list_names()
        if is_finished and minutes and config.train.minutes in (minutes / 2, minutes * 2):
            settings["train"]["minutes"] = config.train.minutes
        return settings

    with reserve_output(
        directory,
        LEARN_REQUEST_FILE,
        request,
        [PLAN_FILE, f"{LOGS_DIRECTORY}/*"],
        [CHECKPOINT_FILE, METADATA_FILE],
        extract_settings,
    ):
        yield


def _run_worker(*arguments: Any, **options: Any) -> None:
    import_start = time.monotonic()
    # Deferred, so that the driver does not import torch.
    from pipeline.stages.learn.worker import run_learn_worker

    options["report_seconds"] = _REPORT_TIME_IN_IMPORTS * (time.monotonic() - import_start)
    run_learn_worker(*arguments, **options)
