"""Stores, models and interrupted runs of each released format keep their meaning."""

import json
import shutil
from datetime import UTC, datetime

import fsspec
import numpy as np
import pytest
import torch

from tests import data
from tnf_core import Encoder, Prior, Tokenizer, TokenStore

FIXTURES = data.ROOT / "tests/fixtures/format-1"


def parametrize_directories(pattern):
    directories = sorted(FIXTURES.glob(pattern))
    assert directories, pattern
    names = [str(directory.relative_to(FIXTURES)) for directory in directories]
    return pytest.mark.parametrize("directory", directories, ids=names)


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def assert_matches(actual, directory, name):
    expected = np.load(directory / "expected.npz")[name]
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.ptp(expected), err_msg=name)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.suffix not in ("", ".html")}


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    """The expected values were computed in float32."""
    monkeypatch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)


@pytest.fixture(scope="module")
def recorded_inputs():
    """The input shards, at the URLs and revisions that the outputs record."""
    memory = fsspec.filesystem("memory")
    for shard in (FIXTURES / "inputs").rglob("*.tar"):
        path = f"/format-1/{shard.relative_to(FIXTURES / 'inputs')}"
        memory.pipe_file(path, shard.read_bytes())
        memory.store[path].created = datetime(2027, 1, 1, tzinfo=UTC)
    yield
    memory.rm("/format-1", recursive=True)


def test_bfloat16_run_gives_its_recorded_results(tnf):
    tnf("verify", FIXTURES / "tokens.zarr")
    store, expected = TokenStore.open(FIXTURES / "tokens.zarr"), np.load(FIXTURES / "results.npz")
    tokens, given = store.read(range(len(store))), torch.tensor(expected["given"])
    actual = {
        "decoded": store.tokenizer.decode(tokens),
        "encoded": store.tokenizer.encode(torch.tensor(expected["decoded"])),
        "sampled": store.tokenizer.decode(Prior.load(FIXTURES).sample(2)),
        "inferred": Encoder.load(FIXTURES).infer(given).mean,
    }
    assert store.index["key"].to_pylist() == expected["keys"].tolist()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=0.03, err_msg=name)


@parametrize_directories("runs/*")
def test_store_has_its_recorded_rows(tnf, directory):
    tnf("verify", directory / "tokens.zarr")
    store, expected = TokenStore.open(directory / "tokens.zarr"), read_expected(directory)
    arrays = np.load(directory / "expected.npz")
    assert np.array_equal(store.read(range(len(store))), arrays["tokens"])
    assert np.array_equal(store.token_mean, arrays["token_mean"])
    assert np.array_equal(store.token_std, arrays["token_std"])
    assert store.index.select(list(expected["index"])).to_pydict() == expected["index"]
    assert store.failures.to_pydict() == expected["failures"]
    assert store.classes == expected["classes"]


@parametrize_directories("runs/*")
def test_model_decodes_and_encodes_as_recorded(directory):
    expected, arrays = read_expected(directory), np.load(directory / "expected.npz")
    tokenizer = Tokenizer.load(directory / "model", allow_kind=expected["allow_kind"])
    assert_matches(tokenizer.decode(torch.tensor(arrays["tokens"][:2])), directory, "decoded")
    if "encoded" in arrays:
        assert_matches(tokenizer.encode(torch.tensor(arrays["decoded"])), directory, "encoded")
    if name := expected["observation"]:
        observation = tokenizer.read(FIXTURES / "observations" / name)
        assert_matches(tokenizer.encode(observation), directory, "solved")


@parametrize_directories("runs/*/*/prior")
def test_prior_samples_as_recorded(directory):
    tokens = Prior.load(directory).sample(2, seed=1, steps=8)
    assert_matches(tokens, directory.parents[1], f"{directory.parent.name}.sampled")


@parametrize_directories("runs/*/*/encoder")
def test_encoder_infers_as_recorded(directory):
    encoder, run_directory = Encoder.load(directory), directory.parents[1]
    path = FIXTURES / "observations" / read_expected(run_directory)["observation"]
    tokens, mean, std = encoder.infer(encoder.tokenizer.read(path))
    for name, values in {"tokens": tokens, "mean": mean, "std": std}.items():
        assert_matches(values, run_directory, f"{directory.parent.name}.{name}")


@pytest.mark.usefixtures("recorded_inputs")
@pytest.mark.parametrize("name", ["series-local", "ct-local"])
def test_rerun_of_finished_commands_changes_nothing(tnf, tmp_path, name):
    output_directory = shutil.copytree(FIXTURES / "runs" / name, tmp_path / name)
    expected, files = read_expected(output_directory), read_files(output_directory)
    source, *options = expected["run"]
    assert "up to date" in tnf("run", source, output_directory, *options).log
    for network, options in expected["learn"].items():
        tnf("learn", output_directory / "tokens.zarr", output_directory / network, *options)
    assert read_files(output_directory) == files


def resume_command(tnf, directory, tmp_path):
    output_directory = shutil.copytree(directory / "output", tmp_path / "output")
    paths = {"{output}": str(output_directory), "{runs}": str(FIXTURES / "runs")}
    arguments = read_expected(directory)["command"]
    for placeholder, path in paths.items():
        arguments = [argument.replace(placeholder, path) for argument in arguments]
    return output_directory, tnf(*arguments).log


@pytest.mark.usefixtures("recorded_inputs")
@parametrize_directories("interrupted/[fl]*")
def test_interrupted_training_resumes_from_its_checkpoint(tnf, directory, tmp_path):
    output_directory, log = resume_command(tnf, directory, tmp_path)
    expected = read_expected(directory)
    assert f"resuming from step {expected['step']}" in log
    (metadata,) = [*output_directory.glob("model.json"), *output_directory.glob("*/model.json")]
    history = json.loads(metadata.read_text())["history"]
    restored = [entry for entry in expected["history"] if entry["step"] <= expected["step"]]
    assert history[: len(restored)] == restored
    score = "loss" if "loss" in history[-1] else "psnr"
    assert history[-1][score] == pytest.approx(expected["history"][-1][score], rel=0.01)


@pytest.mark.usefixtures("recorded_inputs")
@parametrize_directories("interrupted/tokenize-*")
def test_interrupted_tokenizing_resumes_without_repeating_work(tnf, directory, tmp_path):
    output_directory, log = resume_command(tnf, directory, tmp_path)
    tnf("verify", output_directory)
    store, expected = TokenStore.open(output_directory), read_expected(directory)
    assert ("tokenized 9 samples" in log) == (directory.name == "tokenize-parts")
    assert store.index["key"].to_pylist() == expected["keys"]
    assert store.index["label"].to_pylist() == expected["labels"]
    np.testing.assert_allclose(store.read(range(len(store))), expected["tokens"], atol=0.01)
