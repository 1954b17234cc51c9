"""Computes the number and the size of workers from the settings and the nodes' resources."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tnf_core.config import RunSettings

type Resources = dict[str, float]

DECODE_RESOURCE = "decode"
"""The custom resource of the CPU-only nodes that an autoscaler may add for decoding."""

_MIN_WORKER_BYTES = 1 << 30
# GPUs cost more than CPUs, so there are this many times the decoders that would just keep up.
_DECODER_HEADROOM = 1.25


class Placement(NamedTuple):
    """`worker_count` workers, each of which reserves `cpus` CPUs and `gpus` GPUs."""

    worker_count: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.worker_count} x {self.cpus} CPU{gpus}"

    def compute_max_workers(self, nodes: Sequence[Resources]) -> int:
        """Return how many workers of this size `nodes` can hold when idle."""
        return sum(
            int(
                min(
                    node.get("CPU", 0) / self.cpus,
                    node.get("GPU", 0) / self.gpus if self.gpus else math.inf,
                )
            )
            for node in nodes
        )


def list_gpu_nodes(nodes: Sequence[Resources]) -> list[Resources]:
    """Return the nodes that can run a GPU worker, which also needs a CPU."""
    return [node for node in nodes if node.get("GPU") and node.get("CPU")]


def compute_placement(
    settings: RunSettings, gpus: float, nodes: Sequence[Resources], is_autoscaling: bool
) -> Placement:
    """Size workers of `gpus` GPUs each for the live `nodes`, which may not hold all of them yet."""
    if settings.cpus:
        cpus = settings.cpus
    elif gpus:
        # A worker gets the same fraction of its node's CPUs as of its GPUs, to decode its input.
        ratios = (node["CPU"] / node["GPU"] for node in list_gpu_nodes(nodes))
        cpus = max(int(min(ratios, default=0) * gpus), 1)
    elif settings.workers:
        is_single_machine = len(nodes) == 1 and not is_autoscaling
        cpus = max(int(nodes[0].get("CPU", 0)) // settings.workers, 1) if is_single_machine else 1
    else:
        # Use several CPUs per worker if one worker per CPU would exceed a node's memory.
        min_cpu_counts = (
            node.get("CPU", 0) * _MIN_WORKER_BYTES / node.get("memory", math.inf) for node in nodes
        )
        cpus = max([1, *map(math.ceil, min_cpu_counts)])
    capacity = Placement(1, cpus, gpus).compute_max_workers(nodes)
    return Placement(settings.workers or max(capacity, 1), cpus, gpus)


def compute_max_decoders(nodes: Sequence[Resources]) -> int:
    """Return how many decoding actors the CPUs and the memory of `nodes` can hold, at least 1.

    No more are requested, since a pending actor could make an autoscaler add a GPU node.
    """
    counts = (
        min(node.get("CPU", 0), node.get("memory", math.inf) / _MIN_WORKER_BYTES) for node in nodes
    )
    return max(sum(map(int, counts)), 1)


def compute_decoder_count(current_count: int, needed_count: float) -> int:
    """Return the next number of decoding actors, if `needed_count` would just saturate the GPUs.

    It at most doubles, and shrinks only from well above the need, since starting an actor is slow.
    """
    target_count = max(math.ceil(_DECODER_HEADROOM * needed_count), 1)
    if target_count >= current_count:
        return min(target_count, 2 * current_count)
    return current_count if current_count <= _DECODER_HEADROOM * target_count else target_count


def merge_workers_per_gpu(settings: RunSettings) -> RunSettings:
    """Merge the workers that would share a GPU into one, since NCCL needs a GPU for each rank."""
    if not settings.gpus:
        return settings
    workers_per_gpu = min(int(1 / settings.gpus), settings.workers or 1 << 30)
    return settings.model_copy(
        update={
            "gpus": 1.0,
            "workers": settings.workers and math.ceil(settings.workers / workers_per_gpu),
            "cpus": settings.cpus and settings.cpus * workers_per_gpu,
        }
    )
