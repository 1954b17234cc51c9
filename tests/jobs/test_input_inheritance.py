import pytest

from tests import data
from tests.pipeline.inputs.helpers import write_files
from tnf_core import TokenStore

NAMES = [f"{index}.png" for index in range(4)]


@pytest.fixture(scope="module")
def fitted(tnf, tmp_path_factory):
    """A directory with `images`, their `labels.csv`, and a `model` that was fitted with it."""
    directory = tmp_path_factory.mktemp("labeled")
    write_files(directory / "images", *NAMES)
    (directory / "labels.csv").write_text("0.png,0\n1.png,1\n2.png,0\n3.png,1\n")
    flags = data.to_set_flags(*data.SMALL, f"input.label_table={directory}/labels.csv")
    tnf("fit", directory / "images", directory / "model", *flags, "--steps", 1)
    return directory


@pytest.fixture
def tokenize_labels(tnf, fitted, tmp_path):
    def run_tokenize(source, *assignments):
        flags = ["--model", fitted / "model", *data.to_set_flags(*assignments)]
        tnf("tokenize", source, tmp_path / "store", *flags)
        return TokenStore.open(tmp_path / "store").index["label"].to_pylist()

    return run_tokenize


def test_fitted_input_uses_the_models_label_table(fitted, tokenize_labels):
    assert tokenize_labels(fitted / "images") == [0, 1, 0, 1]


@pytest.mark.parametrize("assignment", ["input.label=none", "input.label_table=null"])
def test_rerun_uses_the_stores_settings(fitted, tokenize_labels, assignment):
    assert tokenize_labels(fitted / "images", assignment) == [-1] * 4
    assert tokenize_labels(fitted / "images") == [-1] * 4


def test_unrelated_input_uses_its_own_labels(tmp_path, tokenize_labels):
    assert tokenize_labels(write_files(tmp_path / "in", "cat/x.png", "dog/y.png")) == [0, 1]


def test_other_input_with_the_same_names_is_ambiguous(tnf, fitted, tmp_path):
    source = write_files(tmp_path / "in", *NAMES)
    result = tnf("tokenize", source, tmp_path / "store", "--model", fitted / "model", code=1)
    assert "input.label_table=null" in result.error


@pytest.mark.parametrize("names", [["a/x.png", "b/X.png"], ["test/x.png", "train/x.png"]])
def test_row_that_matches_samples_of_two_shards_is_rejected(tnf, fitted, tmp_path, names):
    write_files(tmp_path / "in", *names)
    (tmp_path / "labels.csv").write_text("x.png,cat\n")
    flags = ["--model", fitted / "model", "--set", f"input.label_table={tmp_path}/labels.csv"]
    result = tnf("tokenize", tmp_path / "in", tmp_path / "store", *flags, code=1)
    assert f"matches both '{names[0]}' and '{names[1]}'" in result.error
