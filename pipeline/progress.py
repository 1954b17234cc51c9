"""Progress reporting: to a listener, such as a progress bar, or else as log lines."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

log = logging.getLogger("tnf")

_UPDATE_INTERVAL_SECONDS = 0.25


class ProgressUpdate(NamedTuple):
    """The state of a stage."""

    message: str
    """The stage's name, a colon, and its state."""
    fraction_done: float | None
    """From 0 to 1, or None if unknown."""
    is_line_due: bool
    """Whether the message is logged if there is no listener."""


_listeners: list[Callable[[ProgressUpdate], None]] = []


@contextmanager
def listen_to_progress(listener: Callable[[ProgressUpdate], None]) -> Iterator[None]:
    """Pass this process's updates to `listener`, instead of to the previous listener or the log."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def publish_progress(update: ProgressUpdate) -> None:
    """Pass `update`, which may come from another process, to the listener or to the log."""
    if _listeners:
        _listeners[-1](update)
    elif update.is_line_due:
        log.info("%s", update.message)


def format_duration(seconds: float) -> str:
    """Format `seconds` as `H:MM:SS`, preceded by the number of days if there are any."""
    return str(timedelta(seconds=round(seconds)))


def format_score(score: dict[str, float], is_held_out: bool) -> str:
    """Format the `psnr`, or else the `loss`, of the training history entry `score`.

    `is_held_out` tells whether it was measured on held-out samples or on training samples.
    """
    metric = f"PSNR {score['psnr']:.2f} dB" if "psnr" in score else f"loss {score['loss']:.4f}"
    return f"held-out {metric}" if is_held_out else f"{metric} on training samples"


class Progress:
    """Publishes a stage's updates. Lines are due after a tenth of the elapsed time, 5 to 60 s."""

    def __init__(self) -> None:
        self._start_time = self._last_log_time = time.monotonic()
        self._last_update_time = -math.inf

    @property
    def elapsed_seconds(self) -> float:
        """The time since this object was created."""
        return time.monotonic() - self._start_time

    @property
    def is_due(self) -> bool:
        """Whether the interval has elapsed since the last log line."""
        interval_seconds = min(max(self.elapsed_seconds / 10, 5), 60)
        return time.monotonic() - self._last_log_time >= interval_seconds

    def log_if_due(self, message: str, fraction_done: float | None = None) -> None:
        """Publish `message`, as in "stage: state", unless the previous update was too recent."""
        now, is_line_due = time.monotonic(), self.is_due
        if is_line_due:
            self._last_log_time = now
        is_update_due = now - self._last_update_time >= _UPDATE_INTERVAL_SECONDS
        if is_line_due or is_update_due or fraction_done == 1:
            self._last_update_time = now
            publish_progress(ProgressUpdate(message, fraction_done, is_line_due))

    def log_rate(
        self,
        stage: str,
        count: int,
        unit: str,
        fraction_done: float,
        details: str = "",
        seconds: float | None = None,
    ) -> None:
        """Publish the item count, the throughput and the estimated remaining time.

        Args:
            stage: The prefix of the line.
            count: The number of items processed so far.
            unit: The plural name of the items, such as "rows".
            fraction_done: The completed fraction of the stage, from 0 to 1.
            details: Additional text for the line.
            seconds: The time spent on the `count` items. Defaults to `elapsed_seconds`.
        """
        seconds = max(self.elapsed_seconds if seconds is None else seconds, 1e-3)
        remaining_time = format_duration(seconds * max(1 / max(fraction_done, 1e-9) - 1, 0))
        fields = [f"{count} {unit}", f"{count / seconds:.1f}/s", details, f"{remaining_time} left"]
        self.log_if_due(f"{stage}: {', '.join(filter(None, fields))}", min(fraction_done, 1))


@contextmanager
def report_activity(stage: str, activity: str) -> Iterator[None]:
    """Publish the elapsed time of a body that cannot report its own progress, once a second."""
    progress, is_finished = Progress(), threading.Event()

    def publish_updates() -> None:
        while not is_finished.wait(1):
            progress.log_if_due(f"{stage}: {activity}, {format_duration(progress.elapsed_seconds)}")

    thread = threading.Thread(target=publish_updates, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
        publish_progress(ProgressUpdate("", 1, is_line_due=False))  # Erases the status line.
