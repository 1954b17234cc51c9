"""The Ray actor that is one rank of a torch.distributed process group."""

import ipaddress
import os
import socket
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import psutil

from pipeline.executors.base import DeviceFunction
from pipeline.executors.cpu_actors import CpuActors, cpu_runner
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Placement
from pipeline.executors.worker_process import WorkerActor, setup_actor_process
from pipeline.progress import ProgressUpdate, listen_to_progress

# A step may include downloading shards or compiling kernels. Ray reports dead ranks much sooner.
_MIN_STEP_TIMEOUT_SECONDS = 1800


class RankLocation(NamedTuple):
    node_id: str
    gpu_id: str | None
    """The rank's GPU as CUDA_VISIBLE_DEVICES names it."""


def list_node_gpus(locations: Sequence[RankLocation], rank: int) -> list[str]:
    """Return the GPUs of all ranks on the node of `rank`."""
    node_id = locations[rank].node_id
    return sorted(gpu_id for other_id, gpu_id in locations if gpu_id and other_id == node_id)


def find_interface(address: str) -> str | None:
    """Return the name of the network interface that has the IP `address`, if there is one."""
    target = ipaddress.ip_address(address)
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                actual = ipaddress.ip_address(entry.address)
                if actual == target or (actual.is_loopback and target.is_loopback):
                    return name
    return None


class RankActor(WorkerActor):
    def __init__(self) -> None:
        super().__init__()
        self._updates: deque[ProgressUpdate] = deque(maxlen=200)

    def get_location(self) -> RankLocation:
        gpu_id = next(map(str, ray.get_gpu_ids()), None)
        return RankLocation(ray.get_runtime_context().get_node_id(), gpu_id)

    def open_rendezvous(self) -> tuple[str, int]:
        """Listen on the node's address only. By default, torch listens on every interface."""
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        return self._listener.getsockname()[:2]

    def run_rank[T](
        self,
        train: DeviceFunction[T],
        rank: int,
        locations: Sequence[RankLocation],
        placement: Placement,
        rendezvous: tuple[str, int],
        timeout: float,
    ) -> T:
        gpu_index = 0
        if gpu_id := locations[rank].gpu_id:
            # NCCL connects a node's GPUs directly only if they are visible to each other's ranks.
            node_gpus = list_node_gpus(locations, rank)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)
            gpu_index = node_gpus.index(gpu_id)
            # Raises NCCL's errors in Python. By default a watchdog aborts the process, and the
            # cause appears only in a log file on that node.
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        # By default Gloo advertises the host name's address, which is often a loopback address.
        if interface := find_interface(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        device = setup_actor_process(placement, gpu_index)

        from torch.distributed import TCPStore

        from tnf_core.training import distributed

        step_timeout = timedelta(seconds=max(timeout, _MIN_STEP_TIMEOUT_SECONDS))
        listener = None if rank else self._listener.detach()
        store = TCPStore(
            *rendezvous, len(locations), not rank, step_timeout, master_listen_fd=listener
        )
        distributed.init_process_group(store, rank, len(locations), device, step_timeout)
        if placement.gpus and placement.cpus > 1:
            cpu_runner.set(CpuActors().run_function)
        with listen_to_progress(self._updates.append):
            return train(device)

    def drain_progress(self) -> list[ProgressUpdate]:
        return [self._updates.popleft() for _ in range(len(self._updates))]

    def request_pause(self) -> None:
        from tnf_core.training import distributed

        distributed.pause_requested.set()
