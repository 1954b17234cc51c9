"""Storage through gcsfs against fake-gcs-server."""

import shutil
import socket
import subprocess
import uuid

import fsspec
import pytest
import tenacity
from fsspec.registry import _registry

from tnf_core.io import remote_writes
from tnf_core.io.revisions import format_revision
from tnf_core.io.storage import Storage


@pytest.fixture
def storage(monkeypatch):
    if not shutil.which("fake-gcs-server"):
        pytest.skip("needs fake-gcs-server on the PATH")
    # The default subclass also calls a gRPC API, which the emulator does not implement.
    filesystem_class = pytest.importorskip("gcsfs.core").GCSFileSystem
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
    options = {"token": "anon", "project": "test", "endpoint_url": f"http://{host}:{port}"}
    monkeypatch.setitem(fsspec.config.conf, "gs", options)
    monkeypatch.setitem(_registry, "gs", filesystem_class)
    command = f"fake-gcs-server -scheme http -backend memory -host {host} -port {port}".split()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            retrying = tenacity.Retrying(
                stop=tenacity.stop_after_delay(30), wait=tenacity.wait_fixed(0.1)
            )
            retrying(socket.create_connection, (host, port)).close()
            filesystem_class().mkdir("bucket")
            yield Storage(f"gs://bucket/{uuid.uuid4().hex}")
        finally:
            server.kill()


def test_create_replace_and_remove(storage):
    assert storage.create("a", b"first")
    assert not storage.create("a", b"second")
    revision = storage.get_revision("a")
    assert revision == f"5 bytes, {fsspec.filesystem('gs').info(f'{storage.root}/a')['etag']}"
    assert storage.replace("a", b"third", revision)
    assert not storage.replace("a", b"stale", revision)
    assert storage.read("a") == b"third"
    storage.remove(["missing", "a"])
    assert storage.list_names() == []


def test_replace_fails_if_a_write_follows_the_revision_check(storage, monkeypatch):
    def write_and_format_revision(info):
        storage.write("a", b"concurrent")
        return format_revision(info)

    storage.create("a", b"first")
    monkeypatch.setattr(remote_writes, "format_revision", write_and_format_revision)
    assert not storage.replace("a", b"stale", storage.get_revision("a"))
    assert storage.read("a") == b"concurrent"
