"""Collective operations over the training ranks.

All ranks must call each collective, in the same order. Without an initialized process group, this
process is rank 0 and the world size is 1.
"""

import logging
import platform
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tnf_core.ops.devices import disable_bfloat16, select_compute_dtype

log = logging.getLogger("tnf")

# Ranks exchange objects after phases whose duration depends on their partition of the data, such
# as the statistics pass. The executor detects a failed rank, so this timeout need not.
_OBJECT_TIMEOUT = timedelta(days=1)

pause_requested = threading.Event()
"""Set on any rank to make all ranks save a checkpoint and raise `TrainingPaused`."""
_object_group: Any = None


def init_process_group(
    store: dist.Store, rank: int, world_size: int, device: torch.device, step_timeout: timedelta
) -> None:
    """Join the process group, and select one compute dtype for all ranks.

    Python objects are always sent over Gloo, which keeps checkpoints out of GPU memory.

    Args:
        store: The rendezvous store that all ranks share.
        rank: This process's index, from 0 to `world_size - 1`.
        world_size: The number of ranks.
        device: This rank's device. Tensors are sent over NCCL for CUDA, and otherwise over Gloo.
        step_timeout: The timeout for connecting, and for collectives on tensors.
    """
    global _object_group
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=step_timeout
    )
    _object_group = dist.new_group(backend="gloo", timeout=step_timeout)
    _object_group.set_timeout(_OBJECT_TIMEOUT)  # only now, so that connecting can time out
    # Each rank applies the optimizer itself, so different dtypes would make the weights diverge.
    if len(set(all_gather_object(select_compute_dtype(device)))) > 1:
        log.warning("only some workers support bfloat16, so all of them train in float32")
        disable_bfloat16()


def get_rank() -> int:
    """Return this process's rank, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, _object_group)
    return values


def compute_global_mean(batches: Iterable[Tensor]) -> float:
    """Return the mean of all values in all ranks' 1D `batches`."""
    values_by_rank = all_gather_object([value for batch in batches for value in batch.tolist()])
    return fmean(value for rank_values in values_by_rank for value in rank_values)


def gather_object[T](value: T) -> list[T]:
    """Return every rank's `value` in rank order on rank 0, and an empty list on other ranks."""
    values = [] if get_rank() else [value] * get_world_size()
    if get_world_size() > 1:
        dist.gather_object(value, values or None, dst=0, group=_object_group)
    return values


def broadcast_object[T](compute_value: Callable[[], T]) -> T:
    """Call `compute_value` on rank 0 only, and return its result on all ranks."""
    values: list[Any] = [None if get_rank() else compute_value()]
    if get_world_size() > 1:
        dist.broadcast_object_list(values, 0, _object_group)
    return values[0]


def is_multi_node() -> bool:
    """Return whether the ranks run on several hosts."""
    return len(set(all_gather_object(platform.node()))) > 1


def wait_for_all_ranks() -> None:
    """Block until all ranks have called this. The step timeout does not apply."""
    all_gather_object(None)


def broadcast_module(module: nn.Module) -> None:
    """Overwrite the `state_dict` tensors of `module` with those of rank 0."""
    if get_world_size() > 1:
        # Rank 0 may first compute the initial weights from data, for longer than a step's timeout.
        wait_for_all_ranks()
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)
