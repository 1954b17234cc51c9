"""Stores, encoders and interrupted runs of format 2 keep their meaning."""

import json
import shutil
from datetime import UTC, datetime

import fsspec
import numpy as np
import pytest
import torch

from tests import data
from tnf_core import Encoder, TokenStore

FIXTURES = data.ROOT / "tests/fixtures/format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
ARRAYS = dict(np.load(FIXTURES / "expected.npz"))


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)


def assert_recorded_rows(store, tolerance):
    tokens = torch.cat([store[row]["tokens"] for row in range(len(store))])
    np.testing.assert_allclose(tokens, ARRAYS["tokens"], atol=tolerance)
    assert store.index.select(list(EXPECTED["index"])).to_pydict() == EXPECTED["index"]
    assert store.failures["key"].to_pylist() == EXPECTED["failures"]["key"]
    assert store.classes == EXPECTED["classes"]


def test_store_has_its_recorded_rows(tnf):
    tnf("verify", FIXTURES / "tokens.zarr")
    store = TokenStore.open(FIXTURES / "tokens.zarr")
    assert_recorded_rows(store, tolerance=0)
    np.testing.assert_allclose(store.decode_rows([4])[0], ARRAYS["decoded"], atol=1e-3)


def test_encoder_infers_as_recorded():
    _, mean, std = Encoder.load(FIXTURES / "encoder").infer(torch.tensor(ARRAYS["given"]))
    np.testing.assert_allclose(mean, ARRAYS["mean"], atol=1e-3)
    np.testing.assert_allclose(std, ARRAYS["std"], atol=1e-3)


def test_interrupted_commit_resumes_without_repeating_work(tnf, tmp_path):
    memory = fsspec.filesystem("memory")
    for shard in (FIXTURES / "inputs").iterdir():
        memory.pipe_file(path := f"/format-2/{shard.name}", shard.read_bytes())
        memory.store[path].created = datetime(2027, 1, 1, tzinfo=UTC)
    store = shutil.copytree(FIXTURES / "interrupted.zarr", tmp_path / "store")
    flags = ["--model", FIXTURES / "tokens.zarr/model", "--max-failures", 1]
    assert "tokenized 6 samples" in tnf("tokenize", "memory:///format-2", store, *flags).log
    memory.rm("/format-2", recursive=True)
    tnf("verify", store)
    # One int8 step, for rounding that differs between machines.
    assert_recorded_rows(TokenStore.open(store), np.abs(ARRAYS["tokens"]).max() / 100)
