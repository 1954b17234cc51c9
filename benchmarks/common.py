"""Input, timing and output helpers shared by the benchmarks."""

import io
import json
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import divide
from PIL import Image
from torch import Tensor

from jobs import config_loader
from pipeline.inputs.discovery import find_shards
from pipeline.stages.fit.dataset import ShardDataset
from pipeline.stages.fit.worker import run_fit_worker
from tnf_core import Tokenizer
from tnf_core.artifacts.filenames import FIT_REQUEST_FILE
from tnf_core.config import Config, RunSettings
from tnf_core.formats.image import IMAGE_EXTENSIONS
from tnf_core.forward.batching import stack_signals
from tnf_core.io.storage import Storage
from tnf_core.kinds import Kind
from tnf_core.ops.devices import select_device


def list_image_files(directory: str | Path, max_count: int | None = None) -> list[Path]:
    """Return the sorted image files under `directory`: all, or `max_count` evenly spaced ones."""
    files = sorted(
        file for file in Path(directory).rglob("*") if file.suffix[1:].lower() in IMAGE_EXTENSIONS
    )
    file_count = min(max_count or len(files), len(files))
    return [files[index * len(files) // file_count] for index in range(file_count)]


def load_images(files: Iterable[Path], signal_type: Kind) -> Tensor:
    """Return `files`, preprocessed by `signal_type`, as a (B, C, H, W) CPU tensor in [0, 1]."""
    signals = [
        signal_type.preprocess_sample(file.read_bytes(), file.suffix[1:].lower()).signal
        for file in files
    ]
    return stack_signals(signals, torch.device("cpu"))  # type: ignore[arg-type]


def open_training_dataset(directory: str | Path, config: Config) -> ShardDataset:
    """Return the samples in `directory` as the training dataset of a single process."""
    shards = find_shards([str(directory)], config.signal.list_extensions())
    return ShardDataset(shards, config, thread_count=torch.get_num_threads())


def resolve_preset(preset: str, overrides: list[str]) -> tuple[Config, RunSettings]:
    """Return the settings of `preset` with `overrides`, given as "a.b=value", applied."""
    return config_loader.resolve_config(
        [config_loader.read_preset(preset), config_loader.parse_overrides(overrides, {})]
    )


def fit_tokenizer(directory: str | Path, preset: str, overrides: list[str]) -> Tokenizer:
    """Run the equivalent of `tnf fit` on `directory` in this process, and load the result."""
    config, run_settings = resolve_preset(preset, overrides)
    with tempfile.TemporaryDirectory() as model_path:
        model_directory = Storage(model_path)
        model_directory.create(FIT_REQUEST_FILE, b"")
        shards = find_shards([str(directory)], config.signal.list_extensions())
        device = select_device(run_settings.gpus)
        run_fit_worker(shards, model_directory, config, run_settings, False, device)
        return Tokenizer.load(model_path)


def generate_image_files(image_count: int, size: int) -> list[bytes]:
    """Return `size` x `size` JPEGs of seeded noise whose spectrum decays like a photograph's."""
    rng = torch.Generator().manual_seed(0)
    octaves = [
        torch.randn(image_count, 3, 2**level, 2**level, generator=rng) / 1.5**level
        for level in range(size.bit_length())
    ]
    images = sum(F.interpolate(octave, size, mode="bilinear") for octave in octaves)
    assert isinstance(images, Tensor)
    files = []
    for pixels in (images.sigmoid() * 255).byte().permute(0, 2, 3, 1).numpy():
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95)
        files.append(buffer.getvalue())
    return files


def write_tars(directory: Path, images: list[bytes], sample_count: int, shard_count: int) -> Path:
    """Create and return `directory`, with WebDataset shards whose samples cycle through `images`.

    The key of each sample is its index, padded to 8 digits.
    """
    directory.mkdir(parents=True)
    for shard_index, sample_indices in enumerate(divide(shard_count, range(sample_count))):
        with tarfile.open(directory / f"{shard_index:05d}.tar", "w") as tar:
            for sample_index in sample_indices:
                image = images[sample_index % len(images)]
                header = tarfile.TarInfo(f"{sample_index:08d}.jpg")
                header.size = len(image)
                tar.addfile(header, io.BytesIO(image))
    return directory


def measure_rate(function: Callable[[], object], item_count: int, repeat_count: int = 5) -> float:
    """Return the items per second of `function`, which processes `item_count` items per call.

    Uses the median duration of `repeat_count` calls, after one warm-up call.
    """
    durations = []
    for _ in range(repeat_count + 1):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return item_count / float(np.median(durations[1:]))


def print_result(**fields: Any) -> None:
    """Print `fields` as one line of JSON, with floats rounded to 3 decimals."""
    rounded_fields = {
        name: round(value, 3) if isinstance(value, float) else value
        for name, value in fields.items()
    }
    print(json.dumps(rounded_fields), flush=True)
