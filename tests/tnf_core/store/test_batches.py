"""Columns, number formats, filters and resumption, in rows and in batches."""

import io
import math
import pickle
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from tests import data
from tnf_core import TnfError, TokenBatchSampler, TokenStore, TokenStream
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import Manifest
from tnf_core.store.permutation import Permutation
from tnf_core.store.schema import serialize_schema
from tnf_core.store.training_dataset import TokenDataset

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*fork", "ignore:.*set_vital"
)
ROW_COUNT = 90
CLASSES = ["ant", "bee", "cat"]
KEPT_COLUMNS = {
    "score": [None, 0.5, 2.0],
    "votes": [3, None, 4],
    "is_safe": [True, None, False],
    "tags": [["a", "b"], None, []],
    "box": [{"x": 1}, {"x": 2}, None],
}


@pytest.fixture(scope="module")
def store_path(tnf, model, tmp_path_factory):
    """An int8 store, in which even rows have a caption and the first 30 are the `test` split."""
    directory = tmp_path_factory.mktemp("batches")
    members = []
    for index in range(ROW_COUNT):
        members.append((f"{index:05d}.png", data.make_png(index)))
        members.append((f"{index:05d}.cls", CLASSES[index % 3].encode()))
        members += [] if index % 2 else [(f"{index:05d}.txt", f"caption {index}".encode())]
    (directory / "a.tar").write_bytes(data.make_tar(members))
    path = directory / "store"
    tnf("tokenize", directory / "a.tar", path, "--model", model, "--set", "store.dtype=int8")
    (index_file,) = (path / "index.parquet").glob("*.parquet")
    table, kept = pq.read_table(index_file), pa.table(KEPT_COLUMNS).take([0, 1, 2] * 30)
    splits = pa.array(["test"] * 30 + ["train"] * 59 + [None])
    table = table.set_column(table.schema.get_field_index("split"), "split", splits)
    pq.write_table(
        pa.table(table.columns + kept.columns, [*table.column_names, *KEPT_COLUMNS]), index_file
    )
    manifest = Manifest.read(Storage(path))
    manifest.kept_schema = serialize_schema(kept.schema)
    (path / "zarr.json").write_bytes(manifest.to_zarr_group())
    return path


def list_batches(loader):
    return [list(map(int, batch["key"])) for batch in loader]


def test_int8_rows_are_the_zarr_array_times_the_index_scales(store_path):
    values = torch.tensor(zarr.open_array(store_path / "tokens", mode="r")[:])
    scales = torch.tensor(pq.read_table(store_path / "index.parquet")["scale"].to_pylist())
    store, rows = TokenStore.open(store_path), [7, 89, 7, 0]
    expected = values * scales[:, None]
    assert torch.equal(store.read(rows), expected[rows])
    assert torch.equal(store[-1]["tokens"], expected[-1])
    assert list(store[0]) == ["tokens", "label", "key"]
    assert torch.equal(torch.stack(store.decode_rows(rows)), store.tokenizer.decode(expected[rows]))
    half = TokenStore.open(store_path, dtype=torch.bfloat16)
    assert torch.equal(half.read(rows), expected[rows].bfloat16())
    stored = pickle.loads(pickle.dumps(TokenStore.open(store_path, dtype=None)))
    batch = next(iter(DataLoader(TokenStream(stored, 8), 8)))
    rows = list(map(int, batch["key"]))
    assert batch["tokens"].dtype == stored.read([]).dtype == torch.int8
    assert torch.equal(batch["tokens"], values[rows])
    assert torch.equal(batch["scale"], scales[rows])


def test_every_column_collates_with_its_nulls(store_path):
    index = pq.read_table(store_path / "index.parquet")
    store = TokenStore.open(store_path, columns=index.column_names)
    batch = next(iter(DataLoader(store, 3, num_workers=1, multiprocessing_context="fork")))
    assert batch["caption"] == ["caption 0", "", "caption 2"]
    assert batch["source_size"].tolist() == [[24, 24]] * 3
    assert batch["source_hash"].tolist() == index["source_hash"][:3].to_pylist()
    assert batch["score"].tolist() == pytest.approx([math.nan, 0.5, 2], nan_ok=True)
    assert (batch["votes"].tolist(), batch["is_safe"].tolist()) == ([3, -1, 4], [1, 0, 0])
    assert (batch["tags"], batch["box"]) == (KEPT_COLUMNS["tags"], KEPT_COLUMNS["box"])
    for batch in DataLoader(TokenStream(store, 16), 16):
        rows = list(map(int, batch["key"]))
        assert batch["caption"] == ["" if row % 2 else f"caption {row}" for row in rows]
        assert batch["psnr"].tolist() == index["psnr"].take(rows).to_pylist()
    captioned = TokenStore.open(store_path, columns=["caption"])
    assert default_collate([{**captioned[1]}, {**captioned[2]}])["caption"] == ["", "caption 2"]


def test_invalid_arguments_are_named(store_path):
    store = TokenStore.open(store_path)
    with pytest.raises(ValueError, match=r"'captoin'.*'caption'"):
        TokenStore.open(store_path, columns=["captoin"])
    with pytest.raises(ValueError, match="floating-point"):
        TokenStore.open(store_path, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"'dog'.*'ant'"):
        TokenStream(store, labels=["dog"])
    with pytest.raises(ValueError, match=r"none of the 90 rows.*'valid'"):
        TokenStream(store, split="valid")


@pytest.mark.parametrize("world_size", [1, 4])
def test_filtered_rows_are_partitioned_evenly(store_path, world_size):
    store = TokenStore.open(store_path)
    psnr = store.index["psnr"].to_pylist()
    threshold = sorted(psnr)[20]
    selected = {row for row in range(30, 89) if row % 3 != 1 and psnr[row] >= threshold}
    options = {"labels": ["ant", 2], "min_psnr": threshold, "split": "train"}
    for make_loader in (
        lambda **kw: DataLoader(TokenStream(store, 3, window_megabytes=0.001, **kw), 3),
        lambda **kw: DataLoader(store, batch_sampler=TokenBatchSampler(store, 3, **kw)),
    ):
        loaders = [
            make_loader(rank=rank, world_size=world_size, **options) for rank in range(world_size)
        ]
        ranks = list(map(list_batches, loaders))
        assert {len(batches) for batches in ranks} == {len(loaders[0])}
        rows = [row for batches in ranks for batch in batches for row in batch]
        assert len(rows) == len(set(rows)) == len(selected) // world_size * world_size
        assert set(rows) <= selected
    stream = pickle.loads(pickle.dumps(TokenStream(store, 3, window_megabytes=0.001, **options)))
    expected = list_batches(DataLoader(stream, 3))
    stream.set_epoch(0, batches_done=5)
    assert list_batches(DataLoader(stream, 3)) == expected[5:]


@pytest.mark.parametrize(
    ("source", "worker_count"), [("stream", 0), ("stream", 2), ("sampler", 0), ("sampler", 1)]
)
def test_stateful_dataloader_resumes_after_any_batch(store_path, source, worker_count):
    store = TokenStore.open(store_path)

    def make_loader():
        context = "fork" if worker_count else None
        options = {"num_workers": worker_count, "multiprocessing_context": context}
        if source == "sampler":
            return StatefulDataLoader(store, batch_sampler=TokenBatchSampler(store, 8), **options)
        return StatefulDataLoader(TokenStream(store, 8, window_megabytes=0.003), 8, **options)

    loader, batches, states = make_loader(), [], {}
    first_epoch = list_batches(loader)
    for batch in loader:
        batches += list_batches([batch])
        torch.save(loader.state_dict(), buffer := io.BytesIO())
        states[len(batches)] = buffer.getvalue()
    finished_state = loader.state_dict()
    next_epoch = list_batches(loader)
    assert first_epoch != batches != next_epoch
    for batches_done in (3, 8, 12):
        loader = make_loader()
        loader.load_state_dict(torch.load(io.BytesIO(states[batches_done])))
        assert list_batches(loader) == batches[batches_done:]
        assert list_batches(loader) == next_epoch
    loader = make_loader()
    loader.load_state_dict(finished_state)
    assert list_batches(loader) == next_epoch


def test_stream_state_resumes_within_a_batch_and_rejects_another_order(store_path):
    store = TokenStore.open(store_path)
    stream, resumed = TokenStream(store, 4), TokenStream(store, 4)
    rows = iter(stream)
    for _ in range(10):
        next(rows)
    resumed.load_state_dict(state := stream.state_dict())
    assert [row["key"] for row in resumed] == [row["key"] for row in rows]
    with pytest.raises(ValueError, match="batch_size=4, but now batch_size=5"):
        TokenStream(store, 5).load_state_dict(state)
    next(iter(DataLoader(stream, 4, num_workers=1, multiprocessing_context="fork")))
    with pytest.raises(TnfError, match="StatefulDataLoader"):
        stream.state_dict()


def test_store_without_committed_rows_is_empty(store_path, tmp_path):
    manifest = Manifest.read(Storage(store_path))
    updates = {"rows": 0, "index_starts": [], "complete": False}
    (tmp_path / "zarr.json").write_bytes(manifest.model_copy(update=updates).to_zarr_group())
    store = TokenStore.open(tmp_path, allow_incomplete=True, columns=["caption"])
    assert len(store) == len(store.index) == store.index_dataset.count_rows() == 0
    assert store.read([]).shape == (0, 16, 8)
    assert store.decode_rows([]) == list(TokenStream(store, min_psnr=3)) == []
    assert list(TokenBatchSampler(store, 4)) == []


@pytest.mark.parametrize("is_remote", [False, True])
def test_open_reader_keeps_its_rows_when_the_last_files_are_replaced(
    tnf, model, tmp_path, monkeypatch, is_remote
):
    monkeypatch.setattr("tnf_core.store.planning._MAX_INDEX_FILE_ROWS", 16)
    monkeypatch.setattr("tnf_core.store.tables.INDEX_ROW_GROUP_SIZE", 5)
    monkeypatch.setattr("tnf_core.store.index_cache._MAX_CACHE_BYTES", 10_000)
    monkeypatch.setattr("tnf_core.store.parquet_reads._TAIL_BYTES", 100)
    url = f"memory://{tmp_path}/store" if is_remote else tmp_path / "store"
    shards = data.write_shards(tmp_path / "shards", 40, 20)
    tnf("tokenize", shards / "000.tar", url, "--model", model)
    store = TokenStore.open(url, columns=["crop_box"])
    dataset, keys = store.index_dataset, [f"{row:05d}" for row in range(40)]
    assert store[39]["key"] == keys[39]
    tnf("tokenize", shards, url, "--model", model, "--append")
    order = np.random.default_rng(0).permutation(40)
    assert [store[row]["key"] for row in order] == [keys[row] for row in order]
    assert [row["key"] for row in store.__getitems__(order)] == [keys[row] for row in order]
    assert store[17]["crop_box"] == (0, 0, 24, 24)
    assert len(store.fetcher.index_cache._entries) == 2
    assert dataset.to_table().equals(store.index)
    assert store.index_dataset.count_rows(filter=pc.field("label") == 0) == 14
    assert dataset.to_table(columns=["key"])["key"].to_pylist() == keys
    assert TokenStore.open(url).manifest.label_counts == {0: 20, 1: 20, 2: 20}
    if is_remote:
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("count", [200_001, 1 << 18])
def test_long_permutation_is_a_uniform_bijection(count):
    images = Permutation(count, np.random.default_rng(0)).map_indices(np.arange(count))
    assert np.array_equal(np.sort(images), np.arange(count))
    assert abs(np.corrcoef(images[1:], images[:-1])[0, 1]) < 0.01
    assert abs(np.corrcoef(images, np.arange(count))[0, 1]) < 0.01


@pytest.mark.parametrize("has_signal_hash", [True, False])
@pytest.mark.parametrize("signal_count", [40, 5, 1])
def test_learn_does_not_train_on_copies_of_held_out_signals(
    tnf, model, tmp_path, signal_count, has_signal_hash
):
    members = []
    for index in range(80):
        members.append((f"{index:05d}.png", data.make_png(index % signal_count)))
        members.append((f"{index:05d}.json", f'{{"id": {index}}}'.encode()))
    (tmp_path / "a.tar").write_bytes(data.make_tar(members))
    flags = ["--model", model, "--flips", "--set", "run.batch=1"]
    tnf("tokenize", tmp_path / "a.tar", tmp_path / "store", *flags)
    store = TokenStore.open(tmp_path / "store")
    if not has_signal_hash:
        store.manifest.builtin_columns.remove("signal_hash")
    dataset = TokenDataset(store, 16, seed=0)
    assert dataset.is_held_out == (signal_count > 1)
    held_out = {row // 2 % signal_count for row in dataset.held_out_rows if dataset.is_held_out}
    expected = store.read([row for row in range(160) if row // 2 % signal_count not in held_out])
    training = dataset.sample_subset(999)
    assert len(training) == len(expected) >= 80
    assert torch.equal(training.unique(dim=0), expected.unique(dim=0))


def test_label_counts_come_from_the_manifest_or_else_the_index(store_path, tmp_path):
    path = shutil.copytree(store_path, tmp_path / "store")
    recorded, scanned = (TokenDataset(TokenStore.open(path), 4, seed=0) for _ in range(2))
    scanned.store.manifest.label_counts = None
    assert scanned.count_labels() == {0: 30, 1: 30, 2: 30}
    shutil.rmtree(path / "index.parquet")
    assert recorded.count_labels() == {0: 30, 1: 30, 2: 30}
