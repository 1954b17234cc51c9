import io
import multiprocessing
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest
import torch

from benchmarks import processes  # noqa: F401  (it copies the environment before Ray changes it)
from jobs.cli.main import main
from tests import data
from tests.faults import WriteInterceptor

# The tensors here are too small to gain from threads, and Ray needs the other cores.
torch.set_num_threads(1)
# Otherwise each DataLoader worker spends seconds importing these.
multiprocessing.set_forkserver_preload(["torch", "tnf_core.store.stream"])

COMMANDS_WITH_EXECUTOR = {"run", "fit", "fit-perceptual", "tokenize", "learn", "sample", "demo"}
MODULES_THAT_START_RAY = {"test_api_process", "test_process", "test_ray", "test_staged_pool"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all tests that start Ray or MinIO, and the other takes the rest by file."""
    for item in items:
        starts_ray = item.path.parent.name == "cluster" or item.path.stem in MODULES_THAT_START_RAY
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else item.path.stem))
        if starts_ray:
            item.add_marker(pytest.mark.slow)


def run_inline(command, *arguments, code=0):
    """Run the command line in this process, with the inline executor."""
    executor = ["--set", "run.executor=inline"] if command in COMMANDS_WITH_EXECUTOR else []
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        main([command, *map(str, arguments), *executor])
    log = stderr.getvalue()
    assert exit_info.value.code == code, log
    return SimpleNamespace(out=stdout.getvalue(), log=log, error=log.strip().rpartition("\n")[2])


@pytest.fixture(scope="session")
def tnf():
    return run_inline


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small fitted model, whose stores are written in work units of 8 samples."""
    directory = tmp_path_factory.mktemp("fitted")
    shards = data.write_shards(directory / "shards", 100)
    run_inline(
        "fit", shards, directory / "model", *data.to_set_flags(*data.SMALL, "store.piece_size=8")
    )
    return directory / "model"


@pytest.fixture
def frequent_commits(monkeypatch):
    """A commit after each work unit, into token objects of 4 chunks and index files of 10 rows."""
    monkeypatch.setattr("tnf_core.store.layout._MAX_CHUNKS_PER_OBJECT", 4)
    monkeypatch.setattr("tnf_core.store.planning._MAX_INDEX_FILE_ROWS", 10)
    monkeypatch.setattr("pipeline.stages.tokenize.committer._COMMIT_THRESHOLD_BYTES", 1)


@pytest.fixture
def interceptor(monkeypatch):
    return WriteInterceptor(monkeypatch)
