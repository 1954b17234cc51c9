"""Detects captions and labels that were edited in a metadata file or a label table.

Those files are not part of a sample's `source_hash`, so their values are compared with the index.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.sample_refs import SampleRef
from pipeline.inputs.samples import Sample, read_samples
from pipeline.inputs.shard import Shard
from tnf_core.artifacts.labels import NAME_PREFIX, NUMBER_PREFIX
from tnf_core.config import Config, InputSettings
from tnf_core.errors import ConflictError, SampleError, ShardError
from tnf_core.store import tables
from tnf_core.store.commit import StoreVersion
from tnf_core.store.manifest import Manifest

_COMPARED_COLUMNS = ["shard", "key", "caption", "label", "source_hash"]


def validate_stored_annotations(
    version: StoreVersion, shards: Sequence[Shard], config: Config
) -> None:
    """Raise `ConflictError` if a table gives a stored sample of `shards` another caption or label.

    No signal or sidecar file is read, except to confirm a difference.
    """
    manifest, states = version.manifest, version.commit_log.shards
    shards_by_url = {
        shard.url: shard._replace(relative_directory=states[shard.url].folder)
        for shard in shards
        if shard.url in states and (shard.metadata_files or config.input.label_table)
    }
    # Version 1 ignores metadata files, and parsed label tables differently.
    if not shards_by_url or config.signal.preprocessing_version == 1:
        return

    @lru_cache(maxsize=1)
    def list_refs_by_key(url: str) -> dict[str, SampleRef]:
        with suppress(ShardError):  # Tokenizing reports it.
            return {ref.key: ref for ref in list_samples(open_shard(shards_by_url[url]), config)}
        return {}

    for file_index in range(len(manifest.index_starts)):
        table = tables.read_index_file(version.store, manifest, file_index, _COMPARED_COLUMNS)
        for row in (row for batch in table.to_batches(65_536) for row in batch.to_pylist()):
            if (shard := shards_by_url.get(row["shard"])) is None:
                continue
            if not shard.metadata_files:
                # A label table needs only the key, so a remote tar is not listed.
                ref: SampleRef | None = SampleRef(row["key"], None, {}, "")
            else:
                ref = list_refs_by_key(shard.url).get(row["key"])
            difference = ref and _describe_difference(ref, row, manifest, config.input)
            if ref and difference and _is_stored_sample(shard, ref, row["source_hash"]):
                raise ConflictError(
                    f"{shard.url}: sample {ref.key!r} {difference}, and rows are never rewritten; "
                    "undo the edit of its metadata file or label table, or choose another output"
                )


def _describe_difference(
    ref: SampleRef, row: dict[str, Any], manifest: Manifest, settings: InputSettings
) -> str | None:
    """Return how the table values of `ref` differ from its index `row`, or None if they match."""
    stored_settings = manifest.config.input
    # Without contents, a value that depends on a sidecar file raises `SampleError`.
    sample = Sample(ref, {}, ref.table_row, "", None)
    if ref.table_row and settings.caption == stored_settings.caption:
        with suppress(SampleError):
            if (caption := sample.get_caption(settings)) not in (None, row["caption"]):
                return (
                    f"has the caption {caption!r:.80}, but was stored with {row['caption']!r:.80}"
                )
    has_table_label = settings.label_table or (ref.table_row and ref.table_row.label_column)
    source = (settings.label, settings.label_table)
    if has_table_label and source == (stored_settings.label, stored_settings.label_table):
        with suppress(SampleError):
            label, stored_label = sample.get_label(settings), _format_label(row["label"], manifest)
            if label and label.startswith(NUMBER_PREFIX):
                label = NUMBER_PREFIX + str(int(label[1:]))
            if label != stored_label:
                names = [repr(value[1:]) if value else "none" for value in (label, stored_label)]
                return f"has the label {names[0]}, but was stored with {names[1]}"
    return None


def _format_label(class_id: int, manifest: Manifest) -> str | None:
    """Return the stored `class_id` as `Sample.get_label` returns it."""
    if class_id < 0:
        return None
    if manifest.classes:
        return NAME_PREFIX + manifest.classes[class_id]
    return f"{NUMBER_PREFIX}{class_id}"


def _is_stored_sample(shard: Shard, ref: SampleRef, source_hash: int) -> bool:
    """Return False if `ref` is another file that took the name of the sample with `source_hash`."""
    if ref.signal_field is None:
        return True
    return next(read_samples(open_shard(shard), [ref])).source_hash == source_hash
