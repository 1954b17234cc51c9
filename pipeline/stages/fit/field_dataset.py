"""Fields as a training set: shuffled by blocks, with a held-out split by time, file or region."""

import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import override

import numpy as np
from more_itertools import constrained_batches, flatten

from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.field import BlockCache, FieldReader
from pipeline.inputs.sampling import select_evenly_spaced
from pipeline.inputs.shard import Shard
from pipeline.stages.fit.dataset import SampleLocation, ShardDataset

# Samples are shuffled within windows of random blocks, so that each block is read once an epoch.
_WINDOW_BYTES = 256 << 20
_MAX_OPEN_SOURCES = 32
# With fewer steps, files or slabs, holding one out would cost too much of the training set.
_MIN_GROUP_COUNT = 3


def _count_bytes(locations: Sequence[SampleLocation]) -> int:
    return len(locations) * locations[0].signal_size


class FieldDataset(ShardDataset):
    """A `ShardDataset` of fields.

    Neighboring tiles are correlated, so it holds out the last time steps, or else the last files,
    or else the central slabs of tiles of the last file. They have about a tenth of the samples, and
    no more than is needed for `train.held_out`.
    """

    _excluded_samples: frozenset[tuple[str, int]] = frozenset()
    """The shard URL and the index of each sample in a held-out step, file or slab."""

    @cached_property
    def _block_cache(self) -> BlockCache:
        return BlockCache(2 * _WINDOW_BYTES)

    @property
    @override
    def _cached_shard_count(self) -> int:
        return _MAX_OPEN_SOURCES

    @override
    def _open_reader(self, shard: Shard) -> ShardReader:
        return FieldReader(shard, cache=self._block_cache)

    @override
    def _list_first_samples(self, count: int) -> list[SampleLocation]:
        return list(islice(self._iter_fixed_order(), count))

    @override
    def _select_held_out(self, first_samples: list[SampleLocation]) -> list[SampleLocation]:
        max_count = max(_WINDOW_BYTES // first_samples[0].signal_size, 2)
        max_count = min(max_count, self._config.train.held_out)
        excluded: list[SampleLocation] = []
        for index, (group, group_count) in enumerate(self._iter_held_out_groups()):
            if len(excluded) >= max_count or index >= max(group_count // 10, 1):
                break
            excluded += group
        held_out = sorted(
            select_evenly_spaced(excluded, max(max_count, 2)),
            key=lambda location: (location.reader.shard.url, location.index_in_shard),
        )
        if any(self._decode_samples(held_out)):
            self._excluded_samples = frozenset(map(_get_sample_id, excluded))
        return held_out

    def _iter_held_out_groups(self) -> Iterator[tuple[list[SampleLocation], int]]:
        """Yield the samples of each step, file or slab, with the estimated number of those."""
        for shard in reversed(self._shards):
            if not (locations := self._list_shard(shard)):
                continue
            reader = locations[0].reader
            assert isinstance(reader, FieldReader)
            indices = reader.get_sample_indices([location.ref for location in locations])
            # The groups of smallest ID come first.
            group_ids, shard_count = -indices[:, 0], len(self._shards)
            if len(np.unique(group_ids)) * shard_count < _MIN_GROUP_COUNT:
                slab_counts = indices.max(axis=0)[1:] + 1
                axis = np.argmax(slab_counts >= _MIN_GROUP_COUNT)
                # The outer slabs of a scan or a scene often contain only background.
                group_ids = np.abs(indices[:, 1 + axis] - (slab_counts[axis] / 2 - 0.75))
            distinct_ids = np.unique(group_ids)
            if (group_count := len(distinct_ids) * shard_count) < _MIN_GROUP_COUNT:
                return
            for group_id in distinct_ids:
                yield [locations[i] for i in np.flatnonzero(group_ids == group_id)], group_count

    @override
    def _filter_training_samples(
        self, locations: Iterable[SampleLocation]
    ) -> Iterator[SampleLocation]:
        return (item for item in locations if _get_sample_id(item) not in self._excluded_samples)

    @override
    def _interleave_shards(
        self, shards: Sequence[Shard], rng: random.Random, sample_partition: slice
    ) -> Iterator[SampleLocation]:
        pending_shards = rng.sample(shards, len(shards))
        while pending_shards:
            blocks: list[list[SampleLocation]] = []
            for open_count in range(min(_MAX_OPEN_SOURCES, len(pending_shards))):
                is_full = sum(map(_count_bytes, blocks)) > _WINDOW_BYTES
                if is_full and open_count >= self._config.train.open_shards:
                    break
                blocks += self._list_blocks(pending_shards.pop(), sample_partition)
            rng.shuffle(blocks)
            for window in constrained_batches(
                blocks, _WINDOW_BYTES, get_len=_count_bytes, strict=False
            ):
                locations = list(flatten(window))
                yield from rng.sample(locations, len(locations))

    def _list_blocks(self, shard: Shard, partition: slice) -> list[list[SampleLocation]]:
        """Return `partition` of the blocks of `shard` or, if they are few, of its samples."""

        def group_by_block(locations: Sequence[SampleLocation]) -> list[list[SampleLocation]]:
            return [list(group) for _, group in groupby(locations, lambda x: x.ref.row_group)]

        blocks = group_by_block(locations := self._list_shard(shard))
        if len(blocks) >= 8 * self._world_size:
            return blocks[partition]
        return group_by_block(locations[partition])


def _get_sample_id(location: SampleLocation) -> tuple[str, int]:
    return location.reader.shard.url, location.index_in_shard
