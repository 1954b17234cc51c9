"""Calls a function in a new Python process, and relays its log, progress, result and exception.

Unlike `multiprocessing`, it does not import the caller's main module, so a script needs no
`__main__` guard.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, override

from pipeline.executors.host_process import own_process
from pipeline.progress import listen_to_progress, publish_progress
from tnf_core.errors import TnfError

log = logging.getLogger("tnf")

# The arguments are the connection's file descriptor, the directory of tnf's packages, and the
# caller's import path, on which a user's `pipeline.py` or `jobs.py` would shadow those packages.
_CHILD_SCRIPT = (
    "import sys; sys.path.insert(0, sys.argv[2]); import jobs, pipeline; "
    f"sys.path[:] = sys.argv[3:]; from {__name__} import serve_call; "
    "serve_call(int(sys.argv[1]))"
)


def call_in_child_process[T](function: Callable[[], T]) -> T:
    """Return the result of the picklable `function`, or raise its exception.

    The child has exited when this returns or raises, also after a `KeyboardInterrupt`. Raises
    `TnfError` if the child is killed.
    """
    connection, child_connection = Pipe()
    descriptor = child_connection.fileno()
    paths = [os.path.abspath(path) for path in (str(Path(__file__).parents[2]), *sys.path)]
    with child_connection:
        # In its own session it gets no Ctrl+C, which would interrupt its cleanup.
        process = subprocess.Popen(
            [sys.executable, "-c", _CHILD_SCRIPT, str(descriptor), *paths],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,
        )
    try:
        with connection:
            connection.send(function)
            outcome, value = _relay_messages(connection)
    except EOFError, ConnectionError:
        raise TnfError(
            f"the driver process exited with status {process.wait()}, perhaps out of memory; "
            "repeat the call to resume"
        ) from None
    finally:
        process.wait()  # The child stops once the connection is closed.
    if outcome == "error":
        raise value
    return value


def _relay_messages(connection: Connection) -> tuple[str, Any]:
    """Publish the child's log lines and progress, and return its last message."""
    while True:
        match connection.recv():
            case "log", (level, line):
                log.log(level, "%s", line)
            case "progress", update:
                publish_progress(update)
            case outcome, value:
                return outcome, value


class _Sender(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._send_lock = connection, threading.Lock()

    def send_message(self, message_type: str, value: Any) -> None:
        with self._send_lock, suppress(ConnectionError):
            self._connection.send((message_type, value))

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.send_message("log", (record.levelno, record.getMessage()))


def serve_call(descriptor: int) -> None:
    """In the child, call the function that arrives on the connection `descriptor`."""
    os.set_inheritable(descriptor, False)
    connection, is_finished = Connection(descriptor), threading.Event()
    sender = _Sender(connection)
    log.handlers, log.propagate = [sender], False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))

    def stop_when_disconnected() -> None:
        connection.poll(None)
        if not is_finished.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        function = connection.recv()
        threading.Thread(target=stop_when_disconnected, daemon=True).start()
        with (
            own_process(),
            listen_to_progress(lambda update: sender.send_message("progress", update)),
        ):
            message = "result", function()
    except Exception as error:
        if not isinstance(error, TnfError):
            error.add_note(f"In the driver process:\n{traceback.format_exc()}")
        message = "error", error
    is_finished.set()
    sender.send_message(*message)
