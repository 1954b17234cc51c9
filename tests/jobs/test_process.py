"""The `tnf` command as a separate process, with its own local Ray cluster."""

import ipaddress
import json
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
from PIL import Image

from benchmarks.processes import (
    filter_running,
    find_processes,
    list_process_tree,
    start_command,
    wait_for_exit,
    wait_until,
)
from tests import data
from tnf_core import TokenStore
from tnf_core.artifacts.filenames import CHECKPOINT_FILE


def is_loopback(address):
    ip = ipaddress.ip_address(address)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_leaves_no_process_and_resumes_with_another_worker_count(
    tmp_path, stop_signal
):
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a file of the user')")
    command = [
        "run",
        data.write_shards(tmp_path / "shards", 40),
        "out",
        *data.to_set_flags(*data.SMALL[:-1]),
    ]
    process = start_command(*command, "--minutes", "0.35", "--workers", "2", cwd=tmp_path)
    wait_until((tmp_path / "out/model" / CHECKPOINT_FILE).exists)
    processes, addresses = list_process_tree(process), set()
    assert len(find_processes(process, "ray::RankActor")) == 2
    for child in processes:
        with suppress(psutil.Error):
            endpoints = [
                endpoint
                for connection in child.net_connections()
                for endpoint in (connection.laddr, connection.raddr)
            ]
            addresses |= {endpoint.ip for endpoint in endpoints if endpoint}
    assert addresses
    assert all(map(is_loopback, addresses))

    process.send_signal(stop_signal)
    assert "run the same command again" in wait_for_exit(process, 128 + stop_signal)
    wait_until(lambda: not filter_running(processes), 10)
    if stop_signal == signal.SIGTERM:
        assert "resuming from step" in wait_for_exit(
            start_command(*command, "--minutes", "0.35", "--workers", "1", cwd=tmp_path)
        )
        data.assert_store_contains(TokenStore.open(tmp_path / "out/tokens.zarr"), range(40))


def run_python(script, *arguments, directory):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_commands_run_inline_and_say_so_where_ray_is_not_installed(tmp_path):
    script = "import sys; sys.modules['ray'] = None; from jobs.cli.main import main; main()"
    command = [
        "run",
        data.write_shards(tmp_path / "shards", 20),
        "out",
        *data.to_set_flags(*data.SMALL),
    ]
    result = run_python(script, *command, "--set", "run.executor=ray", directory=tmp_path)
    assert (result.returncode, (tmp_path / "out").exists()) == (1, False)
    assert "Ray is not installed" in result.stderr
    result = run_python(script, *command, directory=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("runs inline") == 1
    data.assert_store_contains(TokenStore.open(tmp_path / "out/tokens.zarr"), range(20))


def test_both_jobs_and_inference_run_with_default_threads(tmp_path):
    """32x32 RGB images are completed by kriging, whose linear solves depend on the thread count."""
    for directory in ("photos", "masked"):
        (tmp_path / directory).mkdir()
    for index in range(40):
        (tmp_path / f"photos/{index}.png").write_bytes(
            data.encode_image(data.make_pixels(index, 32))
        )
    expected, noise = data.make_pixels(1, 32) / 255, np.random.default_rng(0).random((32, 32, 1))
    for name, observed_fraction in {"sparse": 0.4, "dense": 0.7}.items():
        np.save(
            tmp_path / f"masked/{name}.npy", np.where(noise < observed_fraction, expected, np.nan)
        )
    inline = ["--set", "run.executor=inline"]
    wait_for_exit(
        start_command("run", "photos", "out", "--size", 32, "--steps", 8, *inline, cwd=tmp_path)
    )
    options = ["--workers", 1, "--steps", 2, *data.to_set_flags("prior.batch=2", "encoder.batch=4")]
    wait_for_exit(start_command("learn", "out/tokens.zarr", "out", *options, cwd=tmp_path))
    wait_for_exit(start_command("infer", "out", "masked", "completed", cwd=tmp_path))
    for name in ("sparse", "dense"):
        actual = np.asarray(Image.open(tmp_path / f"completed/{name}.png")) / 255
        assert (
            np.abs(actual - expected).mean() < np.abs(expected.mean((0, 1)) - expected).mean() / 2
        )


def test_driver_imports_neither_torch_nor_ray():
    script = (
        "import sys, json, jobs.cli.main, jobs.cli.commands; print(json.dumps(list(sys.modules)))"
    )
    assert not {"torch", "ray"} & set(
        json.loads(subprocess.check_output([sys.executable, "-c", script]))
    )


def test_driver_that_is_slow_to_stop_after_sigterm_is_not_aborted(tmp_path):
    script = """
import signal, time
from pipeline.executors.local_cluster import start_local_cluster
with start_local_cluster():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        time.sleep(3.5)
"""
    assert run_python(script, directory=tmp_path).returncode == signal.SIGTERM
