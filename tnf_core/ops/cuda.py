"""Keeps a GPU's queue full: graph replay, and copies that do not make the host wait."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger("tnf")


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the CPU `tensor` on `device`, without waiting for a GPU's earlier work."""
    if device.type != "cuda":
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def record_event() -> torch.cuda.Event:
    """Return an event after the current stream's work. A wait for it does not spin on a core."""
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event


class DelayedReader:
    """Reads a GPU's tensors one call late, by which time it has further work queued."""

    def __init__(self) -> None:
        self._previous: tuple[Tensor, torch.cuda.Event] | None = None

    def read_values(self, tensor: Tensor) -> list[float]:
        """Return the values of the previous call's `tensor`, or on the first call of this one."""
        current = tensor.to("cpu", non_blocking=True), record_event()
        (values, event), self._previous = self._previous or current, current
        event.synchronize()
        return values.tolist()


def capture_cuda_graph(module: nn.Module, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `function` so that its forward and backward passes replay CUDA graphs on a GPU.

    A training step of a small network launches about a thousand short kernels, so launch overhead
    dominates its time. The graphs are captured again whenever the input shapes change. If a capture
    fails, `function` is called directly.

    Args:
        module: Holds the parameters that `function` uses.
        function: Takes tensors and returns a tensor. Called directly for CPU inputs.
    """
    graphs: dict[tuple[torch.Size, ...], Any] = {}

    def run_function(*tensors: Tensor) -> Tensor:
        if not tensors[0].is_cuda:
            return function(*tensors)
        if (shapes := tuple(tensor.shape for tensor in tensors)) not in graphs:
            graphs.clear()
            graphs[shapes] = _try_capture(module, function, tensors) or function
        return graphs[shapes](*tensors)

    return run_function


def _try_capture(
    module: nn.Module, function: Callable[..., Tensor], tensors: tuple[Tensor, ...]
) -> Any:
    wrapper = nn.ModuleList([module])
    wrapper.forward = function
    generator: Any = torch.cuda.default_generators[tensors[0].device.index]
    generator_state = generator.clone_state()
    try:
        return torch.cuda.make_graphed_callables(
            wrapper,
            tuple(map(torch.clone, tensors)),
            allow_unused_input=True,
            # By default, a capture makes CUDA calls fail in all other threads of the process.
            capture_error_mode="thread_local",
        )
    except Exception as error:
        log.warning("training without CUDA graphs, whose capture failed: %s", error)
        # A failed capture leaves the generator in capture mode.
        generator.graphsafe_set_state(generator_state)
        return None
