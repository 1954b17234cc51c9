"""Reads a shard that consists of the files directly in one directory."""

import os
import re
from collections.abc import Sequence
from functools import cache

from pipeline.inputs.file_grouping import (
    group_members,
    list_signal_fields,
    mark_companion_names,
    resolve_sidecars,
)
from pipeline.inputs.listing import list_directory
from pipeline.inputs.metadata.table import attach_metadata_rows, load_metadata_table
from pipeline.inputs.readers.files import FileShardReader
from pipeline.inputs.sample_refs import SIDECAR_FIELDS, Member, SampleRef
from pipeline.inputs.sidecar_links import describe_external_link
from pipeline.inputs.splits import parse_directory
from tnf_core.config import Config
from tnf_core.errors import TnfError
from tnf_core.io.reads import read_objects, unwrap_result
from tnf_core.io.storage import Storage


class DirectoryReader(FileShardReader):
    """Reads the files of a local or remote directory, excluding its subdirectories."""

    def list_samples(self, config: Config) -> list[SampleRef]:
        """Return one sample for each signal file. The other files of its stem are its sidecars.

        The key includes the extension, so `a.jpg` and `a.png` have distinct keys that do not depend
        on which file was added first.
        """
        directory = _escape_invalid_utf8(self.shard.relative_directory or "")
        class_directory = _escape_invalid_utf8(self.shard.class_directory)
        class_names, split = parse_directory(class_directory, self.shard.split_path)
        # Stores of version 1 have splits as classes, and nothing from metadata files.
        is_version_1 = config.signal.preprocessing_version == 1
        label = directory.partition("/")[0] if is_version_1 else next(iter(class_names), "")
        refs = []
        for _, group_fields in group_members(self.list_members(), config.input.field):
            for field in list_signal_fields(config, group_fields):
                fields = resolve_sidecars(group_fields, field, config)
                key = os.path.join(directory, _escape_invalid_utf8(fields[field].name))
                error = self._describe_external_sidecar(fields, field)
                refs.append(SampleRef(key, field, fields, label, split=split, sidecar_error=error))
        if self.shard.metadata_files and not is_version_1:
            refs = self._attach_metadata(refs, config)
        return mark_companion_names(refs, config)

    def _attach_metadata(self, refs: Sequence[SampleRef], config: Config) -> list[SampleRef]:
        for file in self.shard.metadata_files if self._is_local else ():
            if message := describe_external_link(file.url, self.shard.input_directory, None):
                raise TnfError(f"{os.path.dirname(file.url)}: {message}")

        @cache
        def list_names(directory_url: str) -> set[str]:
            return set(Storage(directory_url).list_names())

        def has_file(url: str) -> bool:
            directory_url, name = os.path.split(url)
            # A path of another machine is not looked up.
            is_relative = not re.search(r"[^:]//|/\.\./", url)
            return is_relative and name in list_names(directory_url)

        tables = list(map(load_metadata_table, self.shard.metadata_files))
        return attach_metadata_rows(refs, self.shard.url, tables, config.input, has_file)

    def _describe_external_sidecar(
        self, fields: dict[str, Member], signal_field: str
    ) -> str | None:
        """Return an error message if a sidecar in `fields` links to a file outside the input."""
        if not self._is_local:
            return None
        signal_path = f"{self._path}/{fields[signal_field].name}"
        input_directory = self.shard.input_directory
        messages = (
            describe_external_link(f"{self._path}/{member.name}", input_directory, signal_path)
            for field, member in fields.items()
            if field in SIDECAR_FIELDS and member.size >= 0
        )
        return next(filter(None, messages), None)

    def list_members(self) -> list[Member]:
        members = []
        for entry in list_directory(self._fs, self._path):
            if entry["type"] != "directory":
                size = entry["size"] if entry["type"] == "file" else -1
                members.append(Member(os.path.basename(entry["name"]), 0, size))
        return members

    def _fetch_members(self, members: Sequence[Member]) -> Sequence[bytes | None]:
        results = read_objects(self._fs, [f"{self._path}/{member.name}" for member in members])
        # In a bucket, a permission error concerns the credentials and not one file.
        sample_errors = PermissionError if self._is_local else ()
        return [
            None if isinstance(result, sample_errors) else unwrap_result(result)
            for result in results
        ]


def _escape_invalid_utf8(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
