"""Writes samples of a prior as files, in this process or on a worker pool."""

import csv
import io
import json
import logging
import re
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.executors.base import Executor, WorkerTask
from pipeline.executors.worker_process import validate_shared_storage
from pipeline.output_record import (
    compute_request_id,
    find_output_extension,
    make_overwrite_error,
    reserve_files,
)
from pipeline.progress import Progress
from tnf_core.artifacts.filenames import DECODER_DIRECTORY, METADATA_FILE
from tnf_core.artifacts.metadata import DecoderMetadata, PerceptualMetadata, PriorMetadata
from tnf_core.artifacts.perceptual import resolve_perceptual_directory
from tnf_core.errors import TnfError
from tnf_core.io.retry import retry_request
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import resolve_url

if TYPE_CHECKING:
    import torch

log = logging.getLogger("tnf")

_MAX_WORK_UNIT_SIZE = 256
_NPZ_CHUNK_SIZE = 256
_MAX_LOGGED_LABELS = 16
_RESUME_FILE = ".unfinished-samples.json"
_CONTENT_OPTIONS = ("label", "seed", "sampler", "steps", "size", "views", "poses")


class SampleOptions(NamedTuple):
    """The arguments of `tnf sample` that determine its files. See also `Prior.sample`."""

    run_directory: str
    """The output directory of `tnf learn`."""
    output_directory: str
    label: str | None = None
    seed: int = 0
    guidance: float = 1
    sampler: Any = None
    steps: int | None = None
    size: Sequence[int] | None = None
    """The output resolution. The default is the training resolution."""
    views: int | None = None
    """The number of turntable views to render of a scene."""
    poses: str | None = None
    """The URL of a scene whose cameras replace the turntable."""
    allow_kind: str | None = None
    """The custom signal type that the model may import."""
    perceptual: bool = False

    def make_file_stem(self, sample_index: int) -> str:
        """Return the file name of sample `sample_index`, without an extension."""
        prefix = "" if self.label is None else re.sub(r"\W+", "_", self.label)[:50] + "_"
        return f"{prefix}seed{self.seed}_{sample_index:06d}"


class SampleWorker:
    """A pool worker that loads the prior of `options` onto `device` and writes its samples.

    It calls `on_progress`, if given, with the number of finished samples of the current work unit.
    """

    def __init__(
        self,
        options: SampleOptions,
        on_progress: Callable[[float], None] | None,
        device: torch.device,
    ) -> None:
        # Deferred, so that a driver with remote workers does not import torch.
        from pipeline.writers import FileWriter
        from tnf_core import Prior

        prior_directory = PriorMetadata.resolve_directory(options.run_directory)
        validate_shared_storage(prior_directory, METADATA_FILE)
        self._options, self._on_progress = options, on_progress or (lambda _: None)
        self._prior = Prior.load(options.run_directory, device, options.allow_kind)
        output_directory = Storage(options.output_directory)
        self._writer = FileWriter(
            self._prior.tokenizer,
            output_directory,
            options.size,
            options.views,
            options.poses,
            options.perceptual,
        )

    def write_work_unit(self, sample_indices: range) -> range:
        """Generate and write the samples with `sample_indices`, and return that range."""
        options = self._options
        tokens = self._prior.sample(
            len(sample_indices),
            options.label,
            options.seed,
            first=sample_indices[0],
            guidance=options.guidance,
            sampler=options.sampler,
            steps=options.steps,
            on_progress=lambda fraction: self._on_progress(fraction * len(sample_indices)),
        )
        for offsets in batched(range(len(sample_indices)), self._writer.batch_size, strict=False):
            stems = [options.make_file_stem(sample_indices[offset]) for offset in offsets]
            self._writer.write_tokens(tokens[list(offsets)], stems)
        return sample_indices


class _ResumeState:
    """The work units that an unfinished command has written, persisted in `_RESUME_FILE`.

    A command with other `options`, or another `fingerprint` of its networks, discards the state.
    """

    def __init__(self, output_directory: Storage, options: SampleOptions, fingerprint: str) -> None:
        self._output_directory, self._options = output_directory, options
        # The key is a stored name, so it does not follow the names in `SampleOptions`.
        # `fingerprint` covers `options.perceptual`.
        names = ("out", "folder", *options._fields[2:-1])
        fields = ", ".join(f"{name}={value!r}" for name, value in zip(names, options, strict=False))
        self._command_key = f"{fingerprint} Request({fields})"
        stored_state = json.loads(output_directory.read_if_present(_RESUME_FILE) or "{}")
        self._written_ranges: list[list[int]] = stored_state.get(self._command_key, [])
        filenames = output_directory.list_names() if self._written_ranges else []
        self._existing_stems = {filename.rpartition(".")[0] for filename in filenames}
        self.is_resuming = bool(self._written_ranges)
        """Whether an unfinished command with the same options has written any work unit."""

    def is_written(self, work_unit: range) -> bool:
        """Return whether `work_unit` was recorded as written and all of its files still exist."""
        is_recorded = any(
            start <= work_unit.start and work_unit.stop <= stop
            for start, stop in self._written_ranges
        )
        stems = map(self._options.make_file_stem, work_unit)
        return is_recorded and self._existing_stems.issuperset(stems)

    def mark_written(self, work_unit: range) -> None:
        """Record the sample indices in `work_unit` as written."""
        self._written_ranges.append([work_unit.start, work_unit.stop])
        state = {self._command_key: self._written_ranges}
        self._output_directory.write(_RESUME_FILE, json.dumps(state).encode())


def write_samples(
    options: SampleOptions,
    sample_count: int,
    npz_url: str | None,
    executor: Executor,
    overwrite: bool = False,
) -> list[str]:
    """Write `sample_count` samples of a prior as files. A rerun resumes an interrupted command.

    Args:
        options: The prior, the output directory and the sampling parameters.
        sample_count: The number of samples.
        npz_url: If given, an `.npz` file that also receives all images as one array.
        executor: Runs the workers.
        overwrite: Allow replacing files that were not written for this request.

    Returns:
        The URL of each sample's file.

    Raises:
        ConflictError: If such a file would be replaced without `overwrite`.
        TnfError: If the label is unknown, `npz_url` is invalid or given for a signal type other
            than images, or the workers do not share the output directory with the driver.
    """
    prior_directory = PriorMetadata.resolve_directory(options.run_directory)
    output_directory = Storage(options.output_directory)
    options = options._replace(
        run_directory=prior_directory.url, output_directory=output_directory.url
    )
    metadata = PriorMetadata.read(prior_directory)
    metadata.get_label_id(options.label)  # Rejects an unknown label before any worker starts.
    metadata.validate_guidance(options.guidance)
    decoder_directory = prior_directory / DECODER_DIRECTORY
    decoder_metadata = DecoderMetadata.read(decoder_directory)
    signal_type = decoder_metadata.config.import_signal_type(options.allow_kind).signal
    request: dict[str, Any] = {
        "command": "sample",
        "prior": metadata.fingerprint,
        "guidance": float(options.guidance),
        **{name: getattr(options, name) for name in _CONTENT_OPTIONS},
    }
    if options.perceptual:
        perceptual_directory = resolve_perceptual_directory(decoder_directory, decoder_metadata)
        request["perceptual"] = PerceptualMetadata.read(perceptual_directory).fingerprint
    npz_comment = f"tnf {compute_request_id(request | {'count': sample_count})}".encode()
    if npz_url:
        _validate_npz_output(npz_url, signal_type.kind, npz_comment, overwrite)
    output_directory.validate_directory()
    resume_state = _ResumeState(
        output_directory, options, metadata.fingerprint + request.get("perceptual", "")
    )
    stems = [options.make_file_stem(index) for index in range(sample_count)]
    extension = find_output_extension(signal_type, {})
    filenames = [f"{stem}.{extension}" for stem in stems]
    draws_labels = metadata.labels and options.label is None
    labels_filename = f"seed{options.seed}_labels.csv" if draws_labels else None
    output_filenames = {*filenames, labels_filename}
    with reserve_files(
        output_directory,
        request,
        output_filenames.__contains__,
        overwrite=overwrite,
        is_resuming=resume_state.is_resuming,
    ):
        if not resume_state.is_resuming:
            output_directory.remove([_RESUME_FILE])
        _write_pending_samples(options, sample_count, resume_state, executor)
        if labels_filename:
            labels = metadata.draw_label_names(options.seed, range(sample_count))
            _write_labels(output_directory, labels_filename, filenames, labels)
    if npz_url:
        _write_npz(npz_url, output_directory, filenames, npz_comment)
    output_directory.remove([_RESUME_FILE])
    return [f"{output_directory.url}/{filename}" for filename in filenames]


def _write_labels(
    directory: Storage, table_filename: str, filenames: Sequence[str], labels: Sequence[str]
) -> None:
    """Write the class of each of `filenames` as a CSV table, and log the first ones."""
    csv.writer(text := io.StringIO()).writerows(
        [("file_name", "label"), *zip(filenames, labels, strict=True)]
    )
    directory.write(table_filename, text.getvalue().encode())
    first_labels = ", ".join(labels[:_MAX_LOGGED_LABELS]) + ", ..." * (
        len(labels) > _MAX_LOGGED_LABELS
    )
    log.info("their classes, also in %s: %s", table_filename, first_labels)


def _write_pending_samples(
    options: SampleOptions, sample_count: int, resume_state: _ResumeState, executor: Executor
) -> None:
    """Write those of the first `sample_count` samples that `resume_state` does not have."""
    output_directory = Storage(options.output_directory)
    unit_size = min(_MAX_WORK_UNIT_SIZE, -(-sample_count // (executor.settings.workers or 1)))
    sample_indices = range(sample_count)
    work_units = (
        sample_indices[start : start + unit_size] for start in sample_indices[::unit_size]
    )
    pending_units = [unit for unit in work_units if not resume_state.is_written(unit)]
    progress, written_count, pending_count = Progress(), 0, sum(map(len, pending_units))
    if pending_count < sample_count:
        log.info("resuming: %d samples already exist", sample_count - pending_count)

    def publish_count(count_in_unit: float = 0) -> None:
        # Only a written work unit completes the stage.
        count = written_count + 0.99 * count_in_unit
        progress.log_rate("sample", int(count), "samples", count / pending_count)

    def on_unit_written(work_unit: range) -> None:
        nonlocal written_count
        resume_state.mark_written(work_unit)
        written_count += len(work_unit)
        publish_count()

    on_progress = publish_count if executor.is_inline else None
    with executor.open_pool(partial(SampleWorker, options, on_progress)) as pool:
        pool.run_tasks(
            WorkerTask(f"samples from {unit[0]}", "write_work_unit", (unit,), on_unit_written)
            for unit in pending_units
        )
    if output_directory.is_local and len(output_directory.list_names()) < sample_count:
        raise TnfError(
            f"{output_directory.url} has fewer than {sample_count} files, since the workers wrote "
            "to their own local disks; use shared storage"
        )
    log.info("wrote %d samples to %s", sample_count, output_directory.url)


def _validate_npz_output(url: str, signal_type_name: str, comment: bytes, overwrite: bool) -> None:
    """Check `--npz` before sampling, so that an unwritable `url` fails the job early.

    Unless `overwrite` is set, an existing file must have the ZIP `comment` of this request.
    """
    if signal_type_name != "image":
        raise TnfError(f"--npz is for images, but the signal type is {signal_type_name}; omit it")
    if not url.endswith(".npz"):
        raise TnfError(f"--npz takes a name that ends in .npz, but got {url}")
    parent_directory, filename = split_path(url)
    parent_directory.validate_directory()
    with suppress(FileNotFoundError):
        # A ZIP file ends with its comment.
        if not overwrite and parent_directory.read(filename, -len(comment)) != comment:
            raise make_overwrite_error(url)
    probe_filename = f".{filename}.probe"
    parent_directory.write(probe_filename, b"")
    parent_directory.remove([probe_filename])


def _write_npz(
    url: str, image_directory: Storage, filenames: Sequence[str], comment: bytes
) -> None:
    """Write the images to `url` as `arr_0`, (N, H, W, 3) uint8, the format of ADM's evaluator.

    The array is streamed, so it need not fit in memory. `comment` is the ZIP file's comment.
    """

    def read_pixels(filename: str) -> np.ndarray:
        image = np.asarray(Image.open(io.BytesIO(image_directory.read(filename))))
        # Grayscale samples are 16-bit PNGs, and 65535 / 257 = 255.
        return image if image.ndim == 3 else np.dstack([(image / 257).round().astype(np.uint8)] * 3)

    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(16) as thread_pool:
        with (
            zipfile.ZipFile(file, "w") as archive,
            archive.open("arr_0.npy", "w", force_zip64=True) as array_file,
        ):
            archive.comment = comment
            shape = (len(filenames), *read_pixels(filenames[0]).shape)
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(array_file, header)
            for chunk in batched(filenames, _NPZ_CHUNK_SIZE, strict=False):
                array_file.write(np.stack(list(thread_pool.map(read_pixels, chunk))).tobytes())
        file.flush()
        fs, path = resolve_url(url)
        retry_request(url, lambda: fs.put_file(file.name, path))
    log.info("wrote %s", url)
