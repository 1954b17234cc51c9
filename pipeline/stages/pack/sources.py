"""The inputs of `tnf pack`: directories of files, tables, arrays, scenes and generators."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted

from pipeline.inputs.csv.header import TableOptions
from pipeline.inputs.csv.series import parse_series_table
from pipeline.inputs.discovery import (
    TABLE_EXTENSIONS,
    find_scene_directories,
    find_shards,
)
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import PACKED_CLASS_FIELD, Sample, read_samples
from pipeline.inputs.shard import Shard, ShardFormat, is_parquet_name, is_tar_name
from pipeline.inputs.splits import parse_directory
from tnf_core.artifacts.labels import NAME_PREFIX, extend_classes
from tnf_core.config import Config, InputSettings
from tnf_core.errors import SampleError, TnfError
from tnf_core.formats.npy import read_array, write_array
from tnf_core.formats.scene import is_camera_file, read_scene_path
from tnf_core.io.hashing import compute_short_hash
from tnf_core.io.storage import split_path
from tnf_core.io.urls import resolve_url
from tnf_core.kinds import BUILT_IN_KINDS, Image
from tnf_core.synthetic import GENERATORS

GENERATOR_PREFIX = "generate:"
_MIN_ROW_LENGTH = 16
"""The shorter rows of a tall 2D array may be time steps instead of series."""
type SampleFiles = dict[str, bytes]
"""The content of each file of one sample, by extension."""


class PackSource(NamedTuple):
    """An opened input of `tnf pack`."""

    identity: dict[str, Any]
    """Identifies the input in the request file. A rerun must have the same values."""
    samples: Iterator[tuple[str, SampleFiles]]
    """The name and the files of each sample."""


class _AnySignalType(Image):
    """Matches the files of every built-in signal type. It is used to list them, not to decode."""

    extensions = tuple(
        {extension for cls in BUILT_IN_KINDS.values() for extension in cls.extensions}
        - {*Image.fallback_extensions}
    )


def open_generator(name: str, sample_count: int, seed: int, size: int | None) -> PackSource:
    """Return `sample_count` synthetic signals of `size` (None: the generator's default).

    Each depends only on `seed` and its index. Raises `TnfError` if `name` is not in `GENERATORS`.
    """
    if name not in GENERATORS:
        raise TnfError(f"no generator {name!r}; expected one of {', '.join(GENERATORS)}")
    extension, default_size, generate_file = GENERATORS[name]
    size = size or default_size
    rngs = (np.random.default_rng([seed, index]) for index in range(sample_count))
    samples = ((f"{name}-{seed}", {extension: generate_file(rng, size)}) for rng in rngs)
    return PackSource({"source": name, "count": sample_count, "seed": seed, "size": size}, samples)


def open_source(url: str, table_options: TableOptions) -> PackSource:
    """Open the table, `.npy` array, scenes or directory of files at `url`.

    Raises `TnfError` if `url` is missing or unsupported, or if `table_options` has a non-default
    value and `url` is not a table.
    """
    parent_directory, filename = split_path(url)
    stem, _, extension = filename.rpartition(".")
    extension = extension.lower()
    unused_options = table_options._replace(series=None) if extension == "npy" else table_options
    if unused_options != TableOptions() and extension not in TABLE_EXTENSIONS:
        raise TnfError(f"table options were given, but {url} is not a .csv or .tsv file; omit them")
    if extension in (*TABLE_EXTENSIONS, "npy") and not is_camera_file(url):
        if (content := parent_directory.read_if_present(filename)) is None:
            raise TnfError(f"no input at {url}")
        revision = parent_directory.get_revision(filename)
        identity = {"source": f"{parent_directory.url}/{filename} ({revision})"}
        if extension == "npy":
            signals = _parse_signal_array(url, content, table_options.series)
            identity |= {"series": "columns"} if table_options.series == "columns" else {}
            return PackSource(identity, ((stem, {"npy": write_array(row)}) for row in signals))
        table = parse_series_table(content, url, table_options)
        label_files = _make_label_files({series.label for series in table if series.label})
        samples = (
            (name, {"npy": write_array(values), **label_files.get(label or "", {})})
            for name, label, values in table
        )
        return PackSource(identity | table_options._asdict(), samples)
    scenes = [url] if is_camera_file(url) else list(find_scene_directories(*resolve_url(url)))
    if scenes:
        root = os.path.dirname(scenes[0]) if len(scenes) == 1 else os.path.commonpath(scenes)
        names = (os.path.relpath(scene, root).removesuffix(".json") for scene in scenes)
        files = ({"npz": read_scene_path(scene) or b""} for scene in scenes)
        identity = {"source": f"{url} ({compute_short_hash(' '.join(scenes))})"}
        return PackSource(identity, zip(names, files, strict=True))
    return _open_directories(find_shards([url], _AnySignalType.list_extensions()))


def _parse_signal_array(url: str, content: bytes, series_axis: str | None) -> np.ndarray:
    """Parse the `.npy` file `content`, and return it with the first axis indexing the signals.

    `series_axis` is the value of `--series`.
    """
    try:
        array = read_array(content)
    except SampleError as error:
        raise TnfError(f"{url}: {error}") from error
    if array.ndim < 2:
        raise TnfError(
            f"{url} has shape {array.shape}; expected at least 2 axes, with the first axis "
            "indexing the signals"
        )
    if series_axis == "columns" and array.ndim != 2:
        raise TnfError(f"--series columns needs 2 axes, but {url} has shape {array.shape}; omit it")
    if array.ndim == 2 and not series_axis and array.shape[1] < min(len(array), _MIN_ROW_LENGTH):
        raise TnfError(
            f"{url} has shape {array.shape}, so each row or each column may be a series; pass "
            "--series rows or --series columns"
        )
    return array.T if series_axis == "columns" else array


def _make_label_files(labels: set[str]) -> dict[str, SampleFiles]:
    """Return the files that store each label.

    Unless all labels are non-negative integers they are stored as class names. That includes
    labels such as -1 and 1, since the class index -1 means unlabeled.
    """
    if all(label.isascii() and label.isdigit() for label in labels):
        return {label: {"cls": label.encode()} for label in labels}
    class_names = extend_classes([], (NAME_PREFIX + label for label in labels))
    return {name: _make_class_files(index, name) for index, name in enumerate(class_names)}


def _make_class_files(
    class_index: int, class_name: str, metadata: dict[str, Any] | None = None
) -> SampleFiles:
    """Return `cls` with `class_index` for other tools, and `json` with `class_name` for tnf."""
    return {
        "cls": str(class_index).encode(),
        "json": json.dumps({**(metadata or {}), PACKED_CLASS_FIELD: class_name}).encode(),
    }


def _open_directories(shards: Sequence[Shard]) -> PackSource:
    """Open directory shards of unarchived files. Their directories are classes or splits."""
    if file_urls := [shard.url for shard in shards if shard.format is not ShardFormat.DIRECTORY]:
        if is_tar_name(file_urls[0]):
            raise TnfError(f"{file_urls[0]} is a tar already; pass it to `tnf run` directly")
        if is_parquet_name(file_urls[0]):
            raise TnfError(f"{file_urls[0]} is Parquet; pass it to `tnf run` directly")
        raise TnfError(
            f"{file_urls[0]} is not a directory, .csv, .tsv, .npy or scene; save a spreadsheet as "
            "CSV, or unpack an archive"
        )
    paths = (parse_directory(shard.class_directory, shard.split_path) for shard in shards)
    class_names = natsorted(sorted({names[0] for names, _ in paths if names}))
    class_indices = {NAME_PREFIX + name: index for index, name in enumerate(class_names)}
    listing_hash = compute_short_hash("".join(f"{shard.url} {shard.revision}" for shard in shards))
    config = Config(signal=_AnySignalType())
    samples = (
        (os.path.splitext(sample.ref.key)[0], _get_sample_files(sample, class_indices))
        for reader in map(open_shard, shards)
        for sample in read_samples(reader, list_samples(reader, config))
    )
    identity = {"source": f"{shards[0].url} ({listing_hash})", "classes": class_names}
    return PackSource(identity, samples)


def _get_sample_files(sample: Sample, class_indices: dict[str, int]) -> SampleFiles:
    """Return the files of `sample`, with class files if its label is in `class_indices`."""
    if sample.ref.signal_field not in sample.contents:
        raise TnfError(f"{sample.ref.key} is a broken link, or too large to pack; remove it")
    try:
        label = sample.get_label(InputSettings())
        files = sample.contents | _make_table_row_files(sample)
    except SampleError as error:
        raise TnfError(f"{sample.ref.key}: {error}") from error
    if label is None and "/" in sample.ref.key:
        # In a tar without `cls` files, its directory would become its class.
        return {"cls": b"-1"} | files
    metadata = json.loads(files.get("json", b"{}")) if label in class_indices else None
    if label is None or not isinstance(metadata, dict):
        return files
    class_name = label.removeprefix(NAME_PREFIX)
    return files | _make_class_files(class_indices[label], class_name, metadata)


def _make_table_row_files(sample: Sample) -> SampleFiles:
    """Return the `json` and `txt` files that store the row of `sample` in a metadata file."""
    if (row := sample.table_row) is None:
        return {}
    values = {name: sample.get_column_value(name) for name in sample.list_column_names()}
    if row.label_column:
        values.setdefault("label", values.get(row.label_column))
    caption = None if "txt" in sample.ref.fields else sample.get_caption(InputSettings())
    return {"json": json.dumps(values).encode(), **({"txt": caption.encode()} if caption else {})}
