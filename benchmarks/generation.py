"""Trains one DiT on several representations of the same images, and scores the decoded samples."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple, cast

import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baselines import StableDiffusionVAE
from benchmarks.common import list_image_files, load_images, print_result
from tnf_core import Tokenizer
from tnf_core.config import BudgetSettings
from tnf_core.evaluation.metrics import compute_frechet_distance
from tnf_core.evaluation.patch_pca import PatchPCA
from tnf_core.evaluation.perceptual import load_feature_network
from tnf_core.evaluation.visualization import make_image_grid
from tnf_core.kinds import Image
from tnf_core.learn_config import PriorSettings
from tnf_core.ops.devices import configure_process, select_device
from tnf_core.prior import samplers
from tnf_core.prior.denoiser import Denoiser
from tnf_core.prior.inference import MIN_NOISE_LEVEL, SOLVER_STEPS
from tnf_core.prior.training import PriorTraining
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.training.trainer import Trainer

# Every representation has one token for each 8x8 pixels. Except for pixels, it has 4 channels.
_SIZE, _CELL_SIZE, _CHANNEL_COUNT = 64, 8, 4
_GRID_SHAPE = (_SIZE // _CELL_SIZE,) * 2
_FEATURE_NETWORK, _FEATURE_IMAGE_SIZE = "facebook/dinov2-small", 112
_HELD_OUT_COUNT, _BATCH_SIZE = 64, 32

type Transform = Callable[[Tensor], Tensor]


class Codec(NamedTuple):
    """Converts (B, 3, H, W) images to (B, N, d) tokens, and back with each of `decoders`."""

    encode: Transform
    decoders: dict[str, Transform]


def build_codec(name: str, train: Tensor) -> Codec:
    """Return the codec `pixels`, `pca` (fitted on `train`) or `vae`, or that of a model."""

    def to_grid(tokens: Tensor) -> Tensor:
        return tokens.mT.unflatten(2, _GRID_SHAPE)

    if name == "pixels":
        return Codec(
            lambda images: F.pixel_unshuffle(images, _CELL_SIZE).flatten(2).mT,
            {name: lambda tokens: F.pixel_shuffle(to_grid(tokens), _CELL_SIZE)},
        )
    if name == "pca":
        pca = PatchPCA([train[:500]], (_CELL_SIZE, _CELL_SIZE))
        return Codec(
            lambda images: pca.encode(images, _CHANNEL_COUNT).unflatten(0, (len(images), -1)),
            {name: lambda tokens: pca.decode(tokens.flatten(0, 1), (len(tokens), 3, _SIZE, _SIZE))},
        )
    if name == "vae":
        vae = StableDiffusionVAE("stabilityai/sd-vae-ft-mse", torch.float32, train.device)
        return Codec(
            lambda images: vae.encode(images).flatten(2).mT,
            {name: lambda tokens: vae.decode(to_grid(tokens))},
        )
    tokenizer = Tokenizer.load(name, train.device)
    decoders: dict[str, Transform] = {name: lambda tokens: tokenizer.decode(tokens, shape=_SIZE)}
    if tokenizer.has_perceptual_decoder:
        decoders[f"{name}, perceptual"] = lambda tokens: tokenizer.decode(
            tokens, shape=_SIZE, perceptual=True
        )
    return Codec(tokenizer.encode, decoders)


class _MemoryDataset:
    """The methods of `TokenDataset` that `PriorTraining` calls, for unlabeled `tokens`."""

    def __init__(self, tokens: Tensor) -> None:
        self._held_out, self._tokens = tokens.cpu().tensor_split([_HELD_OUT_COUNT])

    def get_token_statistics(self) -> tuple[Tensor, Tensor]:
        return self._tokens.mean(dim=(0, 1)), self._tokens.std(dim=(0, 1))

    def sample_subset(self, count: int) -> Tensor:
        return self._tokens[:count]

    def reset_stream(self, step: int) -> None:
        """Do nothing, since each batch is drawn independently."""

    def read_batch(self, count: int) -> tuple[Tensor, list[int]]:
        return self._tokens[torch.randint(len(self._tokens), (count,))], [-1] * count

    def get_held_out(self) -> tuple[Tensor, list[int]]:
        return self._held_out, [-1] * len(self._held_out)


def train_denoiser(tokens: Tensor, settings: PriorSettings, budget: BudgetSettings) -> Denoiser:
    """Return the prior of `tnf learn` for (B, N, d) `tokens`."""
    torch.manual_seed(budget.seed)
    denoiser = Denoiser(settings, (tokens.shape[1], tokens.shape[2]), 0).to(tokens.device)
    module = PriorTraining(denoiser, settings, cast(TokenDataset, _MemoryDataset(tokens)), [])
    Trainer(module, budget, None).run()
    return module.get_ema_denoiser()


@torch.no_grad()
def sample_tokens(denoiser: Denoiser, like: Tensor) -> Tensor:
    """Return samples with the shape and device of `like`, by the default sampler."""
    levels = samplers.compute_solver_levels(SOLVER_STEPS, MIN_NOISE_LEVEL)
    labels, ones = like.new_zeros(len(like), dtype=torch.int64), like.new_ones(len(like), 1)
    samples = samplers.run_sampler(
        lambda y, level: denoiser(y, level * ones, labels),
        denoiser.gaussian.sample_noisy_tokens(torch.randn_like(like), levels[0]),
        levels,
        lambda: torch.randn_like(like),
        second_order=True,
    )
    return denoiser.denormalize_tokens(samples)


@torch.no_grad()
def map_batches(transform: Transform, values: Tensor) -> Tensor:
    """Apply `transform` to `values` in batches."""
    return torch.cat([transform(batch) for batch in values.split(_BATCH_SIZE)])


def to_pil(image: Tensor) -> PIL.Image.Image:
    """Convert a (3, H, W) `image` in [0, 1]."""
    return PIL.Image.fromarray((255 * image).round().byte().permute(1, 2, 0).cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a directory of images")
    parser.add_argument("test", help="a directory of test images")
    parser.add_argument("codecs", nargs="+", help="pixels, pca, vae, or a model with f8c4 tokens")
    parser.add_argument("--rows", type=int, default=2000, help="the number of training images")
    parser.add_argument("--count", type=int, default=300, help="samples for each seed")
    parser.add_argument("--test-count", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    for name, default in {"width": 128, "depth": 4, "group": 2, "batch": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"as prior.{name}")
    parser.add_argument("--plot", help="a PNG to write, with a row of samples for each decoder")
    arguments = parser.parse_args()
    configure_process(1)
    device, signal_type = select_device(), Image(size=(_SIZE, _SIZE))
    settings = PriorSettings().apply_defaults(
        **{name: getattr(arguments, name) for name in ("width", "depth", "group", "batch")}
    )
    train, test = (
        load_images(list_image_files(directory, count), signal_type).to(device)
        for directory, count in (
            (arguments.train, arguments.rows),
            (arguments.test, arguments.test_count),
        )
    )
    network = load_feature_network(_FEATURE_NETWORK, device, _FEATURE_IMAGE_SIZE)
    test_features = map_batches(network.extract_features, test)

    def score_images(images: Tensor) -> float:
        features = map_batches(network.extract_features, images)
        return compute_frechet_distance(test_features, features)

    print_result(name="training images", frechet=score_images(train[: arguments.count]))
    previews = {}
    for codec_name in arguments.codecs:
        codec = build_codec(codec_name, train)
        tokens = map_batches(codec.encode, train)
        scores: dict[str, list[float]] = {name: [] for name in codec.decoders}
        for seed in range(arguments.seeds):
            budget = BudgetSettings(minutes=None, steps=arguments.steps, seed=seed)
            denoiser = train_denoiser(tokens, settings, budget)
            samples = map_batches(partial(sample_tokens, denoiser), tokens[: arguments.count])
            for name, decode in codec.decoders.items():
                images = map_batches(decode, samples).clamp(0, 1)
                scores[name].append(score_images(images))
                previews[name] = [to_pil(image) for image in images[:12]]
        for name, values in scores.items():
            std_field = {"std": stdev(values)} if len(values) > 1 else {}
            print_result(name=name, floats=tokens[0].numel(), frechet=fmean(values), **std_field)
    if arguments.plot:
        Path(arguments.plot).write_bytes(make_image_grid(list(previews.values())))


if __name__ == "__main__":
    main()
