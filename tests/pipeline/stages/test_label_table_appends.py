"""Appends to a store whose labels come from `input.label_table`."""

import pytest

from tests import data
from tnf_core import TokenStore


@pytest.fixture
def photos(tmp_path):
    """Three images, of which the label table lacks the last."""
    (directory := tmp_path / "photos").mkdir()
    for index in range(3):
        (directory / f"{index}.png").write_bytes(data.make_png(index))
    (directory / "labels.csv").write_text("file,label\n0.png,cat\n1.png,dog\n")
    return directory


@pytest.fixture
def tokenize(tnf, model, tmp_path):
    def run_tokenize(directory, *flags, **options):
        flags += ("--max-failures", 1, "--set", f"input.label_table={directory}/labels.csv")
        return tnf("tokenize", directory, tmp_path / "store", "--model", model, *flags, **options)

    return run_tokenize


@pytest.mark.parametrize(("label", "expected_id"), [("", -1), ("ant", 2)])
def test_append_uses_a_table_that_was_moved_and_extended(
    tokenize, photos, tmp_path, label, expected_id
):
    tokenize(photos)
    moved = photos.rename(tmp_path / "moved")
    with (moved / "labels.csv").open("a") as table:
        table.write(f"2.png,{label}\n")
    assert "input.label_table" in tokenize(moved, code=1).error
    tokenize(moved, "--append")
    assert TokenStore.open(tmp_path / "store").index["label"].to_pylist() == [0, 1, expected_id]
