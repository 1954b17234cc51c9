"""`--tokens fNcM` in the settings and on the command line."""

import io
import json
import math

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

from jobs import config_loader
from tests import data
from tests.jobs.test_learning import TINY
from tnf_core import Tokenizer, TokenStore
from tnf_core.config import Config
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.errors import TnfError
from tnf_core.kinds.base import Kind, Reading

GRID_SETTINGS = data.to_set_flags(*data.SMALL, "tokens=f4c8", "train.steps=3")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return data.write_shards(tmp_path_factory.mktemp("shards"), 12)


@pytest.fixture(scope="module")
def grid_model(tnf, shards, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid") / "model"
    tnf("fit", shards, directory, *GRID_SETTINGS)
    return directory


@pytest.mark.parametrize(
    ("assignments", "cell_size", "tokens"),
    [
        (["tokens=f8c16", "signal.size=178"], 8, (23 * 23, 16)),
        (["tokens=F16C32", "signal.size=16x33"], 16, (3, 32)),
        (["tokens=f8c4", "signal.size=4096"], 8, (512 * 512, 4)),
        (["signal.resize=native", "signal.size=64"], 8, (64, 16)),
        (["signal.resize=bucket", "signal.size=64", "tokens=auto"], 8, (64, 16)),
        (["tokens=16x8"], None, (16, 8)),
    ],
)
def test_tokens_resolve_to_cell_size_and_token_shape(assignments, cell_size, tokens):
    config = data.make_config(*assignments, base=[])
    for parsed in (config, Config.model_validate_json(config.model_dump_json())):
        assert (parsed.cell_size, parsed.tokens) == (cell_size, tokens)


def test_token_count_follows_inferred_series_length():
    config = data.make_config("tokens=f16c4", preset="series", base=[])
    signal = config.signal.model_copy(update={"size": (100,), "channels": 1})
    assert config.with_signal(signal).tokens == (7, 4)
    assert config.get_token_grid([33]) == (3,)


def test_later_layer_replaces_grid_tokens():
    config = data.make_config("tokens=16x8", preset="image-f8c16", base=[])
    assert (config.cell_size, config.tokens) == (None, (16, 8))


@pytest.mark.parametrize(
    ("preset", "assignment", "message"),
    [
        ("image", "tokens=f0c16", "must be positive"),
        ("image", "tokens=f8c0", "must be positive"),
        ("image", "tokens=f8", "as in f8c16"),
        ("image", "tokens=f500c16", "250000 grid points"),
        ("image", "cell_size=8", "set tokens instead"),
        ("image-attention", "tokens=f8c16", "requires decoder.kind=local"),
        ("radiance", "tokens=f8c16", "signals on a grid"),
        ("imagenet-256", "signal.resize=native", "tokens=256x16 is for one image size"),
    ],
)
def test_invalid_grid_settings_are_rejected(preset, assignment, message):
    layers = [config_loader.read_preset(preset), config_loader.parse_overrides([assignment], {})]
    with pytest.raises(TnfError, match=message):
        config_loader.resolve_config(layers)


def test_tokenize_accepts_another_size_and_store_tokenizer_matches(
    tnf, shards, grid_model, tmp_path
):
    assert json.loads((grid_model / "model.json").read_text())["config"]["tokens"] == "f4c8"
    tnf("tokenize", shards, tmp_path / "tokens.zarr", "--model", grid_model, "--size", "13x18")
    store = TokenStore.open(tmp_path / "tokens.zarr")
    tokens = store.read([3])
    assert tokens.shape == (1, 4 * 5, 8)
    assert store.tokenizer.decode(tokens).shape == (1, 3, 13, 18)
    (tmp_path / "3.png").write_bytes(data.make_png(3))
    expected = store.tokenizer.encode(store.tokenizer.read(tmp_path / "3.png"))
    torch.testing.assert_close(tokens.float(), expected, atol=0.02, rtol=0.01)


def test_fine_tuning_accepts_another_size(tnf, shards, grid_model, tmp_path):
    tnf("fit", shards, tmp_path / "model", "--from", grid_model, "--size", 10, "--steps", 2)


def test_tokenize_names_settings_that_differ_from_model(tnf, shards, model, grid_model, tmp_path):
    def get_error(model_directory, *options):
        arguments = [shards, tmp_path / "tokens.zarr", "--model", model_directory, *options]
        return tnf("tokenize", *arguments, code=1).error

    error = get_error(model, "--size", 32)
    assert "signal.size is [24, 24] (requested: [32, 32])" in error
    assert "--tokens f8c16" in error
    assert "another output" not in error
    assert "--tokens f8c16" in get_error(model, "--resize", "native")
    assert "tokens is f4c8 (requested: f8c8)" in get_error(grid_model, "--tokens", "f8c8")
    assert not (tmp_path / "tokens.zarr").exists()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_native_store_of_windowed_image_matches_single_pass(
    tnf, grid_model, tmp_path, monkeypatch, mode
):
    image = Image.fromarray(data.PHOTO[:90, :101]).convert(mode)
    (tmp_path / "images").mkdir()
    image.save(tmp_path / "images/a.png")
    pixels = np.array(image.convert("RGB")).transpose(2, 0, 1)
    expected = Tokenizer.load(grid_model).encode(np.stack([pixels, pixels[..., ::-1]]))
    monkeypatch.setattr("tnf_core.formats.image._STRIP_PIXEL_COUNT", 4000)
    monkeypatch.setattr("tnf_core.decoders.local.variable_shape._MAX_WINDOW_ELEMENTS", 1)
    options = ["--model", grid_model, "--resize", "native", "--flips"]
    tnf("tokenize", tmp_path / "images", tmp_path / "tokens.zarr", *options)
    stored = zarr.open_group(tmp_path / "tokens.zarr", mode="r")["tokens"][:]
    np.testing.assert_allclose(stored, expected.flatten(0, 1), atol=0.02, rtol=0.01)


def test_series_of_several_lengths_round_trip_and_train_a_prior(tnf, tmp_path):
    (tmp_path / "series").mkdir()
    lengths = [3, *range(40, 100, 5)]
    series = [10 + np.sin(np.arange(length) / 6 + length) for length in lengths]
    for index, values in enumerate(series):
        np.save(tmp_path / f"series/{index:02d}.npy", values)
    store_path = tmp_path / "out/tokens.zarr"
    options = ["--preset", "series", "--tokens", "f8c4", "--steps", 2]
    tnf("run", tmp_path / "series", tmp_path / "out", *options)
    token_counts = TokenStore.open(store_path).index["token_count"].to_pylist()
    assert token_counts == [math.ceil(length / 8) for length in lengths]
    tnf("decode", store_path, tmp_path / "decoded")
    for file, values in zip(sorted(tmp_path.glob("decoded/*.npy")), series, strict=True):
        np.testing.assert_allclose(np.load(file), values, atol=0.1)
    tnf("learn", store_path, tmp_path / "out", "--only", "prior", "--steps", 1, *TINY)


class Volume(Kind):
    extensions = ("npy",)

    def read(self, data, extension):
        return Reading(np.load(io.BytesIO(data))[None])


def test_volume_of_another_shape_is_a_sample_failure(tnf, tmp_path):
    (tmp_path / "volumes").mkdir()
    for index, shape in enumerate([(5, 6, 9)] * 3 + [(5, 6, 30)]):
        np.save(tmp_path / f"volumes/{index}.npy", np.random.default_rng(index).random(shape))
    flags = data.to_set_flags(f"signal.kind={__name__}.Volume", "signal.size=5x6x9")
    options = [*GRID_SETTINGS, *flags, "--max-failures", 1]
    log = tnf("run", tmp_path / "volumes", tmp_path / "out", *options).log
    assert "the signal has shape (5, 6, 30), but signal.size is (5, 6, 9)" in log
    assert TokenStore.open(tmp_path / "out/tokens.zarr").read([0, 1, 2]).shape == (3, 2 * 2 * 3, 8)


def test_worker_encodes_large_signals_before_decoding_more(
    tnf, shards, grid_model, tmp_path, monkeypatch
):
    signal_counts, encode_signals = [], BatchEncoder.__call__

    def record_signal_count(encoder, signals):
        signal_counts.append(len(signals))
        return encode_signals(encoder, signals)

    monkeypatch.setattr(BatchEncoder, "__call__", record_signal_count)
    monkeypatch.setattr("pipeline.stages.tokenize.decoding._MAX_BATCH_BYTES", 4 * 3 * 24 * 24)
    tnf("tokenize", shards, tmp_path / "tokens.zarr", "--model", grid_model, "--resize", "native")
    assert signal_counts == [5, 5, 2]
    expected = Tokenizer.load(grid_model).encode(data.make_images(range(12)))
    tokens = TokenStore.open(tmp_path / "tokens.zarr").read(range(12))
    torch.testing.assert_close(tokens, expected, atol=0.02, rtol=0.01)
