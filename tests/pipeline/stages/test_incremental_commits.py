"""Rows are committed while tokenizing continues, and every reader sees a consistent prefix."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pipeline.executors.inline import InlinePool
from tests import data
from tests.faults import Crash, raise_crash
from tnf_core import TnfError, TokenStore
from tnf_core.io.storage import Storage

pytestmark = pytest.mark.usefixtures("frequent_commits")


def call_after_each_write(monkeypatch, callback):
    replace = Storage.replace

    def replace_and_call(*arguments):
        is_written = replace(*arguments)
        callback()
        return is_written

    monkeypatch.setattr(Storage, "replace", replace_and_call)


def count_data_bytes(store):
    directories = [store / name for name in ("tokens", "index.parquet", "parts", "commits")]
    return sum(
        path.stat().st_size for root in directories for path in root.rglob("*") if path.is_file()
    )


def test_zarr_and_pyarrow_see_an_indexed_prefix_after_every_write(
    tnf, model, tmp_path, monkeypatch
):
    shards, store = data.write_shards(tmp_path / "in", 3, 18, 6), tmp_path / "store"
    tnf("tokenize", shards, tmp_path / "reference", "--model", model)
    expected = zarr.open_array(tmp_path / "reference/tokens", mode="r")[:]
    row_counts = set()

    def check_prefix():
        if (store / "tokens/zarr.json").exists():
            tokens = zarr.open_array(store / "tokens", mode="r")[:]
            keys = pq.read_table(store / "index.parquet")["key"].to_pylist()
            assert np.array_equal(tokens, expected[: len(tokens)])
            assert keys[: len(tokens)] == [f"{index:05d}" for index in range(len(tokens))]
        opened = TokenStore.open(store, allow_incomplete=True)
        assert np.array_equal(opened.read(range(len(opened))), expected[: len(opened)])
        row_counts.add(len(opened))

    call_after_each_write(monkeypatch, check_prefix)
    tnf("tokenize", shards, store, "--model", model)
    assert row_counts == {0, 3, 9, 15, 21, 27}


def test_peak_space_is_close_to_the_finished_store(tnf, model, tmp_path, monkeypatch):
    shards, store, sizes = data.write_shards(tmp_path / "in", *[8] * 20), tmp_path / "store", []
    call_after_each_write(monkeypatch, lambda: sizes.append(count_data_bytes(store)))
    tnf("tokenize", shards, store, "--model", model)
    assert max(sizes) < 1.1 * count_data_bytes(store)


def test_slow_first_shard_stalls_only_the_commits(tnf, model, tmp_path, monkeypatch):
    shards, store = data.write_shards(tmp_path / "in", 3, 5, 6), tmp_path / "store"
    run_tasks, observed = InlinePool.run_tasks, []

    def run_first_shard_last(pool, tasks):
        tasks = list(tasks)
        if len(tasks) == 3:
            run_tasks(pool, tasks[1:])
            observed.append(json.loads(tnf("inspect", store, "--json").out)["uncommitted_rows"])
            tasks = tasks[:1]
        run_tasks(pool, tasks)

    monkeypatch.setattr(InlinePool, "run_tasks", run_first_shard_last)
    tnf("tokenize", shards, store, "--model", model)
    assert observed == [11]
    data.assert_store_contains(TokenStore.open(store), range(14))


def test_incomplete_store_lists_its_committed_failures(tnf, model, tmp_path, interceptor):
    shards = data.write_shards(tmp_path / "in", 4, 4, 4, corrupt_indices=[1, 6, 9])
    command = ["tokenize", shards, tmp_path / "store", "--model", model, "--max-failures", 1]
    interceptor.schedule_action(2, raise_crash, "parts/")
    with pytest.raises(Crash):
        tnf(*command)
    opened = TokenStore.open(tmp_path / "store", allow_incomplete=True)
    assert opened.failures["key"].to_pylist() == ["00001", "00006"]
    tnf(*command)
    failures = TokenStore.open(tmp_path / "store").failures
    assert failures["key"].to_pylist() == ["00001", "00006", "00009"]


def test_new_classes_get_sorted_ids_whichever_commit_has_them(tnf, model, tmp_path):
    names = ["zebra", "cat", "mouse", "ant"]
    (tmp_path / "in").mkdir()
    for index, name in enumerate(names):
        members = [(f"{name}/{index}.png", data.make_png(index))]
        (tmp_path / f"in/{index}.tar").write_bytes(data.make_tar(members))
    tnf("tokenize", tmp_path / "in", tmp_path / "store", "--model", model)
    store = TokenStore.open(tmp_path / "store")
    assert store.manifest.commits > 2
    assert store.classes == sorted(names)
    assert store.index["label"].to_pylist() == [3, 1, 2, 0]


def test_index_files_are_bounded_by_bytes(tnf, model, tmp_path, monkeypatch):
    monkeypatch.setattr("tnf_core.store.planning._MAX_INDEX_FILE_ROWS", 1000)
    monkeypatch.setattr("tnf_core.store.planning._TARGET_INDEX_FILE_BYTES", 100_000)
    members = [*data.generate_members(range(40))]
    members += [(f"{index:05d}.txt", b"x" * 10_000) for index in range(40)]
    (tmp_path / "0.tar").write_bytes(data.make_tar(members))
    tnf("tokenize", tmp_path / "0.tar", tmp_path / "store", "--model", model)
    files = sorted((tmp_path / "store/index.parquet").iterdir())
    assert [pq.read_metadata(file).num_rows for file in files] == [16, 16, 8]


def test_any_sequence_of_appends_moves_and_kills_matches_a_list(tnf, model, interceptor):
    class StoreMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.root = Path(tempfile.mkdtemp())
            self.input_directory, self.store = self.root / "in0", self.root / "store"
            self.input_directory.mkdir()
            self.shards, self.finished_rows, self.committed_rows, self.readers = [], [], [], []
            self.add_shard(3)

        def teardown(self):
            shutil.rmtree(self.root)

        def write_shard(self, shard_index, count):
            start = sum(map(len, self.shards))
            self.shards[shard_index] += range(start, start + count)
            content = data.make_tar(data.generate_members(self.shards[shard_index]))
            (self.input_directory / f"{shard_index:03d}.tar").write_bytes(content)

        @rule(count=st.integers(1, 20))
        def add_shard(self, count):
            self.shards.append([])
            self.write_shard(len(self.shards) - 1, count)

        @rule(position=st.integers(0, 9), count=st.integers(1, 12))
        def extend_shard(self, position, count):
            self.write_shard(position % len(self.shards), count)

        @rule()
        def move_input(self):
            directory = self.input_directory
            self.input_directory = directory.rename(f"{directory}0")

        @rule(write_index=st.none() | st.integers(0, 30))
        def append_until_killed(self, write_index):
            if write_index is not None:
                interceptor.schedule_action(write_index, raise_crash)
            with suppress(Crash):
                tnf("tokenize", self.input_directory, self.store, "--model", model, "--append")
                self.finished_rows = sorted(index for shard in self.shards for index in shard)
                tnf("verify", self.store)
            interceptor.cancel_action()

        @invariant()
        def check_rows(self):
            try:
                store = TokenStore.open(self.store, allow_incomplete=True)
            except TnfError:
                assert not self.committed_rows
                return
            rows = [int(store[row]["key"]) for row in range(len(store))]
            assert rows[: len(self.committed_rows)] == self.committed_rows
            assert len(set(rows)) == len(rows)
            if len(rows) > len(self.committed_rows):
                data.assert_store_contains(store, rows)
                self.committed_rows = rows
                self.readers.append(TokenStore.open(self.store, allow_incomplete=True))
            if self.finished_rows:
                assert set(self.finished_rows) <= set(rows[: len(TokenStore.open(self.store))])
            for reader in self.readers:
                assert int(reader[-1]["key"]) == rows[len(reader) - 1]

    run_state_machine_as_test(
        StoreMachine,
        settings=settings(
            derandomize=True,
            max_examples=12,
            stateful_step_count=14,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
