"""A store as a training set: a held-out split, and an infinite shuffled stream for each rank."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice

import numpy as np
import torch
from more_itertools import chunked, flatten
from torch import Tensor

from tnf_core.io.prefetch import prefetch_items
from tnf_core.store import tables
from tnf_core.store.reader import TokenStore
from tnf_core.store.rows import Row
from tnf_core.store.stream import TokenStream
from tnf_core.store.token_crops import crop_tokens, select_crop_shape
from tnf_core.training import distributed

_READ_BYTES = 16 << 20
_PREFETCH_CHUNK_BYTES = 4 << 20
_SAMPLE_ROWS = 256
"""The size of the sample that estimates the frequency of copies, and the distribution of shapes."""

type _ContentId = tuple[str, int]
"""An index column, and a value in it that the copies of a signal share."""


class TokenDataset:
    """One rank's view of a store's training and held-out rows.

    The split does not depend on the world size, and neither memory use nor start-up time grows with
    the store. Flips and copies of held-out rows are skipped as the training rows are read.

    Args:
        store: The store to read.
        max_held_out: The maximum number of held-out rows. At most a tenth of the store is held out.
        seed: The seed of the split and of the shuffle.

    Attributes:
        held_out_rows: The indices of the rows to evaluate on.
        is_held_out: False if the store has too few distinct signals to split, so `held_out_rows`
            are training rows.
        crop_shape: In a variable-length store, the signal shape that every row is cropped to.
    """

    def __init__(self, store: TokenStore, max_held_out: int, seed: int) -> None:
        self.store, self._seed, manifest = store, seed, store.manifest
        # Format 1 has no hash of the signal alone, but equal signals have equal tokens.
        has_signal_hash = "signal_hash" in manifest.builtin_columns
        self._id_columns = ("source_hash", "signal_hash" if has_signal_hash else "crc32c")
        self._training_store = TokenStore(store.storage, manifest, self._id_columns)
        self._training_store.fetcher = store.fetcher
        rng = np.random.default_rng(seed)
        candidates = rng.choice(len(store), min(max_held_out, len(store) // 10), replace=False)
        sample = rng.choice(len(store), min(len(store), _SAMPLE_ROWS), replace=False).tolist()
        held_out_rows, self._held_out_ids = self._select_held_out(candidates.tolist(), sample)
        self.is_held_out = bool(held_out_rows)
        self.held_out_rows = held_out_rows or list(range(min(len(store), max_held_out)))
        self.crop_shape: tuple[int, ...] | None = None
        if store.layout.is_variable_length:
            shapes = store.fetcher.index_cache.read_columns(sample, ("shape",))["shape"]
            self.crop_shape = select_crop_shape(manifest.config, shapes)
        self._stream: Iterator[Row] = iter(())
        self._crop_rng = rng

    def _read_content_ids(self, rows: Sequence[int]) -> list[set[_ContentId]]:
        """Return the IDs of each of `rows`, including those of its flip."""
        row_ids: list[set[_ContentId]] = [set() for _ in rows]
        for flip in range(1 + self.store.manifest.config.store.flips):
            flipped_rows = [min(row ^ flip, len(self.store) - 1) for row in rows]
            columns = self.store.fetcher.index_cache.read_columns(flipped_rows, self._id_columns)
            for name, values in columns.items():
                for ids, value in zip(row_ids, values, strict=True):
                    ids.update([(name, value)] if value else [])
        return row_ids

    def _select_held_out(
        self, candidates: list[int], sample: list[int]
    ) -> tuple[list[int], set[_ContentId]]:
        """Return the `candidates` whose copies leave half of `sample` in training, with IDs."""
        row_ids = self._read_content_ids(candidates + sample)
        training_sample, held_out_rows = row_ids[len(candidates) :], []
        held_out_ids: set[_ContentId] = set()
        for row, ids in zip(candidates, row_ids, strict=False):
            remaining = [sample_ids for sample_ids in training_sample if sample_ids.isdisjoint(ids)]
            if 2 * len(remaining) >= len(sample):
                training_sample = remaining
                held_out_rows.append(row)
                held_out_ids |= ids
        return held_out_rows, held_out_ids

    def count_labels(self) -> dict[int, int]:
        """Return the store's row count for each label, sorted by label, without unlabeled rows."""
        storage, manifest = self.store.storage, self.store.manifest
        counts = Counter(manifest.label_counts)
        if manifest.label_counts is None:
            for _, labels in tables.iter_index_column_chunks(storage, manifest, "label"):
                values, value_counts = np.unique_counts(labels)
                counts.update(dict(zip(values.tolist(), value_counts.tolist(), strict=True)))
        return {label: counts[label] for label in sorted(counts) if label != tables.NO_LABEL}

    def get_token_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the (d,) mean and standard deviation of the channels. The latter is positive."""
        return self.store.token_mean, self.store.token_std.clamp_min(1e-6)

    def read_rows(self, rows: Sequence[int]) -> Tensor:
        """Return the (B, N, d) tokens of `rows`. Variable-length rows are cropped centrally."""
        if self.crop_shape is None:
            return self.store.read(rows)
        batches = chunked(rows, max(_READ_BYTES // self.store.mean_row_bytes, 1))
        return self._collate_rows(flatten(map(self.store.__getitems__, batches)))[0]

    def get_held_out(self, max_rows: int | None = None) -> tuple[Tensor, list[int]]:
        """Return this rank's (B, N, d) tokens and labels of the first `max_rows` held-out rows."""
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        local_rows = self.held_out_rows[:max_rows][rank::world_size]
        labels = self.store.fetcher.index_cache.read_columns(local_rows, ("label",))["label"]
        return self.read_rows(local_rows), labels

    def sample_subset(self, max_rows: int) -> Tensor:
        """Return the (B, N, d) tokens of up to `max_rows` training rows, the same on all ranks."""
        rows = islice(self._iter_epoch(epoch=0, rank=0, world_size=1), max_rows)
        return self._collate_rows(rows, np.random.default_rng(self._seed))[0]

    def reset_stream(self, step: int) -> None:
        """Restart the stream for `read_batch`, with the training `step` as its first epoch."""
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        self._crop_rng = np.random.default_rng([self._seed, step, rank])
        if len(self.store) < 4 * world_size:
            # The store is too small to partition, so every rank reads all rows.
            rank, world_size = 0, 1
        rows = (row for epoch in count(step) for row in self._iter_epoch(epoch, rank, world_size))
        chunk_length = min(max(_PREFETCH_CHUNK_BYTES // self.store.mean_row_bytes, 1), 256)
        self._stream = flatten(prefetch_items(chunked(rows, chunk_length), 4))

    def read_batch(self, batch_size: int) -> tuple[Tensor, list[int]]:
        """Return the next (batch_size, N, d) tokens and their labels. Call `reset_stream` first."""
        return self._collate_rows(islice(self._stream, batch_size), self._crop_rng)

    def _iter_epoch(self, epoch: int, rank: int, world_size: int) -> Iterator[Row]:
        stream = TokenStream(
            self._training_store, seed=self._seed, rank=rank, world_size=world_size
        )
        stream.set_epoch(epoch)
        for row in stream:
            if self._held_out_ids.isdisjoint((name, int(row[name])) for name in self._id_columns):
                yield row

    def _collate_rows(
        self, rows: Iterable[Row], rng: np.random.Generator | None = None
    ) -> tuple[Tensor, list[int]]:
        """Return the stacked tokens and the labels of `rows`. `rng` selects their crops."""
        batch, labels = [], []
        for row in rows:
            tokens = row["tokens"]
            if self.crop_shape:
                tokenizer = self.store.tokenizer
                tokens = crop_tokens(tokenizer, tokens, row["shape"], self.crop_shape, rng)
            batch.append(tokens)
            labels.append(row["label"])
        if batch:
            return torch.stack(batch), labels
        config = self.store.manifest.config
        if self.crop_shape:
            config = config.with_fixed_size(self.crop_shape)
        return torch.empty(0, *config.tokens), labels
