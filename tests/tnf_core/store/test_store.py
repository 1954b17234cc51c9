"""Reading, verifying and streaming a token store."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import xarray
import zarr
from torch.utils.data import DataLoader

from tests import data
from tnf_core import TnfError, Tokenizer, TokenStore, TokenStream
from tnf_core.errors import CorruptError


@pytest.fixture
def store_path(tnf, model, tmp_path, monkeypatch):
    """The path of a store of 71 rows from two shards, with 4 rows per token object."""
    monkeypatch.setattr("tnf_core.store.layout._MAX_CHUNKS_PER_OBJECT", 4)
    monkeypatch.setattr("tnf_core.store.planning._MAX_INDEX_FILE_ROWS", 32)
    shards = data.write_shards(tmp_path / "shards", 30, 41)
    tnf("tokenize", shards, tmp_path / "store", "--model", model)
    return tmp_path / "store"


@pytest.mark.filterwarnings("error::UserWarning")
def test_store_is_readable_with_zarr_xarray_and_pyarrow(store_path):
    store = TokenStore.open(store_path)
    data.assert_store_contains(store, range(71))
    tokens = xarray.open_zarr(store_path)["tokens"]
    assert tokens.dims == ("signal", "token", "channel")
    assert tokens.dtype == np.float16
    assert np.array_equal(tokens[[5, 70, 2]], store.read([5, -1, 2]))
    assert np.array_equal(zarr.open_array(store_path / "tokens", mode="r")[7], store[7]["tokens"])
    assert pq.read_table(store_path / "index.parquet").equals(store.index)
    assert pq.read_table(store_path / "failures.parquet").column_names == ["shard", "key", "error"]


def test_stored_statistics_match_stored_tokens(store_path):
    store = TokenStore.open(store_path)
    tokens = store.read(range(71))
    torch.testing.assert_close(store.token_mean, tokens.mean((0, 1)))
    torch.testing.assert_close(store.token_std, tokens.std((0, 1), correction=0))
    errors = (store.tokenizer.decode(tokens) - data.make_images(range(71))).square().mean((1, 2, 3))
    np.testing.assert_allclose(store.index["psnr"], -10 * errors.log10(), atol=0.05)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_read_store_already_used_by_parent(store_path, start_method):
    store = TokenStore.open(store_path)
    assert (store[3]["key"], store[3]["label"], len(store.index)) == ("00003", 0, 71)
    loader = DataLoader(
        store, 16, shuffle=True, num_workers=2, multiprocessing_context=start_method
    )
    all_indices = []
    for batch in loader:
        all_indices += (indices := [int(key) for key in batch["key"]])
        assert torch.equal(batch["tokens"], store.read(indices))
    assert sorted(all_indices) == list(range(71))


def test_out_of_range_index_and_boolean_mask_are_rejected(store_path):
    store = pickle.loads(pickle.dumps(TokenStore.open(store_path)))
    assert len(list(store)) == 71
    with pytest.raises(IndexError):
        store.read([71])
    with pytest.raises(TypeError):
        store.read(torch.ones(71, dtype=torch.bool))


def flip_bit(file, byte_offset):
    content = bytearray(file.read_bytes())
    content[byte_offset] ^= 1
    file.write_bytes(content)


def flip_bit_in_key_column(file):
    key_column = pq.read_metadata(file).row_group(0).column(1)
    flip_bit(file, key_column.data_page_offset + key_column.total_compressed_size - 1)


CORRUPTIONS = {
    "object_missing": lambda path: (path / "tokens/c/2/0/0").unlink(),
    "object_empty": lambda path: os.truncate(path / "tokens/c/2/0/0", 0),
    "object_truncated": lambda path: os.truncate(path / "tokens/c/2/0/0", 700),
    "row_bit_flip": lambda path: flip_bit(path / "tokens/c/2/0/0", -99),
    "header_bit_flip": lambda path: flip_bit(path / "tokens/c/2/0/0", 9),
    "object_replaced": lambda path: (path / "tokens/c/2/0/0").write_bytes(
        (path / "tokens/c/1/0/0").read_bytes()
    ),
    "index_missing": lambda path: (path / "index.parquet/000000000032.parquet").unlink(),
    "index_truncated": lambda path: os.truncate(path / "index.parquet/000000000032.parquet", 300),
    "key_bit_flip": lambda path: flip_bit_in_key_column(
        path / "index.parquet/000000000032.parquet"
    ),
    "model_replaced": lambda path: shutil.copytree(
        data.ROOT / "tests/fixtures/format-1/tokens.zarr/model", path / "model", dirs_exist_ok=True
    ),
    "weights_bit_flip": lambda path: flip_bit(path / "model/weights.safetensors", -5),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_store_raises_on_read_and_fails_verify(tnf, store_path, corruption):
    assert "all 71 rows are intact" in tnf("verify", store_path).out
    CORRUPTIONS[corruption](store_path)
    store = TokenStore.open(store_path)
    with pytest.raises(CorruptError):
        store.tokenizer.decode(store.read(range(71)))
    assert "warning" in tnf("verify", store_path, code=1).log


@pytest.mark.parametrize(
    "filename", ["tokens/zarr.json", "failures.parquet", "commits/000001.json"]
)
def test_verify_reports_missing_file_that_row_reads_do_not_need(tnf, store_path, filename):
    (store_path / filename).unlink()
    assert filename in tnf("verify", store_path, code=1).log


def test_newer_format_is_rejected_with_its_version(store_path):
    for file, section, load in [
        (store_path / "zarr.json", "attributes", lambda: TokenStore.open(store_path)),
        (store_path / "model/model.json", None, lambda: Tokenizer.load(store_path / "model")),
    ]:
        document = json.loads(file.read_text())
        (document[section] if section else document).update(format_version=7, config="new")
        file.write_text(json.dumps(document))
        with pytest.raises(TnfError, match="format version 7"):
            load()


def test_store_is_readable_without_ray_pipeline_or_zarr(store_path):
    script = (
        "import sys; sys.modules.update(ray=None, pipeline=None, jobs=None, zarr=None);"
        f"from tnf_core import TokenStore; s = TokenStore.open({str(store_path)!r});"
        "print(s.tokenizer.decode(s.read([0])).shape)"
    )
    assert b"[1, 3, 24, 24]" in subprocess.check_output([sys.executable, "-c", script])


def read_batch_keys(stream, worker_count):
    return [
        [int(key) for key in batch["key"]]
        for batch in DataLoader(stream, 4, num_workers=worker_count)
    ]


@pytest.mark.parametrize(("world_size", "worker_count"), [(1, 0), (3, 2)])
def test_streams_partition_rows_evenly_among_ranks(store_path, world_size, worker_count):
    store = TokenStore.open(store_path)
    streams = [
        TokenStream(store, 4, rank=rank, world_size=world_size) for rank in range(world_size)
    ]
    rank_batches = [read_batch_keys(stream, worker_count) for stream in streams]
    assert {len(batches) for batches in rank_batches} == {len(DataLoader(streams[0], 4))}
    keys = [key for batches in rank_batches for batch in batches for key in batch]
    assert len(set(keys)) == len(keys) == 71 // world_size * world_size
    row = next(iter(streams[0]))
    assert torch.equal(row["tokens"], store[int(row["key"])]["tokens"])


@pytest.mark.parametrize("batches_done", [1, 6, 17, 18])
def test_stream_resumes_mid_epoch_with_remaining_batches(store_path, batches_done):
    stream = TokenStream(TokenStore.open(store_path), 4, window_megabytes=0.003)
    first_epoch = read_batch_keys(stream, 2)
    stream.set_epoch(1)
    second_epoch = read_batch_keys(stream, 2)
    stream.set_epoch(1, batches_done=batches_done)
    assert read_batch_keys(stream, 2) == second_epoch[batches_done:]
    assert first_epoch != second_epoch
    assert first_epoch != read_batch_keys(
        TokenStream(stream.store, 4, seed=1, window_megabytes=0.003), 2
    )


def test_stream_close_does_not_join_prefetch_thread(store_path):
    """The garbage collector may close the stream during thread startup, when a join deadlocks."""
    stream = TokenStream(TokenStore.open(store_path), window_megabytes=0.003)
    fetch, completed_fetches, closed = stream._fetch_window, [], threading.Event()

    def fetch_blocking_after_first_call(*arguments):
        completed_fetches.append(not completed_fetches or closed.wait(20))
        return fetch(*arguments)

    stream._fetch_window = fetch_blocking_after_first_call
    next(rows := iter(stream))
    rows.close()
    assert completed_fetches == [True]
    closed.set()


def test_stream_shuffles_store_sorted_by_class(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", 1500)
    tnf("tokenize", shards, tmp_path / "s", "--model", model, "--set", "store.piece_size=512")
    stream = TokenStream(TokenStore.open(tmp_path / "s"), 32, window_megabytes=0.13)
    class_counts = [
        len({int(key) // 150 for key in batch["key"]}) for batch in DataLoader(stream, 32)
    ]
    # A uniformly random batch of 32 contains 9.7 of the 10 classes on average.
    assert np.mean(class_counts) > 9
