"""Connects the driver to a Ray cluster."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.executors.lazy_ray import ray
from pipeline.executors.local_cluster import initialize_ray, start_local_cluster
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError


def is_ray_initialized() -> bool:
    """Return whether this process is connected to a cluster, without importing Ray."""
    return bool(sys.modules.get("ray")) and ray.is_initialized()


def find_cluster_address() -> str | None:
    """Return the address of this job's cluster, or of one that runs on this machine, if any."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    with suppress(OSError, ValueError):
        temp_directory = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
        address = Path(temp_directory, "ray", "ray_current_cluster").read_text().strip()
        endpoint = urlsplit(f"//{address}")
        # The file outlives a head that was killed, so check that something listens there.
        socket.create_connection((endpoint.hostname, endpoint.port or 0), timeout=1).close()
        return address
    return None


@contextmanager
def connect_to_cluster(settings: RunSettings) -> Iterator[None]:
    """Keep the current connection, or join the surrounding cluster, or start a local one."""
    if is_ray_initialized():
        yield
        return
    # Read at import. Under `uv run`, Ray would build every worker a new environment, and may hang.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if address := find_cluster_address():
        initialize_ray(address=address)
        try:
            yield
        finally:
            ray.shutdown()
    else:
        cpu_count = os.cpu_count() or 1
        if settings.workers and settings.workers * (settings.cpus or 1) > cpu_count:
            raise TnfError(
                f"{settings.workers} workers of {settings.cpus or 1} CPU were requested, and this "
                f"machine has {cpu_count} CPUs; lower --workers or run.cpus"
            )
        with start_local_cluster():
            yield
