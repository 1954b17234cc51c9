"""A pool of Ray actors that replaces dead and timed-out actors."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from more_itertools import peekable

from pipeline.executors.base import DeviceFunction, WorkerPool, WorkerTask
from pipeline.executors.cluster_status import list_node_resources
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Placement
from pipeline.executors.reservation import ResourceWait
from pipeline.executors.worker_process import (
    WorkerActor,
    format_remote_error,
    get_error_cause,
    setup_actor_process,
)
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError

log = logging.getLogger("tnf")

# One task does I/O while the other computes.
_TASKS_PER_ACTOR = 2
_MAX_ATTEMPTS = 6
_RESIZE_INTERVAL_SECONDS = 5
_MIN_START_TIMEOUT_SECONDS = 600


class PoolActor(WorkerActor):
    """The process of one worker."""

    def start_worker(self, placement: Placement, make_worker: DeviceFunction[Any]) -> None:
        self._worker = make_worker(setup_actor_process(placement))

    def call_worker(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._worker, method)(*arguments), self.drain_log()


@dataclass(eq=False)
class ActorState:
    """The driver's record of an actor and its tasks."""

    actor: Any
    creation_call: Any
    """Pending until Ray has scheduled the actor, and then None."""
    start_call: Any
    """The call that must return before the actor gets a task: its start, or a health check."""
    start_deadline: float = math.inf
    queue: deque[WorkerTask] = field(default_factory=deque)
    running: dict[Any, tuple[WorkerTask, float]] = field(default_factory=dict)
    """The task and the deadline of each call in flight."""


class ActorPool(WorkerPool):
    """Actors that Ray cannot schedule yet stay pending, which makes an autoscaler add nodes."""

    _actor_class: type[PoolActor] = PoolActor

    def __init__(
        self, make_worker: DeviceFunction[Any], placement: Placement, settings: RunSettings
    ) -> None:
        self._make_worker, self._placement, self._settings = make_worker, placement, settings
        self._actors: list[ActorState] = []
        self._priority_queue: deque[WorkerTask] = deque()
        self._failed_start_count = 0
        self._resized_at = time.monotonic()
        self._resource_wait: ResourceWait | None = None
        self._actor_options: dict[str, float] = {
            "num_cpus": placement.cpus,
            "num_gpus": placement.gpus,
            "max_concurrency": _TASKS_PER_ACTOR,
        }

    def __str__(self) -> str:
        return str(self._placement)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for state in self._actors:
            ray.kill(state.actor)

    def wait_for_worker(self) -> None:
        while not self.list_ready_actors():
            self.poll_actors()

    def list_ready_actors(self) -> list[ActorState]:
        """Return the actors that can take a task."""
        return [state for state in self._actors if not state.start_call]

    def run_tasks(self, tasks: Iterable[WorkerTask]) -> None:
        new_tasks = peekable(tasks)
        try:
            while (
                new_tasks
                or self._priority_queue
                or any(state.queue or state.running for state in self._actors)
            ):
                self._assign_tasks(new_tasks)
                self.poll_actors()
        finally:
            self._priority_queue.clear()
            for state in self._actors:
                state.queue.clear()
                state.running.clear()

    def poll_actors(self, timeout: float = 1) -> None:
        """Start missing actors, and wait up to `timeout` seconds to collect one result."""
        if time.monotonic() - self._resized_at > _RESIZE_INTERVAL_SECONDS:
            self._placement = self._placement._replace(worker_count=self._compute_worker_count())
            self._resized_at = time.monotonic()
        self._add_actors()
        owners = {
            call: state
            for state in self._actors
            for call in (*state.running, state.creation_call or state.start_call)
            if call
        }
        for call in ray.wait(list(owners), timeout=timeout)[0]:
            self._collect_result(owners[call], call)
        self._replace_timed_out_actors()
        self._check_resource_timeout()

    def _check_resource_timeout(self) -> None:
        """Raise if the cluster has scheduled no actor for `run.resource_timeout` seconds."""
        if not all(state.creation_call for state in self._actors):
            self._resource_wait = None
            return
        if self._resource_wait is None:
            self._resource_wait = ResourceWait(self._placement, self._settings.resource_timeout)
        if self._resource_wait.is_expired:
            raise self._resource_wait.make_timeout_error()
        self._resource_wait.report_progress()

    def _compute_worker_count(self) -> int:
        count = self._placement.worker_count
        if self._settings.workers:
            return count
        # Never shrinks, so that the demand for preempted nodes remains.
        return max(self._placement.compute_max_workers(list_node_resources()), count)

    def _add_actors(self) -> None:
        placement = self._placement
        for _ in range(placement.worker_count - len(self._actors)):
            actor = ray.remote(self._actor_class).options(**self._actor_options).remote()
            creation_call = actor.__ray_ready__.remote()
            start_call = actor.start_worker.remote(placement, self._make_worker)
            self._actors.append(ActorState(actor, creation_call, start_call))

    def _assign_tasks(self, new_tasks: peekable[WorkerTask]) -> None:
        # In rounds, so that no actor gets a second task while another has none.
        for running_count in range(_TASKS_PER_ACTOR):
            for state in self._actors:
                if (
                    not state.start_call
                    and len(state.running) == running_count
                    and (task := self._take_task(state, new_tasks))
                ):
                    deadline = time.monotonic() + self._compute_timeout(task)
                    state.running[self._submit_task(state, task)] = task, deadline

    def _compute_timeout(self, task: WorkerTask) -> float:
        return self._settings.timeout * 2.0**task.timeout_count

    def _submit_task(self, state: ActorState, task: WorkerTask) -> Any:
        return state.actor.call_worker.remote(task.method, task.arguments)

    def _take_task(self, state: ActorState, new_tasks: peekable[WorkerTask]) -> WorkerTask | None:
        if queue := self._priority_queue or state.queue:
            return queue.popleft()
        if new_tasks:
            return next(new_tasks)
        longest_queue = max((other.queue for other in self._actors), key=len)
        # From the front, so that a shard's work units finish in the order of their commits.
        return longest_queue.popleft() if longest_queue else None

    def _collect_result(self, state: ActorState, call: Any) -> None:
        try:
            reply = ray.get(call)
        except ray.exceptions.RayError as error:
            if isinstance(cause := get_error_cause(error), TnfError):
                raise cause from None
            self._replace_actor(state, format_remote_error(error), error)
            return
        if call is state.creation_call:
            start_timeout = max(self._settings.timeout, _MIN_START_TIMEOUT_SECONDS)
            state.creation_call, state.start_deadline = None, time.monotonic() + start_timeout
        elif call is state.start_call:
            state.start_call, state.start_deadline, self._failed_start_count = None, math.inf, 0
        else:
            result, log_lines = reply
            for level, line in log_lines:
                log.log(level, "%s", line)
            self._finish_task(state, call, result)

    def _finish_task(self, state: ActorState, call: Any, result: Any) -> None:
        task, _ = state.running.pop(call)
        for next_task in task.on_result(result) or ():
            (self._priority_queue if next_task.is_urgent else state.queue).append(next_task)

    def _replace_timed_out_actors(self) -> None:
        for state in list(self._actors):
            deadlines = [
                state.start_deadline,
                *(deadline for _, deadline in state.running.values()),
            ]
            if time.monotonic() > min(deadlines):
                self._handle_timeout(state)

    def _handle_timeout(self, state: ActorState) -> None:
        for task, _ in state.running.values():
            task.timeout_count += 1
        self._replace_actor(state, "it ran past run.timeout", None)

    def _retry_task(self, task: WorkerTask, reason: str, error: Exception | None) -> None:
        task.failure_count += 1
        if task.failure_count >= _MAX_ATTEMPTS:
            raise TnfError(f"{task.name} failed {_MAX_ATTEMPTS} times: {reason}") from error
        self._priority_queue.append(task)

    def _replace_actor(self, state: ActorState, reason: str, error: Exception | None) -> None:
        log.warning("replacing a worker: %s", reason)
        ray.kill(state.actor)
        self._actors.remove(state)
        self._failed_start_count += bool(state.start_call)
        if self._failed_start_count >= _MAX_ATTEMPTS * self._placement.worker_count:
            raise TnfError(
                f"{self._failed_start_count} workers in a row failed to start: {reason}"
            ) from error
        for task, _ in state.running.values():
            self._retry_task(task, reason, error)
        self._priority_queue.extend(state.queue)
        # Other actors may have died with the same node, and each would use up a retry.
        for other in self._actors:
            other.start_call = other.start_call or other.actor.__ray_ready__.remote()
