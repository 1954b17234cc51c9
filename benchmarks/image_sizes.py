"""Quality, speed and memory of a model with `fNcM` tokens, on images of many sizes."""

import argparse
import math
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from benchmarks.baselines import ImagePatchPCA
from benchmarks.common import list_image_files, load_images, print_result, write_tars
from benchmarks.processes import measure_command
from tnf_core import Tokenizer, TokenStore
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.forward.batching import stack_signals
from tnf_core.ops.devices import configure_process
from tnf_core.ops.metrics import compute_psnr

_PATCH_SIZE = 16
_SHORT_SIDES = (64, 128, 256, 512, 1024, 2048, None)
_LARGE_IMAGE_SIDE = 10_000
_WORKER_FLAGS = ("--workers", 1, "--set", "run.cpus=1", "--set", "run.executor=inline")


def read_photo(file: Path) -> Image.Image:
    """Return `file` as an RGB image with its EXIF orientation applied."""
    return ImageOps.exif_transpose(Image.open(file)).convert("RGB")


def iter_resized_images(files: list[Path], short_side: int | None) -> Iterator[Tensor]:
    """Yield the (1, 3, H, W) images that can be reduced to `short_side`; all, unscaled, if None.

    Each is cropped to whole patches, so that patch PCA and the model store equally many floats.
    """
    for photo in map(read_photo, files):
        if (scale := short_side / min(photo.size) if short_side else 1) > 1:
            continue
        width, height = (round(side * scale) for side in photo.size)
        pixels = np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC))
        pixels = pixels[: height - height % _PATCH_SIZE, : width - width % _PATCH_SIZE]
        yield stack_signals([pixels.transpose(2, 0, 1)], torch.device("cpu"))


def compute_seam_ratio(errors: Tensor, period: int) -> float:
    """Return the RMS step in `errors` across boundaries `period` apart, over that of other steps.

    It is about 1 if the boundaries are indistinguishable from the other pixels.
    """
    steps = torch.cat([errors.diff(dim=axis).square().mean((0, 1, 5 - axis)) for axis in (2, 3)])
    offsets = torch.cat([torch.arange(1, length) for length in errors.shape[2:]])
    is_boundary = offsets % period == 0
    return float(steps[is_boundary].mean() / steps[~is_boundary].mean()) ** 0.5


def measure_quality(tokenizer: Tokenizer, train_files: list[Path], test_files: list[Path]) -> None:
    """Print, for each size, the PSNR of the model and of patch PCA fitted on `train_files`."""
    config = tokenizer.config
    assert config.cell_size
    train_images = load_images(train_files, config.signal.model_copy(update={"resize": "crop"}))
    pca = ImagePatchPCA(train_images, math.prod(config.tokens), _PATCH_SIZE)
    for short_side in _SHORT_SIDES:
        rows = []
        for image in iter_resized_images(test_files, short_side):
            tokens = tokenizer.encode(image).half()
            decoded = tokenizer.decode(tokens, shape=image.shape[2:]).cpu()
            pca_decoded = pca.reconstruct_images(image)
            psnr, pca_psnr = (float(compute_psnr(x, image)) for x in (decoded, pca_decoded))
            rows.append(
                {
                    "megapixels": image[0, 0].numel() / 1e6,
                    "psnr": psnr,
                    "pca_psnr": pca_psnr,
                    "gain": psnr - pca_psnr,
                    "seam_ratio": compute_seam_ratio(decoded - image, config.cell_size),
                    "pca_seam_ratio": compute_seam_ratio(pca_decoded - image, _PATCH_SIZE),
                }
            )
        if rows:
            means = {name: mean(row[name] for row in rows) for name in rows[0]}
            min_gain = min(row["gain"] for row in rows)
            print_result(short_side=short_side, images=len(rows), **means, min_gain=min_gain)


def measure_encoder_rate(encoder: BatchEncoder, signals: list[np.ndarray]) -> float:
    """Return the megapixels per second of `encoder`, called as a worker calls it.

    On a CPU it measures CPU time, which other processes affect less than wall time.
    """
    read_clock = time.perf_counter if encoder.decoder.device.type == "cuda" else time.process_time
    start_time = read_clock()
    for batch in batched(signals, max(encoder.batch_size, 32), strict=False):
        encoder(batch)
    return sum(signal[0].size for signal in signals) / 1e6 / (read_clock() - start_time)


def measure_command_rate(model_url: str, shards: Path, resize: str) -> float:
    """Return the megapixels per CPU second of `tnf tokenize`, excluding its startup."""

    def run_command(*flags: object) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as store_path:
            start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            arguments = (shards, store_path, "--model", model_url, "--resize", resize, *flags)
            measure_command("tokenize", *arguments, *_WORKER_FLAGS)
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
            store = TokenStore.open(store_path)
            if resize == "crop":
                shapes = [store.manifest.config.signal.size] * len(store)
            else:
                shapes = store.index["shape"].to_pylist()
            return sum(map(math.prod, shapes)) / 1e6, seconds

    megapixels, seconds = np.subtract(run_command(), run_command("--limit", 1))
    return float(megapixels / seconds)


def print_rates(name: str, measurements: dict[str, Callable[[], float]], repeat_count: int) -> None:
    """Print the median of each of `measurements`, which are interleaved, by resize mode."""
    runs = [{mode: run() for mode, run in measurements.items()} for _ in range(repeat_count)]
    rates = {mode: median(run[mode] for run in runs) for mode in measurements}
    for mode, rate in rates.items():
        print_result(name=name, resize=mode, megapixels_per_second=rate, ratio=rate / rates["crop"])


def measure_speed(
    tokenizer: Tokenizer, model_url: str, files: list[Path], repeat_count: int
) -> None:
    """Print the pixel rate of each resize mode, in the encoder alone and in `tnf tokenize`."""
    encoder, contents = BatchEncoder(tokenizer.decoder, "float16"), [f.read_bytes() for f in files]
    modes, measurements = ("crop", "bucket", "native"), {}
    for mode in modes:
        signal_type = tokenizer.signal_type.model_copy(update={"resize": mode})
        signals = [signal_type.preprocess_sample(content, "jpg").signal for content in contents]
        measurements[mode] = partial(measure_encoder_rate, encoder, signals)  # type: ignore[arg-type]
    print_rates("encoder", dict(measurements), repeat_count)
    with tempfile.TemporaryDirectory() as directory:
        shards = write_tars(Path(directory) / "shards", contents, len(contents), 1)
        commands = {mode: partial(measure_command_rate, model_url, shards, mode) for mode in modes}
        print_rates("tnf tokenize", dict(commands), repeat_count)


def measure_memory(model_url: str, file: Path) -> None:
    """Print the peak memory of `tnf tokenize` on `file`, enlarged to a 100-megapixel JPEG."""
    with tempfile.TemporaryDirectory() as directory:
        input_directory, store_path = Path(directory) / "input", Path(directory) / "tokens.zarr"
        input_directory.mkdir()
        read_photo(file).resize((_LARGE_IMAGE_SIDE,) * 2).save(input_directory / "large.jpg")
        flags = ("--model", model_url, "--resize", "native", "--max-pixels", _LARGE_IMAGE_SIDE**2)
        result = measure_command("tokenize", input_directory, store_path, *flags, *_WORKER_FLAGS)
        (row,) = TokenStore.open(store_path).index.to_pylist()
    print_result(
        shape=row["shape"],
        psnr=row["psnr"],
        seconds=result.seconds,
        peak_megabytes=result.driver_megabytes,
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["quality", "speed", "memory"])
    parser.add_argument("model", help="a model directory with fNcM tokens")
    parser.add_argument("test", help="a directory of test photographs")
    parser.add_argument("--train", help="for quality: patch PCA is fitted on 500 of these images")
    parser.add_argument("--count", type=int, help="the number of test images; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="for speed; default: 3")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.benchmark == "quality" and not arguments.train:
        parser.error("quality requires --train")
    configure_process(1)
    tokenizer = Tokenizer.load(arguments.model, arguments.device)
    test_files = list_image_files(arguments.test, arguments.count)
    if arguments.benchmark == "quality":
        measure_quality(tokenizer, list_image_files(arguments.train, 500), test_files)
    elif arguments.benchmark == "speed":
        measure_speed(tokenizer, arguments.model, test_files, arguments.repeats)
    else:
        measure_memory(arguments.model, test_files[0])


if __name__ == "__main__":
    main()
