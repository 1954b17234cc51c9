"""Shuffled reading with few large requests, for stores in object storage."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain, islice, pairwise, starmap

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from tnf_core.errors import TnfError
from tnf_core.store.epoch_plan import EpochPlan, Window
from tnf_core.store.epoch_source import EpochSource
from tnf_core.store.layout import CRC_BYTES
from tnf_core.store.loader_calls import find_batch_request, find_length_request
from tnf_core.store.reader import TokenStore
from tnf_core.store.row_fetcher import StoredRows
from tnf_core.store.row_selection import Labels, RowFilter
from tnf_core.store.rows import Row
from tnf_core.store.window_cache import WindowCache
from tnf_core.store.worker_state import Position, WorkerState, is_called_from

_BLOCKS_PER_WINDOW = 128
_MAX_BLOCK_ROWS = 64
_BUFFER_BYTES = 512 << 10
"""The stored size of the rows that are converted together, so that they stay in the CPU cache."""


def _get_worker() -> tuple[int, int]:
    """Return this process's (worker ID, worker count), which is (0, 1) outside a worker."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class TokenStream(EpochSource, IterableDataset[Row]):
    """A store's rows in a block-shuffled order, partitioned by rank and by DataLoader worker.

    Each epoch shuffles blocks of consecutive rows and gives every rank the same number of rows and
    batches. Up to `world_size - 1` rows, different ones in each epoch, are dropped. Each iteration
    is the next epoch, unless `set_epoch` selects another. A worker prefetches its rows of one
    window of blocks while it yields those of the previous window in random order.

    The order does not depend on the number of DataLoader workers, which take batches in round-robin
    order. They share a remote window through a temporary file, so that it is downloaded once.

    In a variable-length store, each batch has rows of one shape. Some batches are therefore smaller
    than `batch_size`, unless the DataLoader has `drop_last`.

    Args:
        store: The store to read.
        batch_size: The DataLoader's batch size. Workers are assigned entire batches, so every rank
            has the same number of batches, and `set_epoch` can resume after any batch.
        seed: The shuffle seed, which must be the same on all ranks.
        rank: This process's rank. If None, that of `torch.distributed` at the time of iteration,
            else the environment variable `RANK`, else 0.
        world_size: The number of ranks. If None, it is determined like `rank`, else 1.
        window_megabytes: The maximum size of one window, in MiB, for rows of the mean size.
        labels: Select the rows that have one of these class names or integer labels.
        min_psnr: Select the rows whose PSNR is at least this, in dB.
        split: Select the rows that have this value in the index column `split`.

    Raises:
        ValueError: `rank` is not in [0, world_size), a class name is unknown, or no row is
            selected.
    """

    def __init__(
        self,
        store: TokenStore,
        batch_size: int = 1,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        window_megabytes: float = 128,
        labels: Labels | None = None,
        min_psnr: float | None = None,
        split: str | None = None,
    ) -> None:
        record_bytes = store.mean_row_bytes + CRC_BYTES
        max_window_rows = max(int(window_megabytes * 2**20) // record_bytes, 1)
        block_rows = min(max(max_window_rows // _BLOCKS_PER_WINDOW, 1), _MAX_BLOCK_ROWS)
        window_rows = min(max_window_rows, block_rows * _BLOCKS_PER_WINDOW)
        row_filter = RowFilter.from_arguments(store.manifest, labels, min_psnr, split)
        super().__init__(
            store, batch_size, seed, rank, world_size, row_filter, block_rows, window_rows
        )
        self._state = WorkerState()
        self._window_cache = None if store.storage.is_local else WindowCache()
        self._requested_position: Position | None = None
        # Where this process's latest iteration started, and the rows that it has yielded since.
        # A finished batch of one shape counts as `batch_size` rows.
        self._start: Position | None = None
        self._yielded_count = 0

    def set_epoch(self, epoch: int, batches_done: int = 0) -> None:
        """Set the epoch of the next iteration. Later iterations continue with `epoch + 1`.

        Args:
            epoch: The epoch, which determines the order together with `seed`.
            batches_done: The number of this rank's batches to skip, to resume an epoch. The world
                size and `batch_size` must be those of the interrupted run.

        Raises:
            TnfError: A DataLoader from accelerate's `prepare` would shard the rows again, or would
                discard the position that the previous call set.
        """
        self._validate_sharding()
        position = Position(epoch, batches_done)
        if not is_called_from("accelerate.", "DataLoaderDispatcher", "DataLoaderShard"):
            self._requested_position = position
        elif self._requested_position and (
            self._requested_position == self._state.get_position() != position
        ):
            raise TnfError(
                "accelerate's DataLoader would replace "
                f"set_epoch{self._requested_position[:2]} with epoch {epoch}; do not pass this "
                "DataLoader to `prepare`, or use its own `set_epoch` and accelerate's "
                "`skip_first_batches` instead"
            )
        else:
            self._requested_position = None
        self._state.set_position(position)
        self._start = None

    def state_dict(self) -> dict[str, int]:
        """Return the position after the last row that this process has yielded.

        Raises:
            TnfError: This is the parent of DataLoader workers that are iterating the stream.
        """
        worker_id, worker_count = _get_worker()
        if get_worker_info() is None and self._state.is_read_by_workers():
            raise TnfError(
                "the stream's position is in its DataLoader workers; save the state_dict of "
                "torchdata's StatefulDataLoader, or count batches and resume with set_epoch"
            )
        position = self._state.get_position(worker_id)
        if self._start is not None:
            batch_count, rows_done = divmod(self._yielded_count, self.batch_size)
            batches_done = self._start.batches_done + batch_count * worker_count
            position = Position(self._start.epoch, batches_done, rows_done)
        return position._asdict() | {"worker_count": worker_count} | self._get_order_settings()

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Make the next iteration continue from `state`, a result of `state_dict`.

        Raises:
            ValueError: `state` was saved with other settings, or by another number of workers.
        """
        self._validate_state(state)
        worker_id, worker_count = _get_worker()
        if state["worker_count"] != worker_count:
            raise ValueError(
                f"the state was saved by {state['worker_count']} DataLoader workers, not "
                f"{worker_count}; use the saved num_workers, or resume with set_epoch"
            )
        position = Position(*(state[name] for name in Position._fields))
        self._state.set_position(position, worker_id, worker_count)
        self._start = None

    def _validate_sharding(self) -> None:
        """Raise `TnfError` if accelerate is sharding rows that are already partitioned by rank."""
        if self.world_size > 1 and is_called_from(
            "accelerate.", "DataLoaderDispatcher", "IterableDatasetShard"
        ):
            raise TnfError(
                f"TokenStream partitions its rows among world_size={self.world_size} ranks, and "
                "accelerate's `prepare` would shard them again, skipping rows; do not pass this "
                "DataLoader to `prepare`, and move each batch to `accelerator.device`"
            )

    def __len__(self) -> int:
        epoch, batches_done, rows_done = self._state.get_position()
        loader_batch_size, drop_last = find_length_request() or (1, False)
        plan = self._plan_epoch(epoch, drop_last and loader_batch_size > 1)
        if not plan.has_shape_groups:
            return max(plan.row_count - batches_done * self.batch_size - rows_done, 0)
        if loader_batch_size > 1:
            # The DataLoader divides this by its batch size to count the batches.
            return max(plan.count_batches() - batches_done, 0) * loader_batch_size
        if not batches_done:
            return plan.row_count - rows_done
        return -rows_done + sum(
            int(window.batch_sizes[max(batches_done - window.first_batch, 0) :].sum())
            for window in plan.iter_windows(batches_done)
        )

    def __iter__(self) -> Generator[Row]:
        self._validate_sharding()
        worker = _get_worker()
        # Not in the generator: a worker that is never asked for a batch must advance too.
        self._start = self._state.advance_epoch(*worker, get_worker_info() is not None)
        self._yielded_count = self._start.rows_done
        return self._generate_rows(self._start, *worker)

    def _generate_rows(self, start: Position, worker_id: int, worker_count: int) -> Generator[Row]:
        request = find_batch_request()
        loader_batch_size, drop_last = (
            (len(request.indices), request.drop_last) if request else (1, False)
        )
        plan = self._plan_epoch(start.epoch, drop_last and loader_batch_size > 1)
        if plan.has_shape_groups and loader_batch_size not in (1, self.batch_size):
            raise ValueError(
                f"the DataLoader has batch_size={loader_batch_size}, but the TokenStream forms "
                f"batches of one shape with batch_size={self.batch_size}; pass the same to both"
            )
        fetch = partial(self._fetch_window, start.batches_done, worker_id, worker_count)
        # Never join the thread: the garbage collector may close this generator while a thread is
        # starting, and a join would then deadlock. The executor needs this variable, because `map`
        # holds only a weak reference to it and stops submitting once it is collected.
        executor = ThreadPoolExecutor(1)
        # A buffer of 1 bounds memory at two windows: the current one and the prefetched one.
        windows = executor.map(fetch, plan.iter_windows(start.batches_done), buffersize=1)
        batches = chain.from_iterable(starmap(partial(self._build_batches, plan), windows))
        if not plan.has_shape_groups:
            for row in islice(chain.from_iterable(batches), start.rows_done, None):
                self._yielded_count += 1
                yield row
            return
        for batch_index, batch in enumerate(batches):
            for row in batch[0 if batch_index else start.rows_done : -1]:
                self._yielded_count += 1
                yield row
            self._yielded_count = (batch_index + 1) * self.batch_size
            if request := find_batch_request():
                request.finish_batch()
            yield batch[-1]

    def _fetch_window(
        self, batches_done: int, worker_id: int, worker_count: int, window: Window
    ) -> tuple[StoredRows, list[int]]:
        """Return one worker's rows of `window`, and the sizes of the batches that they form."""
        offsets = window.first_batch - batches_done + np.arange(len(window.batch_sizes))
        # A DataLoader takes batches from its workers in round-robin order, from worker 0.
        is_assigned = (offsets >= 0) & (offsets % worker_count == worker_id)
        rows = window.rows[np.repeat(is_assigned, window.batch_sizes)]
        fetch = partial(self.store.fetcher.fetch_rows, names=self.store.row_builder.names)
        if self._window_cache is None or worker_count == 1:
            stored = fetch(rows.tolist())
        else:
            stored = self._window_cache.read_rows(
                fetch, self.rank, window.number, window.rows, rows, worker_id, worker_count
            )
        return stored, window.batch_sizes[is_assigned].tolist()

    def _build_batches(
        self, plan: EpochPlan, stored: StoredRows, batch_sizes: list[int]
    ) -> Iterator[list[Row]]:
        """Yield the rows of `stored`, in lists that each share one buffer."""
        build_rows = self.store.row_builder.build_rows
        if not plan.has_shape_groups:
            step = min(max(_BUFFER_BYTES // self.store.mean_row_bytes, 1), _MAX_BLOCK_ROWS)
            for start in range(0, len(stored.values), step):
                yield build_rows(stored.get_slice(start, start + step))
            return
        for start, end in pairwise(accumulate(batch_sizes, initial=0)):
            yield build_rows(stored.get_slice(start, end))
