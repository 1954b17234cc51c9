"""A fake CUDA device: CPU tensors report `cuda:0`, and CUDA's device rules are enforced.

It exercises the CUDA code paths and detects tensors on the wrong device. It runs no CUDA kernels.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "view_as",
    "expand_as",
    "_has_compatible_shallow_copy_type",
    "__set__",
}
SYNCHRONIZING_FUNCTIONS = {
    "item",
    "tolist",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def mark_on_gpu(tree):
    """Mark the storage of each tensor in `tree` as GPU memory, and return `tree`."""
    for tensor in list_tensors(tree):
        tensor.untyped_storage().is_on_gpu = True
    return tree


class FakeCudaMode(TorchFunctionMode):
    """Intercepts torch calls to track each tensor's device and assert that CUDA would accept them.

    `is_capturing` is true during CUDA graph capture. `gpu_call_count` counts calls on GPU tensors,
    and `synchronization_count` those that make the host wait for the GPU.
    """

    is_capturing = False
    gpu_call_count = synchronization_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = list_tensors((args, kwargs))
        has_gpu_input = any(map(is_on_gpu, tensors))
        self.gpu_call_count += has_gpu_input
        if (
            name == "__get__"
            and function.__self__ in (Tensor.device, Tensor.is_cuda)
            and has_gpu_input
        ):
            return CUDA if function.__self__ is Tensor.device else True
        if name in ("to", "cpu"):
            return self._move_tensor(args[0], *args[1:] or ["cpu"] * (name == "cpu"), **kwargs)
        if name in ("_parse_to", "device") or name in CROSS_DEVICE_FUNCTIONS:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if device := kwargs.get("device"):
            targets_gpu, kwargs["device"] = torch.device(device).type == "cuda", "cpu"
            assert not (targets_gpu and kwargs.get("generator")), (
                f"{name} on the GPU received a CPU generator"
            )
            assert not (self.is_capturing and "tensor" in name), "copy during CUDA graph capture"
            created = function(*args, **kwargs)
            created = (
                created.clone() if name == "as_tensor" and targets_gpu != has_gpu_input else created
            )
            return mark_on_gpu(created) if targets_gpu else created
        if has_gpu_input:
            self._validate_devices(name, args, tensors)
        result = function(*args, **kwargs)
        return mark_on_gpu(result) if has_gpu_input and name != "__setitem__" else result

    def _move_tensor(
        self, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs
    ):
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        reference_tensors = list_tensors(args) or [tensor]
        targets_gpu = (
            is_on_gpu(reference_tensors[0])
            if list_tensors(args) or not device
            else device.type == "cuda"
        )
        changes_device = targets_gpu != is_on_gpu(tensor)
        assert not (changes_device and self.is_capturing), "copy during CUDA graph capture"
        self.synchronization_count += changes_device and not kwargs.get("non_blocking")
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy or changes_device, memory_format=memory_format
        )
        return mark_on_gpu(moved) if targets_gpu else moved

    def _validate_devices(self, name, args, tensors):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a tensor on the GPU"
        self.synchronization_count += name in SYNCHRONIZING_FUNCTIONS
        assert not (self.is_capturing and name in SYNCHRONIZING_FUNCTIONS), (
            f"{name} synchronizes during CUDA graph capture"
        )
        if name in ("__getitem__", "__setitem__"):
            # Indices may be on the CPU, and assignment to a basic slice copies from any device.
            indices = tree_leaves(args[1], lambda item: isinstance(item, list))
            advanced_indices = [
                item for item in indices if isinstance(item, list) or getattr(item, "ndim", 0)
            ]
            tensors = [args[0], *filter(is_on_gpu, list_tensors(advanced_indices))]
            tensors += list_tensors(args[2:]) if advanced_indices else []
            if not any(map(is_on_gpu, tensors)):
                return
        rejects_cpu_scalars = name in ("cat", "stack")
        cpu_tensors = [
            tensor
            for tensor in tensors
            if not is_on_gpu(tensor) and (tensor.ndim or rejects_cpu_scalars)
        ]
        assert not cpu_tensors, f"{name} received both GPU and CPU tensors"
        assert not name.endswith("_") or name.endswith("__") or is_on_gpu(tensors[0]), name

    def make_graphed_callable(self, module, sample_inputs, **_):
        """Replace `torch.cuda.make_graphed_callables`: run `module` under the capture rules."""
        module(*sample_inputs)  # Warm-up call, which may fill caches.
        self.is_capturing = True
        try:
            module(*sample_inputs)
        finally:
            self.is_capturing = False
        return module


@contextmanager
def enable_fake_cuda():
    """Patch torch to report one CUDA device, and yield the active `FakeCudaMode`."""
    autocast, properties = torch.autocast, Mock(major=9, total_memory=1 << 30)
    with pytest.MonkeyPatch.context() as patch, FakeCudaMode() as mode:
        patch.setattr(
            torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)
        )
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        patch.setattr(torch.cuda, "make_graphed_callables", mode.make_graphed_callable)
        patch.setattr(torch.cuda, "default_generators", [Mock()])
        patch.setattr(torch.cuda, "stream", nullcontext)
        for name in ("Event", "Stream", "default_stream"):
            patch.setattr(torch.cuda, name, Mock())
        # A mode applies only to the threads that have entered it.
        make_threads = partial(ThreadPoolExecutor, initializer=mode.__enter__)
        patch.setattr("pipeline.executors.inline.ThreadPoolExecutor", make_threads)
        yield mode
