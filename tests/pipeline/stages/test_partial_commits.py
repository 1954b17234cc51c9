"""A shard that is only partly committed, or a commit that races, loses and duplicates no row."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.stages.tokenize.committer import Committer
from tests import data
from tests.faults import Crash, raise_crash
from tnf_core import TokenStore
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.io.storage import Storage

pytestmark = pytest.mark.usefixtures("frequent_commits")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def tokenize(tnf, model, store):
    def run_tokenize(shards, *flags, **options):
        flags = ("--model", model, "--max-failures", 1, *flags)
        return tnf("tokenize", shards, store, *flags, **options)

    return run_tokenize


@pytest.fixture
def tokenize_first_unit(tokenize, interceptor):
    """Commit one work unit, and crash."""

    def run_until_crash(*arguments):
        interceptor.schedule_action(1, raise_crash, "parts/")
        with pytest.raises(Crash):
            tokenize(*arguments)

    return run_until_crash


def write_numbered_tar(path, contents):
    path.write_bytes(data.make_tar((f"{i:05d}.png", png) for i, png in enumerate(contents)))
    return path


def assert_images_equal(store, indices):
    opened = TokenStore.open(store)
    expected = opened.tokenizer.encode(data.make_images(indices))
    assert len(opened) == len(expected)
    np.testing.assert_allclose(opened.read(range(len(opened))), expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("prefix", ["tokens/c/", "index.parquet/", "tokens/zarr.json", "zarr.json"])
def test_late_write_of_the_previous_commit_does_not_cancel_a_replace(
    tnf, tokenize, store, tmp_path, interceptor, monkeypatch, prefix
):
    tokenize(data.write_shards(tmp_path / "in", 3))
    filename = {"tokens/c/": "0/0/0", "index.parquet/": "000000000000.parquet"}.get(prefix, "")
    name, storage = prefix + filename, Storage(store)
    content, revision = storage.read(name), storage.get_revision(name)
    (tmp_path / "in/001.tar").write_bytes(data.make_tar(data.generate_members([3])))
    monkeypatch.setattr("pipeline.stages.tokenize.committer._COMMIT_THRESHOLD_BYTES", 1 << 30)
    interceptor.schedule_action(0, lambda: storage.replace(name, content, revision), prefix)
    tokenize(tmp_path / "in", "--append")
    assert not interceptor.cancel_action()
    tnf("verify", store)
    data.assert_store_contains(TokenStore.open(store), range(4))


@pytest.mark.parametrize("filename", ["old.tar", "new.tar"])
def test_resumed_append_does_not_match_renumbered_samples_by_key(
    tokenize, tokenize_first_unit, store, tmp_path, filename
):
    tokenize(write_numbered_tar(tmp_path / "old.tar", map(data.make_png, range(20))))
    renumbered = map(data.make_png, [*range(20, 36), *range(20)])
    shard = write_numbered_tar(tmp_path / filename, renumbered)
    tokenize_first_unit(shard, "--append")
    tokenize(shard, "--append")
    assert_images_equal(store, range(36))


def test_retry_does_not_match_a_failed_sample_with_a_renumbered_one(tokenize, store, tmp_path):
    images = [*map(data.make_png, range(4))]
    tokenize(write_numbered_tar(tmp_path / "old.tar", images))
    shard = write_numbered_tar(tmp_path / "new.tar", [b"not an image", *images])
    for _ in range(2):
        tokenize(shard, "--append")
        assert_images_equal(store, range(4))
        assert TokenStore.open(store).failures["key"].to_pylist() == ["00000"]


def test_retry_keeps_the_match_of_a_single_renamed_sample(tokenize, store, tmp_path):
    images = [*map(data.make_png, range(12))]
    tokenize(write_numbered_tar(tmp_path / "old.tar", images))
    shard = write_numbered_tar(tmp_path / "new.tar", [*images[:2], images[9], b"not an image"])
    for _ in range(2):
        tokenize(shard, "--append")
        assert_images_equal(store, range(12))


def test_renumbered_samples_of_many_shards_are_recognized_among_new_ones(tokenize, store, tmp_path):
    for index in range(3):
        write_numbered_tar(tmp_path / f"{index}.tar", [data.make_png(index)])
    tokenize(tmp_path / "{0..2}.tar")
    tokenize(write_numbered_tar(tmp_path / "new.tar", map(data.make_png, range(8))), "--append")
    assert_images_equal(store, range(8))


def test_partly_committed_shard_that_was_finished_at_another_path_adds_nothing(
    tokenize, tokenize_first_unit, store, tmp_path
):
    shards = data.write_shards(tmp_path / "in", 16)
    tokenize_first_unit(shards)
    tokenize(shards.rename(tmp_path / "moved"), "--append")
    tokenize((tmp_path / "moved").rename(shards), "--append")
    data.assert_store_contains(TokenStore.open(store), range(16))


def test_finished_store_is_not_up_to_date_with_a_partly_committed_shard(
    tokenize, tokenize_first_unit, store, tmp_path
):
    shards = data.write_shards(tmp_path / "in", 16, 3)
    tokenize_first_unit(shards)
    tokenize(shards / "001.tar", "--append")
    assert "up to date" in tokenize(shards / "001.tar").log
    assert "only some samples" in tokenize(shards, code=1).error
    tokenize(shards, "--append")
    data.assert_store_contains(TokenStore.open(store), [*range(8), 16, 17, 18, *range(8, 16)])


def test_shard_that_is_corrupt_after_a_committed_unit_can_be_repaired(tokenize, store, tmp_path):
    path, images = tmp_path / "0.parquet", [*map(data.make_png, range(16))]
    table = pa.table({"image": [{"bytes": png, "path": None} for png in images]})
    pq.write_table(table, path, row_group_size=8, compression="none", write_page_checksum=True)
    content = path.read_bytes()
    path.write_bytes(content.replace(images[12], images[12][::-1]))
    assert "repair" in tokenize(path, code=1).error
    assert len(TokenStore.open(store, allow_incomplete=True)) == 8
    path.write_bytes(content)
    tokenize(path)
    assert_images_equal(store, range(16))


def test_partly_committed_shard_that_lost_samples_needs_append(
    tokenize, tokenize_first_unit, tmp_path
):
    shards = data.write_shards(tmp_path / "in", 16)
    tokenize_first_unit(shards)
    (shards / "000.tar").write_bytes(data.make_tar(data.generate_members(range(4, 8))))
    assert "no longer has" in tokenize(shards, code=1).error


@pytest.mark.parametrize("overflowing_row", [-2, -1])
def test_sample_fails_once_if_it_or_its_flip_overflows(
    tokenize, store, tmp_path, monkeypatch, overflowing_row
):
    encode = BatchEncoder.__call__

    def encode_with_overflow(encoder, signals):
        batch = encode(encoder, signals)
        batch.moments[overflowing_row] = np.inf
        return batch

    shards = data.write_shards(tmp_path / "in", 3)
    with monkeypatch.context() as patch:
        patch.setattr(BatchEncoder, "__call__", encode_with_overflow)
        tokenize(shards, "--flips")
    opened = TokenStore.open(store)
    assert (len(opened), opened.failures["key"].to_pylist()) == (4, ["00002"])
    tokenize(shards, "--flips", "--append")
    assert TokenStore.open(store).index["flipped"].to_pylist() == [False, True] * 3


def test_append_of_moved_shards_measures_each_part_a_bounded_number_of_times(
    tokenize, tmp_path, monkeypatch
):
    shards = data.write_shards(tmp_path / "in", *[1] * 30)
    monkeypatch.setattr("pipeline.stages.tokenize.committer._COMMIT_THRESHOLD_BYTES", 1 << 30)
    tokenize(shards)
    count_bytes, parts = Committer._count_bytes, []

    def record_part(committer, part, summary):
        parts.append(part)
        return count_bytes(committer, part, summary)

    monkeypatch.setattr(Committer, "_count_bytes", record_part)
    tokenize(shards.rename(tmp_path / "moved"), "--append")
    assert len(parts) <= 5 * 30
