"""The memory and metadata size of the `tnf tokenize` driver at many shards, with simulated workers.

The driver, its commits and the store are real. A worker returns one prebuilt part of 1,000 tiny
rows for each shard, without reading or encoding anything.
"""

import argparse
import os
import resource
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.common import generate_image_files, print_result
from benchmarks.scale import count_directory_bytes, fit_small_model
from pipeline.executors.base import WorkerPool
from pipeline.executors.inline import InlineExecutor, InlinePool
from pipeline.inputs.shard import Shard, ShardFormat
from pipeline.stages.tokenize.driver import tokenize_shards
from pipeline.stages.tokenize.worker import WorkUnitResult
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import RunSettings
from tnf_core.io.storage import Storage
from tnf_core.store.commit import StoreVersion
from tnf_core.store.creation import initialize_store
from tnf_core.store.manifest import Manifest
from tnf_core.store.parts import Part, PartWriter

_ROWS_PER_SHARD = 1000


class SimulatedWorker:
    """Links one prebuilt part into `store` for every work unit."""

    def __init__(self, store: Storage, template_directory: Storage) -> None:
        manifest, rng = Manifest.read(store), np.random.default_rng(0)
        tokens = rng.normal(size=(_ROWS_PER_SHARD, *manifest.layout.shape)).astype(np.float16)
        moments = np.stack([tokens.mean(1), np.square(tokens).mean(1)], 1)
        samples = [{"key": f"{index:08d}", "source_hash": index} for index in range(len(tokens))]
        writer = PartWriter("simulated.tar", manifest)
        writer.add_rows(samples, tokens, moments[:, 0], np.full(len(tokens), 30.0), moments)
        part, self._summary = writer.write(template_directory, Part("0", 0, "0", 0, 1))
        self._store, self._template_path = store, f"{template_directory.root}/{part.name}"
        os.mkdir(f"{store.root}/parts")

    def list_work_units(self, *_: object) -> list[bytes]:
        return [b""]

    def tokenize(self, shard: Shard, part: Part, work_unit: bytes) -> WorkUnitResult:
        part = part._replace(row_count=_ROWS_PER_SHARD)
        os.link(self._template_path, f"{self._store.root}/{part.name}")
        time.sleep(0.001)
        return WorkUnitResult(part, self._summary, {}, [])


class SimulatedExecutor(InlineExecutor):
    """Runs `worker` in place of the real one."""

    worker: SimulatedWorker

    def open_staged_pool(
        self, make_worker: Any, make_device_worker: Any
    ) -> AbstractContextManager[WorkerPool]:
        return nullcontext(InlinePool(self.worker, "a simulated worker"))


def get_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10_000)
    shard_count = parser.parse_args().shards
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        model = Storage(fit_small_model(directory, generate_image_files(100, 8), 8, "1x8"))
        store, config = Storage(directory / "store"), DecoderMetadata.read(model).config
        with initialize_store(store, model, config, 1 << 40, lambda: pa.schema([])):
            executor = SimulatedExecutor(RunSettings())
            executor.worker = SimulatedWorker(store, Storage(directory / "template"))
        initial_megabytes, start_time = get_peak_megabytes(), time.monotonic()
        shards = [
            Shard(
                f"s3://bucket/dataset/shard-{index:06d}.tar",
                f"{index} bytes, {index:032x}",
                1,
                ShardFormat.TAR,
            )
            for index in range(shard_count)
        ]
        manifest = tokenize_shards(shards, store, model, config, executor)
        seconds, added_megabytes = (
            time.monotonic() - start_time,
            get_peak_megabytes() - initial_megabytes,
        )
        start_time = time.monotonic()
        StoreVersion.read(store)
        print_result(
            rows=manifest.rows,
            seconds=seconds,
            added_megabytes=added_megabytes,
            commits=manifest.commits,
            read_commit_log_seconds=time.monotonic() - start_time,
            manifest_kilobytes=(directory / "store/zarr.json").stat().st_size / 1024,
            commit_log_megabytes=count_directory_bytes(directory / "store/commits") / 2**20,
        )


if __name__ == "__main__":
    main()
