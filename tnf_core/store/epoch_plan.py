"""The order of an epoch: which rows each rank reads, and how they form batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from tnf_core.store.permutation import Permutation
from tnf_core.store.row_selection import RowSelection

_SCAN_ROWS = 1 << 18


class Window(NamedTuple):
    """Consecutive batches of one rank, whose rows are read together."""

    number: int
    first_batch: int
    """The number of the rank's batches that precede it."""
    rows: np.ndarray
    """The concatenated row indices of its batches."""
    batch_sizes: np.ndarray


@dataclass(frozen=True)
class EpochPlan:
    """One rank's batches in one epoch, computed window by window.

    Blocks of `block_rows` consecutive rows are shuffled, and each rank takes an equal range of the
    selected rows in that sequence. Rows are then shuffled within windows of `window_rows`, a
    multiple of `batch_size`. Those that do not fill a batch of their group wait for later windows,
    and form smaller batches at the end. A rank with fewer batches than another splits some.
    """

    selection: RowSelection
    store_rows: int
    batch_size: int
    block_rows: int
    window_rows: int
    seed: int
    epoch: int
    rank: int
    world_size: int
    drop_last: bool = False
    """Whether shape groups give only full batches, as many as the rank with the fewest has."""

    @property
    def row_count(self) -> int:
        """The number of rows of each rank."""
        return self.selection.row_count // self.world_size

    @property
    def has_shape_groups(self) -> bool:
        """Whether batches other than the last may be smaller than `batch_size`."""
        return self.selection.group_count > 2

    def count_batches(self) -> int:
        """Return the number of batches of each rank."""
        if self.has_shape_groups:
            return (min if self.drop_last else max)(self._unsplit_batch_counts)
        return -(-self.row_count // self.batch_size)

    def iter_windows(self, first_batch: int = 0) -> Iterator[Window]:
        """Yield the windows in order, from the one that holds the batch `first_batch`."""
        if self.has_shape_groups:
            windows = self._iter_full_windows() if self.drop_last else self._iter_split_windows()
        else:
            windows = self._iter_uniform_windows(first_batch * self.batch_size // self.window_rows)
        for window in windows:
            if window.first_batch + len(window.batch_sizes) > first_batch:
                yield window

    @cached_property
    def _shuffle(self) -> tuple[Permutation, int]:
        """The order of the complete blocks, and the rotation of all rows."""
        rng = np.random.default_rng([self.seed, self.epoch])
        permutation = Permutation(self.store_rows // self.block_rows, rng)
        return permutation, int(rng.integers(self.store_rows))

    def _get_shuffled_rows(self, start: int, end: int) -> np.ndarray:
        """Return the items [start, end) of the block-shuffled sequence of all rows."""
        block_rows, (permutation, rotation) = self.block_rows, self._shuffle
        blocks = np.arange(start // block_rows, -(-end // block_rows))
        # The incomplete block stays last. The rotation changes which rows it holds, and moves all
        # block boundaries.
        is_complete = blocks < permutation.count
        blocks[is_complete] = permutation.map_indices(blocks[is_complete])
        rows = ((blocks * block_rows + rotation)[:, None] + np.arange(block_rows)).reshape(-1)
        rows = rows[start % block_rows :][: end - start]
        rows[rows >= self.store_rows] -= self.store_rows
        return np.asarray(rows)

    def _iter_selected_rows(self, start: int, end: int) -> Iterator[np.ndarray]:
        """Yield the items [start, end) of the selected rows in that sequence, in chunks."""
        # Without a filter, each position holds a selected row, so none before `start` is needed.
        is_filtered = self.selection.row_count < self.store_rows
        position = selected_count = 0 if is_filtered else start
        while selected_count < end:
            next_position = min(position + _SCAN_ROWS, self.store_rows if is_filtered else end)
            rows = self._get_shuffled_rows(position, next_position)
            if is_filtered:
                rows = rows[self.selection.get_groups(rows) != 0]
            yield rows[max(start - selected_count, 0) : end - selected_count]
            position, selected_count = next_position, selected_count + len(rows)

    def _iter_window_rows(self, first_window: int) -> Iterator[np.ndarray]:
        """Yield this rank's rows, `window_rows` at a time, each time in random order."""
        rank_start, size = self.rank * self.row_count, self.window_rows
        offset = first_window * size
        start, end = rank_start + offset, rank_start + self.row_count
        pending = np.arange(0)
        for rows in chain(self._iter_selected_rows(start, end), [None]):
            pending = pending if rows is None else np.concatenate([pending, rows])
            while len(pending) >= (1 if rows is None else size):
                # The 0 is part of the seed with which interrupted training runs resume.
                yield self._make_rng(0, offset).permutation(np.sort(pending[:size]))
                pending, offset = pending[size:], offset + size

    def _make_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.epoch, self.rank, *keys])

    def _iter_uniform_windows(self, first_window: int) -> Iterator[Window]:
        for number, rows in enumerate(self._iter_window_rows(first_window), first_window):
            batch_sizes = np.diff(np.arange(0, len(rows), self.batch_size), append=len(rows))
            yield Window(number, number * self.window_rows // self.batch_size, rows, batch_sizes)

    @cached_property
    def _unsplit_batch_counts(self) -> list[int]:
        """Each rank's number of batches, before any is split. With `drop_last`, of full ones."""
        rounding = 0 if self.drop_last else self.batch_size - 1
        group_count, batch_counts = self.selection.group_count, []
        row_counts, missing_count = np.zeros(group_count, np.int64), self.row_count
        for rows in self._iter_selected_rows(0, self.row_count * self.world_size):
            while len(rows):
                rank_rows, rows = rows[:missing_count], rows[missing_count:]
                groups = self.selection.get_groups(rank_rows)
                row_counts += np.bincount(groups, minlength=group_count)
                if not (missing_count := missing_count - len(rank_rows)):
                    batch_counts.append(int(((row_counts + rounding) // self.batch_size).sum()))
                    row_counts[:], missing_count = 0, self.row_count
        return batch_counts or [0] * self.world_size

    def _iter_grouped_batches(self) -> Iterator[list[np.ndarray]]:
        """Yield the shuffled batches of each window. Every batch has rows of one group."""
        pending, size = np.arange(0), self.batch_size
        rng, last_number = self._make_rng(1), (self.row_count - 1) // self.window_rows
        for number, new_rows in enumerate(self._iter_window_rows(0)):
            rows = np.concatenate([pending, new_rows])
            groups = self.selection.get_groups(rows)
            rows = rows[np.argsort(groups, kind="stable")]
            counts = np.bincount(groups)
            offsets = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
            if number < last_number:
                is_ready = offsets < np.repeat(counts // size * size, counts)
                rows, offsets, pending = rows[is_ready], offsets[is_ready], rows[~is_ready]
            batches = np.split(rows, np.flatnonzero(offsets % size == 0))[1:]
            window: list[np.ndarray] = []
            window_rows = 0
            for index in rng.permutation(len(batches)):
                if window_rows + len(batches[index]) > self.window_rows:
                    yield window
                    window, window_rows = [], 0
                window.append(batches[index])
                window_rows += len(batches[index])
            if window:
                yield window

    def _iter_full_windows(self) -> Iterator[Window]:
        """Yield the first `count_batches()` of the grouped batches that have `batch_size` rows."""
        batch_count, done_count = self.count_batches(), 0
        for number, batches in enumerate(self._iter_grouped_batches()):
            full_batches = [batch for batch in batches if len(batch) == self.batch_size]
            if full_batches := full_batches[: batch_count - done_count]:
                sizes = np.full(len(full_batches), self.batch_size)
                yield Window(number, done_count, np.concatenate(full_batches), sizes)
                done_count += len(full_batches)

    def _iter_split_windows(self) -> Iterator[Window]:
        """Yield the grouped batches, some split so that there are `count_batches()` of them."""
        batch_count, remaining_rows, done_count = self.count_batches(), self.row_count, 0
        extra_count = batch_count - self._unsplit_batch_counts[self.rank]
        for number, batches in enumerate(self._iter_grouped_batches()):
            sizes: list[int] = []
            for size in map(len, batches):
                remaining_rows -= size
                # A batch is halved, or split further if later rows are too few for the remainder.
                min_count = batch_count - done_count - len(sizes) - remaining_rows
                part_count = max(min(2, size, extra_count + 1), min_count)
                sizes += ((size + index) // part_count for index in range(part_count))
                extra_count -= part_count - 1
            yield Window(number, done_count, np.concatenate(batches), np.array(sizes))
            done_count += len(sizes)
