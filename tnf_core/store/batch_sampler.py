"""Shuffled batches of one shape, for a `TokenStore` as a map-style dataset."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from tnf_core.errors import TnfError
from tnf_core.store.epoch_source import EpochSource
from tnf_core.store.reader import TokenStore
from tnf_core.store.row_selection import Labels, RowFilter
from tnf_core.store.worker_state import is_called_from

_WINDOW_ROWS = 1 << 16


class TokenBatchSampler(EpochSource, Sampler[list[int]]):
    """A DataLoader's `batch_sampler`: fully shuffled rows, in batches of one shape.

    It takes the arguments of `TokenStream`, and partitions, filters and resumes as that does.
    """

    def __init__(
        self,
        store: TokenStore,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        labels: Labels | None = None,
        min_psnr: float | None = None,
        split: str | None = None,
    ) -> None:
        row_filter = RowFilter.from_arguments(store.manifest, labels, min_psnr, split)
        super().__init__(store, batch_size, seed, rank, world_size, row_filter, 1, _WINDOW_ROWS)
        self.set_epoch(0)

    def set_epoch(self, epoch: int, batches_done: int = 0) -> None:
        """Set the epoch of the next iteration, and the number of its batches to skip."""
        self._next_position = self._position = epoch, batches_done

    def state_dict(self) -> dict[str, int]:
        """Return the position after the last yielded batch."""
        epoch, batches_done = self._position
        return {"epoch": epoch, "batches_done": batches_done, **self._get_order_settings()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Resume at `state`. Raises `ValueError` if it was saved with other settings."""
        self._validate_state(state)
        self.set_epoch(state["epoch"], state["batches_done"])

    def __len__(self) -> int:
        epoch, batches_done = self._next_position
        return max(self._plan_epoch(epoch).count_batches() - batches_done, 0)

    def __iter__(self) -> Iterator[list[int]]:
        if self.world_size > 1 and is_called_from("accelerate.", "BatchSamplerShard"):
            raise TnfError(
                f"TokenBatchSampler partitions its rows among world_size={self.world_size} ranks, "
                "and accelerate's `prepare` would shard them again, skipping rows; do not pass "
                "this DataLoader to `prepare`, and move each batch to `accelerator.device`"
            )
        # A DataLoader creates iterators that it never uses, so the epoch advances on first use.
        epoch, batches_done = self._position = self._next_position
        self._next_position = epoch + 1, 0
        for window in self._plan_epoch(epoch).iter_windows(batches_done):
            batches = np.split(window.rows, window.batch_sizes.cumsum()[:-1])
            for batch_index, batch in enumerate(batches, window.first_batch):
                if batch_index >= batches_done:
                    self._position = epoch, batch_index + 1
                    yield batch.tolist()
        self._position = self._next_position
