"""A long fit on a GPU gets a larger decoder."""

import pytest

from tests import data
from tests.jobs.test_gpu import count_gpu_operations
from tnf_core import Tokenizer, TokenStore

FLAGS = ["--size=16", "--tokens=4x8", "--steps=2", "--set=train.gpu_batch=2"]


@pytest.mark.parametrize(
    ("flags", "min_steps", "expected"),
    [
        ([], 2, (192, 8)),
        ([], 3, (128, 4)),
        (["--set=decoder.blocks=2"], 2, (128, 2)),
        (["--preset=image-fast"], 2, (80, 2)),
    ],
)
def test_size_on_a_gpu(tnf, tmp_path, monkeypatch, flags, min_steps, expected):
    monkeypatch.setattr("pipeline.stages.fit.sizing._MIN_STEPS", min_steps)
    command = "run", data.write_shards(tmp_path / "shards", 10), tmp_path / "out", *FLAGS, *flags
    count_gpu_operations(tnf, command)
    tnf(*command, "--set=run.gpus=0")
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    for config in (store.manifest.config, store.tokenizer.config):
        assert (config.decoder.width, config.decoder.blocks) == expected
    preset_flags = ["--model", tmp_path / "out", "--preset=image", *flags]
    tnf("tokenize", tmp_path / "shards", tmp_path / "other.zarr", *preset_flags)


def test_size_on_a_cpu_is_kept_by_a_rerun_on_a_gpu(tnf, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.stages.fit.sizing._MIN_STEPS", 2)
    command = "fit", data.write_shards(tmp_path / "shards", 10), tmp_path / "model", *FLAGS
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tnf_core.artifacts.metadata.Metadata.write", lambda *_: 1 / 0)
        tnf(*command, "--set=run.gpus=0")
    count_gpu_operations(tnf, command)
    assert Tokenizer.load(tmp_path / "model").config.decoder.width == 128
