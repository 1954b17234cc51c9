"""Arrays and datasets as input give the tokens that the same signals give as files."""

import os

import datasets
import numpy as np
import pytest
import torch
import xarray as xr
from PIL import Image

import tnf
from tests import data
from tests.jobs.test_api import SMALL

PIXELS = np.stack([data.make_pixels(index) for index in range(6)])
LABELS, CLASSES = [1, 0, 1, 1, 0, 0], ["dog", "cat"]
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)


class LabeledImages(torch.utils.data.Dataset):
    classes = CLASSES

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return Image.fromarray(PIXELS[index % len(PIXELS)]), LABELS[index % len(PIXELS)]


def make_hugging_face_dataset(images=None):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)}
    columns = {"image": images or list(map(Image.fromarray, PIXELS)), "label": LABELS}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def unlabeled_model(photos, tmp_path_factory):
    return tnf.fit(photos, tmp_path_factory.mktemp("model"), settings=SMALL)


@pytest.fixture(scope="module")
def expected_tokens(photos, unlabeled_model, tmp_path_factory):
    store = tnf.tokenize(photos, tmp_path_factory.mktemp("store"), model=unlabeled_model)
    return store.read(range(6))


@pytest.mark.parametrize(
    ("make_input", "classes"),
    [
        (lambda: PIXELS, None),
        (lambda: (TENSOR / 255).requires_grad_(), None),
        (lambda: map(Image.fromarray, PIXELS), None),
        (lambda: [data.encode_image(pixels) for pixels in PIXELS], None),
        (lambda: torch.utils.data.TensorDataset(TENSOR, torch.tensor(LABELS)), []),
        (LabeledImages, CLASSES),
        (lambda: torch.utils.data.Subset(LabeledImages(), range(6)), CLASSES),
        (make_hugging_face_dataset, CLASSES),
        (lambda: make_hugging_face_dataset().with_format("torch"), CLASSES),
        (lambda: make_hugging_face_dataset().to_iterable_dataset(), CLASSES),
    ],
)
def test_input_gives_the_tokens_of_files(
    unlabeled_model, expected_tokens, tmp_path, make_input, classes
):
    store = tnf.tokenize(make_input(), tmp_path / "store", model=unlabeled_model)
    torch.testing.assert_close(store.read(range(6)), expected_tokens, atol=0.05, rtol=0)
    assert [row["label"] for row in store] == ([-1] * 6 if classes is None else LABELS)
    assert [row["key"] for row in store] == [f"00000{index}" for index in range(6)]
    assert (store.classes, os.listdir(tmp_path)) == (classes or [], ["store"])


def test_hugging_face_selection_paths_and_transform_apply(
    photos, unlabeled_model, expected_tokens, tmp_path
):
    dataset = make_hugging_face_dataset([str(photos / f"{index}.png") for index in range(6)])
    store = tnf.tokenize(dataset.select([4, 1]), tmp_path / "a", model=unlabeled_model)
    assert [row["key"] for row in store] == ["4.png", "1.png"]
    torch.testing.assert_close(store.read([0, 1]), expected_tokens[[4, 1]], atol=0.05, rtol=0)
    constant = dataset.with_transform(lambda batch: {"image": [PIXELS[2]] * len(batch["image"])})
    store = tnf.tokenize(constant, tmp_path / "b", model=unlabeled_model, limit=2)
    torch.testing.assert_close(store.read([0, 1]), expected_tokens[[2, 2]], atol=0.05, rtol=0)


def test_dicts_give_captions_keys_columns_and_failures(unlabeled_model, tmp_path):
    items = [
        {"image": image, "caption": f"text {index}", "key": f"k{index}", "box": np.arange(4)}
        for index, image in enumerate([*map(Image.fromarray, PIXELS[:2]), tmp_path / "no.png"])
    ]
    options = {"keep_columns": ["box"], "max_failures": 0.5}
    tnf.tokenize(items, tmp_path / "store", model=unlabeled_model, **options)
    store = tnf.TokenStore.open(tmp_path / "store", columns=["caption", "box"])
    assert (store[1]["key"], store[1]["caption"], list(store[1]["box"])) == (
        "k1",
        "text 1",
        [0, 1, 2, 3],
    )
    assert store.failures["key"].to_pylist() == ["k2"]


def test_equal_data_is_a_rerun_and_other_data_a_conflict_or_an_append(tmp_path):
    for _ in range(2):
        store = tnf.run(PIXELS[:4].copy(), tmp_path, settings=SMALL)
    with pytest.raises(tnf.ConflictError, match="other data"):
        tnf.run(PIXELS[1:5], tmp_path, settings=SMALL)
    with pytest.raises(tnf.ConflictError):
        tnf.tokenize(PIXELS[1:5], store.storage.url, model=tmp_path)
    assert len(tnf.tokenize(PIXELS[4:], store.storage.url, model=tmp_path, append=True)) == 6
    assert sorted(os.listdir(tmp_path)) == ["model", "report.html", "tokens.zarr"]


def test_pack_writes_shards_of_a_dataset(unlabeled_model, tmp_path):
    shards = tnf.pack(LabeledImages(), tmp_path / "shards", shard_size=2)
    store = tnf.tokenize(tmp_path / "shards", tmp_path / "store", model=unlabeled_model)
    assert (len(shards), [row["label"] for row in store]) == (3, LABELS)
    with pytest.raises(tnf.ConflictError, match="fewer samples"):
        tnf.pack(
            torch.utils.data.Subset(LabeledImages(), range(4)), tmp_path / "shards", shard_size=2
        )


def test_rows_of_a_matrix_are_series(tmp_path):
    series = np.random.default_rng(0).random((8, 20)).cumsum(axis=1)
    store = tnf.run(series, tmp_path, steps=2)
    np.testing.assert_allclose(torch.stack(store.decode_rows(range(8)))[:, 0], series, atol=0.5)


def test_xarray_object_is_a_field_whatever_its_encoding(tmp_path):
    steps, rows, columns = np.ogrid[:12, :16, :16]
    values = 280 + 5 * np.sin(steps + rows / 5) * np.cos(columns / 7)
    array = xr.DataArray(values, {"time": np.arange(12)}, ("time", "lat", "lon"), name="tas")
    array.encoding = {"dtype": "int8", "scale_factor": 0.01, "_FillValue": -128}
    for _ in range(2):
        store = tnf.run(array, tmp_path, tokens="f4c8", steps=2)
    np.testing.assert_allclose(torch.stack(store.decode_rows(range(12)))[:, 0], values, atol=0.5)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "is empty"),
        (PIXELS[0], r"pass array\[None\]"),
        (np.zeros(5), "at least 2 axes"),
        (7, "has type int"),
        ([None], "type NoneType"),
        ({"train": PIXELS}, "such as a split"),
        (torch.utils.data.DataLoader(PIXELS), "not samples"),
        ([{"image": PIXELS[0], "extra": object()}], "column 'extra'"),
    ],
)
def test_unsupported_input_raises_and_writes_nothing(tmp_path, dataset, message):
    with pytest.raises(tnf.TnfError, match=message):
        tnf.fit(dataset, tmp_path / "model", steps=1)
    assert os.listdir(tmp_path) == []


def test_evaluate_takes_a_tokenizer_and_an_array(photos, unlabeled_model):
    expected = tnf.evaluate(unlabeled_model, photos)["psnr"]
    assert tnf.evaluate(unlabeled_model, PIXELS)["psnr"] == pytest.approx(expected, abs=0.05)


def test_rerun_is_recognized_on_storage_whose_revisions_are_times(unlabeled_model, tmp_path):
    for _ in range(2):
        store = tnf.tokenize(PIXELS, f"memory://{tmp_path.name}/store", model=unlabeled_model)
    assert len(store) == 6
