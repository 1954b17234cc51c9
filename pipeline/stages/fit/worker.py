"""One rank of `tnf fit`. It does not depend on Ray, and also runs as a single process."""

from collections.abc import Sequence

import safetensors.torch
import torch

from pipeline.executors.worker_process import validate_shared_storage
from pipeline.inputs.discovery import Shard
from pipeline.inputs.sample_index import add_declared_classes
from pipeline.stages.fit.dataset import ShardDataset
from pipeline.stages.fit.field_dataset import FieldDataset
from pipeline.stages.fit.field_statistics import infer_field_settings
from pipeline.stages.fit.sizing import select_decoder_size
from pipeline.stages.fit.statistics import compute_dataset_statistics, parse_statistics
from pipeline.training_loop import load_or_compute_json, train_and_log
from tnf_core.artifacts.filenames import (
    FIT_REQUEST_FILE,
    LABELS_FILE,
    PARENT_MODEL_DIRECTORY,
    STATISTICS_FILE,
)
from tnf_core.artifacts.labels import extend_classes
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import Config, RunSettings
from tnf_core.decoders import build_decoder
from tnf_core.io.storage import Storage
from tnf_core.kinds import Field
from tnf_core.training import distributed


def run_fit_worker(
    shards: Sequence[Shard],
    model_directory: Storage,
    config: Config,
    run_settings: RunSettings,
    has_parent_model: bool,
    device: torch.device,
    start_time: float | None = None,
) -> list[str]:
    """Train a decoder on `shards`, resuming from any checkpoint. Rank 0 writes the model.

    `model_directory` must contain the request file and, if `has_parent_model`, the driver's copy
    of the parent model. Returns the error message of each shard that this rank skipped.
    """
    validate_shared_storage(model_directory, FIT_REQUEST_FILE)
    if isinstance(signal := config.signal, Field) and signal.needs_statistics:
        settings = load_or_compute_json(
            model_directory,
            STATISTICS_FILE,
            lambda: infer_field_settings(shards, signal).model_dump(mode="json"),
        )
        config = config.with_signal(Field.model_validate(settings))
    elif config.signal.needs_statistics:
        bounds = load_or_compute_json(
            model_directory, STATISTICS_FILE, lambda: compute_dataset_statistics(shards, config)
        )
        minimum, maximum = map(parse_statistics, bounds)
        config = config.with_signal(config.signal.with_statistics(minimum, maximum))
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    dataset_class = FieldDataset if isinstance(signal, Field) else ShardDataset
    dataset = dataset_class(shards, config, rank, world_size, torch.get_num_threads())
    class_names = load_or_compute_json(
        model_directory,
        LABELS_FILE,
        lambda: sorted(set().union(*distributed.all_gather_object(dataset.list_class_names()))),
    )

    may_enlarge = run_settings.enlarge_on_gpu and not has_parent_model
    config = select_decoder_size(config, may_enlarge, device, model_directory)
    torch.manual_seed(config.train.seed)
    decoder = build_decoder(config)
    parent_model = model_directory / PARENT_MODEL_DIRECTORY
    parent_metadata = DecoderMetadata.read(parent_model) if has_parent_model else None
    if parent_metadata:
        weights = safetensors.torch.load(parent_metadata.read_weights(parent_model))
        parent_count, count = (
            getattr(item.decoder, "exact_steps", 0) for item in (parent_metadata.config, config)
        )
        if parent_count != count:  # The exact steps then start untrained.
            weights.pop("exact_rates", None)
        decoder.load_state_dict(weights, strict=parent_count == count)
    decoder.to(device)
    if run_settings.compile:
        decoder.compile_kernels()

    history = train_and_log(
        decoder.recipe(dataset),
        config.train,
        "fit",
        model_directory,
        dataset.is_held_out,
        start_time,
    )
    if not rank:
        classes = parent_metadata.classes if parent_metadata else []
        metadata = DecoderMetadata(
            config=config,
            classes=extend_classes(add_declared_classes(classes, shards, config), class_names),
            history=history,
            parent_steps=parent_metadata.count_steps() if parent_metadata else 0,
            is_held_out=dataset.is_held_out,
        )
        metadata.write(model_directory, safetensors.torch.save(decoder.state_dict()))
    return list(dataset.shard_errors.values())
