"""Reads the sidecars of a bounded number of samples from across the input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import Sample, read_samples
from pipeline.inputs.shard import Shard, ShardFormat
from tnf_core.config import Config
from tnf_core.errors import ShardError

MAX_SAMPLED_SHARDS = 64
_MAX_SAMPLE_COUNT = 8192
# Listing a remote or compressed tar reads all of it.
_MAX_TAR_BYTES = 1 << 30


def select_evenly_spaced[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return up to `max_count` evenly spaced `items`, including the first and the last."""
    if len(items) <= max_count:
        return items
    return [items[index * (len(items) - 1) // (max_count - 1)] for index in range(max_count)]


def iter_sampled_sidecars(shards: Sequence[Shard], config: Config) -> Iterator[Sample]:
    """Yield evenly spaced samples of `shards`, without their signals. Skips unreadable shards."""
    selected_shards, tar_bytes = select_evenly_spaced(shards, MAX_SAMPLED_SHARDS), 0
    for shard in selected_shards:
        with suppress(ShardError):
            reader = open_shard(shard)
            refs = [ref for ref in list_samples(reader, config) if ref.signal_field]
            refs = list(select_evenly_spaced(refs, _MAX_SAMPLE_COUNT // len(selected_shards)))
            yield from read_samples(reader, refs, include_signals=False)
            tar_bytes += shard.size if shard.format is ShardFormat.TAR else 0
        if tar_bytes > _MAX_TAR_BYTES:
            return
