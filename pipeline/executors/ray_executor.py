"""The executor that runs work on Ray actors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Self

from pipeline.executors.actor_pool import ActorPool
from pipeline.executors.base import (
    DeviceFunction,
    Executor,
    SubmitToDevice,
    WorkerPool,
    make_colocated_worker,
    run_in_threads,
)
from pipeline.executors.cluster import connect_to_cluster
from pipeline.executors.placement import Placement, merge_workers_per_gpu
from pipeline.executors.provisioning import provision_workers
from pipeline.executors.staged_pool import StagedPool
from pipeline.executors.storage_tasks import run_on_cluster
from pipeline.executors.worker_group import train_on_actors
from tnf_core.config import RunSettings

# This many storage calls finish in the driver before Ray could start processes for them.
_MAX_DRIVER_CALLS = 12


class RayExecutor(Executor):
    """Connects on first use, so a command whose output is already complete never starts Ray."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._connections = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.close()

    def connect_cluster(self) -> None:
        """Connect now. Other executors in this process reuse the connection while it is open."""
        self._connections.enter_context(connect_to_cluster(self.settings))

    def run_training[T](
        self, train: DeviceFunction[T], get_progress_marker: Callable[[], object] = lambda: None
    ) -> list[T]:
        self.connect_cluster()
        placement = self._provision_workers(merge_workers_per_gpu(self.settings))
        return train_on_actors(train, placement, self.settings, get_progress_marker)

    def open_pool(self, make_worker: DeviceFunction[Any]) -> AbstractContextManager[WorkerPool]:
        self.connect_cluster()
        return ActorPool(make_worker, self._provision_workers(self.settings), self.settings)

    def open_staged_pool(
        self,
        make_worker: Callable[[SubmitToDevice], Any],
        make_device_worker: DeviceFunction[Callable[..., Any]],
    ) -> AbstractContextManager[WorkerPool]:
        self.connect_cluster()
        placement = self._provision_workers(self.settings)
        if placement.gpus:
            return StagedPool(make_worker, make_device_worker, placement, self.settings)
        return ActorPool(
            partial(make_colocated_worker, make_worker, make_device_worker),
            placement,
            self.settings,
        )

    def run_storage_calls[T](self, calls: Sequence[Callable[[], T]]) -> Iterator[T]:
        if len(calls) <= _MAX_DRIVER_CALLS:
            return run_in_threads(calls)
        self.connect_cluster()
        return run_on_cluster(calls, self.settings.timeout)

    def _provision_workers(self, settings: RunSettings) -> Placement:
        placement = provision_workers(settings)
        if self.settings.gpus is None:
            # Later stages keep this device type, without asking the autoscaler again.
            self.settings = self.settings.model_copy(update={"gpus": placement.gpus})
        return placement
