"""Kill actors, nodes and drivers at seeded times, and count lost, duplicated and wrong rows.

Half of the kills are aimed at a running commit. A reader checks the committed rows throughout.
"""

import argparse
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import generate_image_files, print_result, write_tars
from benchmarks.processes import (
    Process,
    filter_running,
    find_processes,
    list_process_tree,
    start_command,
    wait_for_exit,
    wait_until,
)
from benchmarks.scale import fit_small_model
from tnf_core import TnfError, TokenStore
from tnf_core.errors import CorruptError
from tnf_core.store.commit_log import get_plan_filename

_TARGET_WEIGHTS = {"actor": 2, "driver": 1, "node": 1}
# The empty prefix matches the whole process tree, in which the driver is first.
_TARGET_NAME_PREFIXES = {"actor": "ray::PoolActor", "node": "raylet", "driver": ""}


def count_faults(store: TokenStore, reference: TokenStore) -> Counter[str]:
    """Count the rows of `store` that are lost, duplicated or wrong, relative to `reference`."""
    keys, expected_keys = store.index["key"].to_pylist(), reference.index["key"].to_pylist()
    row_indices = range(min(len(keys), len(expected_keys)))
    errors = (store.read(row_indices) - reference.read(row_indices)).abs()
    has_wrong_tokens = (errors > 0.01).flatten(1).any(1).tolist()
    return Counter(
        lost=len(set(expected_keys) - set(keys)),
        doubled=len(keys) - len(set(keys)),
        wrong=sum(has_wrong_tokens[i] or keys[i] != expected_keys[i] for i in row_indices),
    )


def check_committed_rows(
    store_path: str, reference: TokenStore, is_stopped: threading.Event
) -> Counter[str]:
    """Until `is_stopped`, compare rows of the first and the latest version with `reference`."""
    counts, first_version = Counter[str](), None
    while not is_stopped.wait(0.1):
        try:
            latest_version = TokenStore.open(store_path, allow_incomplete=True)
        except CorruptError:
            raise
        except TnfError:
            continue  # The store does not exist yet.
        first_version = first_version or latest_version
        for store in filter(len, (first_version, latest_version)):
            rows = [*range(len(store))[-8:], *random.choices(range(len(store)), k=8)]
            for actual, expected in zip(
                store.__getitems__(rows), reference.__getitems__(rows), strict=True
            ):
                error = (actual["tokens"] - expected["tokens"]).abs().max()
                counts["wrong"] += bool(actual["key"] != expected["key"] or error > 0.01)
                counts["concurrent_reads"] += 1
    return counts


class TokenizeJob:
    """Runs `tnf` with `command` into `store`, and restarts it when its driver or node is killed."""

    def __init__(self, command: list[object], store: Path, rng: random.Random) -> None:
        self._command, self._store, self._rng = command, store, rng
        self.process = self._start_process()

    def _start_process(self) -> Process:
        worker_count = self._rng.choice([1, 2, 2, 2])
        return start_command(*self._command, self._store, "--workers", worker_count)

    def _list_files(self, directory: str) -> set[str]:
        return {path.name for path in (self._store / directory).glob("[!.]*")}

    def _is_committing(self) -> bool:
        with suppress(FileNotFoundError):
            attributes = json.loads((self._store / "zarr.json").read_text())["attributes"]
            return (self._store / get_plan_filename(attributes["commits"] + 1)).exists()
        return False

    def kill_random_process(self) -> str | None:
        """Wait for a new part or a new commit plan, and kill a process of the job.

        Returns "TARGET while PHASE", or None if the job ended first.
        """
        directory = self._rng.choice(["parts", "commits"])
        filenames = self._list_files(directory)
        wait_until(
            lambda: self._list_files(directory) - filenames or self.process.poll() is not None,
            interval=0.002,
        )
        time.sleep(self._rng.uniform(0, 0.02 if directory == "commits" else 0.2))
        (target,) = self._rng.choices(list(_TARGET_WEIGHTS), list(_TARGET_WEIGHTS.values()))
        candidates = find_processes(self.process, _TARGET_NAME_PREFIXES[target])
        if not candidates:
            return None
        phase = "committing" if self._is_committing() else "tokenizing"
        process_tree = list_process_tree(self.process)
        with suppress(psutil.NoSuchProcess):
            (self._rng.choice(candidates) if target == "actor" else candidates[0]).kill()
        if target != "actor":
            # The driver runs on the only node, so the loss of either terminates the whole job.
            for process in filter_running(process_tree):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.communicate()
            self.process = self._start_process()
        return f"{target} while {phase}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, images = random.Random(arguments.seed), generate_image_files(5000, 8)
    kill_counts: Counter[str] = Counter()
    fault_counts = Counter(lost=0, doubled=0, wrong=0)
    with tempfile.TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        model = fit_small_model(work_directory, images, 8)
        shards = write_tars(work_directory / "in", images, 80_000, 9)
        command: list[object] = ["tokenize", "--model", model, shards]
        wait_for_exit(start_command(*command, work_directory / "reference"))
        reference = TokenStore.open(work_directory / "reference")
        while kill_counts.total() < arguments.kills:
            with (
                tempfile.TemporaryDirectory(dir=work_directory) as store_path,
                ThreadPoolExecutor(1) as executor,
            ):
                job, is_stopped = TokenizeJob(command, Path(store_path), rng), threading.Event()
                reader = executor.submit(check_committed_rows, store_path, reference, is_stopped)
                try:
                    while kill_counts.total() < arguments.kills and job.process.poll() is None:
                        if description := job.kill_random_process():
                            kill_counts[description] += 1
                    wait_for_exit(job.process)
                finally:
                    is_stopped.set()
                fault_counts.update(reader.result())
                fault_counts.update(count_faults(TokenStore.open(store_path), reference))
                wait_for_exit(start_command("verify", store_path))
            print_result(kills=kill_counts.total(), **fault_counts, by_kind=kill_counts)
    raise SystemExit(any(fault_counts[name] for name in ("lost", "doubled", "wrong")))


if __name__ == "__main__":
    main()
