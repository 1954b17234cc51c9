"""Writes stores of random tokens directly, to measure reading without tokenizing first."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from tnf_core.config import Config
from tnf_core.io.storage import Storage
from tnf_core.store import tables
from tnf_core.store.layout import compute_chunks_per_object, compute_crc32c
from tnf_core.store.manifest import MANIFEST_FILE, Manifest
from tnf_core.store.schema import list_builtin_columns

_INDEX_FILE_ROWS = 32768
_CLASS_COUNT = 1000


def write_synthetic_store(directory: Path, row_count: int, token_shape: tuple[int, int]) -> Path:
    """Write and return a float16 store without a model, in which rows repeat after 32,768.

    Repeated files are symbolic links, so a billion rows take little time and space. A
    `row_count` above 32,768 is rounded down to a multiple of it.
    """
    period = min(row_count, _INDEX_FILE_ROWS)
    repeat_count, rng = row_count // period, np.random.default_rng(0)
    labels = rng.integers(_CLASS_COUNT, size=period)
    manifest = Manifest(
        config=Config.model_validate({"tokens": token_shape}),
        preprocessing="",
        fingerprint="",
        rows_per_object=compute_chunks_per_object(token_shape, "float16", input_bytes=1 << 40),
        builtin_columns=list_builtin_columns(is_variable_length=False, has_scales=False),
        index_starts=list(range(0, period * repeat_count, period)),
        rows=period * repeat_count,
        label_counts={
            label: count * repeat_count for label, count in Counter(labels.tolist()).items()
        },
        token_mean=[0] * token_shape[1],
        token_std=[1] * token_shape[1],
        complete=True,
    )

    def add_links(first_path: Path, link_names: Iterable[str]) -> None:
        for name in link_names:
            first_path.with_name(name).symlink_to(first_path.name)

    store = Storage(directory)
    layout, checksums = manifest.layout, list[int]()
    extents = list(layout.split_by_object(0, period))
    assert repeat_count == 1 or period % layout.items_per_object == 0
    for object_index, (start, end) in enumerate(extents):
        tokens = rng.standard_normal((end - start, *token_shape), np.float32).astype(np.float16)
        checksums += (compute_crc32c(row.tobytes()) for row in tokens)
        content = layout.build_header(end - start) + layout.build_records(tokens.tobytes())
        store.write(layout.get_object_name(object_index), content)
        repeats = range(object_index, repeat_count * len(extents), len(extents))
        add_links(directory / f"tokens/c/{object_index}", map(str, repeats[1:]))
    hashes = rng.integers(1 << 63, size=period)
    columns = {
        "shard": ["synthetic.tar"] * period,
        "key": [f"{value % 10**9:09d}" for value in hashes],
        "label": labels,
        "psnr": rng.normal(30, 3, period).astype(np.float32),
        "flipped": [False] * period,
        "source_hash": hashes,
        "signal_hash": hashes,
        "crc32c": checksums,
    }
    schema = manifest.index_schema
    table = pa.table([columns.get(name, [None] * period) for name in schema.names], schema=schema)
    first_file, *other_files = map(tables.get_index_path, manifest.index_starts)
    store.write(first_file, tables.to_parquet(table))
    add_links(directory / first_file, map(os.path.basename, other_files))
    store.write("tokens/zarr.json", json.dumps(layout.to_zarr_metadata(manifest.rows)).encode())
    store.write(MANIFEST_FILE, manifest.to_zarr_group())
    return directory
