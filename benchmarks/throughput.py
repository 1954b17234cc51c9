"""Throughput of `tnf tokenize` or `tnf fit` on tars, one core per worker, against Pillow alone."""

import argparse
import multiprocessing
import tarfile
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.baselines import read_with_pillow
from benchmarks.common import list_image_files, print_result, write_tars
from benchmarks.processes import CommandMeasurement, measure_command
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.io.storage import Storage

_CEILING_SAMPLE_COUNT = 1500


def _measure_read_rate(tar_path: Path, size: int) -> float:
    start_time = time.perf_counter()
    with tarfile.open(tar_path) as tar:
        contents = (file.read() for file in map(tar.extractfile, tar) if file)
        image_count = read_with_pillow(contents, size)
    return image_count / (time.perf_counter() - start_time)


def measure_read_ceiling(tar_path: Path, size: int, worker_count: int) -> float:
    """Return the total images per second of `worker_count` processes in `read_with_pillow`."""
    with multiprocessing.get_context("fork").Pool(worker_count) as pool:
        return sum(pool.starmap(_measure_read_rate, [(tar_path, size)] * worker_count))


def measure_throughput(
    model: str, shards: Path, sample_count: int, worker_count: int, fit_steps: int | None
) -> tuple[float, CommandMeasurement]:
    """Run `tnf tokenize` on `shards`, or `tnf fit` if `fit_steps` is set.

    Returns the samples per second, excluding startup, and the measurement of the whole command.
    """
    flags = ["--workers", worker_count, "--set", "run.cpus=1"]
    with tempfile.TemporaryDirectory() as output_directory:
        if fit_steps:
            measurement = measure_command(
                "fit", shards, output_directory, "--from", model, "--steps", fit_steps, *flags
            )
            metadata = DecoderMetadata.read(Storage(output_directory))
            trained_count = fit_steps * worker_count * metadata.config.train.batch
            return trained_count / metadata.history[-1]["seconds"], measurement
        measurement = measure_command(
            "tokenize", shards, output_directory, "--model", model, *flags
        )
        seconds = sum(map(measurement.parse_logged_seconds, ("samples", "committed")))
        return sample_count / seconds, measurement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory, whose images are repeated as needed")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--samples", type=int, nargs="+", default=[6000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--repeats", type=int, default=1, help="report the median of this many runs"
    )
    parser.add_argument("--fit-steps", type=int, help="time this many steps of fitting instead")
    arguments = parser.parse_args()
    files = list_image_files(arguments.images, _CEILING_SAMPLE_COUNT)
    images = [file.read_bytes() for file in files]

    with tempfile.TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        ceiling_directory = write_tars(work_directory / "ceiling", images, _CEILING_SAMPLE_COUNT, 1)
        (ceiling_tar,) = ceiling_directory.iterdir()
        for sample_count in arguments.samples:
            shard_count = max(sample_count // 750, 1)
            write_tars(work_directory / str(sample_count), images, sample_count, shard_count)
        cases = list(product(arguments.models, arguments.samples, arguments.workers))
        results: dict[tuple[str, int, int], list[dict[str, float]]] = {case: [] for case in cases}
        # The cases are interleaved, so that a temporary slowdown does not affect only one of them.
        for model, sample_count, worker_count in cases * arguments.repeats:
            size = DecoderMetadata.read(Storage(model)).config.signal.size[0]
            shards = work_directory / str(sample_count)
            ceiling_before = measure_read_ceiling(ceiling_tar, size, worker_count)
            samples_per_second, measurement = measure_throughput(
                model, shards, sample_count, worker_count, arguments.fit_steps
            )
            ceiling = (ceiling_before + measure_read_ceiling(ceiling_tar, size, worker_count)) / 2
            metrics = {
                "per_second": samples_per_second,
                "ceiling": ceiling,
                "share": samples_per_second / ceiling,
                "whole_command_seconds": measurement.seconds,
                "worker_megabytes": measurement.worker_megabytes,
            }
            results[model, sample_count, worker_count].append(metrics)
    for (model, sample_count, worker_count), runs in results.items():
        medians = {name: median(run[name] for run in runs) for name in runs[0]}
        print_result(model=model, samples=sample_count, workers=worker_count, **medians)


if __name__ == "__main__":
    main()
