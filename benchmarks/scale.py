"""Time, memory and peak space to tokenize many samples, and the time to open the store.

By default the samples are 8x8 images with 4x8 tokens.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from benchmarks.common import generate_image_files, print_result, write_tars
from benchmarks.processes import measure_command, start_command, wait_for_exit
from tnf_core import TokenStore


def fit_small_model(
    work_directory: Path, images: list[bytes], size: int, tokens: str = "4x8"
) -> Path:
    """Fit a model on `images` for 50 steps, and return its directory."""
    shards = write_tars(work_directory / "train", images, len(images), 1)
    model_directory = work_directory / "model"
    flags = ["--size", size, "--tokens", tokens, "--preset", "image-fast", "--steps", 50]
    wait_for_exit(start_command("fit", shards, model_directory, *flags, "--workers", 1))
    return model_directory


def count_directory_bytes(directory: Path) -> int:
    """Return the size of the files below `directory`, which may be changing."""
    sizes = {}
    for parent, _, filenames in directory.walk():
        for filename in filenames:
            with suppress(FileNotFoundError):
                status = (parent / filename).stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--shards", type=int, default=200)
    parser.add_argument("--size", type=int, default=8)
    parser.add_argument("--tokens", default="4x8")
    arguments = parser.parse_args()
    images = generate_image_files(1000, arguments.size)
    with tempfile.TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        flags = [
            "--model",
            fit_small_model(work_directory, images, arguments.size, arguments.tokens),
        ]
        flags += ["--workers", arguments.workers]
        for sample_count in arguments.samples:
            shards = write_tars(
                work_directory / str(sample_count), images, sample_count, arguments.shards
            )
            store_path = work_directory / f"{sample_count}.zarr"
            with ThreadPoolExecutor(1) as executor:
                command = executor.submit(measure_command, "tokenize", shards, store_path, *flags)
                peak_bytes = 0
                while not wait([command], timeout=0.02).done:
                    peak_bytes = max(peak_bytes, count_directory_bytes(store_path))
            measurement, final_bytes = command.result(), count_directory_bytes(store_path)
            start_time = time.perf_counter()
            store = TokenStore.open(store_path)
            assert store[-1]["key"] == f"{sample_count - 1:08d}"
            print_result(
                rows=len(store),
                open_and_read_seconds=time.perf_counter() - start_time,
                whole_command_seconds=measurement.seconds,
                tokenize_seconds=measurement.parse_logged_seconds("samples"),
                store_megabytes=final_bytes / 2**20,
                peak_space_ratio=max(peak_bytes / final_bytes, 1),
                commits=store.manifest.commits,
                final_wait_seconds=measurement.parse_logged_seconds("committed"),
                driver_megabytes=measurement.driver_megabytes,
                worker_megabytes=measurement.worker_megabytes,
            )


if __name__ == "__main__":
    main()
