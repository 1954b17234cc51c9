"""Tells a process of tnf's own from a Python caller's, and preserves the state of the latter."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from tnf_core.io.memory import tune_malloc

_is_owned = ContextVar("is_process_owned", default=False)


@contextmanager
def own_process() -> Iterator[None]:
    """Allow the body to change this process's global state, as the command line may."""
    tune_malloc()
    with _is_owned.set(True):
        yield


def is_process_owned() -> bool:
    """Return whether this is inside `own_process`."""
    return _is_owned.get()


def has_process_group() -> bool:
    """Return whether `torch.distributed` is initialized, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Run the body with torch's default modes, then restore the environment and random state.

    Also restores torch's thread count. Does nothing inside `own_process`.
    """
    with ExitStack() as stack:
        if not is_process_owned():
            stack.callback(random.setstate, random.getstate())
            # torch and other libraries set variables when they are first used.
            stack.callback(_restore_environment, dict(os.environ))
            _isolate_torch(stack)
        yield


def _restore_environment(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())


def _isolate_torch(stack: ExitStack) -> None:
    import torch

    stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"))
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    for device_type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
    # This context slows every tensor operation, so it is entered only if needed.
    if torch.get_default_device().type != "cpu":
        stack.enter_context(torch.device("cpu"))
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_device, torch.cuda.current_device())
