"""Which storage errors are retried, and for how long."""

import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest

from tnf_core.errors import StorageError
from tnf_core.io.failures import Failure, classify_failure
from tnf_core.io.retry import retry_request
from tnf_core.io.storage import Storage


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv("TNF_STORAGE_PATIENCE", "0.5")


def test_timeout_starts_at_the_first_failure(caplog):
    def send_request():
        if not caplog.records:
            time.sleep(0.6)
            raise TimeoutError
        return "response"

    assert retry_request("url", send_request) == "response"


def test_transient_error_is_retried_until_the_timeout():
    request = Mock(side_effect=ConnectionResetError("reset"))
    with pytest.raises(StorageError, match="storage failed at url: reset"):
        retry_request("url", request)
    assert request.call_count > 1


@pytest.mark.parametrize("error_type", [AttributeError, KeyError, NotImplementedError, TypeError])
def test_programming_error_propagates_without_a_retry(error_type):
    request = Mock(side_effect=error_type)
    with pytest.raises(error_type):
        retry_request("url", request)
    assert request.call_count == 1


def test_read_only_file_system_is_not_retried(tmp_path, caplog):
    if not os.environ.get("LOOPBACK_ONLY"):
        pytest.skip("needs a private mount namespace")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "tmpfs", tmp_path], check=True)
    try:
        with pytest.raises(StorageError, match="Read-only file system"):
            Storage(tmp_path).create("a", b"")
    finally:
        subprocess.run(["umount", tmp_path], check=True)
    assert not caplog.records


@pytest.mark.parametrize(("status", "is_retried"), [(401, False), (403, False), (503, True)])
def test_http_status_determines_the_retry(status, is_retried, monkeypatch):
    monkeypatch.setattr("tnf_core.io.retry.authenticated_protocols", set())
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(StorageError, match=str(status)):
                Storage(f"http://127.0.0.1:{server.server_port}").read("a")
        finally:
            server.shutdown()
    assert (len(paths) > 1) == is_retried


@pytest.mark.parametrize(
    ("status", "expected"),
    [(401, Failure.CREDENTIALS), (403, Failure.PERMANENT), (503, Failure.TRANSIENT)],
)
def test_gcsfs_errors_are_classified(status, expected):
    validate_response = pytest.importorskip("gcsfs.retry").validate_response
    with pytest.raises(Exception, match="message") as raised:
        validate_response(status, b"message", "bucket/a")
    assert classify_failure(raised.value) is expected
