"""Reads a tar shard, local or remote, uncompressed or gzipped."""

import gzip
import os
import tempfile
import threading
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import IO

from pipeline.inputs.file_grouping import (
    group_members,
    list_signal_fields,
    mark_companion_names,
    resolve_sidecars,
)
from pipeline.inputs.metadata.rows import parse_metadata_rows
from pipeline.inputs.metadata.table import MetadataTable, attach_metadata_rows
from pipeline.inputs.readers.files import FileShardReader
from pipeline.inputs.readers.revision_check import RevisionCheck
from pipeline.inputs.readers.tar_index import list_tar_members
from pipeline.inputs.sample_refs import MAX_SIGNAL_BYTES, Member, SampleRef
from pipeline.inputs.shard import Shard, is_metadata_name
from pipeline.inputs.splits import find_directory_splits, parse_directory
from tnf_core.config import Config
from tnf_core.errors import ShardError, TnfError
from tnf_core.io.reads import BLOCK_SIZE, stream_object, unwrap_result
from tnf_core.io.retry import retry_request

# A remote tar up to this size is downloaded once, to a temporary file, for listing and reading.
_MAX_DOWNLOAD_BYTES = 2 << 30

# Decompression stops when its output exceeds both this size and this multiple of the input size.
_MAX_UNCHECKED_GZIP_BYTES = 1 << 30
_MAX_GZIP_RATIO = 500


class TarReader(FileShardReader):
    """Reads a tar in place, from a temporary copy, or with range requests.

    Every method returns data of `shard.revision` only, or raises `ShardChangedError`.
    """

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard)
        self._is_gzip = shard.url.lower().endswith((".gz", ".tgz"))
        self.is_read_in_place = self._is_local and not self._is_gzip
        self._local_file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._revision_check = RevisionCheck(shard, self._fs, self._path)

    def list_samples(self, config: Config) -> list[SampleRef]:
        members = self.list_members()
        # Stores of version 1 have nothing from metadata files.
        metadata_members = {
            member
            for member in members
            if is_metadata_name(member.name)
            and 0 <= member.size <= MAX_SIGNAL_BYTES
            and config.signal.preprocessing_version > 1
        }
        sample_members = [member for member in members if member not in metadata_members]
        groups = group_members(sample_members, config.input.field)
        # If a tar has `cls` files, its directories are not classes.
        has_cls_files = any("cls" in fields for _, fields in groups)
        use_directory_labels = config.input.label == "folder" or not has_cls_files
        directories = {os.path.dirname(key) for key, _ in groups}
        labels_and_splits = self._parse_directories(directories, config)
        refs = []
        for key, fields in groups:
            signal_field = self._select_signal_field(config, key, fields)
            label, split = labels_and_splits[os.path.dirname(key)]
            label = label if use_directory_labels else ""
            fields = resolve_sidecars(fields, signal_field, config)
            refs.append(SampleRef(key, signal_field, fields, label, split=split))
        if metadata_members:
            tables = list(map(self._read_metadata_table, sorted(metadata_members, reverse=True)))
            urls = set(map(self._format_member_url, members))
            refs = attach_metadata_rows(
                refs, self.shard.url, tables, config.input, urls.__contains__
            )
        return mark_companion_names(refs, config)

    def _format_member_url(self, member: Member) -> str:
        return f"{self.shard.url}/{os.path.normpath(member.name)}"

    def _read_metadata_table(self, member: Member) -> MetadataTable:
        url, (content,) = self._format_member_url(member), self.read_members([member])
        return MetadataTable(parse_metadata_rows(content or b"", url), url)

    def _parse_directories(
        self, directories: set[str], config: Config
    ) -> dict[str, tuple[str, str | None]]:
        """Return the class name, or "", and the split of each of `directories` of the tar."""
        splits = find_directory_splits(directories)
        tar_stem = os.path.basename(self._path).partition(".")[0]
        # Next to `bus.tar`, the directory `train` of `train.tar` is a class.
        if not self.shard.split_path and set(splits.values()) == {tar_stem}:
            splits = {}
        results = {}
        for directory in directories:
            class_names, split = parse_directory(directory, splits.get(directory, ""))
            # Stores of version 1 have splits as classes.
            if config.signal.preprocessing_version == 1:
                class_names = [os.path.basename(directory)]
            results[directory] = "".join(class_names[-1:]), split or self.shard.split_path
        return results

    def _select_signal_field(
        self, config: Config, key: str, fields: dict[str, Member]
    ) -> str | None:
        candidates = list_signal_fields(config, fields)
        if len(candidates) > 1:
            raise TnfError(
                f"{self.shard.url}: sample {key!r} has several signals ({', '.join(candidates)}); "
                f"select one, for example with --set input.field={candidates[0]}"
            )
        return candidates[0] if candidates else None

    def list_members(self) -> list[Member]:
        try:
            return retry_request(self.shard.url, self._read_index)
        except FileNotFoundError as error:
            raise ShardError(f"{self.shard.url} is missing") from error

    def _fetch_members(self, members: Sequence[Member]) -> Sequence[bytes | None]:
        if file := self._open_local_file(allow_download=False):
            with self._guard_local_read(file):
                return [os.pread(file.fileno(), member.size, member.offset) for member in members]
        with self._revision_check.guard_read():
            return self._fetch_ranges(members)

    def _guard_local_read(self, file: IO[bytes]) -> AbstractContextManager[None]:
        # A temporary copy was verified when it was made, and cannot change.
        return self._revision_check.guard_read(file) if self.is_read_in_place else nullcontext()

    def _fetch_ranges(self, members: Sequence[Member]) -> list[bytes]:
        starts = [member.offset for member in members]
        ends = [member.offset + member.size for member in members]
        span_start, span_end = min(starts), max(ends)
        # Request one extra byte, since servers answer an empty range with the whole object.
        if span_end - span_start > sum(2 * member.size + 4096 for member in members):
            paths = [self._path] * len(members)
            results = self._fs.cat_ranges(paths, starts, [end + 1 for end in ends])
            return [unwrap_result(result)[:-1] for result in results]
        span = self._fs.cat_file(self._path, start=span_start, end=span_end + 1)
        ranges = zip(starts, ends, strict=True)
        return [span[start - span_start : end - span_start] for start, end in ranges]

    def __del__(self) -> None:
        if file := getattr(self, "_local_file", None):
            file.close()

    def _read_index(self) -> list[Member]:
        if file := self._open_local_file(allow_download=self.shard.size <= _MAX_DOWNLOAD_BYTES):
            with self._lock, self._guard_local_read(file):
                return list_tar_members(file, self.shard.url)
        with (
            self._revision_check.guard_read(),
            self._fs.open(self._path, "rb", block_size=BLOCK_SIZE) as remote_file,
        ):
            return list_tar_members(remote_file, self.shard.url)

    def _open_local_file(self, allow_download: bool) -> IO[bytes] | None:
        """Return the tar as a cached, uncompressed local file, or None to use range requests.

        A gzipped tar has no random access, so it is copied regardless of `allow_download`.
        """
        with self._lock:
            if self._local_file is None and self.is_read_in_place:
                self._local_file = open(self._path, "rb")  # noqa: SIM115
            elif self._local_file is None and (allow_download or self._is_gzip):
                self._local_file = self._copy_to_temporary_file()
            return self._local_file

    def _copy_to_temporary_file(self) -> IO[bytes]:
        with ExitStack() as close_on_error:
            temporary_file = close_on_error.enter_context(tempfile.TemporaryFile())
            with self._revision_check.guard_read():
                self._write_uncompressed_tar(temporary_file)
            close_on_error.pop_all()
        return temporary_file

    def _write_uncompressed_tar(self, temporary_file: IO[bytes]) -> None:
        max_bytes = max(_MAX_UNCHECKED_GZIP_BYTES, _MAX_GZIP_RATIO * self.shard.size)
        with stream_object(self._fs, self._path) as source:
            try:
                # Reading to the end makes gzip verify the CRC of each gzip member.
                stream = gzip.GzipFile(fileobj=source) if self._is_gzip else source
                while block := stream.read(1 << 20):
                    if temporary_file.tell() > max_bytes:
                        raise EOFError(
                            f"it expands to over {_MAX_GZIP_RATIO} times its size; "
                            "if that is expected, decompress it first"
                        )
                    temporary_file.write(block)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise ShardError(f"cannot decompress {self.shard.url}: {error}") from error
        temporary_file.flush()
