"""Inputs and project layouts that users of `import tnf` bring."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tnf
from jobs.api.job_size import is_short_tokenization
from pipeline.inputs.discovery import find_input_shards
from tests import data
from tests.jobs.test_api import SMALL

PIXELS = np.stack([data.make_pixels(index) for index in range(6)])
LABELS = np.array([1, 0, 1, 1, 0, 0])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tnf.fit(PIXELS, tmp_path_factory.mktemp("model"), settings=SMALL)


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS[:, None], LABELS.tolist(), LABELS * 1.0, torch.tensor(LABELS) > 0]
)
def test_tuple_of_signals_and_labels_gives_labeled_rows(tokenizer, tmp_path, labels):
    store = tnf.tokenize((PIXELS, labels), tmp_path / "store", model=tokenizer)
    assert store.index["label"].to_pylist() == LABELS.tolist()


def test_tuple_with_a_table_of_series_selects_the_series_preset(tmp_path):
    series, names = np.random.default_rng(0).random((6, 32)), np.array(["a", "b"])[LABELS]
    store = tnf.run((series, names), tmp_path / "out", steps=1, settings={"run.executor": "inline"})
    assert store.decode_rows([0])[0].shape == (1, 32)
    assert [store.classes[row["label"]] for row in store] == names.tolist()


@pytest.mark.parametrize(
    ("labels", "message"),
    [(LABELS[:5], "6 signals and 5 labels"), (2 * LABELS - 1, "-1 means unlabeled")],
)
def test_tuple_with_invalid_labels_is_rejected(tokenizer, tmp_path, labels, message):
    with pytest.raises(tnf.TnfError, match=message):
        tnf.tokenize((PIXELS, labels), tmp_path / "store", model=tokenizer)


def test_list_of_image_paths_is_a_dataset(tokenizer, tmp_path):
    paths = [tmp_path / f"photo{index}.PNG" for index in (2, 0)]
    for path, pixels in zip(paths, PIXELS, strict=False):
        Image.fromarray(pixels).save(path)
    store = tnf.tokenize(paths, tmp_path / "store", model=tokenizer)
    expected = tokenizer(tokenizer.preprocess(PIXELS[:2]))
    torch.testing.assert_close(store.read([0, 1]), expected, atol=0.05, rtol=0)
    assert store.index["key"].to_pylist() == list(map(str, paths))
    assert {Path(path).parent for path in tnf.decode(store, tmp_path / "out")} == {tmp_path / "out"}


def test_store_argument_of_another_type_is_rejected(tmp_path):
    with pytest.raises(tnf.TnfError, match="the store has type ndarray"):
        tnf.learn(PIXELS, tmp_path)


def test_error_does_not_name_temporary_files(tokenizer, tmp_path):
    with pytest.raises(tnf.TnfError, match=r"the input in memory.*to uint8") as error:
        tnf.tokenize(PIXELS.astype(int), tmp_path / "store", model=tokenizer)
    assert ".tnf-input" not in str(error.value)


def test_preprocess_converts_arrays_like_pillow_images(tokenizer):
    expected = tokenizer.preprocess(list(map(Image.fromarray, PIXELS)))
    tensor = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    for sources in (PIXELS, list(PIXELS), tensor, tensor / 255):
        torch.testing.assert_close(tokenizer.preprocess(sources), expected, atol=0.02, rtol=0)
    assert torch.equal(tokenizer.preprocess(PIXELS[0]), tokenizer.preprocess(PIXELS)[:1])
    contents = np.array([data.encode_image(pixels) for pixels in PIXELS], object)
    assert torch.equal(tokenizer.preprocess(contents), expected)


@pytest.mark.parametrize(("size", "is_short"), [(256, True), (4096, False)])
def test_small_files_with_many_encoded_pixels_are_not_a_short_job(tmp_path, size, is_short):
    config = data.make_config("tokens=f8c16", f"signal.size={size}", preset="image", base=[])
    shards = find_input_shards([str(data.write_shards(tmp_path / "shards", 20))], config.signal)
    assert is_short_tokenization(shards, config) == is_short


@pytest.mark.parametrize(
    ("script_name", "source", "expected"),
    [
        ("main.py", "import pipeline, tnf; tnf.fit", "ImportError: tnf needs its own top-level"),
        ("main.py", "from tnf import fit", "main.py:1: UserWarning: `import pipeline` now gives"),
        ("pipeline.py", "from tnf import fit", ""),
    ],
)
def test_module_named_pipeline_is_reported(tmp_path, script_name, source, expected):
    (tmp_path / "pipeline.py").touch()
    (tmp_path / script_name).write_text(source)
    environment = os.environ | {"PYTHONPATH": str(Path(tnf.__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, tmp_path / script_name], env=environment, capture_output=True, text=True
    )
    assert expected in result.stderr if expected else not result.stderr
