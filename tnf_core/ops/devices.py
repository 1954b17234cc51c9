"""Device and precision selection, and process tuning."""

import platform

import torch

from tnf_core.errors import TnfError
from tnf_core.io.memory import tune_malloc

_CPU_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_is_bfloat16_enabled = True


def select_device(gpus: float | None = None, gpu_index: int = 0) -> torch.device:
    """Return the device for a worker with `gpus` GPUs. If None, use a GPU if available.

    If `gpus` is positive, makes GPU `gpu_index` the current device, and raises `TnfError` with the
    CUDA error message if it is unusable.
    """
    if not gpus:
        return torch.device("cuda" if gpus is None and torch.cuda.is_available() else "cpu")
    device = torch.device("cuda", gpu_index)
    try:
        torch.cuda.init()
        torch.cuda.set_device(device)
        # Runs a kernel, since this build of torch may have none for the GPU's architecture.
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise TnfError(
            f"{platform.node()} cannot use its GPU with torch {torch.__version__}: "
            f"{' '.join(str(error).split())} (fix the node's NVIDIA driver, or set run.gpus=0)"
        ) from error
    return device


def select_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if it is enabled and native on `device`, else float32.

    Emulated bfloat16 is slower than float32.
    """
    if device.type == "cuda":
        is_native = torch.cuda.get_device_properties(device).major >= 8
    else:
        is_native = device.type == "cpu" and _CPU_HAS_BFLOAT16
    return torch.bfloat16 if is_native and _is_bfloat16_enabled else torch.float32


def disable_bfloat16() -> None:
    """Make this process compute in float32 on every device."""
    global _is_bfloat16_enabled
    _is_bfloat16_enabled = False


def configure_process(thread_count: int) -> None:
    """Set torch's thread count and tune malloc. Both are global, so use a dedicated process."""
    torch.set_num_threads(thread_count)
    tune_malloc()
