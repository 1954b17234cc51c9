"""Quality and single-core speed of fitted models on test images, against the baselines."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.baselines import ImagePatchPCA, StableDiffusionVAE, read_with_pillow
from benchmarks.common import list_image_files, load_images, measure_rate, print_result
from tnf_core import Tokenizer
from tnf_core.evaluation.perceptual import DistanceNetwork, load_distance_network
from tnf_core.ops.devices import configure_process, select_compute_dtype
from tnf_core.ops.metrics import compute_psnr


def compute_mean_psnr(estimates: Tensor, images: Tensor) -> float:
    """Return the mean PSNR of (B, C, H, W) `estimates` against `images`."""
    return float(compute_psnr(estimates, images).mean())


def resize_bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (B, C, H, W) `images` to `size`, (height, width), with Pillow. Clamps to [0, 1]."""
    channels = map(Image.fromarray, images.flatten(0, 1).contiguous().numpy())
    resized = np.stack(
        [np.asarray(channel.resize(size[::-1], Image.Resampling.BICUBIC)) for channel in channels]
    )
    return torch.from_numpy(resized).view(len(images), -1, *size).clamp(0, 1)


def compute_perceptual_metrics(
    network: DistanceNetwork | None, estimates: Tensor, images: Tensor
) -> dict[str, float]:
    """Return the mean perceptual distance as a result field, or none without `network`."""
    if not network:
        return {}
    pairs = zip(estimates.split(8), images.split(8), strict=True)
    distances = torch.cat([network.compute_distances(*pair) for pair in pairs])
    return {"perceptual": float(distances.mean())}


def measure_model(
    model_url: str,
    train_files: list[Path],
    test_files: list[Path],
    network: DistanceNetwork | None,
) -> None:
    """Print the results on `test_files` of a model, and of patch PCA fitted on `train_files`."""
    tokenizer = Tokenizer.load(model_url)
    signal_type, (token_count, token_dim) = tokenizer.config.signal, tokenizer.config.tokens
    images = load_images(test_files, signal_type)
    tokens = tokenizer.encode(images).half().float()
    decoded = tokenizer.decode(tokens)
    noise = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0))
    noisy_decoded = tokenizer.decode(tokens + 0.1 * tokens.std(dim=(0, 1)) * noise)
    patch_size = 16 if tokenizer.config.cell_size else None
    pca = ImagePatchPCA(load_images(train_files, signal_type), token_count * token_dim, patch_size)

    size_2x = (2 * signal_type.size[0], 2 * signal_type.size[1])
    large_indices = [
        index for index, file in enumerate(test_files) if min(Image.open(file).size) >= max(size_2x)
    ]
    metrics_2x = {}
    if large_indices:
        large_files = [test_files[index] for index in large_indices]
        truth = load_images(large_files, signal_type.model_copy(update={"size": size_2x}))
        upsampled = resize_bicubic(decoded[large_indices], size_2x)
        metrics_2x = {
            "large_images": len(large_indices),
            "psnr_2x": compute_mean_psnr(tokenizer.decode(tokens[large_indices], size_2x), truth),
            "psnr_2x_bicubic": compute_mean_psnr(upsampled, truth),
        }
    batch = images[:32]
    print_result(
        name=model_url,
        floats=token_count * token_dim,
        psnr=compute_mean_psnr(decoded, images),
        psnr_noisy=compute_mean_psnr(noisy_decoded, images),
        encoded_per_second=measure_rate(partial(tokenizer.encode, batch), len(batch), 3),
        **metrics_2x,
        **compute_perceptual_metrics(network, decoded, images),
    )
    if tokenizer.has_perceptual_decoder:
        decode = partial(tokenizer.decode, perceptual=True)
        print_result(
            name=f"{model_url}, perceptual",
            psnr=compute_mean_psnr(decoded := decode(tokens), images),
            decoded_per_second=measure_rate(partial(decode, tokens[:32]), len(batch), 3),
            **compute_perceptual_metrics(network, decoded, images),
        )
    print_result(
        name="patch PCA",
        floats=pca.encode(images[:1]).numel(),
        psnr=compute_mean_psnr(pca.reconstruct_images(images), images),
        encoded_per_second=measure_rate(partial(pca.encode, batch), len(batch)),
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a directory of images; patch PCA is fitted on 500 of them")
    parser.add_argument("test", help="a directory of test images")
    parser.add_argument("models", nargs="+")
    parser.add_argument(
        "--vae", nargs="?", const="stabilityai/sd-vae-ft-mse", help="a model name or directory"
    )
    parser.add_argument(
        "--perceptual",
        nargs="?",
        const="microsoft/resnet-50",
        help="as in `tnf eval --lpips`; choose a network that training did not use",
    )
    parser.add_argument("--count", type=int, help="the number of test images; default: all")
    arguments = parser.parse_args()
    network = arguments.perceptual and load_distance_network(
        arguments.perceptual, torch.device("cpu")
    )
    configure_process(1)
    train_files = list_image_files(arguments.train, 500)
    test_files = list_image_files(arguments.test, arguments.count)
    for model_url in arguments.models:
        measure_model(model_url, train_files, test_files, network)

    signal_type = Tokenizer.load(arguments.models[0]).config.signal
    contents = [file.read_bytes() for file in test_files]
    read_images = partial(read_with_pillow, contents, signal_type.size[0])
    print_result(name="read ceiling", read_per_second=measure_rate(read_images, len(contents)))
    if arguments.vae:
        vae = StableDiffusionVAE(arguments.vae, select_compute_dtype(torch.device("cpu")))
        images = load_images(test_files, signal_type)
        decoded, cropped = vae.reconstruct_images(images), vae.crop_images(images)
        print_result(
            name="Stable Diffusion's VAE",
            floats=vae.encode(images[:1]).numel(),
            psnr=compute_mean_psnr(decoded, cropped),
            **compute_perceptual_metrics(network, decoded, cropped),
            encoded_per_second=measure_rate(lambda: vae.encode(images[:2]), 2, repeat_count=3),
        )


if __name__ == "__main__":
    main()
