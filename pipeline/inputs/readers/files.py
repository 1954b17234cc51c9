"""The base class of shards whose samples are groups of files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_refs import (
    SIDECAR_FIELDS,
    Member,
    SampleContent,
    SampleRef,
    get_max_bytes,
)
from tnf_core.io.retry import retry_request

_READ_CHUNK_BYTES = 32 << 20


class FileShardReader(ShardReader):
    """Random access to the files of a tar or a directory."""

    @abstractmethod
    def list_members(self) -> list[Member]:
        """Return the shard's files. Raises `ShardError` if the shard is missing or corrupt."""

    @abstractmethod
    def _fetch_members(self, members: Sequence[Member]) -> Sequence[bytes | None]:
        """Make one attempt at `read_members`."""

    def read_members(self, members: Sequence[Member]) -> list[bytes | None]:
        """Return the content of each of `members`, or None for a file without read permission.

        Raises:
            ShardError: If the tar changed, or a file was deleted or resized, after it was listed.
            StorageError: If storage fails permanently.
        """
        if not members:
            return []
        url = self.shard.url
        try:
            contents = retry_request(url, lambda: self._fetch_members(members))
        except FileNotFoundError as error:
            raise ShardChangedError(
                f"a file of {url} was deleted while it was read ({error}); rerun the command"
            ) from error
        for content, member in zip(contents, members, strict=True):
            if content is not None and len(content) != member.size:
                raise ShardChangedError(
                    f"{url} changed while it was read: {member.name!r} has {len(content)} bytes, "
                    f"expected {member.size}; rerun the command"
                )
        return list(contents)

    def read_samples(
        self, refs: Sequence[SampleRef], include_signals: bool
    ) -> Iterator[SampleContent]:
        chunk: list[tuple[SampleRef, list[str]]] = []
        chunk_bytes = 0
        for ref_count, ref in enumerate(refs, 1):
            fields = [
                field
                for field, member in ref.fields.items()
                if (field in SIDECAR_FIELDS or (include_signals and field == ref.signal_field))
                and 0 <= member.size <= get_max_bytes(field)
            ]
            chunk.append((ref, fields))
            chunk_bytes += sum(ref.fields[field].size for field in fields)
            if chunk_bytes >= _READ_CHUNK_BYTES or ref_count == len(refs):
                yield from self._read_chunk(chunk)
                chunk, chunk_bytes = [], 0

    def _read_chunk(self, chunk: Sequence[tuple[SampleRef, list[str]]]) -> Iterator[SampleContent]:
        """Read the listed fields of each sample in `chunk`, with one call of `read_members`."""
        members = [ref.fields[field] for ref, fields in chunk for field in fields]
        results = iter(self.read_members(members))
        for ref, fields in chunk:
            pairs = ((field, next(results)) for field in fields)
            contents = {field: content for field, content in pairs if content is not None}
            yield SampleContent(contents, ref.table_row, (ref.signal_field or "").split(".")[-1])
