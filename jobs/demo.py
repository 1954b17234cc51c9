"""Runs both jobs, at a small size, on crops of a photograph that Matplotlib ships."""

import io
import os
import random
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from jobs import api
from jobs.api.arguments import make_config_sources
from jobs.config_loader import resolve_run_settings
from pipeline.executors.factory import open_executor
from pipeline.executors.ray_executor import RayExecutor
from tnf_core.errors import ConflictError
from tnf_core.io.storage import Storage

# The U.S. Navy's portrait of Grace Hopper, which is in the public domain.
_PHOTOGRAPH = "mpl-data/sample_data/grace_hopper.jpg"
# Each class is one region of it: left, top, right and bottom, in pixels.
_CLASS_REGIONS = {
    "cap": (130, 0, 390, 180),
    "face": (155, 130, 375, 350),
    "flag": (0, 0, 160, 380),
    "uniform": (70, 340, 460, 600),
}
_CROPS_PER_CLASS, _IMAGE_SIZE, _OBSERVED_FRACTION = 250, 48, 0.3


def run_demo(
    output: str, *, minutes: float, workers: int | None, settings: Mapping[str, Any]
) -> None:
    """Pack, fit, tokenize, learn, sample and infer, with `minutes` of training in total."""
    output_directory = Storage(output)
    run_settings = resolve_run_settings(
        make_config_sources({"workers": workers, "settings": settings})
    )
    readme = b"Written by `tnf demo`. It is safe to delete.\n"
    with output_directory.reserve_directory("README.txt", readme):
        if not re.match(rb"\w+ by `tnf demo`\.", output_directory.read("README.txt")):
            raise ConflictError(
                f"{output_directory.url} already contains other files (README.txt); "
                "choose a new or empty directory"
            )
        write_crops(output_directory)
    root = output_directory.url
    # The networks are sized for CPUs, and then the demo needs no working GPU driver.
    run_overrides = {"gpus": 0} | run_settings.model_dump(exclude_defaults=True)
    settings = {"run": run_overrides}
    api.pack(f"{root}/photos", f"{root}/shards", shard_size=250)
    with open_executor(run_settings) as executor:
        if isinstance(executor, RayExecutor):
            executor.connect_cluster()  # once, for both jobs
            if not run_overrides["gpus"]:
                run_overrides.setdefault("workers", min(os.cpu_count() or 1, 2))
        api.run(
            f"{root}/shards",
            root,
            size=_IMAGE_SIZE,
            tokens="36x32",
            minutes=minutes / 4,
            settings=settings,
        )
        api.learn(f"{root}/tokens.zarr", root, minutes=minutes * 3 / 4, settings=settings)
    run_overrides |= {"executor": "inline", "workers": 1}
    # The directory is reserved for the demo, so its files may be replaced.
    api.sample(root, f"{root}/samples", count=8, overwrite=True, settings=settings)
    api.infer(root, f"{root}/masked", f"{root}/completed", overwrite=True, settings=settings)


def write_crops(output_directory: Storage) -> None:
    """Write random crops of each region to `photos/CLASS/`, and a masked one to `masked/`."""
    rng = random.Random(0)
    photograph = Image.open(io.BytesIO((files("matplotlib") / _PHOTOGRAPH).read_bytes()))
    mask = np.random.default_rng(0).random((_IMAGE_SIZE, _IMAGE_SIZE, 1)) < _OBSERVED_FRACTION
    for class_name, box in _CLASS_REGIONS.items():
        region = photograph.crop(box)
        for index in range(_CROPS_PER_CLASS + 1):
            side = rng.randint(2 * _IMAGE_SIZE, min(region.size))
            left, top = rng.randint(0, region.width - side), rng.randint(0, region.height - side)
            crop = region.resize((_IMAGE_SIZE,) * 2, box=(left, top, left + side, top + side))
            path = f"photos/{class_name}/{index:03d}.png"
            if index == _CROPS_PER_CLASS:
                path = f"masked/{class_name}.png"
                crop = Image.fromarray(np.asarray(crop.convert("RGBA")) * mask)
            crop.save(file := io.BytesIO(), "PNG", compress_level=1)
            output_directory.create(path, file.getvalue())
