"""A staged pool whose devices are slower than its CPU actors, on a real Ray cluster."""

import os
import threading
import time

import pytest

from pipeline.executors.base import WorkerTask
from pipeline.executors.placement import Placement
from pipeline.executors.staged_pool import StagedPool
from tnf_core.config import RunSettings

pytestmark = [pytest.mark.usefixtures("ray"), pytest.mark.slow]


class SerialDevice:
    def __init__(self, device):
        self._lock = threading.Lock()

    def __call__(self, seconds):
        with self._lock:
            time.sleep(seconds)
        return os.getpid()


class ForwardingWorker:
    def __init__(self, submit):
        self._submit = submit

    def run_task(self, seconds):
        return os.getpid(), self._submit(seconds)()


def open_pool(device_count, **settings):
    """Return a pool with two CPU actors."""
    placement = Placement(device_count, 2 // device_count, 0)
    run_settings = RunSettings(workers=device_count, **settings)
    return StagedPool(ForwardingWorker, SerialDevice, placement, run_settings)


def wait_for_cpu_actors(pool):
    pool.wait_for_worker()
    while len(pool.list_ready_actors()) < 2:
        pool.poll_actors()


@pytest.mark.parametrize(("device_count", "warm_up_seconds"), [(2, 0), (1, 600)])
def test_pool_does_not_shrink_below_its_device_count_or_during_warm_up(
    monkeypatch, device_count, warm_up_seconds
):
    monkeypatch.setattr("pipeline.executors.actor_pool._RESIZE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("pipeline.executors.staged_pool._WARM_UP_SECONDS", warm_up_seconds)
    with open_pool(device_count) as pool:
        wait_for_cpu_actors(pool)
        pool.record_load(0.01, 1)
        results = []
        pool.run_tasks(WorkerTask("task", "run_task", (0,), results.append) for _ in range(40))
    assert len({cpu_pid for cpu_pid, _ in results[-20:]}) == 2


def test_waiting_for_a_shared_device_is_not_a_timeout():
    # Each task takes under half of the timeout, but the last one waits for the three others.
    tasks = [WorkerTask("task", "run_task", (1.1,)) for _ in range(4)]
    with open_pool(1, timeout=4) as pool:
        wait_for_cpu_actors(pool)
        pool.run_tasks(tasks)
    assert [task.failure_count for task in tasks] == [0] * 4
