"""Lists the samples of shards, without reading their signals."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from pipeline.inputs.label_table import validate_sample_keys
from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_refs import SampleRef
from pipeline.inputs.shard import Shard
from tnf_core.config import Config
from tnf_core.errors import ShardError


def list_samples(reader: ShardReader, config: Config) -> list[SampleRef]:
    """Return the samples of `reader.shard` in order, up to its `sample_limit`.

    Raises:
        ShardError: If the shard is missing or corrupt.
        TnfError: If `config.input` must select one of several signals, captions or labels, or a
            row of `input.label_table` matches two different keys.
    """
    refs = reader.list_samples(config)
    if table_url := config.input.label_table:
        validate_sample_keys(table_url, (ref.key for ref in refs if ref.signal_field))
    return refs[: reader.shard.sample_limit]


def add_declared_classes(
    classes: Sequence[str], shards: Sequence[Shard], config: Config
) -> list[str]:
    """Return `classes`, followed by the other `ClassLabel` names of the first readable shard.

    If `classes` is empty, each of those classes therefore keeps its Hugging Face ID.
    """
    for shard in shards:
        with suppress(ShardError):
            return list(dict.fromkeys([*classes, *open_shard(shard).list_declared_classes(config)]))
    return list(classes)


def apply_limit(shards: Sequence[Shard], config: Config) -> list[Shard]:
    """Return the leading `shards` that contain the first `config.input.limit` samples.

    If the limit falls within the last of them, its `sample_limit` and `revision` record that.
    """
    if (remaining_count := config.input.limit) is None:
        return list(shards)
    selected_shards = []
    for shard in shards:
        sample_count = len(list_samples(open_shard(shard), config))
        if sample_count > remaining_count:
            shard = shard.with_sample_limit(remaining_count)
        selected_shards.append(shard)
        remaining_count -= sample_count
        if remaining_count <= 0:
            break
    return selected_shards


def describe_missing_signal(refs: Sequence[SampleRef], config: Config) -> str:
    """Return an error message that names the expected signal field and the fields of `refs`."""
    field_counts = Counter(field for ref in refs for field in ref.fields)
    actual = ", ".join(field for field, _ in field_counts.most_common(12)) or "none"
    expected = (
        f"field {config.input.field!r}" if config.input.field else f"{config.signal.kind} field"
    )
    return f"no {expected} among: {actual}"
