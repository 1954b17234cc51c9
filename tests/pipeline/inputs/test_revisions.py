"""A tar that is overwritten after discovery never yields bytes of the new revision."""

import gzip
import os
import uuid
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_index import apply_limit, list_samples
from pipeline.report.originals import OriginalsReader
from pipeline.stages.fit.dataset import ShardDataset
from pipeline.stages.fit.statistics import compute_dataset_statistics
from pipeline.stages.tokenize.worker import TokenizeWorker
from tests import data
from tnf_core import TokenStore
from tnf_core.errors import ShardError

# Both revisions have the same size and member offsets.
OLD_TAR, NEW_TAR = (
    data.make_tar((f"{index}.png", prefix + bytes([index + 1])) for index in range(4))
    for prefix in (b"old", b"new")
)
OLD_CONTENTS = [b"old\1", b"old\2", b"old\3", b"old\4"]


@pytest.fixture(params=["local", "memory"])
def directory_url(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def write_tar(url, content):
    """Write `content` in place, with a modification time that differs from the previous one."""
    previous_mtime = os.stat(url).st_mtime if os.path.exists(url) else 1e9
    with fsspec.open(url, "wb") as file:
        file.write(gzip.compress(content) if url.endswith(".tgz") else content)
    if os.path.exists(url):
        os.utime(url, (0, previous_mtime + 1))


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
@pytest.mark.parametrize("pattern", ["", "/*", "/a.{suffix}"])
@pytest.mark.parametrize("new_content", [NEW_TAR, NEW_TAR[:700]], ids=["complete", "partial"])
def test_reader_that_did_not_list_the_tar_rejects_a_new_revision(
    directory_url, name, pattern, new_content
):
    write_tar(f"{directory_url}/{name}", OLD_TAR)
    (shard,) = data.find_shards([directory_url + pattern.format(suffix=name[2:])])
    members = open_shard(shard).list_members()
    assert open_shard(shard).read_members(members) == OLD_CONTENTS
    write_tar(shard.url, new_content)
    with pytest.raises(ShardChangedError, match=name):
        open_shard(shard).read_members(members)
    with pytest.raises(ShardChangedError, match=name):
        open_shard(shard).list_members()


def test_remote_tar_that_is_listed_by_ranges_rejects_a_new_revision(monkeypatch):
    monkeypatch.setattr("pipeline.inputs.readers.tar._MAX_DOWNLOAD_BYTES", 0)
    write_tar(url := f"memory://{uuid.uuid4().hex}/a.tar", OLD_TAR)
    (shard,) = data.find_shards([url])
    write_tar(url, NEW_TAR)
    with pytest.raises(ShardChangedError):
        open_shard(shard).list_members()


def test_open_local_tar_rejects_an_overwrite_and_ignores_a_rename(tmp_path):
    for name in ("a.tar", "b.tar"):
        write_tar(str(tmp_path / name), OLD_TAR)
    overwritten, renamed = map(open_shard, data.find_shards([str(tmp_path)]))
    members, _ = overwritten.list_members(), renamed.list_members()
    write_tar(overwritten.shard.url, NEW_TAR)
    with pytest.raises(ShardChangedError):
        overwritten.read_members(members)
    (tmp_path / "a.tar").replace(tmp_path / "b.tar")
    assert renamed.read_members(members) == OLD_CONTENTS


def test_downloaded_copy_is_read_without_requests(monkeypatch):
    write_tar(url := f"memory://{uuid.uuid4().hex}/a.tar", OLD_TAR)
    reader = open_shard(data.find_shards([url])[0])
    members = reader.list_members()
    write_tar(url, NEW_TAR)
    for method in ("info", "ls", "cat_file", "_open"):
        monkeypatch.setattr(MemoryFileSystem, method, Mock(side_effect=AssertionError))
    assert [reader.read_members([member])[0] for member in members] == OLD_CONTENTS


def test_limit_suffix_is_not_a_change(directory_url):
    write_tar(f"{directory_url}/a.tar", OLD_TAR)
    config = data.make_config("input.limit=3")
    (shard,) = apply_limit(data.find_shards([directory_url]), config)
    assert shard.revision.endswith(", --limit leaves 3")
    assert len(list_samples(open_shard(shard), config)) == 3


def test_symbolic_link_to_a_tar_with_mtime_zero_is_not_a_change(tmp_path):
    (tmp_path / "blob").write_bytes(OLD_TAR)
    os.utime(tmp_path / "blob", (0, 0))
    (tmp_path / "a.tar").symlink_to(tmp_path / "blob")
    reader = open_shard(data.find_shards([str(tmp_path)])[0])
    assert reader.read_members(reader.list_members()) == OLD_CONTENTS


def test_missing_tar_is_not_read_under_its_placeholder_revision(directory_url):
    write_tar(f"{directory_url}/0.tar", OLD_TAR)
    _, shard = data.find_shards([directory_url + "/{0..1}.tar"])
    with pytest.raises(ShardError, match="is missing"):
        open_shard(shard).list_members()
    write_tar(shard.url, OLD_TAR)
    with pytest.raises(ShardChangedError):
        open_shard(shard).list_members()


def test_overwrite_during_tokenize_fails_and_the_rerun_stores_the_new_revision(
    tnf, model, tmp_path, monkeypatch
):
    path = data.write_shards(tmp_path / "in", 24) / "000.tar"
    command = ["tokenize", path, tmp_path / "store", "--model", model]
    tokenize_unit = TokenizeWorker.tokenize

    def overwrite_and_tokenize(worker, shard, part, work_unit):
        if part.unit_index == 1:
            write_tar(str(path), data.make_tar(data.generate_members(range(100, 124))))
        return tokenize_unit(worker, shard, part, work_unit)

    with monkeypatch.context() as patch:
        patch.setattr(TokenizeWorker, "tokenize", overwrite_and_tokenize)
        assert "000.tar changed while it was read" in tnf(*command, code=1).error
    tnf(*command)
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(100, 124))


@pytest.mark.parametrize("read_shards", [ShardDataset, compute_dataset_statistics])
def test_fit_stops_instead_of_skipping_a_changed_tar(tmp_path, read_shards):
    shards = data.find_shards([str(data.write_shards(tmp_path, 4, 4))])
    write_tar(shards[1].url, NEW_TAR)
    with pytest.raises(ShardChangedError):
        read_shards(shards, data.make_config())


def test_report_finds_originals_in_a_later_revision(tnf, model, tmp_path):
    shards = data.write_shards(tmp_path / "in", 4)
    tnf("tokenize", shards, tmp_path / "store", "--model", model, "--limit", 3)
    store = TokenStore.open(tmp_path / "store")

    def render_preview():
        return OriginalsReader(store, store.manifest.config).compare_rows([1])[0]["preview"]

    expected = render_preview()
    write_tar(str(shards / "000.tar"), data.make_tar(data.generate_members([9, 1, 0])))
    assert render_preview() == expected
    (shards / "000.tar").unlink()
    assert render_preview() != expected
