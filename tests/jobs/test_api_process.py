"""The Python API with Ray: in a child process of its own, and on the caller's cluster."""

import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from benchmarks.processes import filter_running, wait_until
from pipeline.executors.child_process import call_in_child_process
from tests import data
from tests.jobs.test_api import SMALL
from tnf_core import TnfError
from tnf_core.store.reader import TokenStore


def run_script(source, directory):
    """Run `source` as a file without a `__main__` guard, with `settings` defined."""
    (directory / "script.py").write_text(f"settings = {SMALL!r}\n{source}")
    result = subprocess.run([sys.executable, "script.py"], cwd=directory, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_local_cluster_leaves_no_trace_in_the_caller(tmp_path):
    data.write_shards(tmp_path / "shards", 20)
    for name in ("jobs", "pipeline"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user')")
    source = """
import logging, os, signal, sys, psutil, tnf
logging.basicConfig(filename="log", level="INFO")
expected = dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGTERM), sys.excepthook
store = tnf.run("shards", "out", workers=1, settings=settings | {"run.cpus": 1})
assert (dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGTERM), sys.excepthook) == expected
assert len(store) == 20 and "ray" not in sys.modules and not psutil.Process().children()
"""
    run_script(source, tmp_path)
    assert "training on 1 x 1 CPU" in (tmp_path / "log").read_text()


def test_ray_dataset_is_tokenized_in_order_on_the_cluster_of_the_caller(tmp_path, model):
    source = f"""
import logging, numpy as np, tnf
from pipeline.executors.local_cluster import start_local_cluster
with start_local_cluster():
    import ray.data
    logging.getLogger("tnf").addHandler(logging.FileHandler("log"))
    logging.getLogger("tnf").setLevel("INFO")
    items = [{{"image": np.full((8, 8, 3), index, np.uint8), "label": index}} for index in range(9)]
    tnf.tokenize(ray.data.from_items(items), "store", model={str(model)!r})
    assert ray.is_initialized()
"""
    run_script(source, tmp_path)
    assert [row["label"] for row in TokenStore.open(tmp_path / "store")] == list(range(9))
    assert "inline" not in (tmp_path / "log").read_text()


def test_child_process_returns_raises_and_reports_its_death():
    assert call_in_child_process(os.getppid) == os.getpid()
    with pytest.raises(ValueError, match="In the driver process"):
        call_in_child_process(partial(int, "x"))
    with pytest.raises(TnfError, match="exited with status 9"):
        call_in_child_process(partial(os._exit, 9))


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_child_process_stops_with_its_caller(tmp_path, stop_signal):
    source = """
import functools, signal
from pipeline.executors.child_process import call_in_child_process
signal.signal(signal.SIGINT, signal.default_int_handler)
call_in_child_process(functools.partial(exec, "import time; open('started', 'w'); time.sleep(999)"))
"""
    with psutil.Popen([sys.executable, "-c", source], cwd=tmp_path) as process:
        wait_until((tmp_path / "started").exists)
        children = process.children()
        process.send_signal(stop_signal)
    wait_until(lambda: not filter_running(children), 30)
