"""Process setup and error reporting that all Ray actors share."""

import logging
import os
from collections import deque
from typing import TYPE_CHECKING, override

from pipeline.executors.local_cluster import restore_user_environment
from pipeline.executors.placement import Placement
from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage

if TYPE_CHECKING:
    import torch

type LogLine = tuple[int, str]
"""A level and a message."""


class _LogBuffer(logging.Handler):
    """Holds a worker's log lines for the driver, which prints them without Ray's prefixes."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[LogLine] = deque(maxlen=200)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))


class WorkerActor:
    """The base class of the actors."""

    def __init__(self) -> None:
        # Before any method call, whose arguments may be instances of a user's class.
        restore_user_environment()
        self._log_buffer = _LogBuffer()
        log = logging.getLogger("tnf")
        log.setLevel(logging.INFO)
        log.addHandler(self._log_buffer)

    def drain_log(self) -> list[LogLine]:
        lines = self._log_buffer.lines
        return [lines.popleft() for _ in range(len(lines))]


def setup_actor_process(placement: Placement, gpu_index: int = 0) -> torch.device:
    """Limit this process to its CPUs, and return its device. `gpu_index` is among visible GPUs."""
    if not placement.gpus:
        # Ray leaves all of a node's GPUs visible to an actor that reserved none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tnf_core.ops.devices import configure_process, select_device

    configure_process(placement.cpus)
    return select_device(placement.gpus, gpu_index)


def get_error_cause(error: BaseException) -> BaseException:
    """Return the exception that a remote call raised, or `error` itself if the actor died."""
    return getattr(error, "cause", None) or error


def format_remote_error(error: BaseException) -> str:
    """Return a remote call's whole error on one line. NCCL states the cause on its last lines."""
    cause = get_error_cause(error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())}"


def validate_shared_storage(directory: Storage, filename: str) -> None:
    """Raise `TnfError` if this node cannot see `filename`, which the driver wrote."""
    if directory.get_revision(filename) is None:
        raise TnfError(
            f"a worker cannot see {directory.url}; on several nodes, put input and output in "
            "object storage or on a shared file system"
        )
