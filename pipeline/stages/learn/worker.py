"""One rank of `tnf learn`. It does not depend on Ray, and also runs as a single process."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from pipeline.executors.worker_process import validate_shared_storage
from pipeline.progress import report_activity
from pipeline.report import previews
from pipeline.training_loop import load_or_compute_json, train_and_log
from tnf_core.artifacts.filenames import (
    DECODER_DIRECTORY,
    LEARN_REQUEST_FILE,
    METADATA_FILE,
    PLAN_FILE,
    PREVIEW_FILE,
)
from tnf_core.artifacts.metadata import (
    DecoderMetadata,
    EncoderMetadata,
    LearnedModelMetadata,
    PriorMetadata,
)
from tnf_core.artifacts.perceptual import copy_perceptual_decoder
from tnf_core.decoders import Decoder
from tnf_core.encoders.gaussian_process import GaussianProcess
from tnf_core.encoders.gaussian_process_training import GaussianProcessTraining
from tnf_core.encoders.inference import build_encoder_network
from tnf_core.encoders.training import EncoderTraining, resolve_encoder_settings
from tnf_core.io.storage import Storage
from tnf_core.learn_config import EncoderSettings, LearnConfig, PriorSettings
from tnf_core.prior.denoiser import Denoiser
from tnf_core.prior.training import PriorTraining, resolve_prior_settings
from tnf_core.store.reader import TokenStore
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule

log = logging.getLogger("tnf")


class _TrainingSetup(NamedTuple):
    module: TrainingModule
    get_final_network: Callable[[], nn.Module]
    """Returns the network whose weights are saved after training."""
    metadata: LearnedModelMetadata


def run_learn_worker(
    store_directory: Storage,
    output_directory: Storage,
    network_names: Sequence[str],
    config: LearnConfig,
    device: torch.device,
    start_time: float | None = None,
    report_seconds: float = 0,
) -> None:
    """Train each unfinished network of `network_names` on the tokens in `store_directory`.

    Rank 0 writes the network, a copy of the decoder and a preview image to the subdirectory of
    `output_directory` that has the network's name. The first network's `train.minutes` counts from
    `start_time`, and the second's from where that budget ends. The last network leaves
    `report_seconds` of its budget for the driver.
    """
    validate_shared_storage(output_directory / network_names[0], LEARN_REQUEST_FILE)
    store = TokenStore.open(store_directory.url)
    decoder = store.tokenizer.to(device).decoder
    dataset = TokenDataset(store, config.train.held_out, config.train.seed)
    if dataset.crop_shape:
        decoder = decoder.with_shape(dataset.crop_shape)
        if not distributed.get_rank():
            log.info("training on random crops of size %s", "x".join(map(str, dataset.crop_shape)))
    decoder_reference = {
        "decoder_fingerprint": store.manifest.fingerprint,
        "decoder_mse": 10 ** (-(store.manifest.mean_psnr or 0) / 10),
    }
    # Both networks are built before either is trained, so that an invalid setting fails early.
    setups = {}
    for name in network_names:
        directory = output_directory / name
        if not distributed.broadcast_object(partial(directory.get_revision, METADATA_FILE)):
            torch.manual_seed(config.train.seed)
            setups[name] = _BUILDERS[name](directory, config, decoder, dataset, decoder_reference)
    for name in list(setups):
        directory = output_directory / name
        module, get_final_network, metadata = setups.pop(name)
        if start_time and not setups:
            start_time -= report_seconds
        history = train_and_log(
            module, config.train, name, directory, dataset.is_held_out, start_time
        )
        if not distributed.get_rank():
            _copy_decoder(dataset, directory / DECODER_DIRECTORY)
            metadata.history, metadata.is_held_out = history, dataset.is_held_out
            metadata.write(directory, safetensors.torch.save(get_final_network().state_dict()))
            render = (
                previews.render_prior_preview
                if name == "prior"
                else previews.render_encoder_preview
            )
            with report_activity(name, "rendering the report's preview"):
                directory.write(PREVIEW_FILE, render(directory.url, dataset, decoder.device))
        distributed.wait_for_all_ranks()
        if start_time:
            start_time = min(start_time + 60 * (config.train.minutes or 0), time.time())


def _copy_decoder(dataset: TokenDataset, destination: Storage) -> None:
    """Copy the store's decoder, with the signal size that the networks were trained on."""
    source = dataset.store.get_model_directory()
    metadata = DecoderMetadata.read(source)
    if dataset.crop_shape:
        metadata.config = metadata.config.with_fixed_size(dataset.crop_shape)
    metadata.write(destination, metadata.read_weights(source))
    copy_perceptual_decoder(source, destination, metadata.fingerprint)


def _build_prior_setup(
    directory: Storage,
    config: LearnConfig,
    decoder: Decoder,
    dataset: TokenDataset,
    decoder_reference: dict[str, Any],
) -> _TrainingSetup:
    token_shape, device = decoder.config.tokens, decoder.device
    resolved_settings = resolve_prior_settings(config.prior, token_shape[0], device)
    stored_settings = load_or_compute_json(directory, PLAN_FILE, resolved_settings.model_dump)
    settings = PriorSettings.model_validate(stored_settings)
    label_counts = dataset.count_labels() if settings.labels else {}
    denoiser = Denoiser(settings, token_shape, len(label_counts)).to(device)
    module = PriorTraining(denoiser, settings, dataset, [*label_counts])
    metadata = PriorMetadata(
        settings=settings,
        labels=[*label_counts],
        label_counts=[*label_counts.values()],
        classes=dataset.store.classes,
        **decoder_reference,
    )
    return _TrainingSetup(module, module.get_ema_denoiser, metadata)


def _build_encoder_setup(
    directory: Storage,
    config: LearnConfig,
    decoder: Decoder,
    dataset: TokenDataset,
    decoder_reference: dict[str, Any],
) -> _TrainingSetup:
    resolved_settings = resolve_encoder_settings(config.encoder, decoder)
    stored_settings = load_or_compute_json(directory, PLAN_FILE, resolved_settings.model_dump)
    settings = EncoderSettings.model_validate(stored_settings)
    network = build_encoder_network(settings, decoder, decoder_reference["decoder_mse"])
    network.to(decoder.device)
    module: TrainingModule
    if isinstance(network, GaussianProcess):
        module = GaussianProcessTraining(network, decoder, dataset, config.train.steps)
    else:
        module = EncoderTraining(network, decoder, dataset)
    metadata = EncoderMetadata(settings=settings, **decoder_reference)
    return _TrainingSetup(module, lambda: network, metadata)


_BUILDERS = {"prior": _build_prior_setup, "encoder": _build_encoder_setup}
