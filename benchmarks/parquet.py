"""Throughput of `tnf tokenize` on Parquet files, against tars of the same images."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import divide

from benchmarks.common import list_image_files, print_result, write_tars
from jobs import api
from pipeline.executors.host_process import own_process


def write_parquet_files(
    directory: Path, images: list[bytes], shard_count: int, row_group_size: int
) -> Path:
    """Create and return `directory`, with `images` in Hugging Face's `{bytes, path}` layout."""
    directory.mkdir()
    cells = ({"bytes": image, "path": f"{index:08d}.jpg"} for index, image in enumerate(images))
    for shard_index, shard_cells in enumerate(divide(shard_count, cells)):
        table = pa.table({"image": list(shard_cells)})
        pq.write_table(table, directory / f"{shard_index:05d}.parquet", row_group_size)
    return directory


def measure_cpu_seconds(shards: Path, model: str) -> float:
    """Return the CPU time of tokenizing `shards` in this process, over all of its threads."""
    settings = {"run.executor": "inline", "run.cpus": 1}
    with tempfile.TemporaryDirectory() as store, own_process():
        start_time = time.process_time()
        api.tokenize(shards, store, model=model, settings=settings)
        return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory")
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=1500, help="the maximum number of images")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--row-group-sizes", type=int, nargs="+", default=[100, 750])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    images = [file.read_bytes() for file in list_image_files(arguments.images, arguments.count)]

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        inputs = {"tar": write_tars(directory / "tar", images, len(images), arguments.shards)}
        for size in arguments.row_group_sizes:
            path = write_parquet_files(directory / str(size), images, arguments.shards, size)
            inputs[f"Parquet, row groups of {size}"] = path
        measure_cpu_seconds(inputs["tar"], arguments.model)  # A warm-up.
        # The inputs are interleaved, so that a temporary slowdown does not affect only one.
        rounds = [
            {name: measure_cpu_seconds(path, arguments.model) for name, path in inputs.items()}
            for _ in range(arguments.repeats)
        ]
    for name in inputs:
        print_result(
            input=name,
            per_cpu_second=median(len(images) / seconds[name] for seconds in rounds),
            fraction_of_tar=median(seconds["tar"] / seconds[name] for seconds in rounds),
        )


if __name__ == "__main__":
    main()
