"""Fits a model for general photographs on augmented crops of a narrow dataset, such as flowers.

This builds `pretrained:image-f8c16`; its README.md has the commands.
"""

import argparse
import logging
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import tnf
from benchmarks.common import list_image_files
from jobs.config_loader import parse_overrides
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.io.storage import Storage

_CROP_SIZE, _DEFAULT_SIZE = 128, (256, 256)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def generate_crops(files: Sequence[Path], crops_per_file: int) -> Iterator[np.ndarray]:
    """Yield (H, W, 3) uint8 crops of `files`, with random scale, orientation and color."""
    rng = random.Random(0)
    for file in files:
        image = Image.open(file).convert("RGB")
        for _ in range(crops_per_file):
            # A fifth of the crops is not resampled, and keeps the camera's noise and JPEG blocks.
            side = min(round(_CROP_SIZE * max(rng.uniform(0.8, 1.8), 1)), *image.size)
            left, top = (rng.randint(0, length - side) for length in image.size)
            box = (left, top, left + side, top + side)
            crop = image.resize((_CROP_SIZE, _CROP_SIZE), Image.Resampling.BICUBIC, box)
            pixels = np.rot90(np.asarray(crop, np.float32), rng.randrange(4))
            pixels = pixels[:, :: rng.choice((-1, 1))]
            # A model spends its tokens on chroma in proportion to the training set's, and flowers
            # are far more saturated than most photographs. A negative factor inverts the hue.
            chroma_factor = rng.choice((-1, 1)) * rng.uniform(0.3, 1) ** 2
            luma = (pixels @ _LUMA_WEIGHTS)[..., None]
            yield (luma + chroma_factor * (pixels - luma)).round().clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a directory of photographs")
    parser.add_argument("output", help="the model directory to write")
    parser.add_argument("--tokens", default="f8c16")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--from", dest="parent", help="a model to fine-tune")
    parser.add_argument("--perceptual-steps", type=int, help="then fit a perceptual decoder")
    parser.add_argument("--crops", type=int, default=12, help="the number for each photograph")
    parser.add_argument("--set", action="append", default=[], help="as in `tnf fit`")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    files, settings = list_image_files(arguments.train), parse_overrides(arguments.set, {})
    output = Storage(arguments.output)
    with tempfile.TemporaryDirectory() as path:
        shards, model = f"{path}/shards", Storage(f"{path}/model")
        tnf.pack(generate_crops(files, arguments.crops), shards)
        tnf.fit(
            shards,
            model.url,
            parent=arguments.parent,
            tokens=arguments.tokens,
            size=_CROP_SIZE,
            steps=arguments.steps,
            settings=settings,
        )
        metadata = DecoderMetadata.read(model)
        metadata.config = metadata.config.with_fixed_size(_DEFAULT_SIZE)
        metadata.write(output, metadata.read_weights(model))
        if arguments.perceptual_steps:
            tnf.fit_perceptual(
                shards,
                output.url,
                size=_CROP_SIZE,
                steps=arguments.perceptual_steps,
                settings={"run": settings.get("run", {})},
            )


if __name__ == "__main__":
    main()
