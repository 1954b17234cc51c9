"""Structural checks of audio containers, whose decoders accept truncated files without an error."""

import re
from typing import Literal

from tnf_core.errors import SampleError

type ByteOrder = Literal["little", "big"]

_BYTE_ORDER_BY_SIGNATURE: dict[bytes, ByteOrder] = {
    b"RIFF": "little",
    b"RF64": "little",
    b"RIFX": "big",
    b"FORM": "big",
}
# Streaming writers cannot know the data size, and declare one near 2 or 4 GiB instead.
_MIN_PLACEHOLDER_BYTES = 0x7E000000
_MAX_METADATA_CHUNK_BYTES = 1 << 24
_RF64_FILE_SIZE_FIELD, _RF64_DATA_SIZE_FIELD = slice(20, 28), slice(28, 36)
_CHUNK_ID_PATTERN = re.compile(rb"[\w ()]{4}")
_TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX")

_OGG_HEADER_BYTES = 27
_OGG_FIRST_PAGE_FLAG, _OGG_LAST_PAGE_FLAG = 2, 4

_MP3_HEADER_BYTES = 4
# Layer III bit rates in kbit/s, by the index in a frame's header.
_MPEG1_BIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_BIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
# Captures the frame count of a Xing header (if its flags include one) or of a VBRI header.
_MP3_FRAME_COUNT_PATTERN = re.compile(
    rb"\0*\xff.{12,37}?(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})",
    re.DOTALL,
)


def make_truncation_error(evidence: str) -> SampleError:
    """Return the error for an audio file that `evidence` shows to be truncated."""
    return SampleError(f"the audio file is truncated: {evidence}; restore it from a complete copy")


def repair_data_size(content: bytes) -> bytes:
    """Return a WAV, RF64 or AIFF file with a header that declares all of its samples.

    A writer that streams or is interrupted leaves a data size that is zero or outdated. Other
    formats are returned unchanged.

    Raises:
        SampleError: If the file is truncated, or is a concatenation of files.
    """
    byte_order = _BYTE_ORDER_BY_SIGNATURE.get(content[:4])
    if not byte_order or not (data_start := _find_data_chunk(content, byte_order)):
        return content
    file_field, data_field = slice(4, 8), slice(data_start - 4, data_start)
    if content.startswith(b"RF64"):
        file_field, data_field = _RF64_FILE_SIZE_FIELD, _RF64_DATA_SIZE_FIELD
    declared_size = int.from_bytes(content[data_field], byte_order)
    available_size = len(content) - data_start
    if declared_size <= available_size:
        if _is_metadata(content[data_start + declared_size :], byte_order):
            return content
    elif declared_size < _MIN_PLACEHOLDER_BYTES:
        # The file is complete if either field holds its size, with or without the first 8 bytes.
        sizes = {declared_size, int.from_bytes(content[file_field], byte_order)}
        if sizes.isdisjoint({len(content), len(content) - 8}) or (
            declared_size + data_start - 8 == max(sizes)
        ):
            raise make_truncation_error(f"it has {available_size} of {declared_size} data bytes")
    repaired = bytearray(content)
    for field, size in ((file_field, len(content) - 8), (data_field, available_size)):
        repaired[field] = size.to_bytes(field.stop - field.start, byte_order)
    return bytes(repaired)


def _find_data_chunk(content: bytes, byte_order: ByteOrder) -> int | None:
    """Return the offset of the payload of the chunk that holds the samples, if there is one."""
    offset = 12
    while offset + 8 <= len(content):
        if content[offset : offset + 4] in (b"data", b"SSND"):
            return offset + 8
        size = int.from_bytes(content[offset + 4 : offset + 8], byte_order)
        offset += 8 + size + size % 2
    return None


def _is_metadata(trailer: bytes, byte_order: ByteOrder) -> bool:
    """Return whether the `trailer` after the declared samples is padding, a tag or a chunk."""
    if trailer.startswith((b"RIFF", b"RF64", b"FORM")):
        raise SampleError("the file is a concatenation of audio files; save each one separately")
    # The first byte may pad a chunk of odd size.
    return any(
        len(rest) < 8
        or rest.startswith(_TAG_SIGNATURES)
        or (
            _CHUNK_ID_PATTERN.match(rest)
            and int.from_bytes(rest[4:8], byte_order) < _MAX_METADATA_CHUNK_BYTES
        )
        for rest in (trailer, trailer[1:], trailer.lstrip(b"\0"))
    )


def split_ogg_chain(content: bytes) -> list[bytes]:
    """Return the consecutive streams of an Ogg file, each as a file of its own.

    A final page without the end-of-stream flag is accepted, since voice recorders omit the flag.

    Raises:
        SampleError: If a page or a packet is incomplete.
    """
    starts, offset, flags, segment_sizes = [0], 0, _OGG_FIRST_PAGE_FLAG, b""
    while content.startswith(b"OggS", offset) and offset + _OGG_HEADER_BYTES <= len(content):
        previous_flags, flags = flags, content[offset + 5]
        if flags & ~previous_flags & _OGG_FIRST_PAGE_FLAG:
            starts.append(offset)
        table_start = offset + _OGG_HEADER_BYTES
        table_end = table_start + content[table_start - 1]
        segment_sizes = content[table_start:table_end]
        offset = table_end + sum(segment_sizes)
    # A segment of 255 bytes is continued by the next one.
    is_complete = offset == len(content) and not segment_sizes.endswith(b"\xff")
    is_terminated = flags & _OGG_LAST_PAGE_FLAG and not content.startswith(b"OggS", offset)
    if offset > len(content) or not (is_complete or is_terminated):
        raise make_truncation_error(f"its Ogg page at byte {min(offset, len(content))} is invalid")
    return [content[start:end] for start, end in zip(starts, [*starts[1:], offset], strict=True)]


def skip_id3_tags(content: bytes) -> bytes:
    """Return `content` without its leading ID3v2 tags."""
    offset = 0
    while content.startswith(b"ID3", offset):
        # The size has 7 bits per byte.
        size_bytes = reversed(content[offset + 6 : offset + 10])
        offset += 10 + sum(byte << 7 * index for index, byte in enumerate(size_bytes))
    return content[offset:]


def validate_mp3_frames(content: bytes, frames: list[bytes], sample_rate: int) -> None:
    """Raise `SampleError` if the audio `frames` of the MP3 file `content` are incomplete."""
    if match := _MP3_FRAME_COUNT_PATTERN.match(skip_id3_tags(content)):
        declared_count = int.from_bytes(match[1])
        # Some encoders also count the frame that holds the header.
        if len(frames) + 1 < declared_count:
            raise make_truncation_error(f"it has {len(frames)} of {declared_count} MP3 frames")
    last_frame = frames[-1]
    if last_frame[0] != 0xFF:
        return
    if len(last_frame) < _MP3_HEADER_BYTES:
        raise make_truncation_error("it ends inside the header of an MP3 frame")
    is_layer_3 = last_frame[1] & 0xE6 == 0xE2
    if is_layer_3:
        bit_rates, sample_count = (
            (_MPEG1_BIT_RATES, 1152) if sample_rate >= 32000 else (_MPEG2_BIT_RATES, 576)
        )
        size = 125 * bit_rates[last_frame[2] >> 4] * sample_count // sample_rate
        if len(last_frame) < size:
            raise make_truncation_error(f"its last MP3 frame has {len(last_frame)} of {size} bytes")
