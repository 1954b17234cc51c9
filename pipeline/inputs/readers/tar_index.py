"""Lists the members of a tar, and verifies that the list is complete.

`tarfile`, which WebDataset uses, treats truncation or a corrupt header as the end of the archive.
"""

import os
import tarfile
from typing import IO, Any

from pipeline.inputs.sample_refs import Member
from tnf_core.errors import ShardError

_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
# The end marker and one record. Valid padding is always shorter.
_ZERO_RUN_LIMIT_BYTES = _END_MARKER_BYTES + tarfile.RECORDSIZE
# Writers pad to a record of 20 blocks (most), 10 (pax) or 1 (no padding). Users select powers of 2.
_RECORD_SIZES = tuple(factor * tarfile.BLOCKSIZE for factor in (1, 2, 4, 8, 10, 16, 20))
# A valid file of these types never ends with this many zero bytes.
_NONZERO_TAIL_SUFFIXES, _NONZERO_TAIL_BYTES = (".cls", ".json", ".txt", ".png"), 4

# `tarfile` reads the content of these headers into memory. Go's archive/tar has the same limit.
_MAX_EXTENDED_HEADER_BYTES = 1 << 20
_EXTENDED_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


class _BoundedHeader(tarfile.TarInfo):
    """A `TarInfo` that rejects an oversized long-name or pax header before reading its content."""

    __slots__ = ()

    # The source of `tarfile` designates this method as the one for subclasses to override.
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        if self.type in _EXTENDED_HEADER_TYPES and self.size > _MAX_EXTENDED_HEADER_BYTES:
            raise tarfile.ReadError(
                f"the extended header at byte {self.offset} has {self.size} bytes, over the limit "
                f"of {_MAX_EXTENDED_HEADER_BYTES >> 20} MiB"
            )
        return super()._proc_member(tar)  # type: ignore[misc]


def list_tar_members(file: IO[bytes], url: str) -> list[Member]:
    """Return the files in `file`: a seekable, uncompressed tar, or several concatenated tars.

    Raises `ShardError`, naming `url`, if it is empty, truncated, corrupt or not a tar.
    """
    file_size = file.seek(0, os.SEEK_END)
    if not file_size:
        raise ShardError(f"{url} is an empty file")
    members: list[Member] = []
    start = 0
    while start < file_size:
        file.seek(start)
        try:
            with tarfile.open(
                fileobj=file, mode="r:", errors="backslashreplace", tarinfo=_BoundedHeader
            ) as tar:
                members += _read_headers(tar)
                end = tar.offset
        # `tarfile` recurses for each consecutive extended header, and indexes past a truncated
        # sparse header.
        except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError) as error:
            raise ShardError(f"{url} is truncated, corrupt or not a tar: {error}") from error
        zero_count = _count_zero_bytes(file, end)
        if zero_count < _END_MARKER_BYTES:
            is_truncated = end + _END_MARKER_BYTES > file_size
            reason = "is truncated" if is_truncated else "has a corrupt header"
            raise ShardError(f"{url} {reason} at byte {end}")
        next_start = end + zero_count
        if not _is_valid_padding(zero_count - _END_MARKER_BYTES, next_start - start):
            raise ShardError(
                f"{url} is corrupt: it is zero-filled from byte {end}, by a length that is not "
                "record padding; restore it, or if it is intact, recreate it with `tar -b 20`"
            )
        if zero_count > _END_MARKER_BYTES and members and _has_zeroed_tail(file, members[-1]):
            raise ShardError(
                f"{url} is corrupt: it is zero-filled from within {members[-1].name!r}, so later "
                "files may be lost; restore it"
            )
        start = next_start
    return members


def _is_valid_padding(padding_bytes: int, archive_bytes: int) -> bool:
    """Return whether `padding_bytes` only completes the record that contains the end marker."""
    return any(padding_bytes < size and archive_bytes % size == 0 for size in _RECORD_SIZES)


def _has_zeroed_tail(file: IO[bytes], member: Member) -> bool:
    """Return whether the content of `member` ends with zeros that its file type cannot have."""
    if member.size <= 0 or not member.name.lower().endswith(_NONZERO_TAIL_SUFFIXES):
        return False
    tail_bytes = min(member.size, _NONZERO_TAIL_BYTES)
    file.seek(member.offset + member.size - tail_bytes)
    return not any(file.read(tail_bytes))


def _read_headers(tar: tarfile.TarFile) -> list[Member]:
    """Return the members of one archive, with each link resolved to its target's content."""
    members: list[Member] = []
    link_targets: dict[int, str] = {}
    for header in iter(tar.next, None):
        # Otherwise tarfile caches a kilobyte for each member.
        tar.members.clear()  # type: ignore[attr-defined]
        name = os.path.normpath(header.name)
        if header.isreg() and not header.issparse():
            members.append(Member(name, header.offset_data, header.size))
        elif not header.isdir():
            directory = os.path.dirname(name) if header.issym() else ""
            link_targets[len(members)] = os.path.normpath(os.path.join(directory, header.linkname))
            members.append(Member(name, 0, -1))
    members_by_name = {member.name: member for member in members} if link_targets else {}
    for index, target_name in link_targets.items():
        link = members[index]
        members[index] = members_by_name.get(target_name, link)._replace(name=link.name)
    return members


def _count_zero_bytes(file: IO[bytes], start: int) -> int:
    """Count the bytes in the all-zero blocks at offset `start`, up to `_ZERO_RUN_LIMIT_BYTES`."""
    file.seek(start)
    content = file.read(_ZERO_RUN_LIMIT_BYTES)
    zero_count = len(content) - len(content.lstrip(b"\0"))
    return zero_count if zero_count == len(content) else zero_count - zero_count % tarfile.BLOCKSIZE
