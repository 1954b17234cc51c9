"""The executor that runs all work in the calling process, without Ray."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import psutil

from pipeline.executors.base import (
    DEVICE_THREAD_COUNT,
    DeviceFunction,
    Executor,
    SubmitToDevice,
    WorkerPool,
    WorkerTask,
    make_colocated_worker,
)
from pipeline.executors.host_process import is_process_owned
from tnf_core.config import RunSettings

if TYPE_CHECKING:
    import torch

log = logging.getLogger("tnf")

# A task starts by reading and ends by writing, during which the others keep a GPU busy.
_GPU_TASK_COUNT = 3


def setup_current_process(settings: RunSettings) -> torch.device:
    """Apply `run.cpus` to this process, and return the device that `run.gpus` selects."""
    # Imported here, so that commands with nothing left to do skip importing torch.
    import torch

    from tnf_core.ops.devices import configure_process, select_device

    # The tuning of malloc cannot be undone, so a Python caller's process does not get it.
    apply_thread_count = configure_process if is_process_owned() else torch.set_num_threads
    apply_thread_count(settings.cpus or _limit_to_idle_cpus(torch.get_num_threads()))
    return select_device(settings.gpus)


def _limit_to_idle_cpus(thread_count: int) -> int:
    """Return `thread_count`, or the number of idle CPUs if that is lower.

    Every tensor operation waits for its slowest thread, so two threads on busy CPUs are several
    times slower than one.
    """
    if thread_count == 1:
        return 1
    idle_count = sum(1 - percent / 100 for percent in psutil.cpu_percent(0.05, percpu=True))
    return max(min(thread_count, round(idle_count)), 1)


class InlinePool(WorkerPool):
    """One worker that runs tasks depth first, so it finishes a shard before opening the next."""

    def __init__(self, worker: Any, description: str) -> None:
        self.worker, self._description = worker, description

    def __str__(self) -> str:
        return self._description

    def wait_for_worker(self) -> None:
        pass

    def run_tasks(self, tasks: Iterable[WorkerTask]) -> None:
        for task in tasks:
            result = getattr(self.worker, task.method)(*task.arguments)
            self.run_tasks(task.on_result(result) or ())


class ThreadedPool(InlinePool):
    """One thread-safe worker that runs several tasks at a time, and collects them in order."""

    def run_tasks(self, tasks: Iterable[WorkerTask]) -> None:
        new_tasks, queue = iter(tasks), deque[WorkerTask]()
        running: deque[tuple[WorkerTask, Future[Any]]] = deque()
        with ThreadPoolExecutor(_GPU_TASK_COUNT) as threads:
            while True:
                while len(running) < _GPU_TASK_COUNT and (
                    task := queue.popleft() if queue else next(new_tasks, None)
                ):
                    method = getattr(self.worker, task.method)
                    running.append((task, threads.submit(method, *task.arguments)))
                if not running:
                    return
                task, future = running.popleft()
                for next_task in task.on_result(future.result()) or ():
                    (queue.appendleft if next_task.is_urgent else queue.append)(next_task)


class InlineExecutor(Executor):
    is_inline = True

    def __init__(self, settings: RunSettings, is_ray_missing: bool = False) -> None:
        super().__init__(settings)
        self._is_ray_missing = is_ray_missing

    def run_training[T](
        self, train: DeviceFunction[T], get_progress_marker: Callable[[], object] = lambda: None
    ) -> list[T]:
        log.info("training on %s", self._description)
        return [train(self._device)]

    def open_pool(self, make_worker: DeviceFunction[Any]) -> AbstractContextManager[WorkerPool]:
        return nullcontext(InlinePool(make_worker(self._device), self._description))

    def open_staged_pool(
        self,
        make_worker: Callable[[SubmitToDevice], Any],
        make_device_worker: DeviceFunction[Callable[..., Any]],
    ) -> AbstractContextManager[WorkerPool]:
        if self._device.type == "cpu":
            return self.open_pool(partial(make_colocated_worker, make_worker, make_device_worker))
        device_worker = make_device_worker(self._device)
        submit_call = partial(ThreadPoolExecutor(DEVICE_THREAD_COUNT).submit, device_worker)
        worker = make_worker(lambda *arguments: submit_call(*arguments).result)
        return nullcontext(ThreadedPool(worker, self._description))

    def run_storage_calls[T](self, calls: Sequence[Callable[[], T]]) -> Iterator[T]:
        return (call() for call in calls)

    @property
    def _description(self) -> str:
        return f"this process (inline, {self._device.type})"

    @cached_property
    def _device(self) -> torch.device:
        if self._is_ray_missing:
            log.info("Ray is not installed, so this command runs inline, in one process")
        if (worker_count := self.settings.workers or 1) > 1:
            log.warning(
                "the inline executor has one worker; run.workers=%d is ignored", worker_count
            )
        return setup_current_process(self.settings)
