import gzip
import io
import tarfile
from unittest.mock import Mock

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.readers.tar_index import list_tar_members
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import read_samples
from pipeline.inputs.validation import validate_input
from pipeline.stages.fit.dataset import ShardDataset
from tests import data
from tnf_core import TnfError
from tnf_core.config import Config, InputSettings
from tnf_core.errors import SampleError, ShardError
from tnf_core.io.storage import Storage

INTACT_TAR = data.make_tar(data.generate_members(range(10)))
PNG = data.make_png(0)


def read_index_rows(path, **input_settings):
    inputs = InputSettings(**input_settings)
    return [
        sample.get_index_columns(inputs) | {"data": sample.contents}
        for reader in map(open_shard, data.find_shards([str(path)]))
        for sample in read_samples(reader, list_samples(reader, Config(input=inputs)))
    ]


def read_keys_and_labels(tmp_path, members, **input_settings):
    (tmp_path / "a.tar").write_bytes(data.make_tar(members))
    return [
        (sample["key"], sample["label"])
        for sample in read_index_rows(tmp_path / "a.tar", **input_settings)
    ]


def test_samples_written_by_webdataset_are_read_back(tmp_path):
    written = [
        {"__key__": f"k{n}", "png": data.make_png(n), "cls": n, "txt": f"猫 {n}", "json": {"a": n}}
        for n in range(5)
    ]
    with webdataset.TarWriter(str(tmp_path / "my shard.tar.gz")) as writer:
        for sample in written:
            writer.write(sample)
    assert [
        (sample["key"], sample["data"]["png"], sample["label"], sample["caption"], sample["json"])
        for sample in read_index_rows(tmp_path)
    ] == [(f"k{n}", data.make_png(n), f"#{n}", f"猫 {n}", f'{{"a": {n}}}') for n in range(5)]


def test_members_are_grouped_into_samples_by_key(tmp_path):
    names = ["a.jpg", "b.PNG", "._a.jpg", ".DS_Store", "Track 2.0.jpg", "Track 2.1.jpg", "a.jpg"]
    members = [*((name, PNG) for name in names), ("a.cls", b"4\n"), ("b.json", b'{"label": 2}')]
    assert read_keys_and_labels(tmp_path, members) == [
        ("a", "#4"),
        ("b", "#2"),
        ("Track 2.0", None),
        ("Track 2.1", None),
        ("a", None),
    ]


def test_class_directories_in_a_tar_give_labels(tmp_path):
    members = [("./train/cat/1.jpg", PNG), ("./train/dog/1.jpg", PNG)]
    assert [label for _, label in read_keys_and_labels(tmp_path, members)] == ["=cat", "=dog"]


def test_sample_with_two_images_requires_input_field(tmp_path):
    members = [("a.jpg", PNG), ("a.seg.png", PNG)]
    with pytest.raises(TnfError, match=r"several signals \(jpg, seg.png\)"):
        read_keys_and_labels(tmp_path, members)
    assert read_keys_and_labels(tmp_path, members, field="seg.png") == [("a", None)]


def test_qualified_fields_without_a_base_file_form_one_sample(tmp_path):
    members = [("0.input.png", PNG), ("0.target.png", PNG)]
    with pytest.raises(TnfError, match="several signals"):
        read_keys_and_labels(tmp_path, members)
    assert read_keys_and_labels(tmp_path, members, field="target.png") == [("0", None)]


def test_directories_give_no_label_when_cls_files_exist(tmp_path):
    members = [("data/0.png", PNG), ("data/0.cls", b"3"), ("data/1.png", PNG)]
    assert read_keys_and_labels(tmp_path, members) == [("data/0", "#3"), ("data/1", None)]


@pytest.mark.parametrize(
    ("source", "label"),
    [("auto", "#3"), ("folder", "=cat"), ("txt", "=tabby"), ("json.a.b", "#8"), ("none", None)],
)
def test_input_label_selects_the_label_source(tmp_path, source, label):
    fields = {"png": PNG, "cls": b"3", "txt": b"tabby", "json": b'{"label": 5, "a": {"b": 8}}'}
    members = [(f"cat/0.{name}", content) for name, content in fields.items()]
    assert read_keys_and_labels(tmp_path, members, label=source) == [("cat/0", label)]


def test_symbolic_links_are_followed_except_cycles(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "in").mkdir()
    (tmp_path / "real.png").write_bytes(PNG)
    (tmp_path / "elsewhere/x.png").symlink_to(tmp_path / "real.png")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "in")
    (tmp_path / "in/horse").symlink_to(tmp_path / "elsewhere")
    (sample,) = read_index_rows(tmp_path / "in")
    assert (sample["key"], sample["label"], sample["data"]) == (
        "horse/x.png",
        "=horse",
        {"png": PNG},
    )


def test_hard_link_in_a_tar_is_a_sample(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.png").hardlink_to(tmp_path / "a.png")
    with tarfile.open(tmp_path / "x.tar", "w") as tar:
        for name in ("a.png", "b.png"):
            tar.add(tmp_path / name, name)
    assert [sample["data"]["png"] for sample in read_index_rows(tmp_path / "x.tar")] == [PNG] * 2


def test_patterns_directories_and_lists_find_the_same_shards(tmp_path):
    directory = data.write_shards(tmp_path / "données [1]", 1, 1, 1)
    (directory / "000_stats.json").write_text("{}")
    expected = [str(directory / f"00{n}.tar") for n in range(3)]
    for patterns in (
        [directory],
        [directory / "{000..002}.tar"],
        [tmp_path / "*/*.tar"],
        expected * 2,
    ):
        assert [shard.url for shard in data.find_shards(list(map(str, patterns)))] == expected
    with pytest.raises(TnfError, match=r"no input at .*003\.tar"):
        data.find_shards([str(directory / "{003..004}.tar")])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(INTACT_TAR) - 1), st.sampled_from(["cut", "flip", "zero"]))
def test_corrupt_tar_raises_or_lists_all_members(offset, corruption):
    tail = {
        "cut": b"",
        "flip": bytes([INTACT_TAR[offset] ^ 255]) + INTACT_TAR[offset + 1 :],
        "zero": bytes(len(INTACT_TAR) - offset),
    }
    try:
        members = list_tar_members(io.BytesIO(INTACT_TAR[:offset] + tail[corruption]), "a.tar")
    except ShardError as error:
        assert "a.tar" in str(error)
    else:
        # Zeros within the last record look exactly like padding, to any reader.
        assert len(members) == 20 or (corruption == "zero" and offset > len(INTACT_TAR) - 13_000)


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("joined.tar", INTACT_TAR + INTACT_TAR, 20),
        ("members.tgz", gzip.compress(INTACT_TAR[:5120]) + gzip.compress(INTACT_TAR[5120:]), 10),
        ("crc.tgz", gzip.compress(INTACT_TAR)[:-8] + bytes(8), None),
        ("empty.tar", b"", None),
    ],
    ids=["joined", "members", "crc", "empty"],
)
def test_shard_yields_every_sample_or_raises_with_its_name(tmp_path, name, content, count):
    (tmp_path / name).write_bytes(content)
    if count:
        assert len(read_index_rows(tmp_path / name)) == count
    else:
        with pytest.raises(ShardError, match=name):
            read_index_rows(tmp_path / name)


def test_large_remote_tar_is_read_by_ranges(monkeypatch):
    monkeypatch.setattr("pipeline.inputs.readers.tar._MAX_DOWNLOAD_BYTES", 0)
    Storage("memory://ranges").write("a.tar", INTACT_TAR)
    reader = open_shard(data.find_shards(["memory://ranges"])[0])
    refs = list_samples(reader, Config())
    for indices in (range(10), [9, 0]):
        samples = read_samples(reader, [refs[n] for n in indices])
        assert [sample.contents["png"] for sample in samples] == [data.make_png(n) for n in indices]


def identify_signals(signals):
    index_by_pixels = {data.make_pixels(n).transpose(2, 0, 1).tobytes(): n for n in range(503)}
    return [index_by_pixels[signal.tobytes()] for signal in signals]


@pytest.mark.parametrize("counts", [[120], [3, 200], [7] * 20])
def test_two_ranks_partition_the_training_samples(tmp_path, counts):
    shards, config = (
        data.find_shards([str(data.write_shards(tmp_path, *counts))]),
        data.make_config(),
    )
    workers = [ShardDataset(shards, config, rank, 2) for rank in range(2)]
    held_out = identify_signals(signal for worker in workers for signal in worker.get_held_out())
    assert sorted(held_out) == sorted(identify_signals(ShardDataset(shards, config).get_held_out()))
    assert set(held_out) != set(
        identify_signals(ShardDataset(shards, data.make_config("train.seed=1")).get_held_out())
    )
    assert set(held_out).isdisjoint(identify_signals(workers[0].sample_subset(999).values()))
    streams = [worker.stream_signals(0) for worker in workers]
    streamed = [
        set(identify_signals(next(stream) for _ in range(sum(counts)))) for stream in streams
    ]
    assert sorted([*held_out, *streamed[0], *streamed[1]]) == list(range(sum(counts)))
    subsets = [worker.sample_subset(50, rank, 2).keys() for rank, worker in enumerate(workers)]
    assert len(subsets[0] | subsets[1]) == 50


@pytest.mark.parametrize("counts", [[500], [100] * 5, [10] * 50])
def test_input_sorted_by_class_gives_mixed_batches(tmp_path, counts):
    stream = ShardDataset(
        data.find_shards([str(data.write_shards(tmp_path, *counts))]), data.make_config()
    ).stream_signals(0)
    indices = identify_signals(next(stream) for _ in range(320))
    assert (
        min(len({n // 100 for n in indices[offset : offset + 32]}) for offset in range(0, 320, 32))
        >= 4
    )


@pytest.mark.parametrize(("cache_capacity", "read_count"), [(3, 0), (1, 2 * 2)])
def test_large_photographs_are_cached_up_to_the_byte_limit(
    tmp_path, monkeypatch, cache_capacity, read_count
):
    monkeypatch.setattr(
        "pipeline.stages.fit.dataset._MAX_CACHE_BYTES", cache_capacity * 3 * 24 * 24 + 1
    )
    for index in range(3):
        (tmp_path / f"{index}.png").write_bytes(data.encode_image(data.make_pixels(index, 200)))
    shards = ShardDataset(data.find_shards([str(tmp_path)]), data.make_config())
    first = shards.sample_subset(3)
    monkeypatch.setattr("pipeline.stages.fit.dataset.read_samples", spy := Mock(wraps=read_samples))
    for _ in range(2):
        np.testing.assert_equal(shards.sample_subset(3), first)
    assert spy.call_count == read_count


def test_label_table_matches_by_key_or_filename(tmp_path):
    (table := tmp_path / "labels.csv").write_text(
        "\ufefffile;class\r\na.jpg;cat\r\nx/b;dog\r\nc;\r\n\r\nd;\r\n"
    )
    members = [(f"x/{name}.jpg", PNG) for name in "abcd"]
    labels = [label for _, label in read_keys_and_labels(tmp_path, members, label_table=str(table))]
    assert labels == ["=cat", "=dog", None, None]


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"[" * 100_000, "too deeply"), (b" " * (17 << 20), "limit of 16 MiB")],
    ids=["deep", "large"],
)
def test_json_over_a_limit_is_a_sample_error(tmp_path, content, reason):
    with pytest.raises(SampleError, match=reason):
        read_keys_and_labels(tmp_path, [("a.jpg", PNG), ("a.json", content)])


def test_gzip_bomb_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.readers.tar._MAX_UNCHECKED_GZIP_BYTES", 1 << 20)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(data.make_tar([("a.jpg", bytes(8 << 20))])))
    with pytest.raises(ShardError, match="500 times"):
        read_index_rows(tmp_path / "a.tgz")


def test_pipe_url_is_not_executed(tmp_path):
    with pytest.raises(TnfError, match="no input"):
        data.find_shards([f"pipe:touch {tmp_path}/ran"])
    assert not (tmp_path / "ran").exists()


def test_label_table_may_omit_the_first_sample_but_not_match_two_spellings(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("file,label\nb.png,cat\n")
    config = Config(input=InputSettings(label_table=str(table)))
    directory = tmp_path / "images"
    directory.mkdir()
    for name in ("a.png", "b.png"):
        (directory / name).write_bytes(data.make_png(0))
    validate_input(data.find_shards([str(directory)]), config)

    (directory / "B.png").write_bytes(data.make_png(1))
    with pytest.raises(TnfError, match="matches both"):
        validate_input(data.find_shards([str(directory)]), config)
