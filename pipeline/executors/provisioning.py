"""Decides the placement on the connected cluster, and makes an autoscaler launch its nodes."""

import logging

from pipeline.executors.cluster_status import (
    FeasibilityCheck,
    is_autoscaling,
    is_cluster_idle,
    list_node_resources,
)
from pipeline.executors.placement import Placement, compute_placement, list_gpu_nodes
from pipeline.executors.reservation import Reservation, ResourceWait
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError

log = logging.getLogger("tnf")


def provision_workers(settings: RunSettings) -> Placement:
    """Return the placement for `settings`, once a node that can hold one worker is running.

    Raises `TnfError` if the cluster can never hold the placement, or if no suitable node starts
    within `run.resource_timeout`.
    """
    has_gpus, can_grow = bool(list_gpu_nodes(list_node_resources())), is_autoscaling()
    gpus = settings.gpus
    if gpus is None:
        gpus = float(has_gpus or (can_grow and _can_launch_gpu_node(settings)))
    elif gpus and not has_gpus and not can_grow:
        raise TnfError(f"run.gpus is {gpus:g}, and this cluster has no GPU; set run.gpus=0")
    if can_grow:
        # The CPUs for each GPU are unknown until a node runs, so request the smallest workers.
        _launch_nodes(Placement(settings.workers or 1, settings.cpus or 1, gpus), settings)

    nodes = list_node_resources()
    placement = compute_placement(settings, gpus, nodes, can_grow)
    if not can_grow and (capacity := placement.compute_max_workers(nodes)) < placement.worker_count:
        raise TnfError(
            f"{placement} was requested, and this cluster can give at most {capacity} such "
            "workers; lower --workers, run.cpus or run.gpus"
        )
    return placement


def _can_launch_gpu_node(settings: RunSettings) -> bool:
    log.info("asking the autoscaler for a GPU node; run.gpus=0 skips this")
    probe = Placement(1, 1, 1)
    with Reservation(probe) as reservation:
        wait = ResourceWait(probe, settings.resource_timeout)
        is_feasible = _wait_for_decision(reservation, wait)
    if not is_feasible:
        log.info("the autoscaler cannot launch a GPU node, so workers use CPUs")
    return is_feasible


def _launch_nodes(placement: Placement, settings: RunSettings) -> None:
    """Submit the demand for `placement`, and wait for the first node that holds a worker."""
    if placement.compute_max_workers(list_node_resources()) >= placement.worker_count:
        return
    wait = ResourceWait(placement, settings.resource_timeout)
    with Reservation(placement) as reservation:
        # Resources that another job holds count as unavailable, so only an idle cluster is sure.
        if not _wait_for_decision(reservation, wait) and is_cluster_idle():
            raise TnfError(
                f"{placement} was requested, which the autoscaler's node types and limits cannot "
                "provide; lower --workers, run.cpus or run.gpus, or raise the cluster's maximum"
            )
        if not wait.wait_until(lambda: placement.compute_max_workers(list_node_resources())):
            raise wait.make_timeout_error()


def _wait_for_decision(reservation: Reservation, wait: ResourceWait) -> bool:
    """Return whether the autoscaler can satisfy `reservation`."""
    placement, check = reservation.placement, FeasibilityCheck(*reservation.groups)
    is_feasible: bool | None = None

    def is_decided() -> bool:
        nonlocal is_feasible
        has_nodes = placement.compute_max_workers(list_node_resources()) >= placement.worker_count
        is_feasible = has_nodes or check.poll_feasibility()
        return is_feasible is not None

    if not wait.wait_until(is_decided):
        raise wait.make_timeout_error()
    return bool(is_feasible)
