import pytest

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from tests import data
from tests.pipeline.inputs.helpers import read_columns, write_files

LAYOUTS = {
    "splits": {"test/cat": ("=cat", "test"), "train/cup": ("=cup", "train")},
    "unlabeled": {"train/cat": ("=cat", "train"), "val": (None, "val")},
    "one split": {"train/cat": ("=cat", "train"), "train/cup": ("=cup", "train")},
    "vehicles": {"bus": ("=bus", None), "train": ("=train", None)},
    "stations": {"bus_station": ("=bus_station", None), "train_station": ("=train_station", None)},
    "extra": {"extra/a": ("=a", "extra"), "test/a": ("=a", "test"), "train/a": ("=a", "train")},
    "years": {"train2017": (None, "train2017"), "val2017": (None, "val2017")},
    "parent": {"pets/Testing/cat": ("=cat", "Testing"), "pets/Training/cup": ("=cup", "Training")},
    "classes first": {"cat/test": ("=cat", "test"), "cup/train": ("=cup", "train")},
    "images": {"train/images": (None, "train"), "valid/images": (None, "valid")},
    "train class": {"test/bus": ("=bus", "test"), "test/train": ("=train", "test")},
    "unzipped": {"test/test": (None, "test"), "train/train/cat": ("=cat", "train")},
    "train in train": {"train/bus": ("=bus", "train"), "train/train": ("=train", "train")},
}


@pytest.mark.parametrize("container", ["directory", "tar", "pack"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_directories_are_not_classes(tnf, tmp_path, layout, container):
    names = [f"{directory}/0.png" for directory in LAYOUTS[layout]]
    path = write_files(tmp_path / "in", *names)
    if container == "tar":
        path = tmp_path / "0.tar"
        path.write_bytes(data.make_tar((f"./{name}", data.make_png(0)) for name in names))
    elif container == "pack":
        tnf("pack", tmp_path / "in", path := tmp_path / "shards")
    assert read_columns(path, "label", "split") == list(LAYOUTS[layout].values())


def test_packed_class_named_train_is_not_a_split(tnf, tmp_path):
    write_files(tmp_path / "in", "bus/0.png", "train/0.png")
    tnf("pack", tmp_path / "in", tmp_path / "shards", "--shard-size", 1)
    assert read_columns(tmp_path / "shards", "label", "split") == [("=bus", None), ("=train", None)]


@pytest.mark.parametrize("pattern", ["", "*", "train", "train/*", "train/cat"])
def test_committed_directory_keeps_its_class_under_another_input(tmp_path, pattern):
    write_files(tmp_path, "train/cat/0.png", "train/cup/0.png", "val/cat/0.png")
    shard = data.find_shards([str(tmp_path / pattern)])[0]._replace(relative_directory="train/cat")
    (ref,) = list_samples(open_shard(shard), data.make_config())
    assert (ref.directory_label, ref.split) == ("cat", "train")


@pytest.mark.parametrize("pattern", ["*", "*/*"])
def test_glob_of_directories_has_splits(tmp_path, pattern):
    write_files(tmp_path, "train/cat/0.png", "val/cup/0.png")
    assert read_columns(tmp_path / pattern, "label", "split") == [
        ("=cat", "train"),
        ("=cup", "val"),
    ]


@pytest.mark.parametrize(
    "splits",
    [
        {"imagenet-train-000.tar": "train", "imagenet-train-001.tar": "train", "val0.tar": "val"},
        {"test/0.tar": "test", "train/0.tar": "train"},
        {"train-00000-of-00001.tar": "train", "unsupervised-00000-of-00001.tar": "unsupervised"},
        {"bus.tar": None, "contest.tar": None, "train.tar": None},
        {"photos-00000-of-00001.tar": None},
    ],
)
def test_shard_paths_give_splits(tmp_path, splits):
    for name in splits:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data.make_tar([("0.png", data.make_png(0))]))
    assert read_columns(tmp_path, "split") == list(splits.values())


def test_class_train_below_a_parent_directory_is_not_a_split(tmp_path):
    members = [(f"vehicles/{name}/0.png", data.make_png(0)) for name in ("bus", "train")]
    (tmp_path / "0.tar").write_bytes(data.make_tar(members))
    assert read_columns(tmp_path, "label", "split") == [("=bus", None), ("=train", None)]


def test_tar_of_the_class_train_keeps_its_label(tmp_path):
    for name in ("bus", "train"):
        (tmp_path / f"{name}.tar").write_bytes(data.make_tar([(f"{name}/0.png", data.make_png(0))]))
    assert read_columns(tmp_path, "label", "split") == [("=bus", None), ("=train", None)]


def test_version_1_keeps_its_labels_and_hashes(tmp_path):
    names = ["test/cat/0.png", "train/0.png"]
    metadata = {"metadata.csv": "file_name,text,label\ntrain/0.png,a cup,cup\n"}
    directory = write_files(tmp_path / "in", *names, **metadata)
    (tar := tmp_path / "0.tar").write_bytes(data.make_tar((name, b"x") for name in names))
    expected = [("=test", None), ("=train", None)]
    assert read_columns(directory, "label", "caption", version=1) == expected
    assert read_columns(tar, "label", version=1) == ["=cat", "=train"]
    hashes = read_columns(directory, "source_hash", version=1)
    assert read_columns(directory, "source_hash") == hashes
