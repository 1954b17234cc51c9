"""The queues between the stages of tokenizing, their timers, and decoding on the device."""

import re
import threading

import pytest
import torch

from pipeline import utilization
from pipeline.utilization import StageTimer, Utilization
from tests import data
from tnf_core import TokenStore
from tnf_core.io.prefetch import prefetch_items


def test_prefetching_is_bounded_and_raises_in_order():
    produced, is_buffer_full = [], threading.Event()

    def generate_items():
        for item in range(5):
            produced.append(item)
            if len(produced) == 3:
                is_buffer_full.set()
            yield item
        raise ValueError

    items = prefetch_items(generate_items(), 2)
    assert next(items) == 0
    is_buffer_full.wait()
    assert produced == [0, 1, 2]
    assert [next(items) for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(ValueError):
        next(items)


def test_overlapping_measurements_count_once(monkeypatch):
    times = iter([10, 11, 12, 14, 17, 18, 20])
    monkeypatch.setattr(utilization, "time", type("Clock", (), {"monotonic": times.__next__}))
    timer = StageTimer("worker")
    with timer.measure_stage("decode"), timer.measure_stage("decode"):
        pass
    with timer.measure_stage("write"):
        pass
    assert timer.drain_seconds() == {"decode": 4, "write": 1, "worker": 10}


def test_gpu_time_is_relative_to_the_gpu_actors():
    seconds = {"worker": 160, "gpu": 10, "fetch": 16, "decode": 80, "encode": 9}
    result = Utilization.from_seconds(seconds)
    assert str(result) == "fetch 10%, decode 50%, encode 90%, write 0%"
    assert result.advice.startswith("add GPUs,")
    assert Utilization.from_seconds(seconds | {"encode": 2}).advice.startswith("add CPUs")
    assert Utilization.from_seconds({"read": 1, "compute": 2, "write": 1}) is None


@pytest.mark.parametrize("fraction", [0.5, 1])
def test_invalid_jpeg_in_a_device_batch_fails_alone(tnf, model, tmp_path, fraction):
    files = [data.encode_image(data.make_pixels(index, 40), "JPEG") for index in range(40)]
    files[3] = files[3].replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x77")
    files[20] = data.make_png(20)
    (tmp_path / "a.tar").write_bytes(
        data.make_tar((f"{index:05d}.jpg", content) for index, content in enumerate(files))
    )
    stores, logs = [], []
    for setting in (0, fraction):
        path = tmp_path / f"store-{setting}"
        flags = data.to_set_flags(f"run.gpu_decode={setting}")
        logs.append(tnf("tokenize", tmp_path / "a.tar", path, "--model", model, *flags).log)
        stores.append(TokenStore.open(path))
    expected, actual = stores
    assert actual.failures["key"].to_pylist() == ["00003"]
    assert actual.index["crop_box"] == expected.index["crop_box"]
    difference = actual.read(range(39)) - expected.read(range(39))
    assert difference.abs().mean() <= (0.05 if torch.cuda.is_available() else 0)
    assert fraction < 1 or logs[1].count("repeating a batch on a CPU") == 1
    assert re.search(r"busy: fetch \d+%, decode .* the bottleneck is \w+: ", logs[0])
