"""Short fits at sizes and token shapes that the presets were not tuned on, against patch PCA."""

import argparse

import torch

from benchmarks.baselines import ImagePatchPCA
from benchmarks.common import (
    fit_tokenizer,
    list_image_files,
    load_images,
    measure_rate,
    print_result,
)
from benchmarks.quality import compute_mean_psnr
from tnf_core.ops.devices import configure_process

CASES = [
    "signal.size=32 tokens=32x16",
    "signal.size=64 tokens=96x32",
    "signal.size=256 tokens=256x16",
    "signal.size=512 tokens=1024x32",
    "signal.size=120x200 tokens=300x24",
    "signal.channels=1 tokens=512x16",
    "tokens=1024x32",
    "tokens=1024x64",
    "train.token_noise=0",
    "train.token_noise=0.1",
]


def measure_case(case: str, arguments: argparse.Namespace) -> None:
    """Fit the `image` preset with the space-separated overrides `case`, and print its results."""
    overrides = [*case.split(), f"train.steps={arguments.steps}"]
    tokenizer = fit_tokenizer(arguments.train, "image", overrides)
    signal_type = tokenizer.config.signal
    images = load_images(list_image_files(arguments.test), signal_type)
    tokens = tokenizer.encode(images).half().float()
    noisy_tokens = tokens + 0.1 * tokens.std(dim=(0, 1)) * torch.randn_like(tokens)
    train_files = list_image_files(arguments.train, 500)
    pca = ImagePatchPCA(load_images(train_files, signal_type), tokens[0].numel())
    print_result(
        case=case,
        psnr=compute_mean_psnr(tokenizer.decode(tokens), images),
        psnr_noisy=compute_mean_psnr(tokenizer.decode(noisy_tokens), images),
        patch_pca=compute_mean_psnr(pca.reconstruct_images(images), images),
        encoded_per_second=measure_rate(lambda: tokenizer.encode(images[:32]), len(images[:32]), 3),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a directory of training images")
    parser.add_argument("test", help="a directory of test images")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--cases", nargs="+", default=CASES)
    arguments = parser.parse_args()
    configure_process(1)
    for case in arguments.cases:
        measure_case(case, arguments)


if __name__ == "__main__":
    main()
