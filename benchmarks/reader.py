"""Shuffled rows per CPU second: TokenStore and TokenStream against zarr-python."""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import zarr

from benchmarks.common import print_result
from benchmarks.synthetic_store import write_synthetic_store
from tnf_core import TokenStore, TokenStream

_BATCH_SIZE = 256


def measure_cpu_rate(read_rows: Callable[[list[int]], object], row_count: int) -> float:
    """Return the rows per CPU second of `read_rows`: the median of 2 s of new random batches."""
    rng, durations = np.random.default_rng(0), list[float]()
    while len(durations) < 4 or sum(durations) < 2:
        rows = rng.choice(row_count, _BATCH_SIZE, replace=row_count < _BATCH_SIZE).tolist()
        start_time = time.process_time()
        read_rows(rows)
        durations.append(time.process_time() - start_time)
    return _BATCH_SIZE / float(np.median(durations[1:]))


def measure_store(url: str) -> None:
    """Print the rate of each way to read the dense store at `url`."""
    store, stored = TokenStore.open(url), TokenStore.open(url, dtype=None)
    array = zarr.open_array(f"{store.storage.url}/tokens", mode="r")
    readers: dict[str, Callable[[list[int]], object]] = {
        "zarr_oindex": lambda rows: array.oindex[np.array(rows)],
        "row_by_row": lambda rows: sum(1 for row in rows if store[row]),
        "read": store.read,
        "read_stored_dtype": stored.read,
    }
    rates = {name: measure_cpu_rate(read_rows, len(store)) for name, read_rows in readers.items()}
    start_time = time.process_time()
    streamed_count = sum(1 for _ in range(3) for _ in islice(TokenStream(store), 20_000))
    rates["stream"] = streamed_count / (time.process_time() - start_time)
    for name, rate in rates.items():
        print_result(reader=name, rows_per_cpu_second=rate, over_zarr=rate / rates["zarr_oindex"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", help="a store; by default, 16,384 random 32 KiB rows")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        url = arguments.store or write_synthetic_store(Path(directory), 16384, (512, 32))
        measure_store(str(url))


if __name__ == "__main__":
    main()
