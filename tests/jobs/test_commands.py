import json

import numpy as np
import pytest
import torch
import webdataset
from fsspec.implementations.local import LocalFileSystem
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jobs import config_loader, demo
from tests import data
from tnf_core import Tokenizer, TokenStore
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.io.storage import Storage

SMALL = data.to_set_flags(*data.SMALL)


def write_photos(directory, **counts):
    for name, count in counts.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            (directory / name / f"v1.{index}.png").write_bytes(
                data.make_png(len(name) * 100 + index)
            )
    return directory


def list_labeled_rows(path):
    store = TokenStore.open(path)
    return [(row["key"], store.classes[row["label"]], row["label"]) for row in store]


def test_run_logs_psnr_skips_finished_work_and_rejects_other_settings(tnf, tmp_path):
    source, output_directory = write_photos(tmp_path / "in", cat=12, horse=9), tmp_path / "out"
    tnf("run", source, output_directory, *SMALL)
    history = DecoderMetadata.read(Storage(output_directory / "model")).history
    logged = (
        EventAccumulator(str(output_directory / "model/logs")).Reload().Scalars("held_out/psnr")
    )
    assert (logged[-1].step, logged[-1].value) == (30, pytest.approx(history[-1]["psnr"]))
    repeated = tnf("run", source, output_directory, *SMALL, "--workers", "1").log
    assert "already fitted" in repeated
    assert "up to date" in repeated
    assert (
        "tokens is [16, 8] (requested"
        in tnf("run", source, output_directory, *SMALL, "--tokens", "4x8", code=1).error
    )


def test_class_ids_are_stable_across_stores_and_appends(tnf, tmp_path):
    train, model = write_photos(tmp_path / "train", cat=2, horse=2, mole=1), tmp_path / "out/model"
    tnf("run", train, tmp_path / "out", *SMALL)
    tnf("tokenize", write_photos(tmp_path / "val", mole=1), tmp_path / "val.zarr", "--model", model)
    assert list_labeled_rows(tmp_path / "val.zarr") == [("mole/v1.0.png", "mole", 2)]
    before = list_labeled_rows(store := tmp_path / "out/tokens.zarr")
    tnf("tokenize", write_photos(train, ax=1, cat=3), store, "--model", model, "--append")
    assert list_labeled_rows(store) == [
        *before,
        ("ax/v1.0.png", "ax", 3),
        ("cat/v1.2.png", "cat", 0),
    ]


def test_packed_shards_match_their_directory_and_load_in_webdataset(tnf, model, tmp_path):
    source = write_photos(tmp_path / "in", cat=4, horse=3)
    (source / "cat/v1.1.txt").write_text("a cat")
    (source / "notes.md").write_text("not a sample")
    tnf("pack", source, tmp_path / "shards", "--shard-size", "3")
    tars = sorted(map(str, (tmp_path / "shards").glob("*.tar")))
    webdataset_samples = list(webdataset.WebDataset(tars, shardshuffle=False))
    assert [int(sample["cls"]) for sample in webdataset_samples] == [0] * 4 + [1] * 3
    assert (len(tars), webdataset_samples[4]["png"]) == (3, data.make_png(500))
    for name in ("in", "shards"):
        tnf("tokenize", tmp_path / name, tmp_path / f"{name}.zarr", "--model", model)
    unpacked, packed = (TokenStore.open(tmp_path / f"{name}.zarr") for name in ("in", "shards"))
    assert packed.classes == unpacked.classes == ["cat", "horse"]
    assert packed.index.select(["label", "caption"]) == unpacked.index.select(["label", "caption"])
    assert packed.read(range(7)).allclose(unpacked.read(range(7)), atol=0.02)


def test_decode_writes_requested_size_and_stays_inside_output_directory(tnf, model, tmp_path):
    (tmp_path / "a.tar").write_bytes(
        data.make_tar(
            [
                ("../../x.png", data.make_png(1)),
                ("/x.png", data.make_png(2)),
                *data.generate_members([3]),
            ]
        )
    )
    tnf("tokenize", tmp_path / "a.tar", tmp_path / "s", "--model", model)
    tnf("decode", tmp_path / "s", tmp_path / "a/b/out", "--size", "50x40", "--limit", 2)
    files = sorted(tmp_path.rglob("*.png"))
    assert files == [tmp_path / f"a/b/out/00000{row}_x.png" for row in range(2)]
    store = TokenStore.open(tmp_path / "s")
    expected = store.tokenizer.decode(store.read([1]), (50, 40))[0].permute(1, 2, 0) * 255
    np.testing.assert_allclose(np.asarray(Image.open(files[1])), expected, atol=1)


def test_fit_from_initializes_with_the_parent_model(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", 30)
    tnf("fit", shards, tmp_path / "new", "--from", model, "--steps", "2")
    old, new = (Tokenizer.load(path).decoder for path in (model, tmp_path / "new"))
    assert new.components.equal(old.components)
    assert (
        0 < (new.network.head - old.network.head).abs().max() < 0.1 * old.network.head.abs().max()
    )


def test_seed_determines_model_and_generated_samples(tnf, tmp_path):
    shards, results = data.write_shards(tmp_path / "shards", 30), []
    for run, seed in enumerate([1, 1, 2]):
        model, packed = tmp_path / f"model{run}", tmp_path / f"packed{run}"
        tnf("fit", shards, model, *SMALL, "--steps", 2, "--seed", seed)
        tnf("pack", "generate:gp-rbf", packed, "--count", 1 + run, "--seed", seed)
        sample = next(
            iter(webdataset.WebDataset(str(packed / "shard-000000.tar"), shardshuffle=False))
        )
        results.append([Tokenizer.load(model).fingerprint, sample["npy"]])
    for first, repeated, other in zip(*results, strict=True):
        assert first == repeated != other


def test_limit_takes_the_first_samples(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", 3, 5, 5)
    tnf("tokenize", shards, tmp_path / "s", "--model", model, "--limit", "5")
    data.assert_store_contains(TokenStore.open(tmp_path / "s"), range(5))
    tnf("tokenize", shards, tmp_path / "s", "--model", model, "--append")
    data.assert_store_contains(TokenStore.open(tmp_path / "s"), range(13))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere out", "no input at"),
        ("text.tar out", "no image field among: txt"),
        ("shards out --preset imgae", "did you mean image?"),
        ("shards out --set train.rat=1", "did you mean train.rate?"),
        ("shards out --set decoder.widht=8", "did you mean decoder.width?"),
        ("shards out --set minutes=1", "did you mean train.minutes?"),
        ("shards out --tokens 512", "as in 512x32"),
        ("shards out --size 0", "signal.size cannot be"),
        ("shards out --minutes nan", "train.minutes cannot be"),
        ("shards out --config none.yaml", "cannot read the config"),
        ("shards shards/000.tar", "is a file"),
        ("s3://me:hunter2@bucket/a.tar out", "password"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(
    tnf, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    data.write_shards(tmp_path / "shards", 2)
    (tmp_path / "text.tar").write_bytes(data.make_tar([("a.txt", b"words")]))
    log = tnf("run", *arguments.split(), code=1).log
    assert message in log
    assert log.count("\n") == 1
    assert "hunter2" not in log
    assert not (tmp_path / "out").exists()


def test_output_directory_with_other_files_is_not_modified(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", 2)
    assert "other files" in tnf("tokenize", shards, shards, "--model", model, code=1).error
    assert [file.name for file in shards.iterdir()] == ["000.tar"]


def test_config_file_accepts_bom_crlf_and_number_spellings(tmp_path):
    (tmp_path / "a.yaml").write_bytes(
        "\ufefftokens: 64×8\r\ntrain:\r\n  rate: 1e-4\r\n  steps: 010".encode()
    )
    config, _ = config_loader.resolve_config(
        [config_loader.read_config_file(str(tmp_path / "a.yaml"))]
    )
    assert (config.tokens, config.train.rate, config.train.steps) == ((64, 8), 1e-4, 10)
    assert config.train.minutes is None
    assert data.make_config("tokens=512X32").tokens == (512, 32)


def test_settings_sources_apply_in_order_of_precedence(tnf, tmp_path):
    (tmp_path / "a.yaml").write_text("{decoder: {width: 8, cell: 99}, tokens: 2x8}")
    named_options, assignments = (
        ["--tokens", "4x8", "--size", 24, "--steps", 1],
        ["decoder.cell=64", "tokens=3x8"],
    )
    files = ["--config", tmp_path / "a.yaml", "--preset", "image-fast"]
    shards = data.write_shards(tmp_path / "shards", 2)
    tnf("fit", shards, tmp_path / "model", *named_options, *data.to_set_flags(*assignments), *files)
    config = Tokenizer.load(tmp_path / "model").config
    assert (config.decoder.blocks, config.decoder.width, config.decoder.cell) == (2, 8, 64)
    assert config.tokens == (4, 8)


def test_class_directories_can_be_listed_separately_and_appended_from_another_root(
    tnf, model, tmp_path
):
    source, store = write_photos(tmp_path / "in", cat=1, horse=1), tmp_path / "s"
    tnf("tokenize", source / "cat", source / "horse", store, "--model", model)
    tnf("tokenize", write_photos(source, cat=2) / "cat", store, "--model", model, "--append")
    assert list_labeled_rows(store) == [
        ("cat/v1.0.png", "cat", 0),
        ("horse/v1.0.png", "horse", 1),
        ("cat/v1.1.png", "cat", 0),
    ]


def test_model_with_class_names_tokenizes_shards_with_numeric_labels(tnf, tmp_path):
    source, model, store = write_photos(tmp_path / "in", cat=3), tmp_path / "model", tmp_path / "s"
    tnf("fit", source, model, *SMALL)
    tnf("tokenize", data.write_shards(tmp_path / "shards", 4), store, "--model", model)
    data.assert_store_contains(TokenStore.open(store), range(4))
    assert TokenStore.open(store).classes == []
    assert (
        "both numbers and names"
        in tnf("tokenize", source, store, "--model", model, "--append", code=1).error
    )


def test_command_succeeds_after_following_the_error_message(tnf, model, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.validation._MAX_TAR_BYTES", 0)
    (tmp_path / "two.tar").write_bytes(
        data.make_tar([("a.jpg", data.make_png(0)), ("a.png", data.make_png(1))])
    )
    for command in (["fit", *SMALL], ["tokenize", "--model", model]):
        arguments = [*command, tmp_path / "two.tar", tmp_path / command[0]]
        assert "--set input.field=jpg" in tnf(*arguments, code=1).error
        tnf(*arguments, "--set", "input.field=jpg")

    shards = data.write_shards(tmp_path / "shards", 9, 9)
    (shards / "001.tar").write_bytes(b"")
    assert "repair or remove" in tnf("run", shards, tmp_path / "out", *SMALL, code=1).error
    (shards / "001.tar").unlink()
    tnf("run", shards, tmp_path / "out", *SMALL)
    data.assert_store_contains(TokenStore.open(tmp_path / "out/tokens.zarr"), range(9))


def test_unreadable_files_are_recorded_as_failures(tnf, model, tmp_path, monkeypatch):
    source, read_file = write_photos(tmp_path / "in", cat=2), LocalFileSystem.cat_file
    (source / "cat/raw.nef").write_bytes(data.encode_image(data.make_pixels(0), "TIFF"))
    (source / "cat/gone.png").symlink_to(tmp_path / "nowhere")

    def read_with_permission_error(fs, path, *arguments, **keywords):
        if path.endswith("v1.1.png"):
            raise PermissionError(path)
        return read_file(fs, path, *arguments, **keywords)

    monkeypatch.setattr(LocalFileSystem, "cat_file", read_with_permission_error)
    tnf("tokenize", source, tmp_path / "s", "--model", model, "--max-failures", "1")
    errors = TokenStore.open(tmp_path / "s").failures["error"].to_pylist()
    for error, cause in zip(errors, ["link", "not supported", "permission"], strict=True):
        assert cause in error


def test_tokenize_can_enable_pixel_space_refinement(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "shards", 6)
    for steps in (0, 20):
        tnf(
            "tokenize",
            shards,
            tmp_path / str(steps),
            "--model",
            model,
            "--set",
            f"decoder.polish={steps}",
        )
    unrefined, refined = (TokenStore.open(tmp_path / name) for name in ("0", "20"))
    assert not refined.read(range(6)).equal(unrefined.read(range(6)))
    assert refined.tokenizer.config.decoder.polish == 20
    with torch.inference_mode():
        data.assert_store_contains(refined, range(6))


def test_small_grayscale_images_need_only_the_size_option(tnf, tmp_path):
    digits = np.uint8(np.stack([data.make_pixels(n, 28)[..., 0] > 128 for n in range(30)]) * 255)
    np.save(tmp_path / "digits.npy", digits)
    tnf("pack", tmp_path / "digits.npy", tmp_path / "shards")
    tnf("run", tmp_path / "shards", tmp_path / "out", "--size", 28, "--steps", 2)
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    decoded = store.tokenizer.decode(tokens := store.read(range(30)))
    assert tokens.shape == (30, 16, 32)
    assert np.mean((decoded[:, 1].numpy() > 0.5) == (digits > 0)) > 0.999


def test_failed_or_interrupted_pack_is_not_accepted_as_input(tnf, model, tmp_path):
    source, shards = write_photos(tmp_path / "in", cat=3), tmp_path / "shards"
    np.save(source / "cat/array.npy", data.make_pixels(0))
    (source / "cat/z.png").symlink_to("nowhere")
    tnf("pack", source, shards, "--shard-size", 2, code=1)
    (source / "cat/z.png").unlink()
    assert "read 4 samples" in tnf("pack", source, shards, "--shard-size", 2).log
    (shards / "packed.txt").unlink()
    assert (
        "partly packed" in tnf("tokenize", shards, tmp_path / "s", "--model", model, code=1).error
    )


def test_demo_writes_a_store_samples_and_completions(tnf, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.demo._CROPS_PER_CLASS", 10)
    # One step of each training, on any machine.
    tnf("demo", tmp_path, "--minutes", "0.000001", "--workers", 1)
    store = TokenStore.open(tmp_path / "tokens.zarr")
    assert (len(store), store.classes) == (40, ["cap", "face", "flag", "uniform"])
    assert len({file.read_bytes() for file in (tmp_path / "samples").glob("*.png")}) == 8
    for name in store.classes:
        masked, completed = (
            np.array(Image.open(tmp_path / directory / f"{name}.png"), int)
            for directory in ("masked", "completed")
        )
        assert np.abs(completed - masked[..., :3])[masked[..., 3] > 0].mean() < 15


def test_demo_masks_70_percent_of_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.demo._CROPS_PER_CLASS", 0)
    demo.write_crops(Storage(tmp_path))
    alpha = np.array(Image.open(tmp_path / "masked/face.png"))[..., 3]
    assert (alpha == 0).mean() == pytest.approx(0.7, abs=0.05)


def test_rerun_accepts_request_files_that_predate_a_setting(tnf, tmp_path):
    shards, store = data.write_shards(tmp_path / "shards", 20), tmp_path / "tokens.zarr"
    learn_options = ["--only", "prior", "--steps", 1, "--set", "prior.batch=2"]
    commands = [("run", shards, tmp_path, *SMALL), ("learn", store, tmp_path, *learn_options)]
    for command, name in zip(commands, ("model/fit.json", "prior/learn.json"), strict=True):
        tnf(*command)
        request = json.loads((tmp_path / name).read_text())
        del request.get("settings", request)["train"]["seed"]
        (tmp_path / name).write_text(json.dumps(request))
        assert "training on" not in tnf(*command).log
        assert "train.seed" in tnf(*command, "--seed", 1, code=1).error
