"""The position in an epoch that the DataLoader workers of one `TokenStream` share."""

import inspect
from multiprocessing.util import register_after_fork
from typing import Any, NamedTuple

import torch

_MAX_WORKER_COUNT = 1024


def is_called_from(module_prefix: str, *class_names: str) -> bool:
    """Return whether the call stack has a method of one of a module's classes."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_in_module = frame.f_globals.get("__name__", "").startswith(module_prefix)
        if is_in_module and frame.f_code.co_qualname.partition(".")[0] in class_names:
            return True
    return False


def _is_starting_worker() -> bool:
    """Return whether a DataLoader of torch or torchdata is pickling or forking for a worker."""
    return is_called_from(
        "torch", "_MultiProcessingDataLoaderIter", "_StatefulMultiProcessingDataLoaderIter"
    )


class Position(NamedTuple):
    """Where a worker's iteration starts."""

    epoch: int
    batches_done: int = 0
    """Worker `i` of `n` starts at the batch `batches_done + i`, and continues in steps of `n`."""
    rows_done: int = 0
    """The rows to skip in the worker's first batch."""


class WorkerState:
    """State shared by a process and its DataLoader workers. Any other copy is independent.

    Ranks that are spawned or forked from one process therefore count their epochs separately.
    """

    def __init__(self) -> None:
        # Each worker's next `Position`, and whether its last iteration was in a worker process.
        # A worker writes only its own rows, so there is no lock.
        self._positions = torch.zeros(_MAX_WORKER_COUNT, 4, dtype=torch.int64)
        self._copy_state()
        register_after_fork(self, WorkerState._copy_state_unless_worker)

    def _copy_state(self) -> None:
        self._positions = torch.from_numpy(self._positions.numpy().copy()).share_memory_()

    def _copy_state_unless_worker(self) -> None:
        if not _is_starting_worker():
            self._copy_state()

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), _is_starting_worker()

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, is_worker = state
        vars(self).update(attributes)
        if not is_worker:
            self._copy_state()
            register_after_fork(self, WorkerState._copy_state_unless_worker)

    def set_position(self, position: Position, worker_id: int = 0, worker_count: int = 1) -> None:
        """Set where the next iteration of one worker starts, by default that of every worker."""
        # The stride updates the unused rows too, because the next iteration may have more workers.
        self._positions.numpy()[worker_id::worker_count] = *position[:2], 0, False
        self._positions[worker_id, 2] = position.rows_done

    def get_position(self, worker_id: int = 0) -> Position:
        """Return the position at which a worker's next iteration starts."""
        return Position(*self._positions[worker_id, :3].tolist())

    def is_read_by_workers(self) -> bool:
        """Return whether workers have started an iteration since the position was last set."""
        return bool(self._positions[0, 3])

    def advance_epoch(self, worker_id: int, worker_count: int, is_worker: bool) -> Position:
        """Return `get_position(worker_id)`, and move it to the start of the following epoch."""
        position = self.get_position(worker_id)
        self.set_position(Position(position.epoch + 1), worker_id, worker_count)
        self._positions[worker_id, 3] = is_worker
        return position
