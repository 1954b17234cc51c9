"""Captions and labels from edited tables, and from the layouts that other tools write."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.inputs.label_table import _load_table
from tests import data
from tnf_core import TokenStore


def write_images(directory, indices):
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        (directory / f"{index}.png").write_bytes(data.make_png(index))


def write_metadata(directory, rows):
    lines = (
        json.dumps({"file_name": f"images/{index}.png", "text": text, "label": label})
        for index, (text, label) in enumerate(rows)
    )
    (directory / "metadata.jsonl").write_text("\n".join(lines))


def read_column(store, name):
    return TokenStore.open(str(store)).index[name].to_pylist()


@pytest.mark.parametrize(
    ("edited_row", "expected_error"),
    [
        (("b2", "dog"), "has the caption 'b2', but was stored with 'b'"),
        (("b", "cat"), "has the label 'cat', but was stored with 'dog'"),
        (("b", None), "has the label none, but was stored with 'dog'"),
    ],
)
def test_append_rejects_edited_metadata(tnf, model, tmp_path, edited_row, expected_error):
    photos, store = tmp_path / "photos", tmp_path / "store"
    write_images(photos / "images", range(2))
    write_metadata(photos, [("a", "cat"), ("b", "dog")])
    tnf("tokenize", photos, store, "--model", model)
    write_metadata(photos, [("a", "cat"), edited_row])
    assert (
        expected_error in tnf("tokenize", photos, store, "--model", model, "--append", code=1).log
    )
    write_images(photos / "images", [2])
    write_metadata(photos, [("a", "cat"), ("b", "dog"), ("c", "cat")])
    tnf("tokenize", photos, store, "--model", model, "--append")
    assert read_column(store, "caption") == ["a", "b", "c"]


def test_append_rejects_edited_label_table(tnf, model, tmp_path):
    shards, table = data.write_shards(tmp_path / "shards", 2), tmp_path / "labels.csv"
    arguments = ("tokenize", shards, tmp_path / "store", "--model", model, "--append")
    table.write_text("key,label\n00000,4\n00001,5\n")
    tnf(*arguments, "--set", f"input.label_table={table}")
    tnf(*arguments)
    table.write_text("key,label\n00000,4\n00001,6\n")
    _load_table.cache_clear()
    assert "has the label '6', but was stored with '5'" in tnf(*arguments, code=1).error


def test_img2dataset_directories_are_not_classes(tnf, model, tmp_path):
    for index, name in enumerate(["00000", "00001"]):
        write_images(tmp_path / "download" / name, [index])
        (tmp_path / "download" / f"{name}_stats.json").write_text("{}")
    tnf("pack", tmp_path / "download", tmp_path / "packed")
    for name in ("download", "packed"):
        tnf("tokenize", tmp_path / name, tmp_path / f"{name}.zarr", "--model", model)
        assert read_column(tmp_path / f"{name}.zarr", "label") == [-1, -1]


def test_binary_sidecar_columns_are_caption_and_label(tnf, model, tmp_path):
    columns = {"png": [data.make_png(0)], "txt": ["café".encode()], "cls": [b"2"]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    arguments = ("tokenize", path, store := tmp_path / "store", "--model", model)
    assert "signal column" in tnf(*arguments, "--keep-columns", "png", code=1).error
    tnf(*arguments)
    assert (read_column(store, "caption"), read_column(store, "label")) == (["café"], [2])


def test_utf16_caption_is_decoded(tnf, model, tmp_path):
    write_images(tmp_path / "photos", [0])
    (tmp_path / "photos" / "0.txt").write_text("café", encoding="utf-16")
    tnf("tokenize", tmp_path / "photos", tmp_path / "store", "--model", model)
    assert read_column(tmp_path / "store", "caption") == ["café"]
