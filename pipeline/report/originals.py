"""Compares decoded rows of a store with their input samples, if those are still readable."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from PIL.Image import Image

from pipeline.inputs.discovery import restore_shard
from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import SampleRef, list_samples
from pipeline.inputs.samples import read_samples
from tnf_core import TnfError, TokenStore
from tnf_core.config import Config
from tnf_core.evaluation import visualization
from tnf_core.store import tables
from tnf_core.store.commit_log import CommitLog

# Listing a larger tar would take longer than the rest of the report.
_MAX_TAR_BYTES = 2 << 30


class OriginalsReader:
    """Finds the input samples of the rows of `store`, and preprocesses them with `config`."""

    def __init__(self, store: TokenStore, config: Config) -> None:
        self._store, self._config = store, config
        self._shards_by_url = CommitLog.read(store.storage, store.manifest).shards
        self._list_shard_cached = cache(self._list_shard)

    def compare_rows(self, row_indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the index columns of each row, plus `row_index` and `preview`.

        `preview` is a PNG of the original above the decoded tokens. The original is omitted if it
        is unreadable or was modified, or if its tar is too large to list.
        """
        return [self._compare_row(row_index) for row_index in row_indices]

    def _compare_row(self, row_index: int) -> dict[str, Any]:
        store = self._store
        (record,) = tables.read_index_rows(
            store.storage,
            store.manifest,
            row_index,
            row_index + 1,
            store.manifest.index_schema.names,
        )
        shape = store.parse_frame(record).get("size")
        images: list[Image] = []
        cameras = None
        with suppress(TnfError):
            if (signal := self._read_original(record)) is not None:
                original, cameras = visualization.render_input_preview(self._config.signal, signal)
                images.append(original)
        camera_options = {} if cameras is None else {"cameras": cameras}
        images += visualization.render_token_previews(
            store.tokenizer, store.read([row_index]), shape=shape, **camera_options
        )
        preview = visualization.make_image_grid([[image] for image in images])
        return record | {"row_index": row_index, "preview": preview}

    def _read_original(self, record: dict[str, Any]) -> Any:
        """Return the signal whose key and hash match the index row `record`, or None."""
        reader, refs = self._list_shard_cached(record["shard"])
        for sample in read_samples(reader, [ref for ref in refs if ref.key == record["key"]]):
            if sample.source_hash == record["source_hash"]:
                signal: Any = sample.decode_signal(self._config).signal
                return signal[..., ::-1].copy() if record["flipped"] else signal
        return None

    def _list_shard(self, url: str) -> tuple[ShardReader, list[SampleRef]]:
        # Any revision is usable, because `source_hash` identifies each original.
        shard = restore_shard(url, self._shards_by_url[url].folder)
        reader = open_shard(shard)
        return reader, list_samples(reader, self._config) if shard.size <= _MAX_TAR_BYTES else []
