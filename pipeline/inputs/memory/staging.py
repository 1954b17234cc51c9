"""Writes an input in memory to temporary files next to the output, which all workers can read."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from more_itertools import peekable

from pipeline.inputs.memory import is_instance
from pipeline.inputs.memory.tables import is_labeled_array, iter_tables
from pipeline.progress import Progress
from tnf_core.config import Config
from tnf_core.errors import TnfError
from tnf_core.formats.contents import to_numpy
from tnf_core.io.retry import retry_request
from tnf_core.io.revisions import STAGING_PREFIX
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import resolve_url

_MAX_SHARD_BYTES, _MAX_SHARD_ROWS = 64 << 20, 50_000
_XARRAY_CLASSES = ("xarray", "Dataset", "DataArray")


def select_preset(dataset: Any) -> str:
    """Return the preset for `dataset` if the user names none."""
    if is_instance(dataset, *_XARRAY_CLASSES):
        return "field"
    return "series" if len(_get_array_shape(dataset)) == 2 else "image"


def _get_array_shape(dataset: Any) -> tuple[int, ...]:
    """Return the shape of the signals of `dataset`, or () if they are not one array."""
    signals = dataset[0] if is_labeled_array(dataset) else dataset
    return tuple(np.shape(signals)) if hasattr(signals, "__array__") else ()


@contextmanager
def stage_input(dataset: Any, config: Config, output: Storage) -> Iterator[list[str]]:
    """Yield the URLs of files with the samples of `dataset`, which exist until the context exits.

    Equal data gets equal URLs and revisions, so a rerun resumes, and other data is a conflict.
    Raises `TnfError` if `dataset` is empty or has an unsupported type.
    """
    parent_directory, output_name = split_path(output.url)
    directory, names = parent_directory / (STAGING_PREFIX + output_name), list[str]()
    try:
        if config.signal.kind == "field":
            _write_field(dataset, directory, names)
        else:
            _validate_image_batch(dataset, config)
            for content in iter_parquet_shards(dataset, config.input.limit):
                names.append(f"{len(names):06d}-{xxhash.xxh3_64_hexdigest(content)}.parquet")
                directory.write(names[-1], content)
        yield [f"{directory.url}/{name}" for name in names]
    except TnfError as error:
        # The user has never seen these files, which no longer exist when the error is read.
        message = str(error)
        for name in names:
            message = message.replace(f"{directory.url}/{name}", "the input in memory")
        error.args = (message,)
        raise
    finally:
        directory.remove(names)
        if directory.is_local:
            with suppress(OSError):
                os.rmdir(directory.root)


def iter_parquet_shards(
    dataset: Any, limit: int | None, shard_size: int = _MAX_SHARD_ROWS
) -> Iterator[bytes]:
    """Yield the first `limit` samples of `dataset` as Parquet files of up to `shard_size` rows.

    A sample's key is its index, unless it has a key column.
    """
    pending_tables = peekable(_add_keys(iter_tables(dataset, limit)))
    while pending_tables:
        schema, buffer, free_row_count = (
            pending_tables.peek().schema,
            pa.BufferOutputStream(),
            shard_size,
        )
        with pq.ParquetWriter(
            buffer, schema, compression="none", use_dictionary=False, write_statistics=False
        ) as writer:
            while (
                free_row_count
                and buffer.tell() < _MAX_SHARD_BYTES
                and pending_tables
                and pending_tables.peek().schema == schema
            ):
                table = next(pending_tables)
                if len(table) > free_row_count:
                    pending_tables.prepend(table[free_row_count:])
                writer.write_table(table := table[:free_row_count])
                free_row_count -= len(table)
        yield buffer.getvalue().to_pybytes()


def _add_keys(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Append `image_id`, the key column of lowest precedence, where it is absent."""
    row_count, progress = 0, Progress()
    for table in tables:
        keys = [f"{index:06d}" for index in range(row_count, row_count + len(table))]
        row_count += len(table)
        yield table if "image_id" in table.column_names else table.append_column("image_id", [keys])
        progress.log_if_due(f"input: {row_count} samples copied")
    if not row_count:
        raise TnfError("the input is empty; expected at least one sample")


def _validate_image_batch(dataset: Any, config: Config) -> None:
    shape = _get_array_shape(dataset)
    if config.signal.kind == "image" and len(shape) == 3 and shape[2] <= 4:
        raise TnfError(
            f"the input has shape {shape}, but its first axis must index the images; for one image "
            'pass array[None], and for series pass preset="series"'
        )


def _write_field(dataset: Any, directory: Storage, names: list[str]) -> None:
    """Write an xarray object as NetCDF, or an array as `.npy`, and append the name to `names`."""
    with tempfile.TemporaryDirectory() as local_directory:
        if is_instance(dataset, *_XARRAY_CLASSES):
            _write_netcdf(dataset, path := Path(local_directory, "input.nc"))
        elif hasattr(dataset, "__array__"):
            np.save(path := Path(local_directory, "input.npy"), to_numpy(dataset))
        else:
            raise TnfError(
                f"the input has type {type(dataset).__name__}; for the signal type field, expected "
                "paths, an array or an xarray object"
            )
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
        names.append(f"input-{digest}{path.suffix}")
        fs, root = resolve_url(directory.url)
        if directory.is_local:
            os.makedirs(root, exist_ok=True)
        retry_request(directory.url, lambda: fs.put_file(str(path), f"{root}/{names[-1]}"))


def _write_netcdf(dataset: Any, path: Path) -> None:
    if is_instance(dataset, "xarray", "DataArray"):
        dataset = dataset.to_dataset(name="values" if dataset.name is None else dataset.name)
    dataset = dataset.copy()
    # The encoding of the file that it came from may quantize or clip values that have changed.
    for variable in dataset.data_vars.values():
        variable.encoding = {
            name: variable.encoding[name] for name in {"grid_mapping"} & variable.encoding.keys()
        }
    try:
        dataset.to_netcdf(path)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TnfError(f"the xarray input cannot be written as NetCDF: {error}") from error
