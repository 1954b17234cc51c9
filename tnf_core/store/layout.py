"""The byte layout of the token array: a direct implementation of Zarr v3's sharding codec.

An object has a header of (offset, length) pairs and their CRC, then one record for each chunk: the
chunk's bytes and their CRC. The header comes first, so a chunk keeps its offset when its object
grows.

An item is one position along the array's first axis. In a dense array it is a row, and so is a
chunk. In a variable-length array it is a token, and chunk boundaries are independent of rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import google_crc32c
import numpy as np

CRC_BYTES = 4
_OBJECT_BYTES_BOUNDS = (4 << 20, 32 << 20)
_MIN_OBJECTS_PER_INPUT = 32
_MAX_CHUNKS_PER_OBJECT = 4096
_VARIABLE_LENGTH_CHUNK_BYTES = 8 << 10


def compute_crc32c(data: bytes | memoryview) -> int:
    """Return the CRC-32C checksum of `data`."""
    return int(google_crc32c.value(data))


def append_checksum(data: bytes) -> bytes:
    """Return `data` followed by its 4-byte little-endian checksum."""
    return data + compute_crc32c(data).to_bytes(CRC_BYTES, "little")


# The CRC of any bytes followed by their own CRC is this constant.
_CRC_RESIDUE = compute_crc32c(append_checksum(b""))


def verify_checksum(data: bytes | memoryview) -> bool:
    """Return whether `data` ends with the checksum of its preceding bytes."""
    return compute_crc32c(data) == _CRC_RESIDUE


def compute_checksums(buffers: Iterable[bytes | memoryview]) -> list[int]:
    """Return `compute_crc32c` of each of `buffers`, with less overhead for each."""
    return list(map(google_crc32c.value, buffers))


def read_checksum(record: bytes | memoryview) -> int:
    """Return the checksum at the end of `record`, without verifying it."""
    return int.from_bytes(record[-CRC_BYTES:], "little")


def compute_tokens_per_chunk(channel_count: int, dtype: str) -> int:
    """Return the length of a chunk of a new variable-length array."""
    return max(_VARIABLE_LENGTH_CHUNK_BYTES // (channel_count * np.dtype(dtype).itemsize), 1)


def compute_chunks_per_object(chunk_shape: tuple[int, int], dtype: str, input_bytes: int) -> int:
    """Return the number of chunks in an object of a new store for an input of `input_bytes`.

    A small store gets smaller objects, because each commit writes a copy of the last one.
    """
    min_bytes, max_bytes = _OBJECT_BYTES_BOUNDS
    object_bytes = min(max(input_bytes // _MIN_OBJECTS_PER_INPUT, min_bytes), max_bytes)
    chunk_count = object_bytes // Layout(chunk_shape, dtype, 1).chunk_bytes
    return min(max(chunk_count, 1), _MAX_CHUNKS_PER_OBJECT)


@dataclass(frozen=True)
class Layout:
    """Maps chunks and items to object names and byte offsets."""

    shape: tuple[int, int]
    """(tokens, channels) of one chunk: in a dense array, the (N, d) of a row."""
    dtype: str
    chunks_per_object: int
    is_variable_length: bool = False

    @cached_property
    def chunk_bytes(self) -> int:
        """The size of one chunk's tokens."""
        return self.shape[0] * self.shape[1] * np.dtype(self.dtype).itemsize

    @cached_property
    def record_bytes(self) -> int:
        """The size of one chunk's tokens and their checksum."""
        return self.chunk_bytes + CRC_BYTES

    @cached_property
    def header_bytes(self) -> int:
        """The size of an object's header, including its checksum."""
        return 16 * self.chunks_per_object + CRC_BYTES

    @cached_property
    def items_per_chunk(self) -> int:
        """The extent of a chunk along the array's first axis."""
        return self.shape[0] if self.is_variable_length else 1

    @cached_property
    def items_per_object(self) -> int:
        """The extent of an object along the array's first axis."""
        return self.items_per_chunk * self.chunks_per_object

    @cached_property
    def item_bytes(self) -> int:
        """The size of one item."""
        return self.chunk_bytes // self.items_per_chunk

    def get_object_name(self, object_index: int) -> str:
        """Return the path of the token object `object_index`, relative to the store."""
        return f"tokens/c/{object_index}/0" + ("" if self.is_variable_length else "/0")

    def get_byte_range(self, first_chunk: int, chunk_count: int = 1) -> tuple[str, int, int]:
        """Return (object name, start, end) for `chunk_count` consecutive records of one object."""
        object_index, record_index = divmod(first_chunk, self.chunks_per_object)
        start = self.header_bytes + record_index * self.record_bytes
        return self.get_object_name(object_index), start, start + chunk_count * self.record_bytes

    def get_chunk_range(self, start_item: int, end_item: int) -> tuple[int, int]:
        """Return (first chunk, chunk count) of the chunks that hold [start_item, end_item)."""
        first_chunk = start_item // self.items_per_chunk
        return first_chunk, -(-end_item // self.items_per_chunk) - first_chunk

    def split_by_object(self, start_item: int, end_item: int) -> Iterator[tuple[int, int]]:
        """Yield the (start, end) of each piece of [start_item, end_item) that is in one object."""
        while start_item < end_item:
            next_object_start = (start_item // self.items_per_object + 1) * self.items_per_object
            yield start_item, min(next_object_start, end_item)
            start_item = next_object_start

    def build_records(self, items: bytes) -> bytes:
        """Return the records of consecutive `items`. The last chunk is padded with zeros."""
        size = self.chunk_bytes
        chunks = (items[start : start + size] for start in range(0, len(items), size))
        return b"".join([append_checksum(chunk.ljust(size, b"\0")) for chunk in chunks])

    def extract_items(self, records: bytes, start_item: int, end_item: int) -> bytes | None:
        """Return the items [start_item, end_item) from the `records` of their `get_chunk_range`.

        Returns None if `records` is truncated or has a wrong checksum.
        """
        size = self.record_bytes
        record_list = [records[start : start + size] for start in range(0, len(records), size)]
        has_expected_size = len(records) == self.get_chunk_range(start_item, end_item)[1] * size
        if not (has_expected_size and all(map(verify_checksum, record_list))):
            return None
        chunks = b"".join([memoryview(record)[:-CRC_BYTES] for record in record_list])
        start = start_item % self.items_per_chunk * self.item_bytes
        return chunks[start : start + (end_item - start_item) * self.item_bytes]

    def build_header(self, chunk_count: int) -> bytes:
        """Return the header, with its checksum, of an object that holds `chunk_count` chunks."""
        index = np.full((self.chunks_per_object, 2), np.iinfo(np.uint64).max, dtype="<u8")
        index[:chunk_count, 0] = self.header_bytes + np.arange(chunk_count) * self.record_bytes
        index[:chunk_count, 1] = self.record_bytes
        return append_checksum(index.tobytes())

    def to_zarr_metadata(self, item_count: int) -> dict[str, Any]:
        """Return the content of `tokens/zarr.json` for an array of `item_count` items."""
        item_shape = self.shape[1:] if self.is_variable_length else self.shape
        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        sharding = {
            "chunk_shape": [self.items_per_chunk, *item_shape],
            "codecs": codecs,
            "index_codecs": codecs,
            "index_location": "start",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [item_count, *item_shape],
            "data_type": self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.items_per_object, *item_shape]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": "NaN" if np.dtype(self.dtype).kind == "f" else -128,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": ["signal", "token", "channel"][-1 - len(item_shape) :],
            "attributes": {},
        }
