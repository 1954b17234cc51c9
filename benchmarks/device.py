"""The whole check of a GPU machine, with or without Ray. It fails if the GPU and the CPU disagree.

It runs each preset through every command, times tar to store, and times the encoder beside Stable
Diffusion's VAE. Without a GPU, it runs the same steps on the CPU.
"""

import argparse
import logging
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tnf
from benchmarks.baselines import StableDiffusionVAE
from benchmarks.common import (
    generate_image_files,
    list_image_files,
    measure_rate,
    print_result,
    resolve_preset,
    write_tars,
)
from benchmarks.processes import measure_command
from jobs.config_loader import list_presets
from pipeline.utilization import Utilization
from tnf_core.ops.devices import select_compute_dtype, select_device

MAX_PSNR_DIFFERENCE_DB = 0.1
# Above this, the error is mostly that of rounding.
_MAX_COMPARED_PSNR = 60
_SAMPLE_COUNT, _COMPARED_ROW_COUNT = 24, 2
_GENERATORS = {"series": "gp-rbf", "ct": "phantoms", "radiance": "cars", "lightfield": "cars"}


def write_input(directory: Path, preset: str) -> tuple[Path, Path]:
    """Write a small input for `preset` into `directory`. Return it, and an input of `infer`."""
    signal_type, shards = resolve_preset(preset, [])[0].signal, directory / "shards"
    if signal_type.kind == "field":
        axis_count = getattr(signal_type, "axes", None) or 2
        values = np.random.default_rng(0).normal(size=(_SAMPLE_COUNT, *[16] * axis_count))
        shards.mkdir()
        for index, sample in enumerate(values.cumsum(axis=-1).astype(np.float32)):
            np.save(shards / f"{index:02d}.npy", sample)
        return shards, shards / "00.npy"
    if generator := _GENERATORS.get(signal_type.kind):
        tnf.pack(f"generate:{generator}", shards, limit=_SAMPLE_COUNT)
    else:
        write_tars(shards, generate_image_files(_SAMPLE_COUNT, 256), _SAMPLE_COUNT, 1)
    if signal_type.kind == "ct":
        sinogram = np.full((2, signal_type.size[1]), 0.1)
        np.savez(directory / "scan.npz", sinogram=sinogram, angles=np.arange(2))
        return shards, directory / "scan.npz"
    with tarfile.open(min(shards.glob("*.tar"))) as tar:
        member = next(member for member in tar if not member.name.endswith(("cls", "json")))
        tar.extract(member, directory)
    return shards, directory / member.name


def check_preset(
    preset: str, directory: Path, steps: int, run_settings: Mapping[str, Any]
) -> dict[str, float]:
    """Run every command with `preset`. Return their seconds, and the deviation from a CPU."""
    results: dict[str, float] = {}

    @contextmanager
    def record_seconds(command: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        results[f"{command}_seconds"] = time.monotonic() - start_time

    shards, observations = write_input(directory, preset)
    model, output = directory / "model", directory / "learned"
    # The CPU would take minutes for each row with the solver's default step count.
    fit_settings = {"decoder.solve_steps": 5, **run_settings}
    with record_seconds("fit"):
        tnf.fit(shards, model, preset=preset, steps=steps, settings=fit_settings)
    with record_seconds("tokenize"):
        store = tnf.tokenize(shards, directory / "store", model=model, settings=run_settings)
    with record_seconds("learn"):
        tnf.learn(store, output, steps=steps, settings=run_settings)
    with record_seconds("sample"):
        tnf.sample(output, directory / "samples", count=1, steps=2, settings=run_settings)
    with record_seconds("infer"):
        tnf.infer(output, observations, directory / "inferred")
    cpu_store = tnf.tokenize(
        shards,
        directory / "cpu-store",
        model=model,
        limit=_COMPARED_ROW_COUNT,
        settings={"run.executor": "inline", "run.gpus": 0},
    )
    psnr, cpu_psnr = (np.array(rows.index["psnr"])[: len(cpu_store)] for rows in (store, cpu_store))
    deviations = abs(psnr.clip(max=_MAX_COMPARED_PSNR) - cpu_psnr.clip(max=_MAX_COMPARED_PSNR))
    return results | {"psnr": float(psnr.mean()), "deviation": float(deviations.max())}


def measure_tokenizing(shards: Path, model: Path, *flags: str) -> dict[str, float]:
    """Return the rate of tar to store, start-up aside, and the rate of each stage while busy."""
    with tempfile.TemporaryDirectory() as store:
        measurement = measure_command("tokenize", shards, store, "--model", model, *flags)
        manifest = tnf.TokenStore.open(store).manifest
    rate = manifest.rows / sum(map(measurement.parse_logged_seconds, ("samples", "committed")))
    utilization = Utilization.from_seconds(manifest.seconds)
    assert utilization
    stage_rates = {
        f"{name}_per_second": rate / busy for name, busy in utilization.fractions.items()
    }
    return {"per_second": rate, "psnr": manifest.mean_psnr or 0, **stage_rates}


@torch.no_grad()
def measure_encoders(model: Path) -> dict[str, float]:
    """Return the images per second of our encoder and, with the `vae` extra, of the VAE."""
    device = select_device()
    tokenizer = tnf.Tokenizer.load(model, device)
    batch_size = 256 if device.type == "cuda" else 8
    images = torch.rand(batch_size, 3, *tokenizer.config.signal.size, device=device)
    results = {"encoded_per_second": measure_rate(lambda: tokenizer.encode(images), batch_size)}
    if find_spec("diffusers"):
        vae = StableDiffusionVAE(None, select_compute_dtype(device), device)
        batch = images[: batch_size // 8]
        results["vae_per_second"] = measure_rate(lambda: vae.encode(batch), len(batch), 3)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="?", help="a directory of JPEGs; default: synthetic ones")
    parser.add_argument("--presets", nargs="*", default=list_presets())
    parser.add_argument("--steps", type=int, default=20, help="the training steps of each check")
    parser.add_argument("--samples", type=int, default=50_000, help="the rows of tar to store")
    parser.add_argument("--executor", choices=["ray", "inline"])
    arguments = parser.parse_args()
    logging.getLogger("tnf").setLevel(logging.ERROR)
    executor = arguments.executor or ("ray" if find_spec("ray") else "inline")
    run_settings, has_gpu, failures = {"run.executor": executor}, torch.cuda.is_available(), []
    print_result(device=torch.cuda.get_device_name() if has_gpu else "CPU", executor=executor)
    for preset in arguments.presets:
        with tempfile.TemporaryDirectory() as directory:
            try:
                results = check_preset(preset, Path(directory), arguments.steps, run_settings)
            except Exception:
                logging.exception("the preset %s failed", preset)
                results = {"deviation": np.nan}
        print_result(preset=preset, **results)
        failures += [] if results["deviation"] <= MAX_PSNR_DIFFERENCE_DB else [preset]

    if arguments.images:
        images = [file.read_bytes() for file in list_image_files(arguments.images, 2000)]
    else:
        images = generate_image_files(64, 448)
    with tempfile.TemporaryDirectory() as directory:
        shard_count, model = max(arguments.samples // 1000, 1), Path(directory, "model")
        shards = write_tars(Path(directory, "shards"), images, arguments.samples, shard_count)
        tnf.fit(min(shards.iterdir()), model, steps=arguments.steps, settings=run_settings)
        print_result(**measure_encoders(model))
        variants = ["run.gpu_decode=0.5", "run.gpu_decode=1", "run.compile=true"] * has_gpu
        for setting in ["run.gpu_decode=0", *variants]:
            flags = "--set", f"run.executor={executor}", "--set", setting
            print_result(setting=setting, **measure_tokenizing(shards, model, *flags))
    if failures:
        raise SystemExit(
            f"these presets failed, or their PSNR differs from the CPU's by over "
            f"{MAX_PSNR_DIFFERENCE_DB} dB: {', '.join(failures)}"
        )


if __name__ == "__main__":
    main()
