"""Infers reconstructions, uncertainty maps, tokens and samples from partial observations."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import torch
from more_itertools import duplicates_everseen

from pipeline.inputs.discovery import (
    find_scene_directories,
    has_extension,
    walk_directories,
)
from pipeline.output_record import find_output_extension, reserve_files
from pipeline.progress import Progress
from pipeline.writers import FileWriter
from tnf_core import Encoder, Prior
from tnf_core.artifacts.filenames import METADATA_FILE
from tnf_core.artifacts.metadata import EncoderMetadata
from tnf_core.errors import ConflictError, SampleError, TnfError
from tnf_core.evaluation.uncertainty import render_std_rows
from tnf_core.evaluation.visualization import make_image_grid
from tnf_core.formats.npy import write_array
from tnf_core.forward import Observed, observe_masked_grid
from tnf_core.forward.batching import collate_by_shape
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import format_url, resolve_url
from tnf_core.kinds import Kind, Reading
from tnf_core.kinds.base import Frame
from tnf_core.kinds.loading import read_signal_path

log = logging.getLogger("tnf")

_ENCODER_BATCH_SIZE = 16
_RESULT_FILE_PATTERN = re.compile(r"\.(tokens\.npy|sample0\.\w+)$")


class InferOptions(NamedTuple):
    """The arguments of `tnf infer`."""

    run_directory: str
    """The output directory of `tnf learn`."""
    observations: str
    """The URL of one observation, or of a directory of observations."""
    output_directory: str
    refine: int = 0
    """Token optimization steps after the encoder's prediction."""
    samples: int = 0
    """Posterior samples per observation."""
    seed: int = 0
    views: int | None = None
    """The number of turntable views to render of a scene."""
    poses: str | None = None
    """The URL of a scene whose cameras replace the turntable."""
    allow_kind: str | None = None
    """The custom signal type that the model may import."""
    overwrite: bool = False
    """Allow replacing files that were not written for this request."""


def validate_seed(options: InferOptions) -> None:
    """Raise `TnfError` if `options` has a seed, but no samples."""
    if options.seed and not options.samples:
        raise TnfError(f"--seed {options.seed} has no effect without --samples; omit --seed")


def infer_files(options: InferOptions, device: torch.device) -> list[str]:
    """Write the encoder's results and the posterior samples for each of `options.observations`.

    Returns the URLs of the files.

    Raises:
        ConflictError: If the results would be written to a directory of observations, or would
            replace a file of another request without `options.overwrite`.
        TnfError: If there is no observation, or the prior and the encoder have different decoders.
            Also if any observation failed, after the results of the others have been written.
    """
    prior, encoder = _load_networks(options, device)
    tokenizer = (encoder or prior).tokenizer  # type: ignore[union-attr]
    signal_type = tokenizer.signal_type.with_observation_settings()
    output_directory = Storage(options.output_directory)
    paths = _find_observations(signal_type, options.observations, output_directory)
    writer = FileWriter(tokenizer, output_directory, None, options.views, options.poses)
    request = {
        "command": "infer",
        "networks": [network and network.metadata.fingerprint for network in (prior, encoder)],
        "observations": Storage(options.observations).url,
        "refine": options.refine,
        "samples": options.samples,
        "seed": options.seed,
        **writer.rendering_options,
    }
    with reserve_files(
        output_directory,
        request,
        partial(_is_result_file, signal_type, paths, options.samples, bool(encoder)),
        overwrite=options.overwrite,
        subdirectories=map(posixpath.dirname, paths),
    ) as urls:
        failures = _write_results(prior, encoder, paths, writer, options)
    if written_count := len(paths) - len(failures):
        log.info("wrote the results for %d signals to %s", written_count, output_directory.url)
    if failures:
        raise TnfError(
            f"{len(failures)} of {len(paths)} observations failed; the first failure: {failures[0]}"
        )
    return urls


def _is_result_file(
    signal_type: Kind, paths: dict[str, str], sample_count: int, has_encoder: bool, filename: str
) -> bool:
    """Return whether `filename` is a result for one of `paths`, which is keyed by file stem."""
    stem, _, extension = filename.rpartition(".")
    parent_stem, _, suffix = stem.rpartition(".")
    observation_stems = [stem] if has_encoder and stem in paths else []
    if parent_stem in paths:
        if has_encoder and f"{suffix}.{extension}" in ("tokens.npy", "std.npy", "std.png"):
            return True
        if suffix in (f"sample{index}" for index in range(sample_count)):
            observation_stems.append(parent_stem)
    for observation_stem in observation_stems:
        with suppress(SampleError):  # An unreadable observation has no results.
            frame = read_signal_path(signal_type, paths[observation_stem]).frame
            if extension == find_output_extension(signal_type, frame):
                return True
    return False


def _write_results(
    prior: Prior | None,
    encoder: Encoder | None,
    paths: dict[str, str],
    writer: FileWriter,
    options: InferOptions,
) -> list[SampleError]:
    """Write the results for `paths`, which is keyed by file stem, and return the failures."""
    tokenizer = (encoder or prior).tokenizer  # type: ignore[union-attr]
    signal_type = tokenizer.signal_type.with_observation_settings()
    failures: list[SampleError] = []
    progress, processed_count = Progress(), 0

    def publish_count(fraction_of_signal: float = 0) -> None:
        # Only a signal's written files complete it.
        count = processed_count + 0.99 * fraction_of_signal
        progress.log_if_due(
            f"infer: {processed_count} of {len(paths)} signals"
            + (f", sampling {fraction_of_signal:.0%}" if fraction_of_signal else ""),
            count / len(paths),
        )

    # Posterior sampling takes seconds per signal, and batching does not make it faster.
    batch_size = 1 if prior else _ENCODER_BATCH_SIZE
    named_readings = _read_observations(signal_type, paths, failures)
    for chunk in batched(named_readings, batch_size, strict=False):
        signals = [reading.signal for _, reading in chunk]
        for indices, batch in collate_by_shape(signals, tokenizer.decoder.device):
            group = chunk[indices] if isinstance(indices, slice) else [chunk[i] for i in indices]
            frames = {stem: reading.frame for stem, reading in group}
            observed = batch if isinstance(batch, Observed) else observe_masked_grid(batch)
            if encoder and (encoder.can_encode(observed) or not prior):
                try:
                    _write_reconstructions(encoder, observed, frames, writer, options.refine)
                except SampleError as error:
                    failures += (SampleError(f"{stem}: {error}") for stem in frames)
            if prior:
                _write_posterior_samples(prior, observed, *group[0], writer, options, publish_count)
        processed_count += len(chunk)
        publish_count()
    return failures


def _load_networks(
    options: InferOptions, device: torch.device
) -> tuple[Prior | None, Encoder | None]:
    """Load the prior if samples are requested, and the encoder, which sampling does not require."""
    validate_seed(options)
    load_arguments = (options.run_directory, device, options.allow_kind)
    prior = Prior.load(*load_arguments) if options.samples else None
    encoder_directory = Storage(options.run_directory) / EncoderMetadata.name
    if prior and METADATA_FILE not in encoder_directory.list_names():
        if options.refine:
            raise TnfError(
                f"--refine has no effect, since {options.run_directory} has no encoder; "
                "omit --refine, or run `tnf learn --only encoder`"
            )
        return prior, None
    encoder = Encoder.load(*load_arguments)
    if options.refine and encoder.metadata.settings.kind == "gp":
        raise TnfError("--refine has no effect, since encoder.kind=gp is exact; omit --refine")
    if prior and prior.metadata.decoder_fingerprint != encoder.metadata.decoder_fingerprint:
        raise TnfError(
            f"the prior and the encoder in {options.run_directory} were trained for different "
            "decoders; run `tnf learn` for both on the same store"
        )
    return prior, encoder


def _write_reconstructions(
    encoder: Encoder,
    observed: Observed,
    frames: dict[str, Frame],
    writer: FileWriter,
    refine_steps: int,
) -> None:
    """Write each signal's mean, tokens and standard deviation. `frames` is keyed by file stem."""
    size = writer.get_output_size(next(iter(frames.values())))
    tokens, means, stds = encoder.infer(observed, refine_steps, writer.cameras, size)
    writer.write_signals(means, frames, frames.values())
    results = zip(frames.items(), tokens.cpu(), stds.cpu(), strict=True)
    for (stem, frame), signal_tokens, std in results:
        writer.output_directory.write(f"{stem}.tokens.npy", write_array(signal_tokens.numpy()))
        std_array = encoder.tokenizer.signal_type.restore_layout(std.numpy(), frame)
        writer.output_directory.write(f"{stem}.std.npy", write_array(std_array))
        std_image = make_image_grid(render_std_rows(encoder.tokenizer.signal_type, std[None]))
        writer.output_directory.write(f"{stem}.std.png", std_image)


def _write_posterior_samples(
    prior: Prior,
    observed: Observed,
    stem: str,
    reading: Reading,
    writer: FileWriter,
    options: InferOptions,
    on_progress: Callable[[float], None],
) -> None:
    tokens = prior.sample(
        options.samples, seed=options.seed, given=observed, on_progress=on_progress
    )
    sample_stems = [f"{stem}.sample{index}" for index in range(len(tokens))]
    writer.write_tokens(tokens, sample_stems, [reading.frame] * len(tokens))


def _find_observations(signal_type: Kind, url: str, output_directory: Storage) -> dict[str, str]:
    """Return the URL of each observation at `url`, keyed by the file stem of its results."""
    fs, path = resolve_url(url)
    if not fs.exists(path):
        raise TnfError(f"no observations at {url}: the path does not exist")
    root = format_url(fs, path.rstrip("/"))
    files = list(_iter_observation_files(fs, path, signal_type)) if fs.isdir(path) else [root]
    scenes = list(find_scene_directories(fs, path, 1)) if signal_type.reads_directories else []
    if not (paths := files + scenes):
        raise TnfError(f"{url} contains no observations of the signal type {signal_type.kind}")
    names = [
        split_path(path)[1] if path == root else path.removeprefix(f"{root}/") for path in paths
    ]
    stems = [name.rpartition(".")[0] for name in names[: len(files)]] + names[len(files) :]
    source_directories = {os.path.realpath(os.path.dirname(file)) for file in files}
    result_directories = {
        os.path.realpath(os.path.dirname(f"{output_directory.url}/{stem}")) for stem in stems
    }
    if source_directories & result_directories:
        raise ConflictError(
            f"the results would replace the observations in {output_directory.url}; "
            "choose another output directory"
        )
    if duplicates := list(duplicates_everseen(stems)):
        raise TnfError(
            f"two observations are named {duplicates[0]}, so their results would overwrite "
            "each other; rename one of them"
        )
    return dict(zip(stems, paths, strict=True))


def _iter_observation_files(fs: Any, root: str, signal_type: Kind) -> Iterator[str]:
    for path, entries in walk_directories(fs, root):
        if path != root and any(_RESULT_FILE_PATTERN.search(entry["name"]) for entry in entries):
            entries.clear()  # Skip the output directory of an earlier `tnf infer`.
        for entry in entries:
            if has_extension(entry, signal_type.list_extensions()):
                yield format_url(fs, entry["name"])
        if signal_type.reads_directories:
            entries.clear()  # Do not recurse: each subdirectory is one sample.


def _read_observations(
    signal_type: Kind, paths: dict[str, str], failures: list[SampleError]
) -> Iterator[tuple[str, Reading]]:
    """Yield (file stem, reading) for each readable path, and append the errors to `failures`."""
    for stem, path in paths.items():
        try:
            yield stem, read_signal_path(signal_type, path)
        except SampleError as error:
            if len(paths) > 1:
                log.warning("%s", error)
            failures.append(error)
