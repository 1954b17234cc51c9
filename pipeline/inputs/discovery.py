"""Expands the INPUT arguments of a command into a list of shards."""

import glob
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from braceexpand import braceexpand
from more_itertools import flatten, unique_everseen
from natsort import natsorted

from pipeline.inputs.fields.discovery import is_field_file, list_field_shards
from pipeline.inputs.listing import (
    FileInfo,
    is_ignored_name,
    list_directory,
    list_entries,
    resolve_symlink,
    walk_directories,
)
from pipeline.inputs.parquet.columns import is_file_column
from pipeline.inputs.parquet.source import ParquetSource, convert_parquet_errors
from pipeline.inputs.shard import (
    MetadataFile,
    Shard,
    ShardFormat,
    is_metadata_name,
    is_parquet_name,
    is_tar_name,
)
from pipeline.inputs.splits import assign_splits
from tnf_core.errors import ShardError, StorageError, TnfError
from tnf_core.formats.scene import find_camera_file
from tnf_core.io.hashing import compute_short_hash
from tnf_core.io.retry import retry_request
from tnf_core.io.revisions import format_revision
from tnf_core.io.urls import format_url, resolve_url
from tnf_core.kinds import Field, Kind
from tnf_core.store.manifest import MANIFEST_FILE

log = logging.getLogger("tnf")

PACK_REQUEST_FILE, PACK_COMPLETE_FILE = "pack.json", "packed.txt"
TABLE_EXTENSIONS = ("csv", "tsv", "txt")
# A single file with one of these extensions must be converted to shards by `tnf pack`.
_PACK_SOURCE_EXTENSIONS = (*TABLE_EXTENSIONS, "npy", "json")


def find_input_shards(patterns: Sequence[str], signal_type: Kind) -> list[Shard]:
    """Return the shards of `signal_type` that `patterns` match. Raises as `find_shards` does."""
    if not isinstance(signal_type, Field):
        return find_shards(patterns, signal_type.list_extensions())
    shards = {
        shard.url: shard
        for pattern in patterns
        for fs, entry in _expand_pattern(pattern, is_field_file)
        for shard in list_field_shards(fs, entry)
    }
    _validate_urls(shards)
    return list(shards.values())


def _validate_urls(urls: Iterable[str]) -> None:
    for url in urls:
        if url.encode(errors="replace").decode() != url:
            raise TnfError(f"the path {url} is not UTF-8, so a store cannot record it; rename it")


def find_shards(patterns: Sequence[str], extensions: Collection[str]) -> list[Shard]:
    """Return the shards that `patterns` match, in order and without duplicates.

    Args:
        patterns: Paths or URLs of tars, Parquet files or directories, or brace or glob patterns
            of those. Directories are searched recursively.
        extensions: The signal type's file extensions, in lowercase and without the dot. A directory
            is a shard if it directly contains such a file.

    Raises:
        TnfError: If a pattern matches nothing, or matches something that is not valid input.
    """
    matches = {pattern: list(_expand_pattern(pattern, _is_shard_file)) for pattern in patterns}
    has_multiple_inputs = len({entry["name"] for _, entry in flatten(matches.values())}) > 1
    shards: dict[str, Shard] = {}
    for pattern, entries in matches.items():
        matched_shards = [
            shard
            for fs, entry in entries
            for shard in _list_shards(fs, entry, has_multiple_inputs, extensions)
        ]
        shards |= {shard.url: shard for shard in _remove_auxiliary_parquet(matched_shards, pattern)}
    _validate_urls(shards)
    marked_shards = _mark_download_batches(list(shards.values()))
    return assign_splits(_add_parent_metadata(marked_shards, has_multiple_inputs))


def _mark_download_batches(shards: list[Shard]) -> list[Shard]:
    """Set `is_download_batch` of each directory such as `00000` that has a `00000_stats.json`."""

    @cache
    def list_names(url: str) -> set[str]:
        with suppress(StorageError):  # Credentials may not permit listing it.
            return {os.path.basename(entry["name"]) for entry in list_directory(*resolve_url(url))}
        return set()

    def is_download_batch(shard: Shard) -> bool:
        parent_url, name = os.path.split(shard.url)
        return name.isdigit() and f"{name}_stats.json" in list_names(parent_url)

    return [
        shard._replace(is_download_batch=True) if is_download_batch(shard) else shard
        for shard in shards
    ]


def _add_parent_metadata(shards: list[Shard], has_multiple_inputs: bool) -> list[Shard]:
    """Give the directories of an input such as `photos/*` the metadata files of `photos`."""
    if not has_multiple_inputs:
        return shards

    @cache
    def list_files(url: str) -> tuple[MetadataFile, ...]:
        fs, path = resolve_url(url)
        with suppress(StorageError):  # Credentials may not permit listing it.
            return _list_metadata_files(fs, list_directory(fs, path))
        return ()

    return [
        shard._replace(
            metadata_files=tuple(
                unique_everseen([*shard.metadata_files, *list_files(shard.input_directory)])
            )
        )
        if shard.format is ShardFormat.DIRECTORY
        else shard
        for shard in shards
    ]


def restore_shard(url: str, relative_directory: str | None) -> Shard:
    """Return the shard that a store recorded, at its current revision, to read its signals.

    Raises `ShardError` if it is a file that is missing.
    """
    if relative_directory is not None:
        return Shard(url, "", 0, ShardFormat.DIRECTORY, relative_directory)
    fs, path = resolve_url(url)
    try:
        return _make_file_shard(url, retry_request(url, lambda: fs.info(path)))
    except FileNotFoundError as error:
        raise ShardError(f"{url} is missing") from error


def _expand_pattern(
    pattern: str, is_shard: Callable[[FileInfo], bool]
) -> Iterator[tuple[Any, FileInfo]]:
    """Yield the file system and the entry of each match of a brace or glob `pattern`."""
    fs, pattern_path = resolve_url(pattern)
    is_literal = retry_request(pattern, lambda: fs.exists(pattern_path))
    try:
        paths = [pattern_path] if is_literal else list(braceexpand(pattern_path))
    except ValueError as error:
        raise TnfError(f"the pattern {pattern} has unbalanced braces") from error
    # One listing of the parent directory replaces one request for each path of a brace range.
    parents = {os.path.dirname(path) for path in paths}
    siblings = list_entries(fs, parents.pop()) if len(paths) > 1 and len(parents) == 1 else []
    siblings_by_path = {entry["name"]: entry for entry in siblings}
    matches = {
        path: [siblings_by_path[path]]
        if path in siblings_by_path
        else _match_path(fs, path, is_shard)
        for path in paths
    }
    for path, entries in matches.items():
        if not entries and any(matches.values()) and (is_tar_name(path) or is_parquet_name(path)):
            # Like a corrupt shard, it fails the run only after the other shards are processed.
            log.warning("%s is missing", format_url(fs, path))
            entries.append({"name": path, "type": "file", "size": 0})
        elif not entries:
            raise TnfError(f"no input at {format_url(fs, path)}")
        yield from ((fs, entry) for entry in entries)


def _match_path(fs: Any, path: str, is_shard: Callable[[FileInfo], bool]) -> list[FileInfo]:
    """Return the entry at `path`, or else the shards and directories that match it as a glob.

    If the glob matches only other files, return the first, so that the error can name it.
    """
    url = format_url(fs, path)
    try:
        return [retry_request(url, lambda: fs.info(path))]
    except FileNotFoundError:
        if not glob.has_magic(path):
            return []
    matches = retry_request(url, lambda: fs.glob(path, detail=True))
    entries = (
        resolve_symlink(fs, matches[name])
        for name in natsorted(matches)
        if not is_ignored_name(os.path.basename(name))
    )
    usable_entries = [entry for entry in entries if is_shard(entry) or entry["type"] == "directory"]
    return usable_entries or list(matches.values())[:1]


def _is_shard_file(entry: FileInfo) -> bool:
    name = entry["name"]
    return entry["type"] != "directory" and (is_tar_name(name) or is_parquet_name(name))


def has_extension(entry: FileInfo, extensions: Collection[str]) -> bool:
    """Return whether `entry` is a file with one of `extensions` (lowercase, without the dot)."""
    return entry["type"] != "directory" and entry["name"].rpartition(".")[2].lower() in extensions


def _make_file_shard(url: str, entry: FileInfo) -> Shard:
    shard_format = ShardFormat.PARQUET if is_parquet_name(url) else ShardFormat.TAR
    return Shard(url, format_revision(entry), entry["size"], shard_format)


def _list_shards(
    fs: Any, entry: FileInfo, has_multiple_inputs: bool, extensions: Collection[str]
) -> list[Shard]:
    """Return the shard that a file `entry` is, or the shards below a directory `entry`."""
    url = format_url(fs, entry["name"])
    if entry["type"] != "directory":
        if has_extension(entry, _PACK_SOURCE_EXTENSIONS):
            raise TnfError(f"{url} is not a tar; convert it to shards with `tnf pack`")
        if has_extension(entry, extensions):
            hint = "; --preset field cuts it into tiles" if is_field_file(entry) else ""
            raise TnfError(
                f"{url} is a single sample; pass a directory or a tar instead, or in Python a list "
                f"of `pathlib.Path`{hint}"
            )
        if has_extension(entry, ["arrow"]):
            raise TnfError(f"{url} is an Arrow file; convert it with `Dataset.to_parquet`")
        if is_field_file(entry):
            raise TnfError(f"{url} is not a tar; pass --preset field, volume or video to read it")
        return [_make_file_shard(url, entry)]
    root = entry["name"].rstrip("/")
    shards = _remove_auxiliary_parquet(list(_walk_shards(fs, root, extensions)), url)
    tar_shards = [shard for shard in shards if shard.format is ShardFormat.TAR]
    if not shards:
        raise TnfError(
            f"{url} contains no tars and no files of this signal type or Parquet files; check "
            "--preset. For a table or for scenes, run `tnf pack` on the table's file or the "
            "scenes' directory first"
        )
    if 0 < len(tar_shards) < len(shards):
        raise TnfError(
            f"{url} contains both tars ({os.path.basename(tar_shards[0].url)}) and unarchived "
            "files; select the tars with a pattern such as '*.tar', or move them elsewhere"
        )
    if has_multiple_inputs and shards[0].relative_directory == "":
        # With an input such as `photos/*`, each directory's name is a class label.
        shards[0] = shards[0]._replace(relative_directory=os.path.basename(root))
    return natsorted(shards, key=lambda shard: shard.url)


def _remove_auxiliary_parquet(shards: list[Shard], input_url: str) -> list[Shard]:
    """Remove the Parquet files that accompany other `shards`, as img2dataset's URL lists do.

    Raises `TnfError` if such a file contains signals, which would otherwise be lost.
    """
    other_shards = [shard for shard in shards if shard.format is not ShardFormat.PARQUET]
    parquet_shards = [shard for shard in shards if shard.format is ShardFormat.PARQUET]
    if not other_shards:
        return shards
    for shard in unique_everseen(parquet_shards, lambda shard: os.path.dirname(shard.url)):
        with suppress(ShardError), convert_parquet_errors(shard.url):
            if any(map(is_file_column, ParquetSource(shard).schema.types)):
                raise TnfError(
                    f"{input_url} has signals both in Parquet files ({shard.url}) and in "
                    f"{other_shards[0].url}; select one format, with a pattern such as "
                    f"'{os.path.dirname(shard.url)}/*.parquet'"
                )
    return other_shards


def _list_metadata_files(fs: Any, entries: Sequence[FileInfo]) -> tuple[MetadataFile, ...]:
    """Return the metadata files among the `entries` of one directory."""
    return tuple(
        MetadataFile(format_url(fs, entry["name"]), format_revision(entry))
        for entry in reversed(entries)
        if entry["type"] != "directory" and is_metadata_name(entry["name"])
    )


def _walk_shards(fs: Any, root: str, extensions: Collection[str]) -> Iterator[Shard]:
    metadata_by_path: dict[str, tuple[MetadataFile, ...]] = {}
    for path, entries in walk_directories(fs, root):
        files = [entry for entry in entries if entry["type"] != "directory"]
        filenames = {os.path.basename(file["name"]) for file in files}
        if PACK_REQUEST_FILE in filenames and PACK_COMPLETE_FILE not in filenames:
            raise TnfError(
                f"{format_url(fs, path)} is only partly packed ({PACK_COMPLETE_FILE} is missing); "
                "rerun its `tnf pack` command"
            )
        if MANIFEST_FILE in filenames:
            # A token store contains Parquet files, but no samples.
            entries.clear()
            files = [file for file in files if not is_parquet_name(file["name"])]
        metadata_files = metadata_by_path[path] = (
            *_list_metadata_files(fs, files),
            *metadata_by_path.get(os.path.dirname(path), ()),
        )
        if any(has_extension(file, extensions) for file in files):
            listing = "".join(f"{file['name']} {format_revision(file)}\n" for file in files)
            yield Shard(
                format_url(fs, path),
                f"{len(files)} files, {compute_short_hash(listing)}",
                sum(file["size"] for file in files),
                ShardFormat.DIRECTORY,
                path.removeprefix(root).lstrip("/"),
                metadata_files=metadata_files,
            )
        for file in filter(_is_shard_file, files):
            if not is_metadata_name(file["name"]):
                yield _make_file_shard(format_url(fs, file["name"]), file)


def find_scene_directories(fs: Any, path: str, max_depth: int = 3) -> Iterator[str]:
    """Yield the URL of each directory with a camera file, from `path` to `max_depth` levels below.

    Raises `TnfError` for a directory that has `rgb/` and `pose/` but no camera file.
    """
    entries = list_directory(fs, path) if fs.isdir(path) else []
    subdirectories = natsorted(
        entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory"
    )
    if find_camera_file([os.path.basename(entry["name"]) for entry in entries]):
        yield format_url(fs, path)
    elif {"rgb", "pose"} <= set(map(os.path.basename, subdirectories)):
        raise TnfError(
            f"the scene {format_url(fs, path)} has no intrinsics.txt; add it next to rgb/ and pose/"
        )
    elif max_depth:
        for subdirectory in subdirectories:
            yield from find_scene_directories(fs, subdirectory, max_depth - 1)
