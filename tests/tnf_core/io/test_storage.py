"""URL resolution, revisions, and writes on local and in-memory file systems."""

import errno
import os
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import fsspec
import pyarrow.fs
import pytest
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.hf_file_system import _cache_info_from_path_info

from pipeline.inputs.discovery import find_shards
from tnf_core.errors import TnfError
from tnf_core.io.reads import stream_object
from tnf_core.io.revisions import format_revision
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import format_url, resolve_url


@pytest.fixture
def memory_url():
    return f"memory:///{uuid.uuid4().hex}"


@pytest.fixture
def hdfs_connections(monkeypatch):
    """Replace libhdfs with the local file system, and record each connection's arguments."""
    connections = []

    class HadoopFileSystem(pyarrow.fs.LocalFileSystem):
        def __init__(self, host, port, user, **options):
            super().__init__()
            connections.append((host, port, user))

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", HadoopFileSystem)
    yield connections
    fsspec.get_filesystem_class("hdfs").clear_instance_cache()


def assert_url_is_preserved(url):
    storage = pickle.loads(pickle.dumps(Storage(url)))
    assert storage.url == format_url(*resolve_url(url)) == url
    directory, name = split_path((storage / "child").url)
    assert (directory.url, name) == (url, "child")


@pytest.mark.parametrize(
    "url", ["hdfs://namenode:8020/a/b", "hdfs://alice@namenode/a", "hdfs://namenode", "hdfs:///a"]
)
def test_hdfs_url_keeps_its_authority(url, hdfs_connections):
    assert_url_is_preserved(url)
    assert len(set(hdfs_connections)) == 1


def test_shard_urls_keep_the_hdfs_authority(tmp_path, hdfs_connections):
    (tmp_path / "0.tar").touch()
    url = f"hdfs://namenode:8020{tmp_path}"
    for pattern in (url, f"{url}/*.tar", f"{url}/0.tar"):
        assert [shard.url for shard in find_shards([pattern], ())] == [f"{url}/0.tar"]
    assert set(hdfs_connections) == {("namenode", 8020, None)}


@pytest.mark.parametrize("path", ["", "/a/b"])
def test_abfs_url_keeps_its_account(path, monkeypatch):
    pytest.importorskip("adlfs")
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"anon": True, "account_name": "configured"})
    url = f"abfs://container@account.dfs.core.windows.net{path}"
    assert_url_is_preserved(url)
    fs, resolved_path = resolve_url(Storage(url).url)
    assert (fs.account_name, resolved_path) == ("account", f"container{path}")
    assert_url_is_preserved(f"abfs://container{path}")


@pytest.mark.parametrize("url", ["hdfs://alice:secret@namenode/a", "abfs://container/a?sig=secret"])
def test_url_with_credentials_is_rejected(url):
    with pytest.raises(TnfError, match="password") as raised:
        Storage(url)
    assert "secret" not in str(raised.value)


def test_recorded_urls_and_revisions_keep_their_format(tmp_path, memory_url):
    for url in (str(tmp_path), memory_url):
        Storage(url).create("0.tar", b"12345")
    modified = (tmp_path / "0.tar").stat().st_mtime
    created = fsspec.filesystem("memory").created(f"{memory_url}/0.tar")
    assert [shard[:2] for shard in find_shards([str(tmp_path), memory_url], ())] == [
        (f"{tmp_path}/0.tar", f"5 bytes, {modified}"),
        (f"{memory_url}/0.tar", f"5 bytes, {created.timestamp()}"),
    ]


def test_hugging_face_revision_includes_the_blob_id():
    file = RepoFile(path="0.tar", size=5, oid="abc123")
    assert format_revision(_cache_info_from_path_info(file, "0.tar")) == "5 bytes, abc123"


@pytest.mark.parametrize("link_errno", [None, errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP])
def test_exactly_one_concurrent_create_succeeds(tmp_path, monkeypatch, link_errno):
    def reject_link(source, target):
        raise OSError(link_errno, os.strerror(link_errno))

    if link_errno:
        monkeypatch.setattr(os, "link", reject_link)
    storage, barrier = Storage(tmp_path), Barrier(8)

    def create_object(index):
        barrier.wait()
        return storage.create("a", bytes([index]))

    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(create_object, range(8)))
    assert sum(results) == 1
    assert (tmp_path / "a").read_bytes() == bytes([results.index(True)])
    assert set(os.listdir(tmp_path)) == ({"a", ".lock"} if link_errno else {"a"})


def test_create_succeeds_when_the_link_request_is_retransmitted(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    assert Storage(tmp_path).create("a", b"first")
    assert not Storage(tmp_path).create("a", b"second")


def test_replace_requires_the_current_revision(tmp_path, memory_url):
    for storage in (Storage(tmp_path), Storage(memory_url)):
        storage.create("a", b"1")
        revision = storage.get_revision("a")
        assert storage.replace("a", b"22", revision)
        assert not storage.replace("a", b"333", revision)
        assert not storage.replace("missing", b"333", revision)
        assert (storage.list_names(), storage.read("a")) == (["a"], b"22")


def test_remove_continues_after_a_missing_object_and_expands_no_glob(tmp_path, memory_url):
    for storage in (Storage(tmp_path), Storage(memory_url)):
        for name in ("a", "b", "[b]", "z"):
            storage.write(name, b"")
        storage.remove(["a", "missing", "[b]", "z"])
        assert storage.list_names() == ["b"]


def test_stream_detects_a_replaced_object(tmp_path):
    storage = Storage(tmp_path)
    storage.write("a", b"1")
    with pytest.raises(OSError, match="replaced"), stream_object(*resolve_url(tmp_path / "a")):
        storage.write("a", b"22")
