"""How fast `tnf tokenize` feeds a simulated GPU, against decoding alone and against Ray Data.

The encoder is replaced by a sleep, so this needs no GPU. Everything else is the real pipeline.
"""

import argparse
import logging
import multiprocessing
import os
import re
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.baselines import decode_with_torchcodec
from benchmarks.common import list_image_files, measure_rate, print_result, write_tars
from pipeline.executors.child_process import call_in_child_process
from pipeline.executors.lazy_ray import ray
from pipeline.executors.local_cluster import start_local_cluster
from pipeline.executors.placement import Placement
from pipeline.executors.ray_executor import RayExecutor
from pipeline.executors.staged_pool import StagedPool
from pipeline.inputs.discovery import find_shards
from pipeline.stages.tokenize.driver import tokenize_shards
from pipeline.utilization import GPU_SECONDS, StageTimer, Utilization
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import RunSettings
from tnf_core.decoders.batch_encoder import EncodedBatch
from tnf_core.forward.batching import stage_arrays
from tnf_core.io.storage import Storage
from tnf_core.ops.devices import configure_process

_GPU_ROWS_PER_SECOND = 20_000
_SAMPLES_PER_SHARD = 1000
_CPU_COUNT = os.process_cpu_count() or 1


class SleepEncoder:
    """Copies a batch as for a transfer to the GPU, then sleeps for as long as the GPU computes."""

    def __init__(self, token_shape: tuple[int, int]) -> None:
        self._tokens = np.random.default_rng(0).normal(size=token_shape).astype(np.float16)
        self._gpu_lock = threading.Lock()

    def __call__(self, signals: Sequence[np.ndarray]) -> EncodedBatch:
        stage_arrays(signals, None, is_pinned=False)
        with self._gpu_lock:
            time.sleep(len(signals) / _GPU_ROWS_PER_SECOND)
        tokens = np.repeat(self._tokens[None], len(signals), axis=0)
        moments = np.ones((len(signals), 2, tokens.shape[2]), np.float32)
        return EncodedBatch(list(tokens), moments[:, 0], moments[:, 0, 0], moments)


class SimulatedGpuWorker:
    """An `EncodeWorker` with a `SleepEncoder`, which also reports the CPU time of its process."""

    def __init__(self, make_worker: Callable[..., Any], device: torch.device) -> None:
        self._worker = make_worker(device)
        self._worker.encoder = SleepEncoder(self._worker.encoder.decoder.config.tokens)
        self._worker.timer = StageTimer(GPU_SECONDS)
        self._cpu_seconds = 0.0

    def __call__(self, signals: Sequence[Any]) -> tuple[Any, dict[str, float]]:
        self._cpu_seconds = self._cpu_seconds or time.process_time()
        rows, seconds = self._worker(signals)
        previous_seconds, self._cpu_seconds = self._cpu_seconds, time.process_time()
        return rows, seconds | {"process": self._cpu_seconds - previous_seconds}


class SimulatedGpuExecutor(RayExecutor):
    def open_staged_pool(self, make_worker: Any, make_device_worker: Any) -> StagedPool:
        make_simulated_worker = partial(SimulatedGpuWorker, make_device_worker)
        return StagedPool(
            make_worker, make_simulated_worker, Placement(1, _CPU_COUNT, 0), self.settings
        )


@start_local_cluster()
def measure_pipeline(shards: Path, model: Storage, store: Storage) -> dict[str, float]:
    """Return the rate from the first worker's start to the end of the commit, and its metrics."""
    config, log = DecoderMetadata.read(model).config, logging.getLogger("tnf")
    log.setLevel(logging.INFO)
    log.addHandler(handler := BufferingHandler(1 << 20))
    shard_list = find_shards([str(shards)], config.signal.list_extensions())
    executor = SimulatedGpuExecutor(RunSettings(workers=1))
    manifest = tokenize_shards(shard_list, store, model, config, executor)
    log.removeHandler(handler)
    text = "\n".join(record.getMessage() for record in handler.buffer)
    seconds = sum(map(float, re.findall(r"(?:samples|committed) in ([\d.]+) s", text)))
    utilization = Utilization.from_seconds(manifest.seconds)
    assert utilization
    return {
        "per_second": manifest.rows / seconds,
        "gpu_actor_microseconds_per_row": 1e6 * manifest.seconds["process"] / manifest.rows,
        **{f"{stage}_busy": fraction for stage, fraction in utilization.fractions.items()},
    }


def _measure_decode_rate(tar_path: Path, decode: Callable[[bytes], object]) -> float:
    configure_process(1)
    with tarfile.open(tar_path) as tar:
        contents = [file.read() for file in map(tar.extractfile, tar) if file]
    return measure_rate(lambda: [decode(content) is None for content in contents], len(contents), 3)


def measure_decoder_alone(tar_path: Path, decode: Callable[[bytes], object]) -> float:
    """Return the images per second of one process per CPU that decodes files from memory."""
    with multiprocessing.get_context("spawn").Pool(_CPU_COUNT) as pool:
        return sum(pool.starmap(_measure_decode_rate, [(tar_path, decode)] * _CPU_COUNT, 1))


@start_local_cluster()
def measure_ray_data(shards: Path, model: Storage, output_directory: Path) -> float:
    """Return the rate of the same job in Ray Data, from its first encoded batch to its end."""
    config = DecoderMetadata.read(model).config
    size, token_shape = config.signal.size[0], config.tokens

    def decode_batch(batch: dict[str, Any]) -> dict[str, Any]:
        configure_process(1)
        images = [decode_with_torchcodec(content, size) for content in batch["jpg"]]
        pixels = np.stack([image.transpose(1, 2, 0) for image in images])
        return {"key": batch["__key__"], "image": pixels}

    class EncodeBatch(SleepEncoder):
        def __call__(self, batch: Any) -> Any:
            times = np.full(len(batch["key"]), time.time())
            rows = super().__call__(batch["image"].transpose(0, 3, 1, 2))
            tokens = [row.tobytes() for row in rows.tokens]
            return {"key": batch["key"], "tokens": tokens, "time": times}

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.target_max_block_size = False, 32 << 20
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.read_webdataset(sorted(map(str, shards.iterdir())), decoder=None)
    dataset.map_batches(decode_batch, batch_size=128).map_batches(
        EncodeBatch,
        fn_constructor_args=[token_shape],
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0,
    ).write_parquet(str(output_directory), compression="none", use_dictionary=False)
    end_time = time.time()
    times = pq.read_table(output_directory, columns=["time"])["time"].to_numpy()
    return len(times) / (end_time - times.min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory of JPEGs, which are repeated as needed")
    parser.add_argument("model", help="gives the image size and the token shape")
    parser.add_argument("--samples", type=int, default=8000 * _CPU_COUNT)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--no-ray-data", action="store_true")
    arguments = parser.parse_args()
    images = [file.read_bytes() for file in list_image_files(arguments.images, _SAMPLES_PER_SHARD)]
    model, sample_count = Storage(arguments.model), arguments.samples
    signal_type, runs = DecoderMetadata.read(model).config.signal, []
    decoders: dict[str, Callable[[bytes], object]] = {
        "torchcodec": partial(decode_with_torchcodec, size=signal_type.size[0]),
        "our_decoder": partial(signal_type.preprocess_sample, extension="jpg"),
    }
    # The workers import this package.
    os.environ["PYTHONPATH"] = os.getcwd()
    with tempfile.TemporaryDirectory() as input_path:
        shard_count = max(sample_count // _SAMPLES_PER_SHARD, 1)
        shards = write_tars(Path(input_path, "shards"), images, sample_count, shard_count)
        for _ in range(arguments.repeats):
            with tempfile.TemporaryDirectory() as output_path:
                store = Storage(output_path) / "store"
                run = call_in_child_process(partial(measure_pipeline, shards, model, store))
                for name, decode in decoders.items():
                    rate = measure_decoder_alone(min(shards.iterdir()), decode)
                    run |= {name: rate, f"share_of_{name}": run["per_second"] / rate}
                if not arguments.no_ray_data:
                    output_directory = Path(output_path, "parquet")
                    measure = partial(measure_ray_data, shards, model, output_directory)
                    rate = call_in_child_process(measure)
                    run |= {"ray_data": rate, "speedup": run["per_second"] / rate}
            runs.append(run)
    print_result(simulated=True, **{name: median(run[name] for run in runs) for name in runs[0]})


if __name__ == "__main__":
    # Ray's workers must be able to import this module's classes by name.
    from benchmarks.feeding import main as run_benchmark

    run_benchmark()
