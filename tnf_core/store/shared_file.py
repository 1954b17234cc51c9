"""A temporary file that a process shares with the processes that it starts."""

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any


class SharedFile:
    """A file without a name, which the system deletes even if its processes are killed.

    A forked or spawned process gets the same file. Any other copy gets a new, empty one.
    """

    def __init__(self, inherited: Any = None) -> None:
        if inherited is None:
            with tempfile.TemporaryFile(prefix="tnf-") as file:
                self.descriptor = os.dup(file.fileno())
        else:
            self.descriptor = inherited.detach()
        weakref.finalize(self, os.close, self.descriptor)
        self._thread_locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (DupFd(self.descriptor) if get_spawning_popen() else None,)

    def get_size(self) -> int:
        """Return the size of the file in bytes."""
        return os.fstat(self.descriptor).st_size

    def read(self, offset: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes at `offset`."""
        return os.pread(self.descriptor, byte_count, offset)

    def write(self, offset: int, content: bytes | memoryview) -> None:
        """Write all of `content` at `offset`."""
        view = memoryview(content).cast("B")
        while view:
            byte_count = os.pwrite(self.descriptor, view, offset)
            view, offset = view[byte_count:], offset + byte_count

    @contextmanager
    def lock_offset(self, offset: int) -> Iterator[None]:
        """Exclude the other threads and processes that lock `offset`."""
        # A record lock belongs to the process. A forked one must not use its parent's thread lock.
        with self._thread_locks.setdefault(os.getpid(), threading.Lock()):
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX, 1, offset)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, offset)
