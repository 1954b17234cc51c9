"""Runs a training function on a group of Ray actors, which shrinks and regrows with the cluster."""

import logging
import time
from collections.abc import Callable
from typing import Any

from pipeline.executors.base import DeviceFunction
from pipeline.executors.cluster_status import (
    count_starting_nodes,
    is_autoscaling,
    list_node_resources,
)
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Placement
from pipeline.executors.rank_actor import RankActor
from pipeline.executors.reservation import Reservation, ResourceWait
from pipeline.executors.worker_process import format_remote_error, get_error_cause
from pipeline.progress import publish_progress
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError, TrainingPaused

log = logging.getLogger("tnf")

_MAX_ATTEMPTS = 4
# How long a restart waits for the remaining live nodes, once it has one worker.
_SETTLE_SECONDS = 10
# Each restart takes time, so regrowth waits for a new node's other bundles, and longer while the
# autoscaler is starting further nodes.
_REGROW_DELAY_SECONDS, _LAUNCH_DELAY_SECONDS = 2, 60


def train_on_actors[T](
    train: DeviceFunction[T],
    placement: Placement,
    settings: RunSettings,
    get_progress_marker: Callable[[], object],
) -> list[T]:
    """Implement `Executor.run_training` with as many workers of `placement` as are available."""
    failure_count, marker = 0, get_progress_marker()
    with Reservation(placement) as reservation:
        _wait_for_all_workers(reservation, settings.resource_timeout)
        while True:
            try:
                return _TrainingAttempt(reservation, settings).run_ranks(train)
            except ray.exceptions.RayError as error:
                cause, reason = get_error_cause(error), format_remote_error(error)
                if isinstance(cause, TnfError):
                    raise cause from None
                if isinstance(cause, TrainingPaused):
                    log.info("more workers are available; restarting from a new checkpoint")
                    continue
                previous_marker, marker = marker, get_progress_marker()
                failure_count = failure_count + 1 if marker == previous_marker else 1
                if failure_count >= _MAX_ATTEMPTS:
                    raise TnfError(f"training failed {failure_count} times: {reason}") from error
                log.warning("a worker failed (%s); restarting the workers", reason)
            reservation.split_bundles()


def _wait_for_all_workers(reservation: Reservation, timeout: float) -> None:
    """Wait for the whole reservation. If that fails, split it so that training can start."""
    placement, can_grow = reservation.placement, is_autoscaling()

    def has_lost_nodes() -> bool:
        capacity = placement.compute_max_workers(list_node_resources())
        return not can_grow and capacity < placement.worker_count

    wait = ResourceWait(placement, timeout)
    wait.wait_until(lambda: reservation.is_complete() or has_lost_nodes())
    if reservation.is_complete():
        return
    reservation.split_bundles()
    if wait.is_expired and not _wait_briefly(reservation.list_ready_bundles):
        raise wait.make_timeout_error()
    log.warning("the cluster has not given all of %s; starting with fewer workers", placement)


def _wait_briefly(condition: Callable[[], object]) -> bool:
    """Poll `condition` for up to `_SETTLE_SECONDS`, and return whether it became true."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_met


class _TrainingAttempt:
    """One process group, on the bundles that are ready. The others remain as demand."""

    def __init__(self, reservation: Reservation, settings: RunSettings) -> None:
        self._reservation, self._settings = reservation, settings
        self._bundles = self._wait_for_bundles()
        self._placement = reservation.placement._replace(worker_count=len(self._bundles))
        self._actors: list[Any] = []
        self._grown_at: float | None = None

    def run_ranks[T](self, train: DeviceFunction[T]) -> list[T]:
        log.info("training on %s", self._placement)
        try:
            self._actors += map(self._create_actor, self._bundles)
            *locations, rendezvous = self._get_replies(
                [actor.get_location.remote() for actor in self._actors]
                + [self._actors[0].open_rendezvous.remote()]
            )
            arguments = locations, self._placement, rendezvous, self._settings.timeout
            calls = pending = [
                actor.run_rank.remote(train, rank, *arguments)
                for rank, actor in enumerate(self._actors)
            ]
            while pending:
                finished, pending = ray.wait(pending, timeout=1)
                self._forward_logs()
                ray.get(finished)
                self._pause_if_cluster_grew()
            return list(ray.get(calls))
        finally:
            for actor in self._actors:
                ray.kill(actor)

    def _wait_for_bundles(self) -> list[tuple[Any, int]]:
        reservation, placement = self._reservation, self._reservation.placement

        def has_all_live_nodes() -> bool:
            capacity = min(
                placement.compute_max_workers(list_node_resources()), placement.worker_count
            )
            return len(reservation.list_ready_bundles()) >= capacity

        wait = ResourceWait(placement, self._settings.resource_timeout)
        while wait.wait_until(reservation.list_ready_bundles):
            _wait_briefly(has_all_live_nodes)
            if bundles := reservation.list_ready_bundles():
                return bundles
        raise wait.make_timeout_error()

    def _create_actor(self, bundle: tuple[Any, int]) -> Any:
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(*bundle)
        options = {
            "num_cpus": self._placement.cpus,
            "num_gpus": self._placement.gpus,
            # The second thread serves logs and pause requests during training.
            "max_concurrency": 2,
            "scheduling_strategy": strategy,
        }
        return ray.remote(RankActor).options(**options).remote()

    def _get_replies(self, calls: list[Any]) -> list[Any]:
        """Like `ray.get`, but raises if an actor's node is lost before the actor has started."""
        deadline = time.monotonic() + self._settings.timeout
        while ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
            if not set(self._bundles) <= set(self._reservation.list_ready_bundles()):
                raise ray.exceptions.NodeDiedError("a worker's node was lost")
            if time.monotonic() > deadline:
                raise ray.exceptions.GetTimeoutError("a worker did not respond within run.timeout")
        return list(ray.get(calls))

    def _forward_logs(self) -> None:
        buffers = self._get_replies([actor.drain_log.remote() for actor in self._actors])
        for level, line in dict.fromkeys(line for lines in buffers for line in lines):
            log.log(level, "%s", line)
        for update in self._get_replies([self._actors[0].drain_progress.remote()])[0]:
            publish_progress(update)

    def _pause_if_cluster_grew(self) -> None:
        requested_count = self._reservation.placement.worker_count
        if len(self._bundles) == requested_count:
            return
        ready_count, now = len(self._reservation.list_ready_bundles()), time.monotonic()
        if ready_count > len(self._bundles):
            self._grown_at = self._grown_at or now
            delay = _LAUNCH_DELAY_SECONDS if count_starting_nodes() else _REGROW_DELAY_SECONDS
            if ready_count == requested_count or now > self._grown_at + delay:
                self._actors[0].request_pause.remote()
