"""An append recognizes stored samples wherever their files now are."""

import shutil

import fsspec
import pytest

from pipeline.inputs.readers.files import FileShardReader
from tests import data
from tests.faults import Crash, raise_crash
from tnf_core import TokenStore

pytestmark = pytest.mark.usefixtures("frequent_commits")


def write_images(directory, indices, name_format="{}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        (directory / name_format.format(index)).write_bytes(data.make_png(index))


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos/cat", range(6))
    write_images(tmp_path / "photos/dog", range(6, 12))
    return tmp_path / "photos"


@pytest.fixture
def append(tnf, model, tmp_path):
    """A function that appends inputs to one store, and returns the keys that were added."""
    keys = []

    def append_inputs(*inputs, flags=()):
        tnf("tokenize", *inputs, tmp_path / "store", "--model", model, "--append", *flags)
        previous_count = len(keys)
        keys[:] = TokenStore.open(tmp_path / "store").index["key"].to_pylist()
        return keys[previous_count:]

    return append_inputs


@pytest.fixture
def read_names(monkeypatch):
    """The names of the input files whose content was read."""
    names, read_members = [], FileShardReader.read_members

    def record_read(reader, members):
        names.extend(member.name for member in members)
        return read_members(reader, members)

    monkeypatch.setattr(FileShardReader, "read_members", record_read)
    return names


@pytest.mark.parametrize("flags", [[], ["--flips"]])
def test_moved_directory_adds_only_its_new_files(append, photos, tmp_path, flags):
    append(photos, flags=flags)
    moved = photos.rename(tmp_path / "moved")
    write_images(moved / "dog", range(20, 30))
    expected = [f"dog/{index}.png" for index in range(20, 30) for _ in range(1 + len(flags))]
    assert append(moved, flags=flags) == expected


def test_moved_input_is_read_once_and_then_up_to_date(
    tnf, model, append, photos, tmp_path, read_names
):
    append(photos)
    moved = photos.rename(tmp_path / "moved")
    assert append(moved) == []
    read_names.clear()
    assert append(moved) == []
    assert "up to date" in tnf("tokenize", moved, tmp_path / "store", "--model", model).log
    assert read_names == []


def test_new_shard_beside_unchanged_ones_is_the_only_one_read(append, photos, read_names):
    append(photos)
    write_images(photos / "emu", [20])
    read_names.clear()
    assert append(photos) == ["emu/20.png"]
    assert read_names == ["20.png"]


def test_retry_reads_only_the_failed_samples(append, photos, read_names):
    (photos / "cat/bad.png").write_bytes(b"not an image")
    append(photos, flags=["--max-failures", 1])
    read_names.clear()
    assert append(photos, flags=["--max-failures", 1]) == []
    assert set(read_names) == {"bad.png"}


def test_renamed_class_directory_adds_no_row_and_no_class(append, photos, tmp_path):
    append(photos)
    (photos / "cat").rename(photos / "kitten")
    assert append(photos) == []
    assert TokenStore.open(tmp_path / "store").classes == ["cat", "dog"]


def test_copy_to_another_file_system_adds_nothing(append, photos):
    append(photos)
    memory = fsspec.filesystem("memory")
    memory.put(str(photos), "/copied-photos", recursive=True)
    assert append("memory:///copied-photos") == []
    memory.rm("/copied-photos", recursive=True)


def test_files_renamed_or_moved_one_by_one_add_nothing(append, photos):
    append(photos)
    (photos / "cat/0.png").rename(photos / "cat/first.png")
    (photos / "cat/1.png").rename(photos.parent / "away.png")
    assert append(photos) == []
    (photos.parent / "away.png").rename(photos / "dog/back.png")
    assert append(photos) == []
    write_images(photos / "dog", [30])
    assert append(photos) == ["dog/30.png"]


def test_resharded_and_renamed_samples_add_nothing(append, photos, tmp_path):
    append(photos)
    (tmp_path / "tars").mkdir()
    for shard_index in range(3):
        members = [(f"x{index}.png", data.make_png(index)) for index in range(shard_index, 13, 3)]
        (tmp_path / f"tars/{shard_index}.tar").write_bytes(data.make_tar(members))
    assert append(tmp_path / "tars") == ["x12"]


def test_identical_sample_is_kept_if_the_original_is_still_there(append, photos):
    append(photos)
    shutil.copy(photos / "cat/0.png", photos / "dog/0.png")
    assert append(photos) == ["dog/0.png"]


def test_identical_sample_with_another_name_in_an_unrelated_batch_is_kept(append, photos, tmp_path):
    append(photos)
    write_images(tmp_path / "batch/cat", [0, 20, 21], "new{}.png")
    assert append(tmp_path / "batch") == ["cat/new0.png", "cat/new20.png", "cat/new21.png"]


def test_sample_modified_after_a_move_is_rejected(tnf, model, append, photos, tmp_path):
    append(photos)
    moved = photos.rename(tmp_path / "moved")
    (moved / "cat/2.png").write_bytes(data.make_png(99))
    error = tnf("tokenize", moved, tmp_path / "store", "--model", model, "--append", code=1).error
    assert "'cat/2.png' has changed" in error


def test_failures_of_a_moved_shard_are_listed_once(append, photos, tmp_path):
    (photos / "cat/bad.png").write_bytes(b"not an image")
    append(photos, flags=["--max-failures", 1])
    moved = photos.rename(tmp_path / "moved")
    append(moved, flags=["--max-failures", 1])
    store = TokenStore.open(tmp_path / "store")
    assert store.failures["shard"].to_pylist() == [str(moved / "cat")]
    assert store.manifest.failures == 1


def test_append_killed_between_two_shards_still_recognizes_a_moved_file(
    append, photos, interceptor
):
    append(photos)
    (photos / "cat/0.png").rename(photos / "dog/moved.png")
    write_images(photos / "cat", [20])
    interceptor.schedule_action(1, raise_crash, "parts/")
    with pytest.raises(Crash):
        append(photos)
    assert append(photos) == ["cat/20.png"]
