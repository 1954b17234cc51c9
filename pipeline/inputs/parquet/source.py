"""Opens a local or remote Parquet file."""

import io
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, override

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from more_itertools import divide, flatten

from pipeline.inputs.shard import Shard
from tnf_core.errors import ShardError
from tnf_core.io.reads import BLOCK_SIZE, read_object
from tnf_core.io.retry import retry_request
from tnf_core.io.urls import resolve_url

_LOCAL_BUFFER_BYTES = 1 << 20
_REQUEST_THREAD_COUNT = 16


class _RangeFile(io.RawIOBase):
    """A remote object, of which each read is one range request with retries."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._position = shard, 0
        self._fs, self._path = resolve_url(shard.url)

    @override
    def readable(self) -> bool:
        return True

    @override
    def tell(self) -> int:
        return self._position

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    @override
    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._shard.size if size < 0 else min(start + size, self._shard.size)
        if start >= end:
            return b""
        url = self._shard.url
        content = retry_request(url, lambda: read_object(self._fs, self._path, start, end))
        self._position += len(content)
        return content


class ParquetSource:
    """The Parquet file of `shard`, whose footer is read once.

    Attributes:
        local_file: The open file, or None if it is remote.
        metadata: The footer.
        schema: The Arrow schema.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        fs, path = resolve_url(shard.url)
        self.local_file = pa.OSFile(path) if isinstance(fs, LocalFileSystem) else None
        self.metadata: Any = None
        file = self.open_file()
        self.metadata, self.schema = file.metadata, file.schema_arrow

    def open_file(self) -> pq.ParquetFile:
        """Return a new reader, for one thread, that buffers a bounded part of each column."""
        return pq.ParquetFile(
            self.local_file or _RangeFile(self._shard),
            metadata=self.metadata,
            buffer_size=_LOCAL_BUFFER_BYTES if self.local_file else BLOCK_SIZE,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def read_row_groups(self, columns: Sequence[str]) -> list[pa.Table]:
        """Return the small `columns` of each row group, with concurrent requests if remote."""
        indices = range(self.metadata.num_row_groups)

        def read_tables(row_groups: Iterable[int]) -> list[pa.Table]:
            file = self.open_file()
            return [file.read_row_group(index, columns, use_threads=False) for index in row_groups]

        thread_count = 1 if self.local_file else _REQUEST_THREAD_COUNT
        with ThreadPoolExecutor(thread_count) as pool:
            return list(flatten(pool.map(read_tables, divide(thread_count, indices))))

    def measure_column_bytes(self, row_group: int) -> dict[str, int]:
        """Return the mean uncompressed size of one row of `row_group`, by top-level column."""
        group = self.metadata.row_group(row_group)
        sizes = dict.fromkeys(self.schema.names, 0)
        for chunk in map(group.column, range(group.num_columns)):
            path = chunk.path_in_schema
            name = path if path in sizes else path.partition(".")[0]
            sizes[name] = sizes.get(name, 0) + chunk.total_uncompressed_size
        return {name: size // max(group.num_rows, 1) for name, size in sizes.items()}


@contextmanager
def convert_parquet_errors(url: str) -> Iterator[None]:
    """Re-raise the block's error about the content of the Parquet file `url` as `ShardError`."""
    try:
        yield
    except FileNotFoundError as error:
        raise ShardError(f"{url} is missing") from error
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split())
        raise ShardError(
            f"cannot read the Parquet file {url}, which may be truncated or corrupt: {reason}"
        ) from error
