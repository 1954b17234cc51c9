"""Starts a single-node Ray cluster for commands that run outside a cluster."""

import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.executors.lazy_ray import ray

# Ray reads these at import.
_ISOLATION_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Despite its name, this binds every port to loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_AUTH_MODE": "token",
}


def initialize_ray(**options: Any) -> None:
    """Call `ray.init` with `options` and quiet logs, and let SIGTERM unwind the driver normally."""
    ray.init(logging_level="error", log_to_driver=False, **options)
    # Ray's native handler, which this removes, aborts the process 3 seconds after a SIGTERM, even
    # if it is still stopping its workers. Only the main thread can set a handler.
    with suppress(ValueError):
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


@contextmanager
def start_local_cluster() -> Iterator[None]:
    """Run a Ray cluster that listens only on loopback and makes no outbound connection."""
    original_environment = dict(os.environ)
    # Under /tmp, because Unix socket paths have a length limit.
    with tempfile.TemporaryDirectory(
        prefix="tnf", dir="/tmp", ignore_cleanup_errors=True
    ) as temp_directory:
        os.environ.update(
            _ISOLATION_ENVIRONMENT, RAY_TMPDIR=temp_directory, PYTHONUSERBASE=site.getuserbase()
        )
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

        # Ray probes the cloud metadata addresses unless this file exists in its home directory.
        Path(temp_directory, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=temp_directory, TNF_HOME=str(Path.home()))
        if os.getcwd() in sys.path:
            os.environ["TNF_WORKING_DIRECTORY"] = os.getcwd()
        try:
            # Ray puts the driver's working directory first on the workers' import path, where a
            # user's `pipeline.py` would shadow this package.
            with chdir(temp_directory):
                initialize_ray(address="local", include_dashboard=False)
            restore_user_environment()
            yield
        finally:
            ray.shutdown()
            for name in os.environ.keys() - original_environment.keys():
                del os.environ[name]
            os.environ.update(original_environment)


def restore_user_environment() -> None:
    """In a process of the local cluster, restore the user's HOME (credentials) and import path."""
    # Appended, so that a custom signal type is importable and no installed package is shadowed.
    if (directory := os.environ.get("TNF_WORKING_DIRECTORY")) and directory not in sys.path:
        sys.path.append(directory)
    if home := os.environ.get("TNF_HOME"):
        os.environ["HOME"] = home
