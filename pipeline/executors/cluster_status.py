"""Reads the cluster's nodes and the autoscaler's state from Ray's control service (GCS)."""

import json
import time
from importlib import import_module
from typing import Any

from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Resources

_REQUEST_TIMEOUT_SECONDS = 60
# Several update intervals of autoscaler version 1, which never reports a demand as infeasible.
_V1_DECISION_SECONDS = 20


def list_node_resources() -> list[Resources]:
    """Return the total resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def is_cluster_idle() -> bool:
    """Return whether no CPU or GPU is reserved by any job."""
    total, available = ray.cluster_resources(), ray.available_resources()
    return all(available.get(name, 0) >= total.get(name, 0) for name in ("CPU", "GPU"))


def is_autoscaling() -> bool:
    """Return whether an autoscaler may add nodes."""
    if report := _fetch_v1_report():
        # A static cluster runs version 1 in read-only mode, which gives each node its own type.
        return any(name != f"node_{node}" for node, name in report["node_type_mapping"].items())
    # Version 2 requires a cloud instance id on the head.
    return any(node.instance_id for node in _fetch_status().cluster_resource_state.node_states)


def count_starting_nodes() -> int:
    """Return the number of nodes that the autoscaler has requested and that have not joined yet."""
    if report := _fetch_v1_report():
        return sum(report["pending_launches"].values()) + len(report["pending_nodes"])
    return _count_launches(_fetch_status().autoscaling_state)


def describe_launches() -> str:
    """Return what the autoscaler is launching and its last launch error, for a log line."""
    state = _fetch_status().autoscaling_state
    description = f"; nodes starting: {count}" if (count := _count_launches(state)) else ""
    if failures := state.failed_instance_requests:
        description += (
            f"; launching {failures[-1].ray_node_type_name} failed: {failures[-1].reason}"
        )
    return description


class FeasibilityCheck:
    """Follows the autoscaler's decision on one pending placement group.

    The autoscaler does not publish its node types, so submitting a demand is the only way to
    learn what it can provide.
    """

    def __init__(self, placement_group: Any) -> None:
        self._group_id = placement_group.id.hex()
        self._submitted_at = time.monotonic()
        self._submitted_version: int | None = None

    def poll_feasibility(self) -> bool | None:
        """Return whether the autoscaler can satisfy the demand, or None while that is unknown."""
        if _fetch_v1_report():
            if count_starting_nodes():
                return True
            return False if time.monotonic() - self._submitted_at > _V1_DECISION_SECONDS else None
        status = _fetch_status()
        resources, autoscaler = status.cluster_resource_state, status.autoscaling_state
        if self._submitted_version is None:
            if self._contains_group(resources.pending_gang_resource_requests):
                self._submitted_version = resources.cluster_resource_state_version
            return None
        if autoscaler.last_seen_cluster_resource_state_version < self._submitted_version:
            return None
        if not self._contains_group(autoscaler.infeasible_gang_resource_requests):
            return True
        # At its size limit, the cluster may be launching suitable nodes for another job.
        return None if _count_launches(autoscaler) else False

    def _contains_group(self, requests: Any) -> bool:
        return any(self._group_id in request.details for request in requests)


def _count_launches(autoscaler_state: Any) -> int:
    requested = sum(request.count for request in autoscaler_state.pending_instance_requests)
    return requested + len(autoscaler_state.pending_instances)


def _get_gcs_client() -> Any:
    return ray._private.worker.global_worker.gcs_client


def _fetch_v1_report() -> dict[str, Any] | None:
    status = _get_gcs_client().internal_kv_get(b"__autoscaling_status", None)
    return json.loads(status or "{}").get("autoscaler_report")


def _fetch_status() -> Any:
    # `ray.autoscaler.v2.sdk.get_cluster_status` drops the versions and the infeasible requests.
    messages = import_module("ray.core.generated.autoscaler_pb2")
    reply = _get_gcs_client().get_cluster_status(timeout_s=_REQUEST_TIMEOUT_SECONDS)
    return messages.GetClusterStatusReply.FromString(reply)
