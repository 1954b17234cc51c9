"""Measures the CPU time of each function of `tnf` on a directory of photographs, on one thread."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import tnf
from benchmarks.common import list_image_files, print_result

_SIZE = 64


def measure_functions(photos: Path, output: Path) -> dict[str, float]:
    """Return the CPU seconds of each call in this process, which writes to `output`."""
    model, store, masked = output / "model", output / "tokens.zarr", output / "masked.npy"
    files = list_image_files(photos)
    array = np.array([Image.open(file).convert("RGB").resize((_SIZE, _SIZE)) for file in files])
    np.save(masked, np.where(np.arange(_SIZE)[:, None] % 4, array[0] / 255, np.nan))
    calls: dict[str, Callable[[], object]] = {
        "pack": lambda: tnf.pack(photos, output / "shards"),
        "fit": lambda: tnf.fit(photos, model, tokens="f8c16", size=_SIZE, steps=30),
        "tokenize": lambda: tnf.tokenize(photos, store, model=model),
        "tokenize_array": lambda: tnf.tokenize(array, output / "array.zarr", model=model),
        "evaluate": lambda: tnf.evaluate(model, photos),
        "decode": lambda: tnf.decode(store, output / "decoded"),
        "report": lambda: tnf.report(store),
        "explain": lambda: tnf.explain(store, output / "maps"),
        "verify": lambda: tnf.verify(store),
        "learn": lambda: tnf.learn(store, output, steps=4),
        "sample": lambda: tnf.sample(output, output / "samples", count=8),
        "infer": lambda: tnf.infer(output, masked, output / "completed"),
        "infer_samples": lambda: tnf.infer(output, masked, output / "posterior", samples=1),
    }
    seconds = {}
    for name, call in calls.items():
        start_time = time.process_time()
        call()
        seconds[name] = time.process_time() - start_time
    return seconds


def measure_command(*arguments: object) -> float:
    """Return the CPU seconds of a new Python process with `arguments`."""
    start_times = os.times()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(start_times[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    for photos in parser.parse_args().directories:
        with tempfile.TemporaryDirectory() as path:
            print_result(photos=str(photos), **measure_functions(photos, Path(path)))
            tokenize = ["tokenize", photos, f"{path}/command.zarr", "--model", path]
            print_result(
                import_tnf=measure_command("-c", "import tnf"),
                inspect_command=measure_command("-m", "jobs", "inspect", f"{path}/tokens.zarr"),
                tokenize_command=measure_command("-m", "jobs", *tokenize),
            )


if __name__ == "__main__":
    main()
