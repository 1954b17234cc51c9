"""A shuffled epoch through a DataLoader: tnf against litdata, MosaicML Streaming and WebDataset.

Needs Linux, and those three packages. With `--minio`, it also needs `minio` on the PATH.
"""

import argparse
import io
import multiprocessing
import os
import secrets
import socket
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import boto3
import litdata
import numpy as np
import psutil
import s3fs  # noqa: F401  (imported before the timing starts, like the peers' clients)
import streaming
import torch
import webdataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.synthetic_store import write_synthetic_store
from tnf_core import TokenStore, TokenStream

_TOKEN_SHAPE, _BATCH_SIZE, _SHARD_BYTES = (512, 32), 64, 32 << 20
_LIBRARIES = ("tnf", "litdata", "mosaicml", "webdataset")
_BUCKET = "benchmark"


def write_datasets(root: Path, row_count: int) -> None:
    """Write the same float16 rows, with their labels and keys, in each library's format."""
    store_path = write_synthetic_store(root / "tnf", row_count, _TOKEN_SHAPE)
    for library in ("litdata", "webdataset"):
        (root / library).mkdir()
    cache = Cache(str(root / "litdata"), chunk_bytes=_SHARD_BYTES)
    columns = {
        "tokens": "ndarray:float16:{},{}".format(*_TOKEN_SHAPE),
        "label": "int",
        "key": "str",
    }
    pattern = str(root / "webdataset/%05d.tar")
    with (
        streaming.MDSWriter(
            out=str(root / "mosaicml"), columns=columns, size_limit=_SHARD_BYTES
        ) as mds,
        webdataset.ShardWriter(pattern, maxsize=_SHARD_BYTES, verbose=0) as tars,
    ):
        store = TokenStore.open(store_path, dtype=None)
        for index in range(len(store)):
            cache[index] = row = store[index]
            mds.write(row | {"tokens": (tokens := row["tokens"].numpy())})
            tars.write({"__key__": row["key"], "npy": tokens, "cls": row["label"]})
    cache.done()
    cache.merge()


def open_s3_object(url: str, *_: Any, **__: Any) -> Any:
    body = boto3.client("s3").get_object(Bucket=_BUCKET, Key=url.split("/", 3)[3])["Body"]
    return io.BufferedReader(body, 1 << 20)


def decode_sample(sample: dict[str, Any]) -> dict[str, Any]:
    tokens = np.load(io.BytesIO(sample["npy"]))
    return {"tokens": tokens, "label": int(sample["cls"]), "key": sample["__key__"]}


def open_dataset(library: str, url: str, names: list[str], cache_directory: str) -> Any:
    """Return the shuffled dataset of `library` at `url`, a directory of the files `names`."""
    is_remote = url.startswith("s3://")
    if library == "tnf":
        return TokenStream(TokenStore.open(url, dtype=None), _BATCH_SIZE)
    if library == "litdata":
        return litdata.StreamingDataset(url, cache_directory if is_remote else None, shuffle=True)
    if library == "mosaicml":
        locations = {"remote": url, "local": cache_directory} if is_remote else {"local": url}
        return streaming.StreamingDataset(**locations, shuffle=True, batch_size=_BATCH_SIZE)
    webdataset.gopen_schemes["s3"] = open_s3_object
    shards = webdataset.WebDataset([f"{url}/{name}" for name in names], shardshuffle=len(names))
    return shards.shuffle(4096).map(decode_sample)


def measure_epoch(library: str, url: str, names: list[str], worker_count: int) -> list[float]:
    """Return the rows per second, and per CPU second of this process and its workers."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    with tempfile.TemporaryDirectory() as cache_directory:
        start_time, start_cpu_time = time.perf_counter(), sum(psutil.Process().cpu_times()[:4])
        dataset = open_dataset(library, url, names, cache_directory)
        loader_type = litdata.StreamingDataLoader if library == "litdata" else DataLoader
        context = "fork" if worker_count else None
        loader = loader_type(
            dataset,
            batch_size=_BATCH_SIZE,
            num_workers=worker_count,
            multiprocessing_context=context,
        )
        row_count = sum(len(batch["tokens"]) for batch in loader)
        seconds = time.perf_counter() - start_time
        cpu_seconds = sum(psutil.Process().cpu_times()[:4]) - start_cpu_time
    if library == "mosaicml":
        streaming.base.util.clean_stale_shared_memory()
    return [row_count / seconds, row_count / cpu_seconds]


def evict_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def start_minio(directory: Path, source: Path) -> Iterator[None]:
    """Serve a copy of `source` from `directory` on loopback, and set the clients' variables."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = "{}:{}".format(*listener.getsockname())
    secret = secrets.token_hex(12)
    os.environ.update(
        dict.fromkeys(("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), "benchmark"),
        **dict.fromkeys(("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"), secret),
        **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"), f"http://{address}"),
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER"), "off"),
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    command = ["minio", "server", "--quiet", "--address", address, str(directory)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            # The client retries until the server is ready.
            options = boto3.session.Config(retries={"max_attempts": 10})
            client = boto3.client("s3", config=options)
            client.create_bucket(Bucket=_BUCKET)
            for path in filter(Path.is_file, source.rglob("*")):
                key = str(path.relative_to(source))
                client.put_object(Bucket=_BUCKET, Key=key, Body=path.read_bytes())
            yield
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", action="store_true", help="read from MinIO instead of the disk")
    parser.add_argument("--rows", type=int, default=16384, help="rows of 32 KiB, at most 32,768")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--libraries", nargs="+", default=_LIBRARIES, choices=_LIBRARIES)
    arguments, context = parser.parse_args(), multiprocessing.get_context("fork")

    def run_in_process(function: Any, *function_arguments: Any) -> Any:
        with ProcessPoolExecutor(1, context) as executor:
            return executor.submit(function, *function_arguments).result()

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run_in_process(write_datasets, files := directory / "files", arguments.rows)
        if arguments.minio:
            stack.enter_context(start_minio(directory / "minio", files))
        root_url = f"s3://{_BUCKET}" if arguments.minio else str(files)
        print("library, page cache: median rows per second, and per CPU second of the client")
        for library in arguments.libraries:
            names = sorted(os.listdir(files / library))
            task = library, f"{root_url}/{library}", names, arguments.workers
            for page_cache in ("cold", "warm"):
                rates = []
                for _ in range(arguments.repeats):
                    if page_cache == "cold":
                        evict_page_cache(directory)
                    try:
                        rates.append(run_in_process(measure_epoch, *task))
                    except Exception as error:
                        print(f"{library}, {page_cache}: failed with {str(error)[-100:]!r}")
                medians = map(round, map(statistics.median, zip(*rates, strict=True)))
                print(f"{library}, {page_cache}:", *medians, flush=True)


if __name__ == "__main__":
    main()
