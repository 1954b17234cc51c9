"""One pass over the training set, for the signal settings that are inferred from the data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.inputs.discovery import Shard
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_errors import UnexpectedSampleError, convert_sample_errors
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import Sample, read_samples
from pipeline.inputs.validation import UNEXPECTED_ERROR_THRESHOLD, make_probe_error, probe_samples
from pipeline.progress import Progress
from tnf_core.config import Config
from tnf_core.errors import SampleError, ShardError, TnfError
from tnf_core.kinds.base import Statistics
from tnf_core.training import distributed


class _Bounds(NamedTuple):
    """The elementwise minimum and maximum of the statistics of one or more samples."""

    sample_name: str
    """Identifies the first of the samples in error messages."""
    minimum: Statistics
    maximum: Statistics


def compute_dataset_statistics(shards: Sequence[Shard], config: Config) -> list[dict[str, Any]]:
    """Return [minimum, maximum] of the signal type's per-sample statistics, as JSON values.

    All ranks must call this. Raises `TnfError` if `shards` has no usable sample, or if the samples
    differ in their channel count.
    """
    local_bounds = _merge_bounds(_iter_sample_bounds(shards, config))
    bounds = _merge_bounds(filter(None, distributed.all_gather_object(local_bounds)))
    if bounds is None:
        raise TnfError("the input has no usable sample")
    return [
        {name: value.tolist() for name, value in statistics.items()}
        for statistics in (bounds.minimum, bounds.maximum)
    ]


def parse_statistics(json_values: dict[str, Any]) -> Statistics:
    """Convert one element of the result of `compute_dataset_statistics` back to arrays."""
    return {name: np.array(value) for name, value in json_values.items()}


def _iter_sample_bounds(shards: Sequence[Shard], config: Config) -> Iterator[_Bounds]:
    """Yield the statistics of each usable sample in this rank's partition.

    Raises `TnfError` if the first samples raise unexpected errors and `probe_samples` fails too.
    """

    def compute_statistics(sample: Sample) -> Statistics:
        reading = sample.decode_signal(config, preprocess=False)
        with convert_sample_errors():
            return config.signal.compute_sample_statistics(reading)

    has_usable_sample = False
    unexpected_failures: list[str] = []
    for sample_name, sample in _iter_samples(shards, config):
        try:
            statistics = compute_statistics(sample)
        except SampleError as error:
            if isinstance(error, UnexpectedSampleError) and not has_usable_sample:
                unexpected_failures.append(f"{sample_name}: {error}")
                if len(unexpected_failures) >= UNEXPECTED_ERROR_THRESHOLD:
                    has_usable_sample = probe_samples(shards, config, compute_statistics)
                    if not has_usable_sample:
                        raise make_probe_error(unexpected_failures[0]) from error
        else:
            has_usable_sample = True
            yield _Bounds(sample_name, statistics, statistics)


def _iter_samples(shards: Sequence[Shard], config: Config) -> Iterator[tuple[str, Sample]]:
    """Yield each sample in this rank's partition, after its name for error messages."""
    rank, world_size, progress = distributed.get_rank(), distributed.get_world_size(), Progress()
    is_partitioned_by_shard = len(shards) >= 4 * world_size
    local_shards = shards[rank::world_size] if is_partitioned_by_shard else shards
    for index, shard in enumerate(local_shards):
        try:
            reader = open_shard(shard)
            refs = list_samples(reader, config)
            local_refs = refs if is_partitioned_by_shard else refs[rank::world_size]
            for sample in read_samples(reader, local_refs):
                yield f"{sample.ref.key!r} of {shard.url}", sample
        except ShardChangedError:
            raise  # The statistics are stored, so a rerun would not add this shard to them.
        except ShardError:
            pass  # Training and tokenizing report unreadable shards.
        if not rank:
            fraction_done = (index + 1) / len(local_shards)
            progress.log_if_due(f"fit: computing dataset statistics, {fraction_done:.0%} done")


def _merge_bounds(all_bounds: Iterable[_Bounds]) -> _Bounds | None:
    """Return the bounds that enclose `all_bounds`, or None if it is empty."""
    merged: _Bounds | None = None
    for bounds in all_bounds:
        merged = merged or bounds
        names = bounds.minimum.keys()
        if any(np.shape(bounds.minimum[name]) != np.shape(merged.minimum[name]) for name in names):
            raise TnfError(
                f"{merged.sample_name} and {bounds.sample_name} differ in their channel count; "
                "set signal.channels"
            )
        merged = _Bounds(
            merged.sample_name,
            {name: np.fmin(bounds.minimum[name], merged.minimum[name]) for name in names},
            {name: np.fmax(bounds.maximum[name], merged.maximum[name]) for name in names},
        )
    return merged
