"""Compares the surroundings of a row of a field store with its source, if that is unchanged."""

from bisect import bisect_right
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.readers.field import FieldReader
from pipeline.inputs.sample_refs import SampleRef
from pipeline.inputs.samples import read_samples
from pipeline.inputs.shard import Shard, ShardFormat
from pipeline.report.field_plots import plot_comparison
from tnf_core import TnfError, TokenStore
from tnf_core.formats.fields.blocks import read_block
from tnf_core.formats.fields.description import Description
from tnf_core.formats.fields.source import Region
from tnf_core.kinds import Field
from tnf_core.store import tables
from tnf_core.store.fields.mosaic import MOSAIC_COLUMNS, build_mosaic
from tnf_core.store.fields.stored_field import StoredField

# The shape that is shown around a tile, by the number of axes. A longer tile is shown whole.
_WINDOW_SHAPES = {1: (4096,), 2: (512, 512), 3: (64, 64, 64)}
_VIDEO_WINDOW_SHAPE = (1, 192, 256)


class FieldOriginalsReader:
    """The counterpart of `OriginalsReader` for a `store` whose signal type is `signal_type`."""

    def __init__(self, store: TokenStore, signal_type: Field) -> None:
        self._store, self._signal_type = store, signal_type
        self._list_source_cached = cache(self._list_source)

    def compare_rows(self, row_indices: list[int]) -> list[dict[str, Any]]:
        """Return the index columns of each row, plus `row_index` and the PNG `preview`."""
        return [self._compare_row(row_index) for row_index in row_indices]

    def _compare_row(self, row_index: int) -> dict[str, Any]:
        store = self._store
        file_index = bisect_right(starts := store.manifest.index_starts, row_index) - 1
        index = tables.read_index_file(store.storage, store.manifest, file_index)
        (record,) = index.slice(row_index - starts[file_index], 1).to_pylist()
        rows = pa.array(starts[file_index] + np.arange(len(index)))
        index = index.select(MOSAIC_COLUMNS).append_column("row", rows)
        is_same_step = (pc.field("shard") == record["shard"]) & (pc.field("step") == record["step"])
        mosaic = build_mosaic(self._signal_type, index.filter(is_same_step))
        description, sample_dim = mosaic.description, mosaic.description.sample_dim or ""
        region = self._select_window(description, record["position"])
        field = StoredField(mosaic, self._signal_type.size, store.decode_rows)
        step = int(np.argwhere(mosaic.rows == row_index)[:1, 0].sum())
        decoded = read_block(field, description, {**region, sample_dim: slice(step, step + 1)})[0]
        original = None
        with suppress(TnfError):
            original = self._read_original(record, region, sample_dim)
        preview = plot_comparison(description, region, decoded, original)
        return record | {"row_index": row_index, "preview": preview}

    def _select_window(self, description: Description, position: list[int]) -> Region:
        """Return whole tiles around the one at `position`."""
        is_clip = description.format == "video" and len(position) == 3
        window_shape = _VIDEO_WINDOW_SHAPE if is_clip else _WINDOW_SHAPES[len(position)]
        region = {}
        for dim, start, side, window_length in zip(
            description.grid_dims, position, self._signal_type.size, window_shape, strict=True
        ):
            count, length = max(window_length // side, 1), description.sizes[dim]
            start = max(min(start - count // 2 * side, length - count * side), 0)
            region[dim] = slice(start, min(start + count * side, length))
        return region

    def _read_original(
        self, record: dict[str, Any], region: Region, sample_dim: str
    ) -> np.ndarray | None:
        """Return `region` at the step of the index row `record`, or None if that has changed."""
        reader, refs = self._list_source_cached(record["shard"])
        for sample in read_samples(reader, [ref for ref in refs if ref.key == record["key"]]):
            if sample.source_hash == record["source_hash"]:
                step = sample.index_columns["step"]
                return reader.read_region({**region, sample_dim: slice(step, step + 1)})[0]
        return None

    def _list_source(self, url: str) -> tuple[FieldReader, list[SampleRef]]:
        reader = FieldReader(Shard(url, "", 0, ShardFormat.FIELD))
        return reader, reader.list_samples(self._store.manifest.config)
