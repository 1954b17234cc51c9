"""The interface through which stages run their work. It has no knowledge of the work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import call
from typing import TYPE_CHECKING, Any

from tnf_core.config import RunSettings

if TYPE_CHECKING:
    import torch

type DeviceFunction[T] = Callable[[torch.device], T]
"""A picklable function that a worker calls with the device it was assigned."""

type SubmitToDevice = Callable[..., Callable[[], Any]]
"""Starts a call of the device worker, and returns a function that waits for its result."""

STORAGE_THREAD_COUNT = 4
DEVICE_THREAD_COUNT = 3
"""Concurrent calls of a GPU's worker: one copies to the GPU, one computes and one copies back."""


def run_in_threads[T](calls: Sequence[Callable[[], T]]) -> Iterator[T]:
    """Yield the result of each of `calls`, which run in `STORAGE_THREAD_COUNT` threads."""
    with ThreadPoolExecutor(STORAGE_THREAD_COUNT) as executor:
        yield from executor.map(call, calls, buffersize=2 * STORAGE_THREAD_COUNT)


@dataclass
class WorkerTask:
    """A call of `method` on a pool's worker. It must be idempotent, since it may be retried."""

    name: str
    method: str
    arguments: tuple[Any, ...]
    on_result: Callable[[Any], Iterable[WorkerTask] | None] = lambda _: None
    """Runs in the driver. Tasks that it returns go to the same worker, unless another is idle."""
    is_urgent: bool = False
    """Whether, if `on_result` returns this task, it goes to any worker before all other tasks."""
    failure_count: int = 0
    timeout_count: int = 0


class WorkerPool(ABC):
    """Stateful workers that run each task at least once. `str(pool)` describes their resources."""

    @abstractmethod
    def wait_for_worker(self) -> None:
        """Block until at least one worker has started."""

    @abstractmethod
    def run_tasks(self, tasks: Iterable[WorkerTask]) -> None:
        """Run `tasks`, consumed lazily, and every task that their `on_result` callbacks return."""

    def record_load(self, worker_seconds: float, device_seconds: float) -> None:  # noqa: B027
        """Record the busy time that some work took, by which a staged pool sizes itself."""


def make_colocated_worker(
    make_worker: Callable[[SubmitToDevice], Any],
    make_device_worker: DeviceFunction[Callable[..., Any]],
    device: torch.device,
) -> Any:
    """Return a worker of `Executor.open_staged_pool` that calls its device worker directly."""
    device_worker = make_device_worker(device)

    def submit_call(*arguments: Any) -> Callable[[], Any]:
        result = device_worker(*arguments)
        return lambda: result

    return make_worker(submit_call)


class Executor(ABC):
    """Runs data-parallel training and worker pools with the resources in `settings`."""

    is_inline = False
    """Whether tasks run in the calling thread."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings

    @abstractmethod
    def run_training[T](
        self, train: DeviceFunction[T], get_progress_marker: Callable[[], object] = lambda: None
    ) -> list[T]:
        """Call `train` on every rank of a process group, and return the results by rank.

        After a worker failure or a change of the world size all ranks are restarted, so `train`
        must resume from its own checkpoint. Raises `TnfError` after several consecutive failures
        between which `get_progress_marker()` did not change.
        """

    @abstractmethod
    def open_pool(self, make_worker: DeviceFunction[Any]) -> AbstractContextManager[WorkerPool]:
        """Start workers that `make_worker` constructs, and stop them when the context exits."""

    @abstractmethod
    def open_staged_pool(
        self,
        make_worker: Callable[[SubmitToDevice], Any],
        make_device_worker: DeviceFunction[Callable[..., Any]],
    ) -> AbstractContextManager[WorkerPool]:
        """Like `open_pool`, for CPU workers whose tasks call a stateless device worker.

        Without GPUs they share a thread. With GPUs they run concurrently.
        """

    @abstractmethod
    def run_storage_calls[T](self, calls: Sequence[Callable[[], T]]) -> Iterator[T]:
        """Yield the result of each of `calls`, which read and write storage and need no device.

        They must be picklable and idempotent. They never occupy the workers of a pool.
        """
