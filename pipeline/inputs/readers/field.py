"""Reads a shard that is one field source. Its samples are time steps or tiles."""

import posixpath
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import groupby, product
from operator import contains

import numpy as np

from pipeline.inputs.fields.columns import ColumnBuilder
from pipeline.inputs.fields.tiled_source import TiledSource
from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.revision_check import RevisionCheck, ShardChangedError
from pipeline.inputs.sample_refs import FIELD_SIGNAL, Member, SampleContent, SampleRef
from pipeline.inputs.shard import Shard
from tnf_core.config import Config
from tnf_core.formats.fields.registry import split_extension
from tnf_core.formats.fields.source import Region
from tnf_core.kinds import Field, Kind
from tnf_core.kinds.field import serialize_sample


class BlockCache:
    """The most recently used blocks of several readers, up to `max_bytes`. Thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._blocks = OrderedDict[tuple[str, int], np.ndarray]()
        self._free_bytes, self._lock = max_bytes, threading.Lock()

    def get_block(self, key: tuple[str, int], read_block: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the block with the (URL, index) `key`, calling `read_block` if it is absent."""
        with self._lock:
            if key not in self._blocks:
                self._blocks[key] = read_block()
                self._free_bytes -= self._blocks[key].nbytes
            self._blocks.move_to_end(key)
            while self._free_bytes < 0 and len(self._blocks) > 1:
                self._free_bytes += self._blocks.popitem(last=False)[1].nbytes
            return self._blocks[key]


class FieldReader(ShardReader):
    """Reads a file, a Zarr or a DICOM series.

    A `SampleRef.row_group` is the index of a block, and `row_index` the flat index of a sample.

    Args:
        shard: The source.
        signal_type: Selects the samples. If None, `list_samples` must be called first.
        cache: Keeps blocks, for random access. Samples then have no index columns.
    """

    def __init__(
        self, shard: Shard, signal_type: Kind | None = None, cache: BlockCache | None = None
    ) -> None:
        super().__init__(shard)
        self._signal_type, self._cache, self._lock = signal_type, cache, threading.Lock()
        self._opened: tuple[TiledSource, ColumnBuilder] | None = None
        # The report reads any revision, and a directory's revision would take a listing.
        is_checked = shard.revision and split_extension(shard.url)[1] not in (None, "zarr")
        self._revision_check = RevisionCheck(shard, self._fs, self._path) if is_checked else None

    def _open_source(self) -> tuple[TiledSource, ColumnBuilder]:
        with self._lock:
            if self._opened is None:
                assert isinstance(self._signal_type, Field)
                source = TiledSource(self.shard.url, self._signal_type)
                filename = posixpath.basename(self.shard.url)
                columns = ColumnBuilder(self._signal_type, source.description, filename)
                self._opened = source, columns
            return self._opened

    def get_sample_indices(self, refs: Sequence[SampleRef]) -> np.ndarray:
        """Return the (step, *tile index) of each of `refs`, as the rows of an array."""
        flat_indices = np.array([ref.row_index for ref in refs], np.int64)
        return np.stack(np.unravel_index(flat_indices, self._open_source()[0].tile_counts), axis=1)

    def read_region(self, region: Region) -> np.ndarray:
        """Return the (step, channel, *grid) values of `region`."""
        return self._open_source()[0].read_region(region)

    def list_samples(self, config: Config) -> list[SampleRef]:
        self._signal_type = config.signal
        source, columns = self._open_source()
        source.validate_size()
        dtype = np.result_type(*(item.dtype for item in source.description.variables.values()))
        fields = {FIELD_SIGNAL: Member("", 0, source.sample_values * dtype.itemsize)}
        refs = []
        for block_index, ranges in enumerate(source.blocks):
            flat_indices = np.ravel_multi_index(np.ix_(*ranges), source.tile_counts).ravel()
            for index, flat_index in zip(product(*ranges), flat_indices.tolist(), strict=True):
                step, *start = source.get_start(index)
                ref = SampleRef(columns.format_key(step, start), FIELD_SIGNAL, fields, "")
                refs.append(ref._replace(row_group=block_index, row_index=flat_index))
        return refs

    def read_samples(
        self, refs: Sequence[SampleRef], include_signals: bool
    ) -> Iterator[SampleContent]:
        if not include_signals:
            yield from (SampleContent({}, None, "") for _ in refs)
            return
        for block_index, group in groupby(refs, lambda ref: ref.row_group or 0):
            source, _ = self._open_source()
            indices = self._validate_indices(list(group), block_index)
            read_block = partial(self._read_block, block_index)
            key = (self.shard.url, block_index)
            block = self._cache.get_block(key, read_block) if self._cache else read_block()
            # With a cache, only a few samples of the block may be requested.
            may_have_nans = block.dtype.kind == "f" and bool(self._cache or np.isnan(block.min()))
            for index in indices:
                values = source.extract_sample(block_index, block, index)
                yield self._build_content(values, index, may_have_nans)

    def _validate_indices(self, refs: list[SampleRef], block_index: int) -> list[list[int]]:
        """Return the indices of `refs`. Raises `ShardChangedError` if they are outdated."""
        source, columns = self._open_source()
        with suppress(ValueError, IndexError):
            indices = self.get_sample_indices(refs).tolist()
            step, *start = source.get_start(indices[0])
            if refs[0].key == columns.format_key(step, start) and all(
                all(map(contains, source.blocks[block_index], index, strict=True))
                for index in indices
            ):
                return indices
        raise ShardChangedError(f"{self.shard.url} changed while it was read; rerun the command")

    def _read_block(self, block_index: int) -> np.ndarray:
        with self._revision_check.guard_read() if self._revision_check else nullcontext():
            return self._open_source()[0].read_block(block_index)

    def _build_content(
        self, values: np.ndarray, index: list[int], may_have_nans: bool
    ) -> SampleContent:
        source, builder = self._open_source()
        mask = np.isnan(values) if may_have_nans else None
        if mask is not None and max(source.tile_counts[1:]) > 1 and mask.all():
            return SampleContent({}, None, "", is_empty=True)
        content, extension = serialize_sample(values)
        contents = {FIELD_SIGNAL: content}
        if self._cache:
            return SampleContent(contents, None, extension)
        region = source.get_region(index, index)
        columns = builder.build_columns(
            index[0], region, mask if mask is not None and mask.any() else None
        )
        # Equal values at another time or position are another sample, also for `source_hash`.
        contents["position"] = f"{columns['time']} {columns['position']}".encode()
        return SampleContent(contents, None, extension, index_columns=columns)
