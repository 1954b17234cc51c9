"""`TokenStream` with different DataLoader worker counts, and under distributed launchers."""

import json
import os
import subprocess
import sys
import tempfile

import fsspec
import pytest
import torch
from torch.utils.data import DataLoader

from tests import data
from tnf_core import TnfError, TokenStore, TokenStream
from tnf_core.store.row_fetcher import RowFetcher

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
ROW_COUNT = 200


@pytest.fixture
def store_path(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", ROW_COUNT)
    tnf("tokenize", shards, tmp_path / "store", "--model", model)
    return tmp_path / "store"


def make_stream(store_path):
    store = TokenStore.open(store_path)
    return TokenStream(store, 3, window_megabytes=48 * store.layout.record_bytes / 2**20)


def make_loader(stream, worker_count, **options):
    context = "fork" if worker_count else None
    return DataLoader(
        stream, 3, num_workers=worker_count, multiprocessing_context=context, **options
    )


def read_keys(loader):
    return [int(key) for batch in loader for key in batch["key"]]


def test_order_and_resume_do_not_depend_on_worker_count(store_path):
    stream = make_stream(store_path)
    expected = read_keys(make_loader(stream, 0))
    assert sorted(expected) == list(range(ROW_COUNT))
    for worker_count, batches_done in [(1, 0), (2, 0), (3, 0), (0, 19), (2, 19), (5, 33), (3, 66)]:
        stream.set_epoch(0, batches_done)
        assert read_keys(make_loader(stream, worker_count)) == expected[3 * batches_done :]
    stream.set_epoch(0)
    tokens = torch.cat([batch["tokens"] for batch in make_loader(stream, 3)])
    assert torch.equal(tokens, stream.store.read(expected))


def test_each_iteration_is_the_next_epoch(store_path):
    stream, expected = make_stream(store_path), []
    for epoch in range(6):
        stream.set_epoch(epoch)
        expected.append(read_keys(make_loader(stream, 0)))
    assert len(set(map(tuple, expected))) == 6
    stream = make_stream(store_path)
    persistent = make_loader(stream, 2, persistent_workers=True)
    loaders = [make_loader(stream, 0), persistent, persistent, make_loader(stream, 3)]
    assert [read_keys(loader) for loader in loaders] == expected[:4]
    stream.set_epoch(4, batches_done=10)
    assert [read_keys(persistent), read_keys(persistent)] == [expected[4][30:], expected[5]]


def test_workers_download_each_row_once_and_leave_no_file(store_path, tmp_path, monkeypatch):
    log_path, fetch_rows = tmp_path / "row_counts", RowFetcher.fetch_rows

    def fetch_and_log_rows(fetcher, rows, names=()):
        with log_path.open("a") as log:
            log.write(f"{len(rows)}\n")
        return fetch_rows(fetcher, rows, names)

    url = f"memory://{tmp_path}"
    fsspec.filesystem("memory").put(str(store_path), url, recursive=True)
    expected = list(make_loader(make_stream(store_path), 0))
    monkeypatch.setattr(RowFetcher, "fetch_rows", fetch_and_log_rows)
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    for batch, expected_batch in zip(make_loader(make_stream(url), 3), expected, strict=True):
        assert batch["key"] == expected_batch["key"]
        assert torch.equal(batch["tokens"], expected_batch["tokens"])
        assert not list(temporary_directory.glob("tnf-*"))
    assert sum(map(int, log_path.read_text().split())) == ROW_COUNT


def test_accelerate_in_one_process_reads_all_rows_and_rejects_lost_position(store_path):
    accelerate = pytest.importorskip("accelerate")
    stream = make_stream(store_path)
    loader = accelerate.data_loader.prepare_data_loader(make_loader(stream, 0))
    first, second = read_keys(loader), read_keys(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(ROW_COUNT))
    stream.set_epoch(5, batches_done=2)
    with pytest.raises(TnfError, match=r"would replace set_epoch\(5, 2\)"):
        read_keys(loader)


SCRIPT = """
import json, os, sys
from pathlib import Path
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from tnf_core import TnfError, TokenStore, TokenStream

def write_result(result):
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(result))

def read_epochs(loader):
    return [[int(key) for batch in loader for key in batch["key"]] for _ in range(2)]

def run_rank(rank, stream):
    dist.init_process_group("gloo", f"file://{Path.cwd()}/rendezvous", rank=rank, world_size=2)
    write_result(read_epochs(DataLoader(stream, 4, num_workers=2)))

if __name__ == "__main__":
    mode, stream = sys.argv[1], TokenStream(TokenStore.open(sys.argv[2]), 4)
    if mode in ("fork", "spawn"):
        torch.multiprocessing.set_forkserver_preload(["torch", "tnf_core.store.stream"])
        torch.multiprocessing.start_processes(run_rank, (stream,), 2, start_method=mode)
    elif mode == "torchrun":
        dist.init_process_group("gloo")
        write_result(read_epochs(DataLoader(stream, 4)))
    elif mode == "accelerate":
        from accelerate import Accelerator
        accelerator, errors = Accelerator(cpu=True), []
        for accelerator.dataloader_config.dispatch_batches in (None, False):
            try:
                read_epochs(accelerator.prepare(DataLoader(stream, 4)))
            except TnfError as error:
                errors.append(str(error))
        assert len(errors) == 2 and all("would shard them again" in error for error in errors)
        write_result(read_epochs(DataLoader(stream, 4)))
    else:
        import lightning
        epochs = [[], []]

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                epochs[self.current_epoch] += map(int, batch["key"])
                return self.weight * batch["tokens"].mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        model = Model()
        model.weight = torch.nn.Parameter(torch.ones(()))
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True
        ).fit(model, DataLoader(stream, 4, num_workers=2, multiprocessing_context="fork"))
        write_result(epochs)
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["torchrun", "accelerate", "lightning", "fork", "spawn"])
def test_stream_created_before_process_group_partitions_each_epoch(store_path, tmp_path, mode):
    if mode in ("accelerate", "lightning"):
        pytest.importorskip(mode)
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = launcher if mode in ("torchrun", "accelerate") else []
    subprocess.run(
        [sys.executable, *launcher, "train.py", mode, store_path],
        cwd=tmp_path,
        env=os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=180,
    )
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for first, second in zip(*ranks, strict=True):
        assert len(first) == len(second)
        assert sorted(first + second) == list(range(ROW_COUNT))
    assert ranks[0][0] != ranks[0][1]
