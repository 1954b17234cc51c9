"""Tells the jobs that are too short to gain from starting a local Ray cluster."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.shard import Shard
from tnf_core.config import BudgetSettings, Config, LocalSettings
from tnf_core.errors import TnfError

_MAX_MINUTES, _MAX_STEPS = 2, 500
_MAX_INPUT_BYTES, _MAX_SAMPLE_COUNT, _MAX_SHARD_COUNT = 128 << 20, 2000, 100


def is_short_training(budget: BudgetSettings) -> bool:
    """Return whether either limit of `budget` is small."""
    return 0 < (budget.minutes or 0) <= _MAX_MINUTES or 0 < (budget.steps or 0) <= _MAX_STEPS


def is_short_tokenization(shards: Sequence[Shard], config: Config) -> bool:
    """Return whether the input is small, and its tokens need no iterative optimization."""
    decoder = config.decoder
    is_direct = isinstance(decoder, LocalSettings) and not decoder.polish
    is_quick_to_list = len(shards) <= _MAX_SHARD_COUNT and (
        0 < (config.input.limit or 0) <= _MAX_SAMPLE_COUNT
        or sum(shard.size for shard in shards) <= _MAX_INPUT_BYTES
    )
    if not (is_direct and config.signal.has_dense_samples and is_quick_to_list):
        return False
    totals = accumulate(_estimate_sample_bytes(shards, config))
    return all(total <= _MAX_INPUT_BYTES for total in totals)


def _estimate_sample_bytes(shards: Sequence[Shard], config: Config) -> Iterator[int]:
    """Yield each sample's size as read, or its number of grid points if that is larger.

    A small file can be much work: a video is compressed, and thumbnails are upscaled.
    """
    point_count = math.prod(config.signal.size)
    for shard in shards:
        # The job itself reports an invalid shard.
        with suppress(TnfError):
            for ref in list_samples(open_shard(shard), config):
                yield max(point_count, sum(member.size for member in ref.fields.values()))
