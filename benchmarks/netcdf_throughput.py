"""Throughput of `tnf tokenize` on a compressed NetCDF file, against xarray only loading it."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import xarray as xr

from benchmarks.common import print_result
from benchmarks.parquet import measure_cpu_seconds
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.io.storage import Storage
from tnf_core.kinds import Field


def write_long_file(source: str, path: Path, signal_type: Field, min_bytes: int) -> int:
    """Repeat the steps of `source` to `min_bytes`, with one to a zlib chunk. Return the size."""
    dim = signal_type.get_grid().sample_dim or ""
    dataset = xr.load_dataset(source, decode_times=False)[list(signal_type.variables)]
    dataset = dataset.reset_coords(drop=True)
    steps = np.arange(dataset.sizes[dim] * -(-min_bytes // dataset.nbytes))
    dataset = dataset.isel({dim: steps % dataset.sizes[dim]}).assign_coords({dim: steps})
    encoding = {
        name: {"zlib": True, "chunksizes": [1 if x == dim else n for x, n in array.sizes.items()]}
        for name, array in dataset.items()
    }
    dataset.to_netcdf(path, encoding=encoding)
    return dataset.nbytes


def measure_load_seconds(path: Path) -> float:
    """Return the CPU time in which xarray loads the file at `path`."""
    start_time = time.process_time()
    xr.load_dataset(path, decode_times=False)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a NetCDF file")
    parser.add_argument("model", help="a model fitted on it")
    parser.add_argument("--megabytes", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    signal_type = DecoderMetadata.read(Storage(arguments.model)).config.signal
    assert isinstance(signal_type, Field)
    with tempfile.TemporaryDirectory() as directory:
        path, min_bytes = Path(directory, "long.nc"), arguments.megabytes * 10**6
        megabytes = write_long_file(arguments.source, path, signal_type, min_bytes) / 1e6
        measure_cpu_seconds(Path(arguments.source), arguments.model)  # A warm-up.
        rounds = [
            (measure_load_seconds(path), measure_cpu_seconds(path, arguments.model))
            for _ in range(arguments.repeats)
        ]
    print_result(
        xarray_megabytes_per_cpu_second=median(megabytes / load for load, _ in rounds),
        tnf_megabytes_per_cpu_second=median(megabytes / tokenize for _, tokenize in rounds),
        fraction_of_xarray=median(load / tokenize for load, tokenize in rounds),
    )


if __name__ == "__main__":
    main()
