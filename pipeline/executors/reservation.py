"""Reserves resources with placement groups, which are also the demand that autoscalers see."""

import time
from collections.abc import Callable
from typing import Any, Self

from pipeline.executors.cluster_status import describe_launches
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Placement
from pipeline.progress import Progress
from tnf_core.errors import TnfError

_MAX_POLL_SECONDS = 0.5


class Reservation:
    """One bundle for each worker of `placement`: all or none at first, independent after `split`.

    All or none keeps two jobs from each holding half of what both need. Ray releases the bundles
    if the driver dies.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.groups = [self._create_group(placement.worker_count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_groups()

    def split_bundles(self) -> None:
        """Release everything, and request each worker's bundle separately."""
        self._remove_groups()
        self.groups = [self._create_group(1) for _ in range(self.placement.worker_count)]

    def list_ready_bundles(self) -> list[tuple[Any, int]]:
        """Return the placement group and the index of each bundle that is on a live node."""
        return [
            (group, index)
            for group in self.groups
            if ray.util.placement_group_table(group)["state"] == "CREATED"
            for index in range(group.bundle_count)
        ]

    def is_complete(self) -> bool:
        return len(self.list_ready_bundles()) == self.placement.worker_count

    def _create_group(self, bundle_count: int) -> Any:
        bundle = {"CPU": self.placement.cpus, "GPU": self.placement.gpus}
        return ray.util.placement_group([bundle] * bundle_count)

    def _remove_groups(self) -> None:
        for group in self.groups:
            ray.util.remove_placement_group(group)


class ResourceWait:
    """One wait for `placement`, with progress lines, that expires after `timeout` seconds."""

    def __init__(self, placement: Placement, timeout: float) -> None:
        self._placement, self._timeout, self._progress = placement, timeout, Progress()

    @property
    def is_expired(self) -> bool:
        return self._progress.elapsed_seconds > self._timeout

    def report_progress(self) -> None:
        if self._progress.is_due:
            self._progress.log_if_due(
                f"waiting for the cluster to give {self._placement}: "
                f"{self._progress.elapsed_seconds:.0f} of {self._timeout:g} s "
                f"(run.resource_timeout){describe_launches()}"
            )

    def wait_until(self, condition: Callable[[], object]) -> bool:
        """Poll `condition`. Return False if the timeout expired before it became true."""
        while not condition():
            if self.is_expired:
                return False
            self.report_progress()
            time.sleep(min(0.01 + self._progress.elapsed_seconds / 10, _MAX_POLL_SECONDS))
        return True

    def make_timeout_error(self) -> TnfError:
        return TnfError(
            f"the cluster gave no worker of {self._placement} within run.resource_timeout="
            f"{self._timeout:g} s{describe_launches()}; check `ray status` and the cloud quota, or "
            "raise run.resource_timeout"
        )
