"""CPU actors that feed a device actor, on a real Ray cluster. The device is a CPU."""

import os
import signal
import time
from functools import partial
from itertools import islice

import numpy as np
import pytest

from pipeline.executors.base import WorkerTask
from pipeline.executors.cpu_actors import CpuActors, cpu_runner
from pipeline.executors.placement import Placement
from pipeline.executors.ray_executor import RayExecutor
from pipeline.executors.staged_pool import StagedPool
from pipeline.inputs.discovery import find_shards
from pipeline.stages.fit.dataset import ShardDataset
from pipeline.stages.tokenize.driver import tokenize_shards
from tests import data
from tnf_core import TnfError, TokenStore
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import RunSettings
from tnf_core.io.storage import Storage

pytestmark = pytest.mark.usefixtures("ray")


def inject_fault(behavior, marker):
    if behavior and not marker.exists():
        marker.touch()
        if behavior == "hangs":
            time.sleep(999)
        if behavior == "raises":
            raise RuntimeError("CUDA error")
        os.kill(os.getpid(), signal.SIGKILL)


def sum_on_device(batch, behavior, marker):
    if behavior == "rejects":
        raise TnfError("permanent error")
    inject_fault(behavior, marker)
    is_copy = any(image.flags.writeable for image in batch)
    return sum(int(image.sum()) for image in batch), is_copy


class SummingWorker:
    def __init__(self, submit):
        self._submit = submit

    def run_task(self, value, cpu_behavior, device_behavior, marker):
        batch = [np.full((200, 200, 3), value, np.uint8).transpose(2, 0, 1) for _ in range(2)]
        wait_for_result = self._submit(batch, device_behavior, marker)
        inject_fault(cpu_behavior, marker)
        return *wait_for_result(), os.getpid()


def open_pool(cpu_count, **settings):
    return StagedPool(
        SummingWorker,
        lambda _: sum_on_device,
        Placement(1, cpu_count, 0),
        RunSettings(workers=1, **settings),
    )


def test_batches_arrive_without_copies_and_survive_faults_of_either_stage(tmp_path):
    results = []
    faults = [(None, None), ("dies", None), (None, "dies"), (None, "raises"), (None, "hangs")]
    with open_pool(1, timeout=5) as pool:
        for value, fault in enumerate(faults):
            arguments = (value, *fault, tmp_path / str(value))
            pool.run_tasks([WorkerTask("task", "run_task", arguments, results.append)])
        with pytest.raises(TnfError, match="permanent error"):
            pool.run_tasks([WorkerTask("task", "run_task", (0, None, "rejects", tmp_path))])
    assert [result[:2] for result in results] == [(240_000 * value, False) for value in range(5)]


def test_cpu_actor_count_follows_the_recorded_load(monkeypatch):
    monkeypatch.setattr("pipeline.executors.actor_pool._RESIZE_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("pipeline.executors.staged_pool._WARM_UP_SECONDS", 0)
    with open_pool(1) as pool:

        def count_active_actors(worker_seconds):
            pool.record_load(worker_seconds, 1)
            results = []
            make_task = partial(WorkerTask, "task", "run_task", (1, None, None, None))
            pool.run_tasks(make_task(results.append) for _ in range(20))
            return len({result[2] for result in results})

        for worker_seconds, expected_count in [(10, 2), (0.01, 1)]:
            while count_active_actors(worker_seconds) != expected_count:
                pass
        assert str(pool) == "1 x 0 GPU, with 1 x 1 CPU for decoding"


def test_store_does_not_depend_on_the_number_of_cpu_actors(tnf, model, tmp_path):
    class StagedExecutor(RayExecutor):
        def open_staged_pool(self, *factories):
            return StagedPool(*factories, Placement(1, self.settings.cpus, 0), self.settings)

    data.write_shards(tmp_path / "in", 9, 14, 5)
    config = DecoderMetadata.read(Storage(model)).config
    shards = find_shards([str(tmp_path / "in")], config.signal.list_extensions())
    tnf("tokenize", tmp_path / "in", tmp_path / "inline", "--model", model)
    expected = TokenStore.open(tmp_path / "inline")
    for cpus in (1, 2):
        store = Storage(tmp_path / str(cpus))
        executor = StagedExecutor(RunSettings(workers=1, cpus=cpus))
        tokenize_shards(shards, store, Storage(model), config, executor)
        actual = TokenStore.open(store.url)
        data.assert_store_contains(actual, range(28))
        assert actual.index["crc32c"] == expected.index["crc32c"]


def test_training_signals_from_cpu_actors_equal_those_from_threads(model, tmp_path):
    data.write_shards(tmp_path / "in", 40, corrupt_indices=[7])
    config = DecoderMetadata.read(Storage(model)).config
    shards = find_shards([str(tmp_path / "in")], config.signal.list_extensions())
    actors = CpuActors()
    with cpu_runner.set(actors.run_function):
        dataset = ShardDataset(shards, config)
    pid = actors.run_function(os.getpid)
    assert pid != os.getpid()
    os.kill(pid, signal.SIGKILL)
    actual, expected = (
        list(islice(source.stream_signals(0), 50))
        for source in (dataset, ShardDataset(shards, config))
    )
    np.testing.assert_array_equal(actual, expected)
