"""The memory and time that reading takes, on stores of many 64-byte rows. Needs Linux."""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.common import print_result
from benchmarks.synthetic_store import write_synthetic_store
from tnf_core import TokenStore, TokenStream
from tnf_core.store.training_dataset import TokenDataset


def read_random_rows(store: TokenStore) -> None:
    for row in np.random.default_rng(0).integers(len(store), size=10_000).tolist():
        store[row]


def read_first_batch(store: TokenStore) -> None:
    next(iter(DataLoader(TokenStream(store, 256), 256)))


def read_stream(store: TokenStore) -> None:
    for _ in islice(DataLoader(TokenStream(store, 256), 256), 1000):
        pass


def start_learning(store: TokenStore) -> None:
    """Make the calls with which `tnf learn` starts to train a prior."""
    dataset = TokenDataset(store, 256, seed=0)
    dataset.count_labels()
    dataset.sample_subset(1 << 14)
    dataset.get_held_out()
    dataset.reset_stream(0)
    dataset.read_batch(256)


def read_status_megabytes(field: str) -> float:
    """Return `field` of this process's status, such as `VmRSS`."""
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e6


def measure_task(task: Callable[[TokenStore], None], store_path: Path) -> None:
    """Print the time and the peak memory that opening the store and running `task` add."""
    torch.set_num_threads(1)
    initial_megabytes = read_status_megabytes("VmRSS")
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    task(store := TokenStore.open(store_path))
    print_result(
        rows=len(store),
        task=task.__name__,
        added_megabytes=round(read_status_megabytes("VmHWM") - initial_megabytes),
        seconds=time.perf_counter() - start_time,
        cpu_seconds=time.process_time() - start_cpu_time,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e7, 1e8])
    for row_count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as directory:
            store_path = write_synthetic_store(Path(directory), int(row_count), (4, 8))
            for task in (read_random_rows, read_first_batch, read_stream, start_learning):
                with ProcessPoolExecutor(1) as executor:
                    executor.submit(measure_task, task, store_path).result()


if __name__ == "__main__":
    main()
