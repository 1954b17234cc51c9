"""Lets the threads of a training rank run CPU work in other processes, outside its GIL."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from operator import call
from typing import Any

from pipeline.executors.actor_pool import PoolActor
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Placement
from pipeline.executors.worker_process import format_remote_error

log = logging.getLogger("tnf")

type RunOnCpu = Callable[[Callable[[], Any]], Any]

cpu_runner = ContextVar[RunOnCpu]("cpu_runner", default=call)
"""Calls a picklable function: in a CPU actor if this is a rank with a GPU, or else directly."""


class CpuActors:
    """Actors on this node, which end with this process. One starts whenever all are busy."""

    def __init__(self) -> None:
        self._idle_actors: deque[Any] = deque()

    def run_function[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, computed by an actor, or by this thread if that fails."""
        actor = None
        with suppress(IndexError):
            actor = self._idle_actors.pop()
        try:
            actor = actor or self._start_actor()
            result, _ = ray.get(actor.call_worker.remote("__call__", (function,)))
        except ray.exceptions.RayError as error:
            log.warning("repeating the work of a CPU actor: %s", format_remote_error(error))
            return function()
        self._idle_actors.append(actor)
        # A signal that is kept must not pin memory of the object store.
        return deepcopy(result)

    def _start_actor(self) -> Any:
        node_id = ray.get_runtime_context().get_node_id()
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, False)
        # The rank has reserved the CPUs.
        actor = ray.remote(PoolActor).options(num_cpus=0, scheduling_strategy=strategy).remote()
        ray.get(actor.start_worker.remote(Placement(1, 1, 0), lambda _: call))
        return actor
