"""Runs storage calls as Ray tasks, to use the network bandwidth of every node."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.executors.base import STORAGE_THREAD_COUNT
from pipeline.executors.lazy_ray import ray
from pipeline.executors.local_cluster import restore_user_environment
from pipeline.executors.worker_process import format_remote_error, get_error_cause
from tnf_core.errors import CorruptError, TnfError

log = logging.getLogger("tnf")


def run_on_cluster[T](calls: Sequence[Callable[[], T]], timeout: float) -> Iterator[T]:
    """Yield the result of each of `calls`, with a few of them running on each node at a time.

    A call whose task dies, or takes over `timeout` seconds, is repeated in the driver. So is one
    that raises `CorruptError`, since its node may not have mounted the store.
    """
    # No CPU is reserved, since a pool's actors may hold them all.
    task = ray.remote(_run_call).options(num_cpus=0, max_retries=0, scheduling_strategy="SPREAD")
    max_running_count = STORAGE_THREAD_COUNT * sum(node["Alive"] for node in ray.nodes())
    running: deque[tuple[Callable[[], T], Any]] = deque()
    for call in calls:
        running.append((call, task.remote(_serialize_call(call))))
        if len(running) >= max_running_count:
            yield _get_result(*running.popleft(), timeout)
    while running:
        yield _get_result(*running.popleft(), timeout)


def _serialize_call(call: Callable[[], Any]) -> bytes:
    return bytes(ray.cloudpickle.dumps(call))


def _run_call(serialized_call: bytes) -> Any:
    # Before the call is deserialized, since it may refer to a user's signal type.
    restore_user_environment()
    return ray.cloudpickle.loads(serialized_call)()


def _get_result[T](call: Callable[[], T], reference: Any, timeout: float) -> T:
    try:
        result: T = ray.get(reference, timeout=timeout)
    except ray.exceptions.RayError as error:
        cause = get_error_cause(error)
        if isinstance(cause, TnfError) and not isinstance(cause, CorruptError):
            raise cause from None
        log.warning("repeating a storage task in the driver: %s", format_remote_error(error))
        return call()
    return result
