"""Runs and monitors the `tnf` command as a subprocess, for benchmarks and tests."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

Process = subprocess.Popen[str]

# Copied before this process starts Ray. Otherwise a subprocess would connect to that cluster.
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
}


def start_command(
    *arguments: object, env: dict[str, str] | None = None, **popen_options: Any
) -> Process:
    """Start `tnf` with `arguments` and the extra variables `env`. Its stderr is piped to stdout."""
    return subprocess.Popen(
        ["tnf", *map(str, arguments)],
        env=ENVIRONMENT | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen_options,
    )


def wait_for_exit(process: Process, expected_code: int = 0) -> str:
    """Wait for `process`, assert that it exited with `expected_code`, and return its output."""
    output = process.communicate()[0]
    assert process.returncode == expected_code, output
    return output


def wait_until[T](condition: Callable[[], T], timeout: float = 120, interval: float = 0.02) -> T:
    """Poll `condition` and return its first truthy result. Fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(interval)
    return result


def list_process_tree(process: Process) -> list[psutil.Process]:
    """Return `process` and its descendants, or an empty list if it no longer exists."""
    with suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def find_processes(process: Process, name_prefix: str | tuple[str, ...]) -> list[psutil.Process]:
    """Return the members of the tree of `process` whose program name starts with `name_prefix`.

    The program name of a Ray actor is `ray::` followed by its class name.
    """
    matches = []
    for child in list_process_tree(process):
        with suppress(psutil.Error, IndexError):
            if os.path.basename(child.cmdline()[0]).startswith(name_prefix):
                matches.append(child)
    return matches


def filter_running(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return the `processes` that still exist and are not zombies."""
    running = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


class CommandMeasurement(NamedTuple):
    """A command's output, wall time, and the peak resident memory of its driver and any worker."""

    log: str
    seconds: float
    driver_megabytes: float
    worker_megabytes: float

    def parse_logged_seconds(self, prefix: str) -> float:
        """Return X from the first "`prefix` in X s" in the log."""
        return float(re.findall(rf"{prefix} in ([\d.]+) s", self.log)[0])


def measure_command(*arguments: object) -> CommandMeasurement:
    """Run `tnf` with `arguments`, polling its peak memory, and assert that it succeeds."""
    start_time, process = time.monotonic(), start_command(*arguments)
    driver_megabytes = worker_megabytes = 0.0
    while True:
        driver_megabytes = max(driver_megabytes, _read_peak_megabytes(process.pid))
        for actor in find_processes(process, ("ray::PoolActor", "ray::RankActor")):
            worker_megabytes = max(worker_megabytes, _read_peak_megabytes(actor.pid))
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=0.5)
            output = wait_for_exit(process)
            seconds = time.monotonic() - start_time
            return CommandMeasurement(output, seconds, driver_megabytes, worker_megabytes)


def _read_peak_megabytes(pid: int) -> float:
    with suppress(OSError, IndexError), open(f"/proc/{pid}/status") as status:
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read())[0]) / 1024
    return 0
