"""Removes the PNG metadata chunks for which a decoder would reject intact pixel data."""

import zlib

from PIL.PngImagePlugin import MAX_TEXT_CHUNK

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# All other chunks are metadata that has no effect on how an image is read.
_PIXEL_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")


def remove_invalid_metadata(content: bytes) -> bytes:
    """Return `content` without metadata other than valid EXIF and ICC chunks, if it is a PNG."""
    if not content.startswith(_SIGNATURE):
        return content
    result, offset = bytearray(_SIGNATURE), len(_SIGNATURE)
    while offset < len(content):
        chunk = content[offset : offset + 12 + int.from_bytes(content[offset : offset + 4])]
        offset += len(chunk)
        if chunk[4:8] in _PIXEL_CHUNK_TYPES or _is_valid_metadata(chunk):
            result += chunk
        if not chunk[4:8].isalpha():  # The chunk boundaries are lost.
            break
    return bytes(result)


def _is_valid_metadata(chunk: bytes) -> bool:
    """Return whether `chunk` is an EXIF or ICC chunk that Pillow accepts."""
    chunk_type, payload = chunk[4:8], chunk[8:-4]
    if zlib.crc32(chunk_type + payload) != int.from_bytes(chunk[-4:]):
        return False
    if chunk_type != b"iCCP":
        return chunk_type == b"eXIf"
    # The profile's name is followed by a terminator, and by the compression method 0.
    decompressor = zlib.decompressobj()
    try:
        decompressor.decompress(payload.partition(b"\0\0")[2], MAX_TEXT_CHUNK)
    except zlib.error:
        return False
    return decompressor.eof
