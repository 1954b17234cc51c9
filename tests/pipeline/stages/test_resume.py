"""Crashes, concurrent jobs and appends, injected before each write of a tokenize job."""

import errno
import json
import os
import shutil
from itertools import count
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.executors.inline import InlinePool
from pipeline.stages.tokenize.worker import TokenizeWorker
from tests import data
from tests.faults import Crash, raise_crash
from tnf_core import TnfError, TokenStore

pytestmark = pytest.mark.usefixtures("frequent_commits")


@pytest.fixture
def shards(tmp_path):
    return data.write_shards(tmp_path / "shards", 3, 18, 6)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def tokenize(tnf, model, shards, store):
    return lambda *extra_arguments, code=0, source=shards: tnf(
        "tokenize", source, store, "--model", model, *extra_arguments, code=code
    )


def count_stored_files(store):
    """Return a lower bound on the number of writes that created `store`."""
    return sum(path.is_file() and not path.name.startswith(".") for path in store.rglob("*"))


def snapshot_files(directory):
    return {
        file: (file.read_bytes(), file.stat().st_mtime_ns)
        for file in directory.rglob("*")
        if file.is_file()
    }


def test_crash_before_any_write_is_resumed(tnf, tokenize, store, interceptor):
    for write_index in count():
        shutil.rmtree(store, ignore_errors=True)
        interceptor.schedule_action(write_index, raise_crash)
        try:
            tokenize()
        except Crash:
            with pytest.raises(TnfError, match=r"incomplete|no token store"):
                TokenStore.open(store)
        else:
            break
        tokenize()
        data.assert_store_contains(TokenStore.open(store), range(27))
        tnf("verify", store)
        assert not os.listdir(store / "parts")
    assert write_index > count_stored_files(store)


def test_rerun_tokenizes_only_the_missing_samples(tnf, tokenize, store, interceptor, monkeypatch):
    interceptor.schedule_action(2, raise_crash, "parts/")
    with pytest.raises(Crash):
        tokenize()
    summary = json.loads(tnf("inspect", store, "--json").out)
    assert (summary["complete"], summary["rows"], summary["failures"]) == (False, 9, 0)
    assert "tokenized 18 samples" in tokenize().log
    finished = snapshot_files(store)
    assert "up to date" in tokenize().log
    assert snapshot_files(store) == finished


def test_duplicate_job_before_any_write_stores_each_sample_once(tnf, tokenize, store, interceptor):
    for write_index in count():
        shutil.rmtree(store, ignore_errors=True)
        interceptor.schedule_action(write_index, tokenize)
        tokenize()
        if interceptor.cancel_action():
            break
        data.assert_store_contains(TokenStore.open(store), range(27))
        tnf("verify", store)
        assert not os.listdir(store / "parts")
    assert write_index > count_stored_files(store)


def test_append_that_crashes_before_any_write_keeps_the_old_rows(
    tnf, tokenize, shards, store, tmp_path, interceptor
):
    tokenize(source=shards / "000.tar")
    shutil.copytree(store, tmp_path / "old")
    for write_index in count():
        shutil.rmtree(store)
        shutil.copytree(tmp_path / "old", store)
        open_before_append = TokenStore.open(store)
        interceptor.schedule_action(write_index, raise_crash)
        try:
            tokenize("--append")
        except Crash:
            assert TokenStore.open(store).index == open_before_append.index
            committed = TokenStore.open(store, allow_incomplete=True)
            data.assert_store_contains(committed, range(len(committed)))
            tnf("verify", store)
        else:
            break
        tokenize("--append")
        data.assert_store_contains(TokenStore.open(store), range(27))
        assert open_before_append.read([2]).equal(TokenStore.open(store).read([2]))
        assert len(open_before_append.index) == 3
    assert write_index > count_stored_files(store) - count_stored_files(tmp_path / "old")


def test_concurrent_append_before_any_write_loses_no_row(tnf, tokenize, shards, store, interceptor):
    for write_index in count():
        shutil.rmtree(store, ignore_errors=True)
        tokenize(source=shards / "000.tar")
        interceptor.schedule_action(
            write_index, lambda: tokenize("--append", source=shards / "002.tar")
        )
        tokenize("--append", source=shards / "001.tar")
        if interceptor.cancel_action():
            break
        opened = TokenStore.open(store)
        indices = [int(key) for key in opened.index["key"].to_pylist()]
        data.assert_store_contains(opened, indices)
        assert [index for index in indices if index < 21] == list(range(21))
        assert [index for index in indices if index >= 21] == list(range(21, 27))
        tnf("verify", store)
    assert write_index


def test_stale_worker_finishing_after_an_append_changes_nothing(
    tnf, tokenize, shards, store, monkeypatch
):
    calls, tokenize_unit = [], TokenizeWorker.tokenize
    monkeypatch.setattr(TokenizeWorker, "tokenize", lambda *a: calls.append(a) or tokenize_unit(*a))
    tokenize(source=shards / "000.tar")
    tokenize("--append")
    for call in calls:
        tokenize_unit(*call)
    tokenize("--append")
    data.assert_store_contains(TokenStore.open(store), range(27))
    assert not os.listdir(store / "parts")


def test_corrupt_part_is_tokenized_again(tokenize, store, interceptor):
    interceptor.schedule_action(0, raise_crash, "commits/")
    with pytest.raises(Crash):
        tokenize()
    part = next((store / "parts").iterdir())
    part.write_bytes(bytes(99) + part.read_bytes()[99:])
    assert "rerun" in tokenize(code=1).error
    tokenize()
    data.assert_store_contains(TokenStore.open(store), range(27))


def test_full_disk_is_retried_until_the_timeout(tokenize, store, monkeypatch):
    call_indices = iter(range(10**9))
    fsync = os.fsync

    def fsync_on_full_disk(descriptor):
        if next(call_indices, -1) >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_on_full_disk)
    monkeypatch.setenv("TNF_STORAGE_PATIENCE", "0.3")
    assert "No space left" in tokenize(code=1).error
    assert not list(store.rglob(".unfinished*"))
    call_indices = iter([4, 4])
    monkeypatch.setenv("TNF_STORAGE_PATIENCE", "30")
    assert "retrying" in tokenize().log
    data.assert_store_contains(TokenStore.open(store), range(27))


def test_other_settings_decoder_or_shards_are_rejected_by_name(
    tnf, tokenize, shards, store, tmp_path
):
    tokenize()
    finished = snapshot_files(store)
    assert (
        "store.dtype is float16 (requested"
        in tokenize("--set", "store.dtype=float32", code=1).error
    )
    assert "signal.size is [24, 24] (requested" in tokenize("--size", "32", code=1).error
    assert "--limit" in tokenize("--limit", "25", code=1).error
    assert "001.tar" in tokenize(source=shards / "000.tar", code=1).error
    tnf("fit", shards, tmp_path / "other", *data.to_set_flags(*data.SMALL))
    assert (
        "fingerprint" in tnf("tokenize", shards, store, "--model", tmp_path / "other", code=1).error
    )
    (shards / "002.tar").write_bytes(
        data.make_tar((f"{n:05d}.png", data.make_png(0)) for n in range(21, 27))
    )
    assert "002.tar has changed" in tokenize(code=1).error
    assert "'00021' has changed" in tokenize("--append", code=1).error
    assert snapshot_files(store) == finished


def test_corrupt_shard_keeps_finished_work_and_can_be_repaired(tnf, tokenize, shards, store):
    intact = (shards / "001.tar").read_bytes()
    (shards / "001.tar").write_bytes(intact[:9000])
    assert "001.tar is truncated" in tokenize(code=1).error
    assert json.loads(tnf("inspect", store, "--json").out)["rows"] == 9
    (shards / "001.tar").write_bytes(intact)
    mtime_ns = (shards / "002.tar").stat().st_mtime_ns
    os.utime(shards / "002.tar", ns=(0, mtime_ns - 10**9))
    assert "002.tar has changed" in tokenize(code=1).error
    os.utime(shards / "002.tar", ns=(0, mtime_ns))
    assert "tokenized 18 samples" in tokenize().log
    data.assert_store_contains(TokenStore.open(store), range(27))


def test_failures_are_recorded_and_retried_by_append(tokenize, shards, store):
    data.write_shards(shards, 3, 18, 6, corrupt_indices=[4, 22])
    assert "2 of 27 samples failed" in tokenize(code=1).error
    failures = TokenStore.open(store).failures.to_pylist()
    assert [(row["shard"][-7:], row["key"]) for row in failures] == [
        ("001.tar", "00004"),
        ("002.tar", "00022"),
    ]
    assert "not an image" in failures[0]["error"]
    data.write_shards(shards, 3, 18, 6, 2, corrupt_indices=[22])
    tokenize("--append")
    tokenize("--append")
    opened = TokenStore.open(store)
    data.assert_store_contains(opened, [*(n for n in range(27) if n not in (4, 22)), 4, 27, 28])
    assert opened.failures["key"].to_pylist() == ["00022"]
    assert opened.token_std.allclose(opened.read(range(28)).std((0, 1), correction=0))
    assert opened.manifest.mean_psnr == pytest.approx(opened.index["psnr"].to_numpy().mean())


def test_overflowing_tokens_are_recorded_as_failures(tokenize, store, monkeypatch):
    from tnf_core.decoders.local.decoder import LocalDecoder

    solve, bad = LocalDecoder.solve_dense, data.make_images([5])

    def solve_with_overflow(self, signals):
        return solve(self, signals) + 1e5 * (signals == bad).flatten(1).all(1)[:, None, None]

    monkeypatch.setattr(LocalDecoder, "solve_dense", solve_with_overflow)
    tokenize()
    opened = TokenStore.open(store)
    data.assert_store_contains(opened, [n for n in range(27) if n != 5])
    assert "not finite" in opened.failures["error"][0].as_py()


def test_shard_missing_from_a_brace_range_is_reported_after_the_others_finish(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "in", 3, 4, 2)
    (shards / "001.tar").rename(tmp_path / "away")
    command = ["tokenize", shards / "{000..002}.tar", tmp_path / "s.zarr", "--model", model]
    assert "001.tar is missing" in tnf(*command, code=1).error
    assert json.loads(tnf("inspect", tmp_path / "s.zarr", "--json").out)["rows"] == 5
    (tmp_path / "away").rename(shards / "001.tar")
    tnf(*command)
    data.assert_store_contains(TokenStore.open(tmp_path / "s.zarr"), range(9))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 9), st.randoms())
def test_any_sharding_and_task_order_stores_each_sample_once(
    tnf, model, tmp_path_factory, counts, unit_size, random
):
    def run_in_random_order(pool, tasks):
        """Simulates any number of workers, with some tasks run twice."""
        pending = list(tasks)
        while pending:
            task = pending.pop(random.randrange(len(pending)))
            results = [
                getattr(pool.worker, task.method)(*task.arguments)
                for _ in range(random.randint(1, 2))
            ]
            pending += task.on_result(results[-1]) or ()

    directory = tmp_path_factory.mktemp("split")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InlinePool, "run_tasks", run_in_random_order)
        tnf(
            "tokenize",
            data.write_shards(directory / "in", *counts),
            directory / "s.zarr",
            "--model",
            model,
            "--set",
            f"store.piece_size={unit_size}",
        )
    data.assert_store_contains(TokenStore.open(directory / "s.zarr"), range(sum(counts)))


def test_rejected_job_keeps_the_reservation_of_another_job(tnf, model, tmp_path, monkeypatch):
    command = [
        "tokenize",
        data.write_shards(tmp_path / "in", 3),
        tmp_path / "s.zarr",
        "--model",
        model,
    ]
    for error, code in ((KeyboardInterrupt, 130), (TnfError("too many workers"), 1)):
        monkeypatch.setattr(InlinePool, "wait_for_worker", Mock(side_effect=error))
        tnf(*command, code=code)
    assert not json.loads(tnf("inspect", tmp_path / "s.zarr", "--json").out)["complete"]
