"""`fit_perceptual`, which adds a perceptual decoder to a fitted image model."""

# Evaluating `tnf_core.Tokenizer`, as even `Format.STRING` does, would import torch.
from __future__ import annotations

import os
from functools import partial
from typing import Unpack

import tnf_core
from jobs.api.arguments import Url, make_config_sources
from jobs.api.calls import api_function, get_start_time, load_result
from jobs.api.inputs import Inputs, is_url, open_inputs
from jobs.api.job_size import is_short_training
from jobs.api.model_settings import resolve_input, resolve_model_settings
from jobs.config_loader import ConfigSources, reject_unused_settings, resolve_perceptual_settings
from jobs.options import PerceptualOptions
from pipeline.executors.factory import run_job
from pipeline.stages.fit_perceptual import fit_perceptual_decoder
from tnf_core.artifacts.filenames import PERCEPTUAL_DIRECTORY
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.artifacts.pretrained import is_pretrained_name
from tnf_core.config import TrainSettings
from tnf_core.errors import ShardError, TnfError
from tnf_core.kinds import Image


@api_function
def fit_perceptual(
    inputs: Inputs, model: Url, **options: Unpack[PerceptualOptions]
) -> tnf_core.Tokenizer:
    """Add a perceptual decoder to a fitted image model. An interrupted call resumes.

    It adds plausible texture in `decode(..., perceptual=True)`. Tokens and stores stay valid.

    Args:
        inputs: Paths, URLs or patterns of the training images, or an array or a dataset.
        model: A model directory, a store, or the output of `run`. Its decoder's directory receives
            the subdirectory `perceptual`.

    Returns:
        The model, on the CPU.

    Raises:
        ConflictError: If `model` has a perceptual decoder from other data or settings.
        ShardError: If corrupt shards were skipped. The perceptual decoder has been written.
    """
    start_time = get_start_time()
    if not is_url(model) or is_pretrained_name(model):
        raise TnfError(
            "the perceptual decoder is written to the model's directory, so the model must be a "
            "path or a URL; first write it there with `Tokenizer.load(...).save(DIRECTORY)`"
        )
    directory = DecoderMetadata.resolve_directory(os.fspath(model))
    fitted = DecoderMetadata.read(directory).config
    if not isinstance(fitted.signal, Image):
        raise TnfError(
            f"a perceptual decoder is for signal.kind=image, but {directory.url} has "
            f"signal.kind={fitted.signal.kind}; pass an image model"
        )
    settings, overrides = resolve_perceptual_settings(make_config_sources(options))
    # The decoder's budget and annotations do not apply.
    unlabeled = fitted.input.without_annotations()
    inherited = fitted.model_copy(update={"train": TrainSettings(), "input": unlabeled})
    sources = ConfigSources(overrides=overrides)
    config, run_settings = resolve_model_settings(sources, directory, inherited)
    reject_unused_settings(config, [overrides])
    output = directory / PERCEPTUAL_DIRECTORY
    with open_inputs(inputs, config, output) as urls:
        config, shards = resolve_input(urls, config, sources, None, output)
        job = partial(
            fit_perceptual_decoder, shards, directory, config, settings, start_time=start_time
        )
        shard_errors = run_job(job, run_settings, partial(is_short_training, config.train))
    if shard_errors:
        raise ShardError(
            f"the perceptual decoder was fitted without {len(shard_errors)} corrupt shards: "
            f"{shard_errors[0]}"
        )
    return load_result(lambda: tnf_core.Tokenizer.load(directory.url))
