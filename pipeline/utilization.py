"""Measures how busy each stage of tokenizing is, and names the bottleneck."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

WORKER_SECONDS, GPU_SECONDS = "worker", "gpu"
"""The keys of the elapsed time of the processes that decode, and of those that hold a GPU."""

_ADVICE_BY_STAGE = {
    "fetch": "add workers, or move the input to faster or nearer storage",
    "decode": "add CPUs; CPU-only nodes also decode for GPUs",
    "encode": "add GPUs or CPUs, or use a smaller decoder",
    "write": "move the store to faster or nearer storage",
}
_GPU_ADVICE = "add GPUs, or use a smaller decoder"


class StageTimer:
    """Accumulates the time during which at least one thread is in each stage.

    The time since the first measurement accumulates under `elapsed_key`, unless that is None.
    """

    def __init__(self, elapsed_key: str | None) -> None:
        self._elapsed_key, self._lock = elapsed_key, threading.Lock()
        self._thread_counts: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}
        self._updated_at = 0.0

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Count the time of the body as `stage`."""
        self._add_threads(stage, 1)
        try:
            yield
        finally:
            self._add_threads(stage, -1)

    def measure_items[T](self, stage: str, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, and count the time that producing them takes as `stage`."""
        iterator = iter(items)
        while True:
            with self.measure_stage(stage):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def drain_seconds(self) -> dict[str, float]:
        """Return the seconds by stage since the previous call."""
        with self._lock:
            self._update_seconds()
            seconds, self._seconds = self._seconds, {}
        return seconds

    def _add_threads(self, stage: str, count: int) -> None:
        with self._lock:
            self._update_seconds()
            self._thread_counts[stage] += count
            if self._elapsed_key:
                self._thread_counts[self._elapsed_key] = 1

    def _update_seconds(self) -> None:
        previous_time, self._updated_at = self._updated_at, time.monotonic()
        for stage in +self._thread_counts:
            self._seconds[stage] = self._seconds.get(stage, 0) + self._updated_at - previous_time


class Utilization(NamedTuple):
    """The fraction of the time that each stage was busy, averaged over its processes."""

    fractions: dict[str, float]
    uses_gpus: bool

    @classmethod
    def from_seconds(cls, seconds: Mapping[str, float]) -> Utilization | None:
        """Return the utilization for the summed results of `StageTimer`s, if there are any."""
        if not (worker_seconds := seconds.get(WORKER_SECONDS)):
            return None
        gpu_seconds = seconds.get(GPU_SECONDS)
        elapsed_seconds = {"encode": gpu_seconds or worker_seconds}
        fractions = {
            stage: min(seconds.get(stage, 0) / elapsed_seconds.get(stage, worker_seconds), 1)
            for stage in _ADVICE_BY_STAGE
        }
        return cls(fractions, bool(gpu_seconds))

    @property
    def bottleneck(self) -> str:
        """The busiest stage."""
        return max(self.fractions, key=self.fractions.__getitem__)

    @property
    def advice(self) -> str:
        """The resource that would relieve the bottleneck."""
        is_gpu_bound = self.uses_gpus and self.bottleneck == "encode"
        return _GPU_ADVICE if is_gpu_bound else _ADVICE_BY_STAGE[self.bottleneck]

    def __str__(self) -> str:
        return ", ".join(f"{stage} {fraction:.0%}" for stage, fraction in self.fractions.items())
