"""Selects the reader for a shard's format."""

from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.directory import DirectoryReader
from pipeline.inputs.readers.field import FieldReader
from pipeline.inputs.readers.parquet import ParquetReader
from pipeline.inputs.readers.tar import TarReader
from pipeline.inputs.shard import Shard, ShardFormat
from tnf_core.kinds import Kind


def open_shard(
    shard: Shard, *, is_random_access: bool = False, signal_type: Kind | None = None
) -> ShardReader:
    """Return a reader for `shard`. Nothing is read until its first method call.

    `is_random_access` states that samples will be read in an order other than the listed one.
    `signal_type` is required to read the samples of a field that another reader has listed.
    """
    match shard.format:
        case ShardFormat.TAR:
            return TarReader(shard)
        case ShardFormat.DIRECTORY:
            return DirectoryReader(shard)
        case ShardFormat.PARQUET:
            return ParquetReader(shard, is_random_access)
        case ShardFormat.FIELD:
            return FieldReader(shard, signal_type)
