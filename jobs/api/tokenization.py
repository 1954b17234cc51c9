"""The first job: `fit`, `tokenize`, and `run`, which does both."""

# Evaluating `tnf_core.Tokenizer`, as even `Format.STRING` does, would import torch.
from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Unpack

import tnf_core
from jobs.api.arguments import Url, make_config_sources
from jobs.api.calls import api_function, get_start_time, load_result
from jobs.api.inputs import (
    Inputs,
    Model,
    load_fitted_model,
    open_inputs,
    open_model,
    select_default_preset,
)
from jobs.api.job_size import is_short_tokenization, is_short_training
from jobs.api.model_settings import resolve_fit_settings, resolve_input, resolve_model_settings
from jobs.api.stores import STORE_NAME, write_run_report
from jobs.config_loader import ConfigSources
from jobs.options import FitOptions, RunOptions, TokenizeOptions
from pipeline.executors.base import Executor
from pipeline.executors.factory import run_job
from pipeline.inputs.discovery import Shard
from pipeline.stages.fit.driver import fit_decoder
from pipeline.stages.tokenize.driver import tokenize_shards, validate_failure_rate
from tnf_core.artifacts.filenames import METADATA_FILE
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.artifacts.pretrained import DEFAULT_MODEL
from tnf_core.config import Config, RunSettings
from tnf_core.errors import ConflictError, ShardError, TnfError
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import MODEL_DIRECTORY, Manifest

log = logging.getLogger("tnf")

_MODEL_NAME = "model"


@api_function
def run(
    inputs: Inputs, output: Url, *, parent: Model | None = None, **options: Unpack[RunOptions]
) -> tnf_core.TokenStore:
    """Fit a tokenizer on `inputs`, and tokenize them. An interrupted call resumes.

    Args:
        inputs: Paths, URLs or patterns of the signals, or an array, an xarray object or a dataset.
        output: The directory that receives `model/`, `tokens.zarr` and `report.html`.
        parent: A model to fine-tune, as `--from`.

    Returns:
        The store. Its `tokenizer` is the fitted model.

    Raises:
        ConflictError: If `output` was created from other data or settings.
        TnfError: If more than `max_failures` of the samples failed. The store is still complete.
    """
    start_time, settings = get_start_time(), make_config_sources(options)
    output_directory = Storage(os.fspath(output))
    output_directory.validate_directory()
    model, store = output_directory / _MODEL_NAME, output_directory / STORE_NAME
    if store.list_names() and not model.list_names():
        raise ConflictError(
            f"{store.url} already exists, but its model {model.url} does not; choose another output"
        )
    with _open_fit_input(inputs, settings, model, parent) as (
        config,
        run_settings,
        shards,
        parent_model,
    ):
        job = partial(_fit_and_tokenize, shards, model, store, config, parent_model, start_time)
        config, manifest = run_job(
            job,
            run_settings,
            lambda: is_short_training(config.train) and is_short_tokenization(shards, config),
        )
        write_run_report(store, output_directory, config)
    validate_failure_rate(store, manifest, run_settings)
    return load_result(lambda: tnf_core.TokenStore.open(store.url))


def _fit_and_tokenize(
    shards: Sequence[Shard],
    model: Storage,
    store: Storage,
    config: Config,
    parent_model: Storage | None,
    start_time: float,
    executor: Executor,
) -> tuple[Config, Manifest]:
    # A corrupt shard may have been dropped. The store rejects the loss of a finished one.
    fit_decoder(
        shards,
        model,
        config,
        executor,
        parent_model,
        allow_fewer_shards=True,
        start_time=start_time,
    )
    # Fitting may have inferred signal settings from the training set, and sized the decoder.
    fitted_config = DecoderMetadata.read(model).config.import_signal_type(config.signal.kind)
    config = config.with_signal(fitted_config.signal).model_copy(
        update={"decoder": fitted_config.decoder}
    )
    return config, tokenize_shards(shards, store, model, config, executor)


@api_function
def fit(
    inputs: Inputs, output: Url, *, parent: Model | None = None, **options: Unpack[FitOptions]
) -> tnf_core.Tokenizer:
    """Train the shared decoder on `inputs`. An interrupted call resumes.

    Args:
        inputs: Paths, URLs or patterns of the signals, or an array, an xarray object or a dataset.
        output: The model directory to write.
        parent: A model to fine-tune, as `--from`.

    Returns:
        The fitted model, on the CPU.

    Raises:
        ConflictError: If `output` was created from other data or settings.
        ShardError: If corrupt shards were skipped. The model has been written.
    """
    start_time, settings = get_start_time(), make_config_sources(options)
    model = Storage(os.fspath(output))
    with _open_fit_input(inputs, settings, model, parent) as (
        config,
        run_settings,
        shards,
        parent_model,
    ):
        job = partial(
            fit_decoder, shards, model, config, parent_model=parent_model, start_time=start_time
        )
        shard_errors = run_job(job, run_settings, partial(is_short_training, config.train))
    if shard_errors:
        raise ShardError(
            f"the model was fitted without {len(shard_errors)} corrupt shards: {shard_errors[0]}"
        )
    return load_result(lambda: load_fitted_model(model, config.signal.kind))


@api_function
def tokenize(
    inputs: Inputs,
    output: Url,
    *,
    model: Model | None = None,
    append: bool = False,
    **options: Unpack[TokenizeOptions],
) -> tnf_core.TokenStore:
    """Write the tokens of every sample of `inputs` to a store. An interrupted call resumes.

    Args:
        inputs: Paths, URLs or patterns of the signals, or an array, an xarray object or a dataset.
        output: The store to write.
        model: The fitted model. Its settings apply. The default is the model of an existing
            `output`, or else `pretrained:image-f8c16`.
        append: Add the samples that a complete store lacks, and retry the failed ones.

    Returns:
        The store.

    Raises:
        ConflictError: If `output` was created from other data or settings.
        TnfError: If more than `max_failures` of the samples failed. The store is still complete.
    """
    settings, store = make_config_sources(options), Storage(os.fspath(output))
    with _open_default_model(store) if model is None else open_model(model) as model_directory:
        config, run_settings = resolve_model_settings(settings, model_directory)
        with open_inputs(inputs, config, store) as urls:
            config, shards = resolve_input(urls, config, settings, model_directory, store)
            job = partial(tokenize_shards, shards, store, model_directory, config, append=append)
            manifest = run_job(job, run_settings, partial(is_short_tokenization, shards, config))
    validate_failure_rate(store, manifest, run_settings)
    return load_result(lambda: tnf_core.TokenStore.open(store.url))


@contextmanager
def _open_default_model(store: Storage) -> Iterator[Storage]:
    """Yield the directory of the model of `store`, or of the pretrained model if it has none."""
    store.validate_directory()
    if METADATA_FILE in store.list_names(MODEL_DIRECTORY):
        yield store / MODEL_DIRECTORY
        return
    log.info("no --model is given; using %s, which is for photographs", DEFAULT_MODEL)
    directory = DecoderMetadata.resolve_directory(DEFAULT_MODEL)
    try:
        yield directory
    except TnfError as error:
        if not store.list_names():
            error.args = (
                f"{str(error).replace(directory.url, DEFAULT_MODEL)}. The default model is for "
                "images; for other signals or tokens, pass --model, or fit one with `tnf run`",
            )
        raise


@contextmanager
def _open_fit_input(
    inputs: Inputs, settings: ConfigSources, model: Storage, parent: Model | None
) -> Iterator[tuple[Config, RunSettings, list[Shard], Storage | None]]:
    """Yield the settings for fitting `model`, the shards, and the directory of `parent`."""
    with open_model(parent) if parent else nullcontext() as parent_model:
        preset = select_default_preset(inputs)
        config, run_settings = resolve_fit_settings(settings, model, parent_model, preset)
        with open_inputs(inputs, config, model) as urls:
            config, shards = resolve_input(urls, config, settings, parent_model, model)
            yield config, run_settings, shards, parent_model
