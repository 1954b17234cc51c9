"""CPU actors that pass batches to GPU actors through Ray's object store."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, override

from more_itertools import peekable

from pipeline.executors.actor_pool import ActorPool, ActorState, PoolActor
from pipeline.executors.base import DEVICE_THREAD_COUNT, DeviceFunction, SubmitToDevice, WorkerTask
from pipeline.executors.cluster_status import is_autoscaling, list_node_resources
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import (
    DECODE_RESOURCE,
    Placement,
    compute_decoder_count,
    compute_max_decoders,
)
from pipeline.executors.worker_process import format_remote_error, get_error_cause
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError

log = logging.getLogger("tnf")

# A job that ends sooner would not wait for a new node. Until then, the recorded load also includes
# the devices' initialization, and understates the need for CPUs.
_WARM_UP_SECONDS = 30
# The weight of the load that was recorded before the previous resize.
_LOAD_DECAY = 0.5

_device_actor = ContextVar[Any]("device_actor")


class _DeviceFailure(NamedTuple):
    """The result of a task whose device actor died or raised."""

    reason: str


def _submit_to_device_actor(*arguments: Any) -> Callable[[], Any]:
    call = _device_actor.get().call_worker.remote("__call__", arguments)

    def wait_for_result() -> Any:
        result, log_lines = ray.get(call)
        for level, line in log_lines:
            log.log(level, "%s", line)
        return result

    return wait_for_result


class DecodeActor(PoolActor):
    """The process of a CPU worker."""

    def run_task(self, method: str, arguments: tuple[Any, ...], device_actor: Any) -> Any:
        try:
            with _device_actor.set(device_actor):
                return self.call_worker(method, arguments)
        except ray.exceptions.RayError as error:
            if isinstance(cause := get_error_cause(error), TnfError):
                raise cause from None
            return _DeviceFailure(format_remote_error(error)), self.drain_log()


class DevicePool(ActorPool):
    """The device actors of a `StagedPool`. Other actors call them, so it has no tasks."""

    def __init__(
        self, make_worker: DeviceFunction[Any], placement: Placement, settings: RunSettings
    ) -> None:
        super().__init__(make_worker, placement._replace(cpus=1), settings)
        # Without a CPU of its own, it can start on a node whose CPUs are all decoding.
        self._actor_options |= {"num_cpus": 0, "max_concurrency": DEVICE_THREAD_COUNT}

    def __str__(self) -> str:
        return f"{self._placement.worker_count} x {self._placement.gpus:g} GPU"

    def count_scheduled_actors(self) -> int:
        """Return the number of actors that have a device, including those that are starting."""
        return sum(not state.creation_call for state in self._actors)

    def replace_actor(self, state: ActorState, reason: str) -> None:
        """Replace the actor of `state`, unless it has been replaced already."""
        if state in self._actors:
            self._replace_actor(state, reason, None)


class StagedPool(ActorPool):
    """Runs tasks on actors of one CPU each, which call the device workers of `placement`.

    The driver assigns each task a device actor, and repeats the task if either actor fails. The
    number of CPU actors follows `record_load`, and is at most `run.cpus` for each device actor.
    """

    _actor_class = DecodeActor

    def __init__(
        self,
        make_worker: Callable[[SubmitToDevice], Any],
        make_device_worker: DeviceFunction[Callable[..., Any]],
        placement: Placement,
        settings: RunSettings,
    ) -> None:
        max_count = compute_max_decoders(list_node_resources())
        decoders = Placement(min(placement.worker_count * placement.cpus, max_count), 1, 0)
        super().__init__(lambda _: make_worker(_submit_to_device_actor), decoders, settings)
        self._device_pool = DevicePool(make_device_worker, placement, settings)
        self._devices_by_call: dict[Any, ActorState] = {}
        self._worker_seconds = self._device_seconds = 0.0
        self._first_load_time = math.inf
        self._node_requests: list[Any] = []

    def __str__(self) -> str:
        return f"{self._device_pool}, with {self._placement} for decoding"

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._device_pool.__exit__()
        self._request_cpus(0)

    @override
    def wait_for_worker(self) -> None:
        while not (self._device_pool.list_ready_actors() and self.list_ready_actors()):
            self.poll_actors()

    @override
    def record_load(self, worker_seconds: float, device_seconds: float) -> None:
        self._worker_seconds += worker_seconds
        self._device_seconds += device_seconds
        self._first_load_time = min(self._first_load_time, time.monotonic())

    @override
    def poll_actors(self, timeout: float = 1) -> None:
        has_device = bool(self._device_pool.list_ready_actors())
        self._device_pool.poll_actors(0 if has_device else timeout)
        super().poll_actors(timeout if has_device else 0)

    @override
    def _assign_tasks(self, new_tasks: peekable[WorkerTask]) -> None:
        surplus_count = len(self._actors) - self._placement.worker_count
        for state in self._actors[::-1][: max(surplus_count, 0)]:
            if not state.running:
                ray.kill(state.actor)
                self._actors.remove(state)
                self._priority_queue.extend(state.queue)
        if self._device_pool.list_ready_actors():
            super()._assign_tasks(new_tasks)

    @override
    def _take_task(self, state: ActorState, new_tasks: peekable[WorkerTask]) -> WorkerTask | None:
        is_surplus = self._actors.index(state) >= self._placement.worker_count
        return None if is_surplus else super()._take_task(state, new_tasks)

    @override
    def _compute_timeout(self, task: WorkerTask) -> float:
        # A task also waits for the batches of the other CPU actors that share its device.
        actors_per_device = len(self._actors) / self._device_pool.count_scheduled_actors()
        device_load = self._device_seconds / self._worker_seconds if self._worker_seconds else 1
        return super()._compute_timeout(task) * max(actors_per_device * min(device_load, 1), 1)

    @override
    def _submit_task(self, state: ActorState, task: WorkerTask) -> Any:
        self._devices_by_call = {
            call: self._devices_by_call[call] for other in self._actors for call in other.running
        }
        task_counts = Counter(self._devices_by_call.values())
        device = min(self._device_pool.list_ready_actors(), key=task_counts.__getitem__)
        call = state.actor.run_task.remote(task.method, task.arguments, device.actor)
        self._devices_by_call[call] = device
        return call

    @override
    def _finish_task(self, state: ActorState, call: Any, result: Any) -> None:
        if isinstance(result, _DeviceFailure):
            self._device_pool.replace_actor(self._devices_by_call[call], result.reason)
            self._retry_task(state.running.pop(call)[0], result.reason, None)
        else:
            super()._finish_task(state, call, result)

    @override
    def _handle_timeout(self, state: ActorState) -> None:
        # Either actor may have stalled.
        for call in state.running:
            reason = "a task that used it ran past run.timeout"
            self._device_pool.replace_actor(self._devices_by_call[call], reason)
        super()._handle_timeout(state)

    @override
    def _compute_worker_count(self) -> int:
        count, nodes = self._placement.worker_count, list_node_resources()
        device_count = self._device_pool.count_scheduled_actors()
        if not (self._device_seconds and device_count):
            return count
        needed_count = device_count * self._worker_seconds / self._device_seconds
        self._worker_seconds *= _LOAD_DECAY
        self._device_seconds *= _LOAD_DECAY
        is_warmed_up = time.monotonic() - self._first_load_time > _WARM_UP_SECONDS
        # A task uses one device, so even the slowest devices need a CPU actor each.
        min_count = device_count if is_warmed_up else max(device_count, count)
        max_count = device_count * (self._settings.cpus or math.inf)
        count = int(min(max(compute_decoder_count(count, needed_count), min_count), max_count))
        if is_warmed_up and is_autoscaling():
            other_cpus = sum(node.get("CPU", 0) for node in nodes if DECODE_RESOURCE not in node)
            self._request_cpus(max(count - int(other_cpus), 0))
        count = min(count, compute_max_decoders(nodes))
        if count != self._placement.worker_count:
            log.info("decoding on %d CPUs", count)
        return count

    def _request_cpus(self, count: int) -> None:
        """Hold `count` units of `DECODE_RESOURCE`, so that an autoscaler adds such nodes."""
        make_request = partial(ray.util.placement_group, [{DECODE_RESOURCE: 1}])
        self._node_requests += [make_request() for _ in range(count - len(self._node_requests))]
        while len(self._node_requests) > count:
            ray.util.remove_placement_group(self._node_requests.pop())
