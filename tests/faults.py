"""Injects a crash or another job before a write to storage."""

from tnf_core.io.storage import Storage


class Crash(BaseException):
    pass


def raise_crash():
    raise Crash


class WriteInterceptor:
    """Runs an action just before one of the conditional writes of any `Storage`."""

    def __init__(self, monkeypatch):
        self._action = None
        replace = Storage.replace

        def intercept_replace(storage, name, *arguments):
            if self._action and name.startswith(self._prefix):
                self._remaining_count -= 1
                if self._remaining_count < 0:
                    action, self._action = self._action, None
                    action()
            return replace(storage, name, *arguments)

        monkeypatch.setattr(Storage, "replace", intercept_replace)

    def schedule_action(self, write_index, action, prefix=""):
        """Run `action` before the write at `write_index`, among those whose name has `prefix`."""
        self._remaining_count, self._action, self._prefix = write_index, action, prefix

    def cancel_action(self):
        """Cancel the scheduled action, and return whether it had not run."""
        action, self._action = self._action, None
        return action is not None
