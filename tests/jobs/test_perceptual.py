"""`tnf fit-perceptual`, and the commands and methods that use its network."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import tnf as api
from tests import data
from tests.jobs.test_gpu import count_gpu_operations
from tests.jobs.test_learning import TINY
from tnf_core import Prior, Tokenizer, TokenStore
from tnf_core.errors import CorruptError, TnfError
from tnf_core.training.trainer import Trainer

pytestmark = pytest.mark.slow

TEST_IMAGES = data.make_images(range(500, 532))


def list_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def read_images(directory):
    pixels = np.stack([Image.open(file) for file in sorted(directory.glob("*.png"))])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    network = data.write_resnet(tmp_path_factory.mktemp("resnet"))
    settings = f"perceptual.network={network}", "perceptual.width=16", "perceptual.blocks=1"
    return data.to_set_flags(*settings, "perceptual.pixel_weight=0")


@pytest.fixture(scope="module")
def run(tnf, flags, tmp_path_factory):
    """The output of `run` and `learn`, whose model then got a perceptual decoder."""
    directory = tmp_path_factory.mktemp("perceptual")
    shards, output = data.write_shards(directory / "shards", 100), directory / "out"
    tnf("run", shards, output, *data.to_set_flags(*data.SMALL, "tokens=f8c4"))
    prior_flags = "--only=prior", "--steps=2", *TINY
    tnf("learn", output / "tokens.zarr", output, *prior_flags)
    existing_files = list_files(output)
    tnf("fit-perceptual", shards, output, "--steps=100", *flags)
    assert existing_files.items() < list_files(output).items()
    return output


def test_perceptual_decodes_restore_the_missing_high_frequencies(run):
    tokenizer = Tokenizer.load(run)
    state_keys, tokens = [*tokenizer.state_dict()], tokenizer.encode(TEST_IMAGES)
    faithful, perceptual = (tokenizer.decode(tokens, perceptual=flag) for flag in (False, True))

    def compute_spectrum_error(images):
        actual, expected = (np.abs(np.fft.rfft2(x.mean(1))) ** 0.5 for x in (images, TEST_IMAGES))
        return np.abs(actual.mean(0) - expected.mean(0)).mean()

    assert compute_spectrum_error(perceptual) < 0.75 * compute_spectrum_error(faithful)
    assert (perceptual - TEST_IMAGES).std() < 1.5 * (faithful - TEST_IMAGES).std()
    assert [*tokenizer.state_dict()] == state_keys


def test_decode_takes_any_shape_and_size_and_has_a_gradient(run):
    tokenizer = Tokenizer.load(run)
    tokens = tokenizer.encode(TEST_IMAGES[:2, :, :21, :10])
    with torch.inference_mode():
        native = tokenizer.decode(tokens, shape=(21, 10), perceptual=True)
    reduced = tokenizer.decode(tokens.requires_grad_(), (9, 5), shape=(21, 10), perceptual=True)
    expected = Image.fromarray(native[1, 0].numpy()).resize((5, 9), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(reduced[1, 0].detach(), np.clip(expected, 0, 1), atol=1e-4)
    assert torch.autograd.grad(reduced.sum(), tokens)[0].abs().min() > 0
    assert tokenizer.decode(tokens, 50, shape=(21, 10), perceptual=True).shape == (2, 3, 50, 50)


def test_store_and_prior_of_a_run_use_the_network_that_was_added_later(tnf, run, tmp_path):
    store, tokenizer = TokenStore.open(run / "tokens.zarr"), Tokenizer.load(run / "model")
    expected = tokenizer.decode(store.read(range(3)), perceptual=True)
    torch.testing.assert_close(torch.stack(store.decode_rows(range(3), perceptual=True)), expected)
    tnf("decode", run / "tokens.zarr", tmp_path / "decoded", "--limit=3", "--perceptual")
    torch.testing.assert_close(read_images(tmp_path / "decoded"), expected, atol=0.01, rtol=0)
    # The faithful files have the same names.
    error = tnf("decode", run / "tokens.zarr", tmp_path / "decoded", "--limit=3", code=1).error
    assert "--overwrite" in error

    tnf("sample", run, tmp_path / "samples", "--count=2", "--perceptual")
    expected = tokenizer.decode(Prior.load(run).sample(2), perceptual=True)
    torch.testing.assert_close(read_images(tmp_path / "samples"), expected, atol=0.01, rtol=0)
    tnf("verify", run / "tokens.zarr")


def test_copies_of_the_model_include_the_network(tnf, run, tmp_path):
    tokenizer = Tokenizer.load(run)
    tokenizer.save(tmp_path / "saved")
    tnf("tokenize", run.parent / "shards", tmp_path / "store", "--model", tmp_path / "saved")
    prior_flags = "--only=prior", "--steps=2", *TINY
    tnf("learn", tmp_path / "store", tmp_path / "learned", *prior_flags)
    tokens = tokenizer.encode(TEST_IMAGES[:2])
    expected = tokenizer.decode(tokens, perceptual=True)
    for name in ("saved", "store", "learned"):
        actual = Tokenizer.load(tmp_path / name).decode(tokens, perceptual=True)
        assert torch.equal(actual, expected)
        shutil.rmtree(tmp_path / name)


def test_missing_mismatched_or_corrupt_network_is_an_error(tnf, run, model, tmp_path):
    tnf("tokenize", run.parent / "shards", tmp_path / "store", "--model", model, "--limit=2")
    command = "decode", tmp_path / "store", tmp_path / "decoded", "--perceptual"
    assert f"tnf fit-perceptual INPUT {tmp_path}/store/model" in tnf(*command, code=1).error
    shutil.copytree(run / "model/perceptual", tmp_path / "store/model/perceptual")
    assert "no perceptual decoder for its weights" in tnf(*command, code=1).error
    assert not (tmp_path / "decoded").exists()

    shutil.copytree(run / "model", tmp_path / "model")
    (tmp_path / "model/perceptual/weights.safetensors").write_bytes(b"")
    tokenizer = Tokenizer.load(tmp_path / "model")
    with pytest.raises(CorruptError, match=r"perceptual/weights\.safetensors"):
        tokenizer.decode(tokenizer(TEST_IMAGES), perceptual=True)


def test_rerun_keeps_the_network_and_other_requests_are_rejected(tnf, run, flags):
    files, command = list_files(run), ("fit-perceptual", run.parent / "shards", run, *flags)
    assert "already fitted" in tnf(*command, "--steps=100").log
    for arguments, message in [
        (["--steps=3"], f"first delete {run}/model/perceptual"),
        (["--set=train.rate=1"], "train.rate does not apply"),
        (["--set=decoder.width=8"], "settings, not decoder"),
        (["--max-pixels=100"], "has no effect"),
        (["--set=perceptual.widht=8"], "did you mean perceptual.width"),
    ]:
        assert message in tnf(*command, *arguments, code=1).error
    assert list_files(run) == files


def test_retrained_network_replaces_its_copies_and_is_another_request(tnf, run, flags, tmp_path):
    output, store = shutil.copytree(run, tmp_path / "out"), tmp_path / "out/tokens.zarr"
    for path in ("tokens.zarr/model", "prior/decoder"):
        shutil.copytree(output / "model/perceptual", output / path / "perceptual")
    commands = [
        ("decode", store, tmp_path / "decoded", "--limit=1", "--perceptual"),
        ("sample", output, tmp_path / "samples", "--count=1", "--perceptual"),
    ]
    for command in commands:
        tnf(*command)
    shutil.rmtree(output / "model/perceptual")
    tnf("fit-perceptual", run.parent / "shards", output, "--steps=1", *flags)
    for command in commands:
        assert "--overwrite" in tnf(*command, code=1).error
    (store / "model/perceptual/weights.safetensors").write_bytes(b"")
    assert "perceptual/weights.safetensors" in tnf("verify", store, code=1).log


def test_save_writes_a_loaded_network_only_for_unchanged_weights(run, tmp_path):
    tokenizer = Tokenizer.load(shutil.copytree(run / "model", tmp_path / "source"))
    fingerprint = tokenizer.perceptual_fingerprint
    shutil.rmtree(tmp_path / "source")
    tokenizer.save(tmp_path / "same")
    assert Tokenizer.load(tmp_path / "same").perceptual_fingerprint == fingerprint
    tokenizer.decoder.rates += 1
    tokenizer.save(tmp_path / "changed")
    assert not (tmp_path / "changed/perceptual").exists()


def test_interrupted_training_resumes(tnf, model, flags, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "model")
    command = "fit-perceptual", model.parent / "shards", tmp_path / "model", "--steps=4", *flags

    def save_and_fail(trainer, on_step):
        trainer.step()
        trainer._save_checkpoint()
        raise TnfError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", save_and_fail)
        tnf(*command, code=1)
    assert not Tokenizer.load(tmp_path / "model").has_perceptual_decoder
    assert "resuming from step 1" in tnf(*command).log
    assert Tokenizer.load(tmp_path / "model").has_perceptual_decoder


def test_gray_images_with_missing_values_train_from_memory(tmp_path):
    images = data.make_images(range(20), 18)[:, :1]
    images[:, :, :3, :5] = torch.nan
    settings = {"signal.channels": 1, "decoder.width": 16}
    api.fit(images, tmp_path / "model", size=18, tokens="9x4", steps=2, settings=settings)
    settings = {"perceptual.network": data.write_resnet(tmp_path / "resnet")}
    tokenizer = api.fit_perceptual(images, tmp_path / "model", steps=2, settings=settings)
    decoded = tokenizer.decode(tokenizer(images), perceptual=True)
    assert decoded.shape == images.shape and decoded.isfinite().all()


def test_training_and_decoding_keep_their_tensors_on_the_gpu(tnf, model, flags, tmp_path):
    shards, store = model.parent / "shards", tmp_path / "store"
    tnf("tokenize", shards, store, "--model", model, "--limit=2")
    for command in [
        ("fit-perceptual", shards, store, "--steps=2", *flags),
        ("decode", store, tmp_path / "decoded", "--perceptual"),
    ]:
        assert count_gpu_operations(tnf, command) > 20


def test_other_models_and_the_removed_setting_are_rejected(tnf, tmp_path):
    tnf("pack", "generate:gp-rbf", tmp_path / "shards", "--count=10", "--size=16")
    tnf("run", tmp_path / "shards", tmp_path / "out", "--preset=series", "--steps=2")
    for command, message in [
        (("fit-perceptual", "shards", tmp_path / "out"), "is for signal.kind=image"),
        (("decode", tmp_path / "out/tokens.zarr", tmp_path / "x", "--perceptual"), "not series"),
        (("fit-perceptual", "shards", "pretrained:image-f8c16"), "must be a path"),
        (("fit", "shards", tmp_path / "x", "--set=train.perceptual=1"), "tnf fit-perceptual"),
    ]:
        assert message in tnf(*command, code=1).error
