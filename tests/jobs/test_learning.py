"""`tnf learn`, and the commands that use its prior and encoder."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.encoders import (
    compute_exact_posterior,
    mask_random_points,
)
from benchmarks.prior import compute_covariance_error
from tests import data
from tests.jobs.test_kinds import RADIANCE, SLICES, save_arrays, write_scene
from tnf_core import Encoder, Prior, TnfError, TokenStore
from tnf_core.artifacts.filenames import CHECKPOINT_FILE
from tnf_core.evaluation.encoder_scores import project_images
from tnf_core.evaluation.metrics import compute_coverage
from tnf_core.evaluation.nearest_neighbors import find_nearest_rows
from tnf_core.formats.npy import read_array
from tnf_core.forward import Observed
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.synthetic import gaussian_process, phantoms
from tnf_core.training.trainer import Trainer

pytestmark = pytest.mark.slow

TINY = data.to_set_flags(
    *(
        f"{network}.{item}"
        for network in ("prior", "encoder")
        for item in ("width=32", "depth=2", "batch=32")
    )
)


@pytest.fixture(scope="module")
def gp_run(tmp_path_factory, tnf):
    directory = tmp_path_factory.mktemp("functions")
    tnf("pack", "generate:gp-matern", directory / "shards", "--count", 2500, "--size", 32)
    tnf(
        "run",
        directory / "shards",
        directory,
        "--preset",
        "series",
        "--tokens",
        "4x8",
        "--steps",
        1,
    )
    tnf("learn", directory / "tokens.zarr", directory, "--only", "prior", "--steps", 20, *TINY)
    tnf("learn", directory / "tokens.zarr", directory, "--only", "encoder", "--steps", 400, *TINY)
    return directory


@pytest.fixture(scope="module")
def brightness_run(tmp_path_factory, tnf, model):
    """A run on dark and light images, with the sparse numeric labels 3 and 70000."""
    directory = tmp_path_factory.mktemp("shades")
    images = (
        data.encode_image(data.make_pixels(n) // 4 + np.uint8(190 * (n % 2))) for n in range(200)
    )
    members = (
        (f"{n}.{extension}", content)
        for n, png in enumerate(images)
        for extension, content in (("png", png), ("cls", b"70000" if n % 2 else b"3"))
    )
    (directory / "a.tar").write_bytes(data.make_tar(members))
    tnf("tokenize", directory / "a.tar", directory / "tokens.zarr", "--model", model, "--flips")
    tnf(
        "learn",
        directory / "tokens.zarr",
        directory,
        "--steps",
        200,
        *TINY,
        "--set",
        "encoder.batch=4",
    )
    return directory


def generate_test_functions(count):
    rng = np.random.default_rng(99)
    files = (gaussian_process.generate_file("matern", rng, 32) for _ in range(count))
    return torch.tensor(np.stack(list(map(read_array, files))))[:, None]


def test_prior_samples_have_the_kernel_covariance(gp_run):
    prior = Prior.load(gp_run)
    assert compute_covariance_error(prior, prior.sample(2500), "matern") < 0.15


def test_posterior_samples_match_the_exact_gaussian_process_posterior(gp_run):
    torch.manual_seed(0)
    prior, given = (
        Prior.load(gp_run / "prior"),
        mask_random_points(generate_test_functions(1), torch.tensor(5)),
    )
    sampled = prior.tokenizer.decode(prior.sample(300, given=given))[:, 0]
    mean, std = compute_exact_posterior("matern", given[0, 0])
    assert (sampled - given[0]).nan_to_num().abs().max() < 0.02
    assert (sampled.mean(0) - mean).norm() < 0.15 * std.norm()
    assert (sampled.std(0) - std).norm() < 0.1 * std.norm()


def test_encoder_approximates_the_exact_posterior_and_is_calibrated(gp_run):
    torch.manual_seed(0)
    ground_truth = generate_test_functions(200)
    given = mask_random_points(ground_truth, torch.randint(2, 10, (200,)))
    exact = torch.stack([compute_exact_posterior("matern", item[0])[0] for item in given])[:, None]
    _, mean, std = Encoder.load(gp_run).infer(given)
    assert (mean - ground_truth).norm() < 1.25 * (exact - ground_truth).norm()
    assert 0.85 < compute_coverage(mean, std, ground_truth, given.isnan()) < 0.95


def test_untrained_encoder_matches_the_exact_posterior_through_kriging(tnf, gp_run, tmp_path):
    tnf("learn", gp_run / "tokens.zarr", tmp_path, "--only", "encoder", "--steps", 1, *TINY)
    torch.manual_seed(0)
    given = mask_random_points(generate_test_functions(20), torch.tensor(5))
    exact = torch.stack([compute_exact_posterior("matern", item[0])[0] for item in given])[:, None]
    assert (Encoder.load(tmp_path).infer(given).mean - exact).norm() < 0.1 * exact.norm()


def test_infer_completes_scattered_points_and_matches_the_observations(tnf, gp_run, tmp_path):
    coords, values = (np.array([3, 15, 27]) + 0.5) / 32, np.array([1.0, -1.5, 0.5])
    source = save_arrays(tmp_path / "in", [{"coords": coords, "values": values}])
    tnf("infer", gp_run, source, tmp_path / "out", "--refine", "--samples", 2, "--seed", 3)
    actual = {file.name: np.load(file) for file in (tmp_path / "out").glob("*.npy")}
    for name in ("00.npy", "00.sample0.npy", "00.sample1.npy"):
        np.testing.assert_allclose(actual[name][[3, 15, 27]], values, atol=0.05, err_msg=name)
    assert actual["00.std.npy"][9] > 2 * actual["00.std.npy"][15]
    prior = Prior.load(gp_run)
    sampled = prior.sample(2, seed=3, given=prior.tokenizer.read(source / "00.npz"))
    for name, tokens in (("00.npy", actual["00.tokens.npy"]), ("00.sample1.npy", sampled[1])):
        np.testing.assert_allclose(
            prior.tokenizer.decode(tokens[None])[0, 0], actual[name], atol=0.01
        )


def test_flipped_rows_are_in_the_same_split_as_their_originals(brightness_run):
    store = TokenStore.open(brightness_run / "tokens.zarr")
    assert store.index["flipped"].to_pylist() == [False, True] * 200
    original, flipped = store.tokenizer.decode(store.read([2, 3]))
    assert (original.flip(2) - flipped).abs().mean() < (original - flipped).abs().mean() / 2
    split = TokenDataset(store, 30, 0)
    held_out_tokens = store.read({row ^ side for row in split.held_out_rows for side in (0, 1)})
    training_tokens = split.sample_subset(999)
    assert len(training_tokens) + len(held_out_tokens) == 400
    assert torch.cdist(training_tokens.flatten(1), held_out_tokens.flatten(1), p=1).min() > 0


def test_label_conditions_samples_and_each_sample_depends_only_on_its_index(
    tnf, brightness_run, tmp_path
):
    for label, is_light in ((3, False), (70000, True)):
        npz = tmp_path / f"{label}.npz"
        tnf(
            "sample",
            brightness_run,
            tmp_path / str(label),
            "--count=9",
            "--label",
            label,
            "--guidance=2",
            "--npz",
            npz,
            "--workers=2",
        )
        images = np.load(npz)["arr_0"]
        assert np.array_equal(
            images, [Image.open(file) for file in sorted((tmp_path / str(label)).glob("[!.]*"))]
        )
        assert ((images.mean(axis=(1, 2, 3)) > 128) == is_light).sum() >= 8
    prior = Prior.load(brightness_run)
    torch.testing.assert_close(
        prior.sample(2, seed=4, first=3), prior.sample(6, seed=4)[3:5], atol=0.1, rtol=0
    )
    assert (
        "available labels: 3, 70000"
        in tnf("sample", brightness_run, tmp_path / "x", "--label", 4, code=1).error
    )


def test_interrupted_sampling_resumes_only_for_the_same_options(
    tnf, brightness_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipeline.stages.sample._MAX_WORK_UNIT_SIZE", 2)
    sample, start_indices, interrupt_indices = Prior.sample, [], set()

    def record_sample(*arguments, first, **keywords):
        if first in interrupt_indices:
            raise KeyboardInterrupt
        start_indices.append(first)
        return sample(*arguments, first=first, **keywords)

    def run_sampling(directory, *extra_arguments, stop_at=None):
        start_indices.clear(), interrupt_indices.clear(), interrupt_indices.add(stop_at)
        tnf(
            "sample",
            brightness_run,
            tmp_path / directory,
            "--count",
            6,
            *extra_arguments,
            code=130 if stop_at else 0,
        )
        return start_indices, {
            file.name: file.read_bytes() for file in (tmp_path / directory).glob("[!.]*")
        }

    monkeypatch.setattr(Prior, "sample", record_sample)
    _, uninterrupted = run_sampling("whole")
    run_sampling("stopped", stop_at=4)
    (tmp_path / "stopped/seed0_000001.png").unlink()
    assert run_sampling("stopped") == ([0, 4], uninterrupted)
    run_sampling("mixed", stop_at=4)
    run_sampling("mixed", "--steps", 2, "--overwrite", stop_at=2)
    assert run_sampling("mixed", "--overwrite") == ([0, 2, 4], uninterrupted)


def test_sample_options_reach_the_prior(tnf, brightness_run, tmp_path):
    # Strong guidance would make every sample plain black.
    options = {"label": 3, "seed": 4, "guidance": 0.5, "sampler": "ddpm", "steps": 9}
    flags = [f"--{name}={value}" for name, value in options.items()]
    tnf("sample", brightness_run, tmp_path, "--count", 2, "--workers", 2, *flags)
    prior, written = Prior.load(brightness_run), Image.open(tmp_path / "3_seed4_000001.png")
    expected = prior.tokenizer.decode(prior.sample(1, first=1, **options))[0].permute(1, 2, 0)
    np.testing.assert_allclose(written, 255 * expected, atol=1)
    assert not prior.sample(1, seed=4).allclose(prior.sample(1, seed=5), atol=0.1)


def test_nearest_rows_match_a_brute_force_search(brightness_run, monkeypatch):
    monkeypatch.setattr("tnf_core.evaluation.nearest_neighbors._MAX_CHUNK_ELEMENTS", 50 * 16 * 8)
    store, tokens = (
        TokenStore.open(brightness_run / "tokens.zarr"),
        Prior.load(brightness_run).sample(3),
    )
    distances = (
        ((tokens[:, None] - store.read(range(400))) / store.token_std).flatten(2).norm(dim=2)
    )
    torch.testing.assert_close(
        find_nearest_rows(store, tokens), tuple(distances.min(dim=1))[::-1], atol=0.01, rtol=0
    )


def test_values_under_transparent_pixels_do_not_affect_the_result(tnf, brightness_run, tmp_path):
    (source := tmp_path / "in").mkdir()
    is_observed, image = (
        np.random.default_rng(0).random((24, 24, 1)) < 0.3,
        data.make_pixels(900) // 4 + 190,
    )
    for name, masked_value in (("a", image), ("b", 0)):
        Image.fromarray(
            np.uint8(np.dstack([np.where(is_observed, image, masked_value), 255 * is_observed]))
        ).save(source / f"{name}.png")
    (source / "c.png").write_text("broken")
    assert (
        "1 of 3"
        in tnf("infer", brightness_run, source, tmp_path / "out", "--refine", 10, code=1).error
    )
    a, b = (np.array(Image.open(tmp_path / f"out/{name}.png"), int) for name in "ab")
    assert np.abs(a - b).max() <= 1 and np.abs(a - image).mean() < 10
    assert np.load(tmp_path / "out/a.std.npy").shape == (24, 24, 3)
    assert "would replace" in tnf("infer", brightness_run, source, source, code=1).error
    (source / "c.png").unlink()
    (source / "below").mkdir()
    (source / "b.png").rename(source / "below/a.png")
    for _ in range(2):
        assert (
            "2 signals" in tnf("infer", brightness_run, source, source / "tree", "--refine", 10).log
        )
    assert np.abs(np.array(Image.open(source / "tree/below/a.png")) - b).max() <= 1


def test_learn_resumes_skips_finished_work_and_rejects_another_decoder(
    tnf, brightness_run, gp_run, tmp_path, monkeypatch
):
    command = [
        "learn",
        brightness_run / "tokens.zarr",
        tmp_path,
        "--only",
        "prior",
        "--steps",
        6,
        *TINY,
    ]
    with monkeypatch.context() as patch:

        def interrupt_training(trainer, on_step):
            trainer.step()
            trainer._save_checkpoint()
            raise KeyboardInterrupt

        patch.setattr(Trainer, "run", interrupt_training)
        tnf(*command, code=130)
    assert (tmp_path / "prior" / CHECKPOINT_FILE).exists()
    assert "resuming from step 1" in tnf(*command).log
    written = (tmp_path / "prior/weights.safetensors").stat()
    tnf(*command)
    assert (tmp_path / "prior/weights.safetensors").stat().st_mtime_ns == written.st_mtime_ns
    assert "the store's decoder" in tnf("learn", gp_run / "tokens.zarr", *command[2:], code=1).error
    shutil.copytree(gp_run / "model", tmp_path / "prior/decoder", dirs_exist_ok=True)
    with pytest.raises(TnfError, match="not the decoder"):
        Prior.load(tmp_path)


def test_rejected_encoder_settings_leave_no_request_file(tnf, brightness_run, tmp_path):
    command = [
        "learn",
        brightness_run / "tokens.zarr",
        tmp_path,
        "--steps",
        1,
        "--minutes",
        8,
        *TINY,
    ]
    assert "takes views" in tnf(*command, "--set", "encoder.kind=vit", code=1).error
    others = data.to_set_flags("prior.heads=2", "prior.labels=false", "encoder.kind=cnp")
    tnf(*command, "--preset", "paper-scene", *others)
    assert Encoder.load(tmp_path).metadata.settings.width == 32
    metadata = Prior.load(tmp_path).metadata
    assert (metadata.settings.objective, metadata.labels) == ("ddpm", [])
    assert json.loads((tmp_path / "prior/learn.json").read_text())["train"]["minutes"] == 4


def test_sinogram_reconstruction_beats_filtered_back_projection(tnf, tmp_path):
    tnf("pack", "generate:phantoms", tmp_path / "shards", "--count", 200, "--size", 32)
    tnf("run", tmp_path / "shards", tmp_path, *SLICES)
    tnf(
        "learn",
        tmp_path / "tokens.zarr",
        tmp_path,
        "--only=encoder",
        "--steps=150",
        *TINY,
        "--set=encoder.batch=8",
    )
    ground_truth = phantoms.sample_phantom(np.random.default_rng(999), 32)
    observed = project_images(torch.tensor(ground_truth)[None, None], 6)
    source = save_arrays(
        tmp_path / "in", [{"sinogram": observed.values[0], "angles": observed.sensors[0, :, 0]}]
    )
    errors = []
    for refine in (0, 50):
        tnf(
            "infer",
            tmp_path,
            source / "00.npz",
            tmp_path / "out",
            "--refine",
            refine,
            "--overwrite",
        )
        errors.append(np.mean((np.load(tmp_path / "out/00.npy") - ground_truth) ** 2))
    assert (
        errors[1]
        < errors[0]
        < np.mean((observed.estimate_grid((32, 32))[0, 0].numpy() - ground_truth) ** 2)
    )

    # Only the signal with far more projections than in training is refined, not its whole batch.
    encoder, dense = (
        Encoder.load(tmp_path),
        project_images(torch.tensor(ground_truth)[None, None], 40),
    )
    batched = encoder.infer(Observed.concat_batches([observed, dense], torch.device("cpu"))).mean
    batched_errors = (batched[:, 0].numpy() - ground_truth) ** 2
    assert batched_errors[0].mean() == pytest.approx(errors[0], rel=0.02)
    torch.testing.assert_close(batched[1:], encoder.infer(dense, 100).mean, atol=0.03, rtol=0)


def test_single_scene_store_supports_learn_infer_and_sample(tnf, tmp_path):
    scene = write_scene(tmp_path / "car", "blender", 8)
    tnf("pack", scene, tmp_path / "shards")
    tnf("run", tmp_path / "shards", tmp_path, "--preset", "radiance", *data.to_set_flags(*RADIANCE))
    tnf(
        "learn",
        tmp_path / "tokens.zarr",
        tmp_path,
        "--steps=2",
        *TINY,
        "--set=encoder.batch=1",
    )
    tnf("infer", tmp_path, scene, tmp_path / "out", "--poses", scene)
    tnf("sample", tmp_path, tmp_path / "drawn", "--count", 1, "--poses", scene)
    ground_truth = np.hstack([Image.open(scene / f"rgb/{index}.png") for index in range(8)]) / 255
    for file in (tmp_path / "out/car.png", *(tmp_path / "drawn").glob("[!.]*")):
        assert (
            np.mean((np.array(Image.open(file)) / 255 - ground_truth) ** 2)
            < np.mean((1 - ground_truth) ** 2) / 3
        )
    assert np.load(tmp_path / "out/car.std.npy").shape == ground_truth.shape
