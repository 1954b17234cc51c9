"""Storage against MinIO."""

import gzip
import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import uuid

import fsspec
import pytest
import s3fs

from pipeline.inputs.discovery import find_shards
from pipeline.inputs.readers.factory import open_shard
from tnf_core.errors import StorageError
from tnf_core.io.reads import stream_object
from tnf_core.io.storage import Storage
from tnf_core.io.urls import resolve_url

# The credentials file appears when the first retry is logged.
WORKER_SCRIPT = """
import logging, os, pickle, sys
from tnf_core.io.storage import Storage

def publish_credentials(record):
    path = os.environ["AWS_SHARED_CREDENTIALS_FILE"]
    os.replace(path + ".pending", path)

logging.getLogger("tnf").addFilter(publish_credentials)
argument = pickle.load(sys.stdin.buffer)
storage = Storage(argument) if isinstance(argument, str) else argument
sys.stdout.buffer.write(storage.read("a"))
"""


@pytest.fixture
def storage(minio):
    return Storage(f"s3://my-bucket/{uuid.uuid4().hex}")


@pytest.fixture
def http_methods(storage):
    """The method of each HTTP request that the S3 client sends."""
    methods = []

    def record_request(request, **_):
        methods.append(request.method)

    events = resolve_url(storage.url)[0].s3.meta.events
    events.register("before-send.s3", record_request)
    yield methods
    events.unregister("before-send.s3", record_request)


def create_tar(content):
    buffer, header = io.BytesIO(), tarfile.TarInfo("0.bin")
    header.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def test_recorded_url_and_revision_keep_their_format(storage):
    storage.write("0.tar", b"12345")
    expected = (f"s3://{storage.root}/0.tar", f'5 bytes, "{hashlib.md5(b"12345").hexdigest()}"')
    for pattern in (storage.url, f"{storage.url}/0.tar"):
        assert [shard[:2] for shard in find_shards([pattern], ())] == [expected]


@pytest.mark.parametrize(
    ("configured", "pool_size"), [({}, 64), ({"max_pool_connections": 3}, 3)], ids=str
)
def test_pool_size_is_raised_unless_configured(storage, monkeypatch, configured, pool_size):
    options = {"config_kwargs": {"read_timeout": 7} | configured}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    config = resolve_url(storage.url)[0].s3.meta.config
    assert (config.max_pool_connections, config.read_timeout) == (pool_size, 7)


def test_large_object_is_read_in_one_request(storage, http_methods):
    content = os.urandom(51 << 20)
    storage.write("a", content)
    http_methods.clear()
    assert storage.read("a") == content
    assert http_methods == ["GET"]


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz", "0.bin"])
def test_shard_is_read_in_one_request(storage, http_methods, name):
    content = bytes(range(256)) * (80 << 10)
    tar = create_tar(content)
    storage.write(name, {"0.tar": tar, "0.tar.gz": gzip.compress(tar, 0), "0.bin": content}[name])
    [shard] = find_shards([storage.url], ["bin"])
    reader = open_shard(shard)
    http_methods.clear()
    members = reader.list_members()
    if shard.format == "directory":
        http_methods.clear()
    assert reader.read_members(members) == [content]
    # The HEAD verifies the revision of the downloaded tar.
    assert http_methods == (["GET"] if name == "0.bin" else ["GET", "HEAD"])


def test_stream_fails_if_the_server_stops(minio, storage):
    storage.write("a", bytes(64 << 20))
    with stream_object(*resolve_url(f"{storage.url}/a")) as stream:
        stream.read(1)
        minio.process.kill()
        minio.process.wait()
        try:
            with pytest.raises(Exception, match=r"payload is not completed|Connection reset"):
                stream.read()
        finally:
            minio.start()
    assert storage.read("a", 0, 1) == b"\0"


def test_replace_is_conditional_above_the_multipart_threshold(storage):
    storage.write("a", b"first")
    revision = storage.get_revision("a")
    assert storage.replace("a", b"second", revision)
    assert not storage.replace("a", bytes(100 << 20), revision)
    assert storage.read("a") == b"second"


def test_forbidden_request_is_not_retried(storage, monkeypatch, caplog):
    storage.write("a", b"")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "unknown", "secret": "invalid"})
    with pytest.raises(StorageError):
        storage.read("a")
    assert "retrying" not in caplog.text


def test_failed_delete_is_reported(storage, monkeypatch, caplog):
    for name in ("allowed", "protected"):
        storage.write(name, b"")
    statement = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:DeleteObject"],
        "Resource": [f"arn:aws:s3:::{storage.root}/allowed"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    s3fs.S3FileSystem().call_s3("put_bucket_policy", Bucket="my-bucket", Policy=policy)
    with monkeypatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", {"anon": True})
        with pytest.raises(StorageError, match=r"1 of 2 objects.*protected: AccessDenied"):
            storage.remove(["allowed", "protected"])
    assert storage.list_names() == ["protected"]
    assert "retrying" not in caplog.text


def test_remove_exceeds_the_key_limit_of_one_request(storage):
    for name in ("0", "1000", "retained"):
        storage.write(name, b"")
    storage.remove([str(index) for index in range(1001)])
    assert storage.list_names() == ["retained"]


def test_missing_credentials_are_retried_only_after_they_have_worked(minio, storage, tmp_path):
    storage.write("a", b"content")
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    lines = ["[default]", *(f"{name.lower()} = {minio.env[name]}" for name in names)]
    (tmp_path / "credentials.pending").write_text("\n".join(lines))
    environment = {name: value for name, value in os.environ.items() if name not in names}
    environment["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "credentials")

    def run_worker(argument):
        command = [sys.executable, "-c", WORKER_SCRIPT]
        return subprocess.run(
            command, input=pickle.dumps(argument), env=environment, capture_output=True
        )

    assert b"Unable to locate credentials" in run_worker(storage.url).stderr
    assert not (tmp_path / "credentials").exists()
    worker = run_worker(storage)
    assert worker.stdout == b"content", worker.stderr.decode()
