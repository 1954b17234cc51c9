"""Expands the INPUT arguments into field shards: files, Zarr groups and DICOM series."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from natsort import natsorted

from pipeline.inputs.listing import FileInfo, list_entries, walk_directories
from pipeline.inputs.shard import Shard, ShardFormat
from tnf_core.errors import TnfError
from tnf_core.formats.fields.registry import FORMATS, ZARR_METADATA_FILES, split_extension
from tnf_core.io.hashing import compute_short_hash
from tnf_core.io.revisions import format_revision
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import format_url
from tnf_core.store.manifest import is_token_store

_DICOM_MAGIC_OFFSET = 128


def is_field_file(entry: FileInfo) -> bool:
    """Return whether `entry` is a file with the extension of a field format."""
    return entry["type"] != "directory" and split_extension(entry["name"])[1] is not None


def list_field_shards(fs: Any, entry: FileInfo) -> list[Shard]:
    """Return the shard that a file `entry` is, or the shards at and below a directory `entry`.

    Raises `TnfError` if there is none.
    """
    if entry["type"] == "directory":
        shards = list(_walk_shards(fs, entry["name"].rstrip("/")))
    else:
        shards = [_make_file_shard(fs, entry)] if is_field_file(entry) else []
    if not shards:
        extensions = ", ".join(f".{item.extensions[0]}" for item in FORMATS.values())
        raise TnfError(
            f"{format_url(fs, entry['name'])} has no field; expected a file, or a directory of "
            f"files, with an extension such as {extensions}"
        )
    return natsorted(shards, key=lambda shard: shard.url)


def _make_file_shard(fs: Any, entry: FileInfo) -> Shard:
    url = format_url(fs, entry["name"])
    if split_extension(url)[1] == "dicom":
        raise TnfError(f"{url} is one file of a DICOM series; pass its directory instead")
    return Shard(url, format_revision(entry), entry["size"], ShardFormat.FIELD)


def _walk_shards(fs: Any, root: str) -> Iterator[Shard]:
    for path, entries in walk_directories(fs, root):
        url = format_url(fs, path)
        # Zarr 2 names its metadata files like hidden files, which `entries` omits.
        if any(fs.exists(f"{path}/{name}") for name in ZARR_METADATA_FILES):
            entries.clear()
            if not is_token_store(Storage(url)):
                yield _make_zarr_shard(fs, path)
            continue
        files = [entry for entry in entries if entry["type"] != "directory"]
        if _has_dicom_files(fs, files):
            listing = "".join(f"{file['name']} {format_revision(file)}\n" for file in files)
            revision = f"{len(files)} files, {compute_short_hash(listing)}"
            yield Shard(url, revision, sum(file["size"] for file in files), ShardFormat.FIELD)
        for file in files:
            if split_extension(file["name"])[1] not in (None, "dicom"):
                yield _make_file_shard(fs, file)


def _has_dicom_files(fs: Any, files: Sequence[FileInfo]) -> bool:
    """Scanners also write files without an extension, so the middle file's content is checked."""
    names = [
        file["name"]
        for file in files
        if file["size"] > _DICOM_MAGIC_OFFSET
        and file["type"] == "file"
        and os.path.basename(file["name"]) != "DICOMDIR"
    ]
    if "dicom" in (formats := [split_extension(name)[1] for name in names]):
        return True
    if not names or formats[middle := len(names) // 2]:
        return False
    directory, name = split_path(format_url(fs, names[middle]))
    return directory.read(name, 0, _DICOM_MAGIC_OFFSET + 4)[_DICOM_MAGIC_OFFSET:] == b"DICM"


def _make_zarr_shard(fs: Any, path: str) -> Shard:
    """Return a shard whose revision and size come from the metadata, without listing chunks."""
    versions, value_count = [], 0
    pending = [Storage(format_url(fs, path))]
    while pending:
        node = pending.pop()
        contents = (node.read_if_present(name) for name in ZARR_METADATA_FILES)
        name, content = next(
            (pair for pair in zip(ZARR_METADATA_FILES, contents, strict=True) if pair[1]), ("", b"")
        )
        if not content:
            continue
        versions.append(f"{node.root} {node.get_revision(name)}")
        try:
            shape = json.loads(content).get("shape")
        except ValueError:
            continue  # Reading the shard reports it.
        if shape is None:
            children = list_entries(fs, node.root)
            pending += (Storage(format_url(fs, x["name"])) for x in children if x["type"] != "file")
        else:
            value_count += math.prod(shape)
    revision = f"{value_count} values, {compute_short_hash(' '.join(sorted(versions)))}"
    url = format_url(fs, path)
    return Shard(url, revision, 4 * value_count, ShardFormat.FIELD, has_exact_revision=False)
