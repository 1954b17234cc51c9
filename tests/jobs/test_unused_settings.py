"""Settings and options without effect are rejected, unless a stored run already holds them."""

import pytest

from jobs.config_loader import parse_overrides, read_preset, reject_unused_settings, resolve_config
from tests import data
from tnf_core import Prior, TnfError, Tokenizer

FIXTURES = data.ROOT / "tests/fixtures/format-1"


@pytest.mark.parametrize("command", ["run", "fit"])
@pytest.mark.parametrize(
    ("preset", "assignment"),
    [
        ("image", "decoder.table_size=5"),
        ("ct", "decoder.token_rate=0.1"),
        ("series", "decoder.decay=0.9"),
        ("image", "decoder.learned_start=false"),
        ("image-attention", "decoder.blocks=8"),
        ("radiance", "decoder.polish=3"),
        ("radiance", "decoder.steps=3"),
    ],
)
def test_unused_setting_is_rejected(tnf, tmp_path, command, preset, assignment):
    options = ["--preset", preset, "--set", assignment]
    error = tnf(command, tmp_path, tmp_path / "out", *options, code=1).error
    assert f"{assignment.partition('=')[0]} has no effect" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("preset", "assignments"),
    [
        ("radiance", ["decoder.table_size=5"]),
        ("image-attention", ["decoder.decay=0.9"]),
        ("lightfield", ["decoder.blocks=3"]),
        ("radiance", ["signal.kind=image"]),
        ("image", ["decoder.blocks=3", "decoder.kind=attention"]),
    ],
)
def test_effective_preset_and_discarded_settings_are_accepted(preset, assignments):
    user_layers = [parse_overrides([assignment], {}) for assignment in assignments]
    reject_unused_settings(resolve_config([read_preset(preset), *user_layers])[0], user_layers)


def test_run_that_holds_an_unused_setting_loads_reruns_and_tokenizes(tnf, tmp_path, monkeypatch):
    shards, flags = data.write_shards(tmp_path / "shards", 4), ["--set", "decoder.table_size=5"]
    command = ["fit", shards, tmp_path / "model", *data.to_set_flags(*data.SMALL), *flags]
    with monkeypatch.context() as patch:
        patch.setattr("jobs.api.model_settings.reject_unused_settings", lambda *_: None)
        tnf(*command)
    assert "already fitted" in tnf(*command).log
    assert Tokenizer.load(tmp_path / "model").config.decoder.table_size == 5
    tnf("tokenize", shards, tmp_path / "store", "--model", tmp_path / "model", *flags)


@pytest.mark.parametrize("assignment", ["encoder.objective=npvi", "encoder.latent_samples=2"])
def test_latent_setting_is_rejected_for_a_deterministic_encoder(tnf, tmp_path, assignment):
    arguments = [FIXTURES / "tokens.zarr", tmp_path, "--steps=1", "--set", assignment]
    assert "has no effect" in tnf("learn", *arguments, code=1).error


def test_network_setting_is_rejected_for_a_gaussian_process(tnf, tmp_path):
    flags = data.to_set_flags("encoder.kind=gp", "encoder.width=8")
    error = tnf("learn", FIXTURES / "tokens.zarr", tmp_path, *flags, code=1).error
    assert "encoder.width has no effect" in error


def test_guidance_is_rejected_without_a_label(tnf, tmp_path):
    flags = data.to_set_flags("prior.labels=false", "prior.width=8", "prior.depth=1")
    tnf("learn", FIXTURES / "tokens.zarr", tmp_path, "--only=prior", "--steps=1", *flags)
    error = tnf("sample", tmp_path, tmp_path / "out", "--guidance=2", code=1).error
    assert "without labels" in error
    assert not (tmp_path / "out").exists()
    with pytest.raises(TnfError, match="without labels"):
        Prior.load(tmp_path).sample(1, guidance=2)
    prior = Prior.load(FIXTURES / "runs/image-local/flow")
    given = prior.tokenizer.read(FIXTURES / "observations/image.npy")
    with pytest.raises(TnfError, match="pass label"):
        prior.sample(1, guidance=2, given=given)


def test_infer_rejects_seed_without_samples_and_refine_without_encoder(tnf, tmp_path):
    run_directory = FIXTURES / "runs/series-local/flow"
    command = ["infer", run_directory, FIXTURES / "observations/series.npy", tmp_path / "out"]
    assert "without --samples" in tnf(*command, "--seed=1", code=1).error
    assert "has no encoder" in tnf(*command, "--samples=1", "--refine", code=1).error
