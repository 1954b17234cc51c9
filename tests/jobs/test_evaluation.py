"""`tnf eval` and `tnf.evaluate` agree with scores computed from decoded stores."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import xarray
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import tnf as tnf_api
from tests import data
from tests.docs import extract_code_blocks
from tests.fake_cuda import enable_fake_cuda
from tests.tnf_core.test_evaluation_metrics import SSIM_OPTIONS
from tnf_core import Encoder, Prior, Tokenizer, TokenStore

FIXTURES = data.ROOT / "tests/fixtures/format-1"
TEST_INDICES = range(200, 212)


def evaluate(tnf, *arguments):
    def reject_constant(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(tnf("eval", *arguments, "--json").out, parse_constant=reject_constant)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index in TEST_INDICES:
        (directory / f"{index}.png").write_bytes(data.make_png(index))
    return directory


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_image_scores_equal_scikit_image_on_the_store(tnf, model, images, tmp_path, dtype):
    flags = ("--set", f"store.dtype={dtype}")
    tnf("tokenize", images, tmp_path, "--model", model, *flags)
    decoded = torch.stack(TokenStore.open(tmp_path).decode_rows(range(12))).numpy()
    originals = data.make_images(TEST_INDICES).numpy()
    pairs = list(zip(originals, decoded, strict=True))
    psnrs = [peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]
    ssims = [structural_similarity(*pair, channel_axis=0, **SSIM_OPTIONS) for pair in pairs]

    scores = evaluate(tnf, model, images, *flags)
    assert (scores["sample_count"], scores["floats_per_sample"]) == (12, 128)
    assert scores["psnr"] == pytest.approx(np.mean(psnrs), abs=1e-3)
    assert scores["ssim"] == pytest.approx(np.mean(ssims), abs=1e-4)
    errors = np.abs(decoded - originals).swapaxes(0, 1).reshape(3, -1)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean(1)), rel=1e-3)
    assert scores["max_error"] == pytest.approx(errors.max(1), rel=1e-3)
    expected_keys = [f"{TEST_INDICES[index]}.png" for index in np.argsort(psnrs)[:5]]
    assert [sample["key"] for sample in scores["worst_samples"]] == expected_keys
    assert 64 < scores["patch_pca"]["floats_per_sample"] <= 128


def test_function_returns_the_json_and_the_text_shows_it(tnf, model, images):
    train = model.parent / "shards"
    scores = tnf_api.evaluate(model, images, train=train, limit=5)
    assert scores == evaluate(tnf, model, images, "--train", train, "--limit", 5)
    assert (scores["sample_count"], scores["patch_pca"]["training_sample_count"]) == (5, 100)
    lines = tnf("eval", model, images, "--train", train, "--limit", 5).out.splitlines()
    expected = ["PSNR", "(dB)", f"{scores['psnr']:.2f}", f"{scores['patch_pca']['psnr']:.2f}"]
    assert expected in [line.split() for line in lines]
    assert "was fitted on this input" in tnf("eval", model, train).log


def test_documented_calls_run(tnf, model, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "out/model")
    for name in ("photos", "test-photos"):
        shutil.copytree(images, name)
    for line in extract_code_blocks("docs/evaluation.md", "sh")[0].splitlines():
        tnf(*shlex.split(line)[1:])
    exec(extract_code_blocks("docs/evaluation.md", "python")[0], variables := {})
    assert abs(variables["gain"]) < 10


def test_unreadable_samples_are_reported(tnf, model, tmp_path):
    (tmp_path / "bad\x1b.png").write_text("text")
    assert "no readable sample" in tnf("eval", model, tmp_path, code=1).error
    (tmp_path / "good\x1b.png").write_bytes(data.make_png(0))
    scores = evaluate(tnf, model, tmp_path)
    assert (scores["sample_count"], scores["failure_count"], scores["patch_pca"]) == (1, 1, None)
    result = tnf("eval", model, tmp_path)
    assert "1 unreadable" in result.log and "\x1b" not in result.out + result.log


def test_native_sizes_are_scored_whole(tnf, images, tmp_path):
    tnf("fit", images, tmp_path / "model", *data.to_set_flags(*data.SMALL), "--tokens", "f4c8")
    tokenizer, psnrs = Tokenizer.load(tmp_path / "model"), []
    (tmp_path / "test").mkdir()
    for height, width in [(30, 50), (41, 17), (30, 50)]:
        pixels = data.PHOTO[50 * len(psnrs) :][:height, 200 : 200 + width]
        Image.fromarray(pixels).save(tmp_path / f"test/{len(psnrs)}.png")
        image = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
        decoded = tokenizer.decode(tokenizer(image), shape=(height, width))
        psnrs.append(peak_signal_noise_ratio(image.numpy(), decoded.numpy()))
    scores = evaluate(tnf, tmp_path / "model", tmp_path / "test", "--resize", "native")
    assert scores["psnr"] == pytest.approx(np.mean(psnrs), abs=0.02)
    assert scores["floats_per_sample"] == pytest.approx(8 * (2 * 8 * 13 + 11 * 5) / 3)


@pytest.mark.parametrize(
    ("run", "inputs"),
    [
        ("audio-local", "audio"),
        ("ct-local", "ct"),
        ("ct-attention", "ct"),
        ("series-local", "series"),
        ("radiance-local", "scene"),
        ("lightfield-lightfield", "scene"),
    ],
)
def test_psnr_of_each_signal_type_equals_that_of_a_store(tnf, run, inputs, tmp_path):
    model, inputs = FIXTURES / "runs" / run / "model", FIXTURES / "inputs" / inputs
    tnf("tokenize", inputs, tmp_path, "--model", model)
    psnrs = TokenStore.open(tmp_path).index["psnr"].to_numpy()
    scores = evaluate(tnf, model, inputs)
    assert scores["sample_count"] == len(psnrs)
    assert scores["psnr"] == pytest.approx(psnrs.mean(), abs=0.02)
    assert -1 < scores["ssim"] <= 1 and scores["patch_pca"]["psnr"] > 0
    assert len(scores["rmse"]) == len(scores["channels"])
    assert "Worst samples" in tnf("eval", model, inputs).out


def test_field_errors_are_in_its_units_and_skip_the_mask(tnf, tmp_path):
    waves = np.sin(np.arange(20)[:, None, None] + np.add.outer(np.arange(16), np.arange(24)) / 5)
    values = np.stack([290 + 10 * waves, 1e5 + 500 * waves**2], axis=1).astype(np.float32)
    values[:, 0, :5, :9] = np.nan
    dims = ("time", "y", "x")
    xarray.Dataset({"sst": (dims, values[:, 0]), "slp": (dims, values[:, 1])}).to_netcdf(
        path := tmp_path / "field.nc"
    )
    flags = ("--preset", "field", "--tokens", "f8c4", "--steps", 2, "--variables", "sst,slp")
    tnf("run", path, tmp_path / "out", *flags)
    decoded = torch.stack(TokenStore.open(tmp_path / "out/tokens.zarr").decode_rows(range(20)))
    errors = np.abs(decoded.numpy() - values)
    scores = evaluate(tnf, tmp_path / "out", path)
    assert scores["channels"] == ["sst", "slp"]
    assert scores["rmse"] == pytest.approx(np.nanmean(errors**2, (0, 2, 3)) ** 0.5, rel=0.02)
    assert scores["max_error"] == pytest.approx(np.nanmax(errors, (0, 2, 3)), rel=0.02)
    assert "need 2D signals of 1 or 3" in tnf("eval", tmp_path / "out", path, "--fid", code=1).error


@pytest.fixture(scope="module")
def learned(tnf, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("learned")
    tnf("tokenize", model.parent / "shards", directory / "tokens.zarr", "--model", model)
    sizes = [f"{x}.{y}" for x in ("prior", "encoder") for y in ("width=32", "depth=1", "batch=8")]
    tnf("learn", directory / "tokens.zarr", directory, "--steps", 2, *data.to_set_flags(*sizes))
    return directory


@pytest.mark.slow
def test_prior_scores_equal_a_direct_computation(tnf, learned, images):
    scores = evaluate(tnf, learned, images)["prior"]
    prior, store = Prior.load(learned), TokenStore.open(learned / "tokens.zarr")
    tokens = prior.sample(12)
    differences = (tokens[:, None] - store.read(range(100))) / store.token_std
    distances, rows = differences.flatten(2).norm(dim=2).min(dim=1)
    assert scores["nearest_row_distance"] == pytest.approx(np.median(distances), rel=1e-3)
    assert scores["closest_samples"][0]["row"] == rows[distances.argmin()]
    first, second = (
        signals.view(12, 3, 8, 3, 8, 3).mean((3, 5)).flatten(1).double().numpy()
        for signals in (prior.tokenizer.decode(tokens), data.make_images(TEST_INDICES).contiguous())
    )
    first_cov, second_cov = np.cov(first.T), np.cov(second.T)
    root_trace = np.sqrt(np.linalg.eigvals(first_cov @ second_cov).real.clip(0)).sum()
    expected = np.square(first.mean(0) - second.mean(0)).sum() - 2 * root_trace
    expected += np.trace(first_cov + second_cov)
    assert scores["frechet_distance"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_encoder_scores_match_inference_on_other_masks(tnf, learned, images):
    context = evaluate(tnf, learned, images)["encoder"]["contexts"][-1]
    truth = data.make_images(TEST_INDICES)
    is_hidden = torch.rand(12, 1, 24, 24, generator=torch.Generator().manual_seed(1)) > 0.3
    _, mean, std = Encoder.load(learned).infer(truth.masked_fill(is_hidden, torch.nan))
    is_covered = (mean - truth).abs() <= 1.645 * std
    assert context["context_size"] == 0.3
    expected_psnr = -10 * (mean - truth).square().mean((1, 2, 3)).log10().mean()
    assert context["psnr"] == pytest.approx(float(expected_psnr), abs=1)
    expected_coverage = is_covered[is_hidden.expand_as(truth)].float().mean()
    assert context["coverage"] == pytest.approx(float(expected_coverage), abs=0.03)


@pytest.mark.slow
def test_gpu_gives_the_same_scores(tnf, learned, images):
    expected = evaluate(tnf, learned, images, "--limit", 3)
    with enable_fake_cuda() as mode:
        actual = evaluate(tnf, learned, images, "--limit", 3)
    assert mode.gpu_call_count
    for name in ("psnr", "ssim"):
        assert actual[name] == pytest.approx(expected[name], rel=0.01)
        assert actual["patch_pca"][name] == pytest.approx(expected["patch_pca"][name], rel=0.01)


@pytest.mark.slow
def test_prior_without_its_store_is_scored_without_rows(tnf, learned, images, tmp_path):
    shutil.copytree(learned / "prior", tmp_path / "prior")
    result = tnf("eval", tmp_path, images)
    assert "pass --store" in result.log and "training row" not in result.out
    assert "training row" in tnf("eval", tmp_path, images, "--store", learned / "tokens.zarr").out
    other_store = FIXTURES / "runs/image-local/tokens.zarr"
    assert "not a store of" in tnf("eval", tmp_path, images, "--store", other_store, code=1).error
