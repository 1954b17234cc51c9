"""The model that ships in the package."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from skimage import data as photographs
from skimage.metrics import peak_signal_noise_ratio

import tnf as api
from tests import data
from tests.jobs.test_commands import write_photos
from tnf_core import Tokenizer, TokenStore
from tnf_core.artifacts.pretrained import resolve_pretrained_name
from tnf_core.errors import TnfError

NAME = "pretrained:image-f8c16"


def test_model_beats_the_best_linear_code_of_an_unseen_photograph():
    pixels = photographs.coffee()[:256, 128:384] / np.float32(255)
    patches = pixels.reshape(32, 8, 32, 8, 3).swapaxes(1, 2).reshape(1024, -1)
    singular_values = np.linalg.svd(patches - patches.mean(0), compute_uv=False)
    linear_psnr = -10 * np.log10(np.square(singular_values[16:]).sum() / patches.size)
    tokenizer = Tokenizer.load(NAME)
    tokens = tokenizer(tokenizer.preprocess(pixels))
    assert tokens.shape == (1, 1024, 16) and not tokenizer.metadata.classes
    for perceptual, margin in ((False, 3), (True, 1)):
        decoded = tokenizer.decode(tokens, perceptual=perceptual)[0].permute(1, 2, 0).numpy()
        assert peak_signal_noise_ratio(pixels, decoded) > linear_psnr + margin


def test_tokenize_uses_the_pretrained_model_by_default(tnf, tmp_path):
    photos = write_photos(tmp_path / "photos", cat=2, horse=1)
    assert NAME in tnf("tokenize", photos, tmp_path / "store").log
    store = TokenStore.open(tmp_path / "store")
    assert store.classes == ["cat", "horse"] and store.tokenizer.has_perceptual_decoder
    tokenizer = Tokenizer.load(NAME)
    expected = tokenizer(tokenizer.preprocess(sorted(photos.rglob("*.png"))))
    torch.testing.assert_close(store.read(range(3)), expected, atol=0.05, rtol=0.01)
    native = api.tokenize(photos, tmp_path / "native", resize="native")
    assert native[0]["tokens"].shape == (9, 16)


@pytest.mark.parametrize("flags", [[], ["--preset=series"], ["--tokens=64x32"]])
def test_error_for_other_signals_names_the_model_option(tnf, tmp_path, flags):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.wav").write_bytes(b"RIFF")
    error = tnf("tokenize", tmp_path / "in", tmp_path / "store", *flags, code=1).error
    assert "pass --model" in error and str(data.ROOT) not in error


@pytest.mark.parametrize("step_count", [0, 3])
def test_fine_tuning_may_change_the_exact_steps(tmp_path, step_count):
    images, settings = data.make_images(range(12)), {"decoder.exact_steps": step_count}
    settings["train.rate"] = 1e-6
    tokenizers = (
        Tokenizer.load(NAME),
        api.fit(images, tmp_path / "model", parent=NAME, size=24, steps=1, settings=settings),
    )
    before, after = ((t.decode(t(images), shape=24) - images).square().mean() for t in tokenizers)
    assert 0.7 < after / before < 1 if step_count else 1 < after / before < 1.3


def test_existing_store_keeps_its_own_model_by_default(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", 4)
    tnf("tokenize", shards, tmp_path / "store", "--model", model, "--limit=2")
    assert NAME not in tnf("tokenize", shards, tmp_path / "store", "--append").log
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(4))


def test_model_is_evaluated_and_fine_tuned_without_being_modified(tnf, tmp_path):
    directory, shards = resolve_pretrained_name(NAME), data.write_shards(tmp_path / "shards", 12)
    modification_times = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    psnr = api.evaluate(NAME, shards, size=24)["psnr"]
    flags = "--size=24", "--steps=1", "--set=train.rate=1e-6"
    tnf("fit", shards, tmp_path / "model", "--from", NAME, *flags)
    assert api.evaluate(tmp_path / "model", shards)["psnr"] == pytest.approx(psnr, abs=0.05)
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == modification_times


@pytest.mark.parametrize("name", ["pretrained:", "pretrained:image", "pretrained:../pretrained"])
def test_unknown_name_is_an_error(name):
    with pytest.raises(TnfError, match=f"expected {NAME}"):
        Tokenizer.load(name)


@pytest.mark.slow
def test_wheel_includes_its_files(tmp_path):
    for name in ("tnf", "tnf_core", "pipeline", "jobs"):
        shutil.copytree(data.ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(data.ROOT / name, tmp_path)
    script = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    files = [path for path in resolve_pretrained_name(NAME).rglob("*") if path.is_file()]
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {str(path.relative_to(data.ROOT)) for path in files} <= {*wheel.namelist()}
