"""What `TokenStream` and `TokenBatchSampler` share: a rank, a selection of rows, and epochs."""

import os
from typing import Any

import torch.distributed as dist

from tnf_core.store.epoch_plan import EpochPlan
from tnf_core.store.reader import TokenStore
from tnf_core.store.row_selection import RowFilter, RowSelection


def _get_process_group() -> tuple[int, int] | None:
    """Return the (rank, world_size) of `torch.distributed`, or None if it is not initialized."""
    is_initialized = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_initialized else None


def _get_launcher_partition() -> tuple[int, int]:
    """Return the (rank, world_size) that `torchrun` sets in the environment, or (0, 1)."""
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    return (int(rank), int(world_size)) if rank and world_size else (0, 1)


class EpochSource:
    """Plans the epochs of one rank. `TokenStream` and `EpochPlan` describe the arguments."""

    def __init__(
        self,
        store: TokenStore,
        batch_size: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
        row_filter: RowFilter,
        block_rows: int,
        window_rows: int,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, not {batch_size}")
        self._rank, self._world_size = rank, world_size
        self._process_group: tuple[int, int] | None = None
        if rank is not None and world_size:
            self._resolve_partition()
        self.store, self.batch_size, self.seed = store, batch_size, seed
        self._block_rows = block_rows
        self._window_rows = max(window_rows // batch_size, 1) * batch_size
        by_shape = store.layout.is_variable_length and batch_size > 1
        self._selection = RowSelection(store.storage, store.manifest, row_filter, by_shape)
        self._last_plan: EpochPlan | None = None

    @property
    def rank(self) -> int:
        """The rank whose rows this object yields."""
        return self._resolve_partition()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks among which the rows are partitioned."""
        return self._resolve_partition()[1]

    def _resolve_partition(self) -> tuple[int, int]:
        """Return (rank, world_size). The process group may be initialized after `__init__`."""
        rank, world_size = _get_process_group() or self._process_group or _get_launcher_partition()
        world_size = self._world_size or world_size
        rank = self._rank if self._rank is not None else rank if world_size > 1 else 0
        if not 0 <= rank < world_size:
            raise ValueError(
                f"rank must be in [0, world_size) with world_size={world_size}, not {rank}"
            )
        return rank, world_size

    def __getstate__(self) -> dict[str, Any]:
        # A DataLoader worker that is not forked has no process group.
        return vars(self) | {"_process_group": _get_process_group() or self._process_group}

    def _plan_epoch(self, epoch: int, drop_last: bool = False) -> EpochPlan:
        """Return the plan of `epoch`. The last one is reused, since it caches its batch count."""
        sizes = len(self.store), self.batch_size, self._block_rows, self._window_rows
        partition = self._resolve_partition()
        plan = EpochPlan(self._selection, *sizes, self.seed, epoch, *partition, drop_last)
        if self._last_plan is None or plan != self._last_plan:
            self._last_plan = plan
        return self._last_plan

    def _get_order_settings(self) -> dict[str, int]:
        """Return the values that determine the order, which a resumed iteration must share."""
        return {
            "seed": self.seed,
            "batch_size": self.batch_size,
            "world_size": self.world_size,
            "store_rows": len(self.store),
            "selected_rows": self._selection.row_count,
            "block_rows": self._block_rows,
            "window_rows": self._window_rows,
        }

    def _validate_state(self, state: dict[str, int]) -> None:
        """Raise `ValueError` if `state` was saved with other `_get_order_settings`."""
        for name, value in self._get_order_settings().items():
            if state[name] != value:
                raise ValueError(
                    f"the state was saved with {name}={state[name]}, but now {name}={value}, which "
                    "changes the order; use the saved settings, or start an epoch with set_epoch"
                )
