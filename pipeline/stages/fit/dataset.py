"""Shards as a training set: a held-out split, and a shuffled stream for each rank."""

import logging
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import batched, count, groupby, islice
from typing import Any, NamedTuple

import numpy as np
from more_itertools import peekable, unique_everseen

from pipeline.executors.cpu_actors import cpu_runner
from pipeline.inputs.discovery import Shard
from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_index import SampleRef, describe_missing_signal, list_samples
from pipeline.inputs.samples import Sample, read_samples
from pipeline.progress import Progress
from pipeline.stages.fit.crops import sample_crops
from tnf_core.artifacts.labels import NAME_PREFIX
from tnf_core.config import Config
from tnf_core.errors import SampleError, ShardError, TnfError
from tnf_core.forward.base import Signal
from tnf_core.io.hashing import compute_short_hash

log = logging.getLogger("tnf")

_READ_CHUNK_SIZE = 16
_MAX_CACHE_BYTES = 256 << 20
_MAX_OPEN_SHARDS = 128
# Decoding a large image costs more than training on one crop of it.
_MAX_CROPS_PER_SIGNAL = 16
_MAX_LISTED_SAMPLES = 50_000


class SampleLocation(NamedTuple):
    reader: ShardReader
    index_in_shard: int
    ref: SampleRef

    @property
    def id(self) -> str:
        """An identifier that is the same on every rank and in every run."""
        return compute_short_hash(f"{self.reader.shard.url} {self.index_in_shard} {self.ref.key}")

    @property
    def signal_size(self) -> int:
        """The size of the signal file in bytes."""
        return self.ref.fields[self.ref.signal_field or ""].size

    def read_signal_hash(self) -> int | None:
        """Read the sample, and return its `Sample.signal_hash`, or None if it is unreadable."""
        with suppress(ShardError):  # Decoding the sample reports the error.
            return next(read_samples(self.reader, [self.ref])).signal_hash
        return None


def _remove_copies(locations: Sequence[SampleLocation]) -> list[SampleLocation]:
    """Return the first of `locations` for each distinct signal file. Reads only equal sizes."""
    size_counts = Counter(location.signal_size for location in locations)

    def get_content_id(location: SampleLocation) -> int | str:
        has_shared_size = size_counts[location.signal_size] > 1
        return (has_shared_size and location.read_signal_hash()) or location.id

    return list(unique_everseen(locations, get_content_id))


class ShardDataset:
    """The `TrainingDataset` of one rank. The held-out split does not depend on the world size.

    A sample whose signal file is byte-identical to a held-out one is excluded from training.
    Signals of variable shape are returned as random crops of `signal.size`.

    Args:
        shards: The shards of all ranks.
        config: The signal, input and training settings.
        rank: This process's index among `world_size` processes.
        world_size: The number of training processes.
        thread_count: The number of threads that read and decode samples.

    Attributes:
        is_held_out: False if there are too few usable samples for a held-out split, in which case
            `get_held_out` returns training signals.
        shard_errors: The error message of each shard that was skipped, by URL.

    Raises:
        TnfError: If none of the first `10 * config.train.held_out` samples can be decoded.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        config: Config,
        rank: int = 0,
        world_size: int = 1,
        thread_count: int = 1,
    ) -> None:
        self._shards, self._config = list(shards), config
        self._rank, self._world_size, self._thread_count = rank, world_size, thread_count
        self._run_on_cpu = cpu_runner.get()
        self.shard_errors: dict[str, str] = {}
        self._list_shard = lru_cache(maxsize=self._cached_shard_count)(self._list_shard_uncached)
        self._first_failure: str | None = None
        self._signal_cache: dict[str, np.ndarray] = {}
        self._free_cache_bytes = _MAX_CACHE_BYTES
        self._held_out_ids: set[str] = set()
        self._held_out_hashes: set[int | None] = set()

        max_held_out = config.train.held_out
        first_samples = self._list_first_samples(10 * max_held_out)
        if not any(self._decode_samples(first_samples)):
            reason = next(iter(self.shard_errors.values()), self._first_failure or "it is empty")
            raise TnfError(f"the input has no usable sample: {reason}")
        held_out = self._select_held_out(first_samples)
        if not any(self._decode_samples(held_out)):
            held_out = []
        self._held_out_ids = {location.id for location in held_out}
        self._held_out_hashes = {location.read_signal_hash() for location in held_out} - {None}
        self.is_held_out = bool(held_out)
        evaluation_samples = held_out or first_samples[:max_held_out]
        self._held_out = list(self._read_signals(evaluation_samples[rank::world_size]))
        self._has_class_names = any(
            label[0] == NAME_PREFIX for label in self._read_labels(first_samples[:64])
        )

    @property
    def _cached_shard_count(self) -> int:
        return self._config.train.open_shards

    def _list_first_samples(self, count: int) -> list[SampleLocation]:
        return _remove_copies(list(islice(self._iter_fixed_order(), count)))

    def _select_held_out(self, first_samples: list[SampleLocation]) -> list[SampleLocation]:
        return first_samples[: len(first_samples) // 10]

    def _open_reader(self, shard: Shard) -> ShardReader:
        return open_shard(shard, is_random_access=True)

    def get_held_out(self) -> list[Signal]:
        return [signal for _, signal in self._held_out]

    def sample_subset(
        self, count: int, partition_index: int = 0, partition_count: int = 1
    ) -> dict[str, Signal]:
        training_samples = self._filter_training_samples(self._iter_fixed_order())
        return dict(
            self._read_signals(islice(training_samples, partition_index, count, partition_count))
        )

    def stream_signals(self, seed: int) -> Iterator[Signal]:
        for epoch in count():
            epoch_seed = f"{self._config.train.seed} {seed} {self._rank} {epoch}"
            locations = self._iter_epoch(random.Random(epoch_seed))
            signals = peekable(signal for _, signal in self._read_signals(locations, epoch_seed))
            if not signals:
                return
            yield from signals

    def list_class_names(self) -> set[str]:
        """Return the class name labels in this rank's partition of the shards.

        The union over all ranks gives the model the complete list of classes.
        """
        shards = self._shards[self._rank :: self._world_size] if self._has_class_names else []
        class_names, progress = set[str](), Progress()
        for index, shard in enumerate(shards):
            labels = self._read_labels(self._list_shard(shard))
            class_names.update(label for label in labels if label[0] == NAME_PREFIX)
            if not self._rank:
                progress.log_if_due(f"fit: listing class names, {index / len(shards):.0%} done")
        return class_names

    def _read_labels(self, locations: Sequence[SampleLocation]) -> Iterator[str]:
        for reader, group in groupby(locations, lambda location: location.reader):
            refs = [location.ref for location in group]
            with self._skip_corrupt_shard(reader.shard):
                for sample in read_samples(reader, refs, include_signals=False):
                    with suppress(SampleError):
                        if label := sample.get_label(self._config.input):
                            yield label

    @contextmanager
    def _skip_corrupt_shard(self, shard: Shard) -> Iterator[None]:
        """Record and suppress the block's `ShardError`, unless `shard` has changed."""
        try:
            yield
        except ShardChangedError:
            raise  # A rerun resumes from the checkpoint, and trains on the new revision.
        except ShardError as error:
            if self.shard_errors.setdefault(shard.url, message := str(error)) is message:
                log.warning("%s; training without it", error)

    def _list_shard_uncached(self, shard: Shard) -> list[SampleLocation]:
        """Return the samples of `shard` that have a signal file, or none if it is unreadable."""
        reader, refs = self._open_reader(shard), []
        with self._skip_corrupt_shard(shard):
            refs = [] if shard.url in self.shard_errors else list_samples(reader, self._config)
        locations = [
            SampleLocation(reader, index, ref) for index, ref in enumerate(refs) if ref.signal_field
        ]
        if refs and not locations:
            self._first_failure = describe_missing_signal(refs, self._config)
        return locations

    def _iter_fixed_order(self) -> Iterator[SampleLocation]:
        """Yield all samples in a shuffled order that is the same on every rank."""
        rng = random.Random(self._config.train.seed)
        return self._interleave_shards(self._shards, rng, slice(None))

    def _iter_epoch(self, rng: random.Random) -> Iterator[SampleLocation]:
        """Yield this rank's partition of the training samples, shuffled by `rng`."""
        partition = slice(self._rank, None, self._world_size)
        # With few shards, partitioning by shard would leave some ranks with too few samples.
        if len(self._shards) >= self._config.train.open_shards * self._world_size:
            locations = self._interleave_shards(self._shards[partition], rng, slice(None))
        else:
            locations = self._interleave_shards(self._shards, rng, partition)
        return self._filter_training_samples(locations)

    def _filter_training_samples(
        self, locations: Iterable[SampleLocation]
    ) -> Iterator[SampleLocation]:
        return (location for location in locations if location.id not in self._held_out_ids)

    def _interleave_shards(
        self, shards: Sequence[Shard], rng: random.Random, sample_partition: slice
    ) -> Iterator[SampleLocation]:
        """Yield `sample_partition` of each shard in random order, from several shards at a time.

        Each sample comes from an open shard chosen in proportion to its remaining sample count.
        """
        pending_shards = rng.sample(shards, len(shards))
        open_shards: list[list[SampleLocation]] = []
        while True:
            while pending_shards and self._can_open_shard(pending_shards[-1], open_shards):
                if locations := self._list_shard(pending_shards.pop())[sample_partition]:
                    open_shards.append(rng.sample(locations, len(locations)))
            if not open_shards:
                return
            remaining_counts = [len(locations) for locations in open_shards]
            (index,) = rng.choices(range(len(open_shards)), remaining_counts)
            yield open_shards[index].pop()
            if not open_shards[index]:
                del open_shards[index]

    def _can_open_shard(
        self, shard: Shard, open_shards: Sequence[Sequence[SampleLocation]]
    ) -> bool:
        """Return whether `shard` may be opened in addition to `open_shards`.

        Shards that are read without a local copy may exceed `train.open_shards`. Each may contain
        a single class, so opening more of them mixes the classes in a batch.
        """
        if len(open_shards) < self._config.train.open_shards:
            return True
        return (
            self._open_reader(shard).is_read_in_place
            and len(open_shards) < _MAX_OPEN_SHARDS
            and sum(map(len, open_shards)) < _MAX_LISTED_SAMPLES
        )

    def _read_signals(
        self, locations: Iterable[SampleLocation], epoch_seed: str | None = None
    ) -> Iterator[tuple[str, Signal]]:
        """Yield the results of `_decode_samples`, in order, prefetched by a thread pool."""
        # The threads are never joined: the garbage collector may close this generator while a
        # thread is starting, and a join would then deadlock. The pool must stay in a variable,
        # since `map` references it weakly and stops submitting once it has been collected.
        thread_pool = ThreadPoolExecutor(self._thread_count)
        for signals in thread_pool.map(
            lambda chunk: list(self._decode_samples(chunk, epoch_seed)),
            batched(locations, _READ_CHUNK_SIZE, strict=False),
            buffersize=2 * self._thread_count,
        ):
            yield from signals

    def _decode_samples(
        self, locations: Sequence[SampleLocation], epoch_seed: str | None = None
    ) -> Iterator[tuple[str, Signal]]:
        """Yield (id, signal) for each decodable sample.

        A signal of variable shape gives one fixed crop or, with `epoch_seed`, several random ones.
        """
        config, max_crop_count = self._config, _MAX_CROPS_PER_SIGNAL if epoch_seed else 1
        # A signal of variable shape may be large, so it is cropped before the next is decoded.
        chunk_size = 1 if config.has_variable_shape else _READ_CHUNK_SIZE
        for chunk in batched(locations, chunk_size, strict=False):
            for location, signal in zip(chunk, self._load_signals(chunk), strict=True):
                if isinstance(signal, SampleError):
                    self._first_failure = self._first_failure or f"{location.ref.key!r}: {signal}"
                elif signal is not None:
                    signals = [signal]
                    if config.has_variable_shape:
                        rng = random.Random(f"{epoch_seed} {location.id}")
                        signals = sample_crops(signal, config.signal.size, max_crop_count, rng)
                    yield from ((location.id, signal) for signal in signals)

    def _load_signals(
        self, locations: Sequence[SampleLocation]
    ) -> list[Signal | SampleError | None]:
        """Return the signal or the error of each of `locations`; None in a corrupt shard."""
        results: list[Any] = [self._signal_cache.get(location.id) for location in locations]
        samples = {}
        for index, location in enumerate(locations):
            if results[index] is None:
                with self._skip_corrupt_shard(location.reader.shard):
                    (sample,) = read_samples(location.reader, [location.ref])
                    is_copy = sample.signal_hash in self._held_out_hashes
                    if is_copy and location.id not in self._held_out_ids:
                        message = "its signal file is a copy of a held-out sample's"
                        results[index] = SampleError(message)
                    else:
                        samples[index] = sample
        decode = partial(_decode_signals, list(samples.values()), self._config)
        for index, signal in zip(samples, self._run_on_cpu(decode) if samples else [], strict=True):
            results[index] = signal
            # Cache signals that are much smaller than their files: decoding a full-resolution
            # photograph takes as long as several training steps.
            file_bytes = sum(map(len, samples[index].contents.values()))
            max_signal_bytes = min(file_bytes // 4, self._free_cache_bytes)
            if isinstance(signal, np.ndarray) and signal.nbytes < max_signal_bytes:
                self._signal_cache[locations[index].id] = signal
                self._free_cache_bytes -= max(signal.nbytes, 1024)
        return results


def _decode_signals(samples: Sequence[Sample], config: Config) -> list[Signal | SampleError]:
    results: list[Signal | SampleError] = []
    for sample in samples:
        try:
            results.append(sample.decode_signal(config).signal)
        except SampleError as error:
            results.append(error)
    return results
