"""Pretrained networks that compare images: LPIPS, FID, and their analogs in other networks.

Images are (B, 1 or 3, H, W) tensors in [0, 1]. Weights are downloaded on first use.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.errors import TnfError
from tnf_core.ops.hub_networks import load_hub_network, load_hub_object
from tnf_core.ops.perceptual_loss import PerceptualLoss

# The pooling layers of VGG-16 need this many pixels along each axis.
_MIN_LPIPS_SIDE = 16
_FEATURE_MODEL_TYPES = ("resnet", "convnext", "vit", "dinov2")


class DistanceNetwork(NamedTuple):
    """A perceptual distance between pairs of images."""

    metric: str
    """`lpips`, or `perceptual_distance` for a network without LPIPS's learned weights."""
    name: str
    compute_distances: Callable[[Tensor, Tensor], Tensor]
    """Maps two batches of images to their (B,) distances."""


class FeatureNetwork(NamedTuple):
    """The features in which `compute_frechet_distance` compares sets of images."""

    metric: str
    """`fid` for the standard Inception network, and otherwise `frechet_distance`."""
    name: str
    extract_features: Callable[[Tensor], Tensor]
    """Maps images to (B, D) features."""


def load_distance_network(name: str, device: torch.device) -> DistanceNetwork:
    """Load torch-fidelity's LPIPS if `name` is `vgg`, or else that Hugging Face ResNet.

    Raises:
        TnfError: If a package is not installed, or the weights cannot be loaded.
    """
    if name != "vgg":
        network = PerceptualLoss(name).to(device)
        return DistanceNetwork("perceptual_distance", name, network.compute_distances)
    with _convert_loading_errors(name):
        from torch_fidelity.sample_similarity_lpips import SampleSimilarityLPIPS

        lpips = SampleSimilarityLPIPS("lpips-vgg16").to(device)

    def compute_distances(images: Tensor, targets: Tensor) -> Tensor:
        if min(images.shape[2:]) < _MIN_LPIPS_SIDE:
            raise TnfError(
                f"LPIPS needs images of at least {_MIN_LPIPS_SIDE} pixels along each axis, not "
                f"{tuple(images.shape[2:])}; use a ResNet, as in --lpips microsoft/resnet-50"
            )
        return lpips(255 * _expand_to_rgb(images), 255 * _expand_to_rgb(targets)).view(-1)

    return DistanceNetwork("lpips", name, compute_distances)


def load_feature_network(name: str, device: torch.device, image_size: int = 224) -> FeatureNetwork:
    """Load torch-fidelity's Inception if `name` is `inception`, or else that Hugging Face network.

    The latter sees images resized to `image_size`, and gives the mean of its last feature map, or
    its class token.

    Raises:
        TnfError: If a package is not installed, or the weights cannot be loaded.
    """
    if name == "inception":
        with _convert_loading_errors(name):
            from torch_fidelity import FeatureExtractorInceptionV3

            inception = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).to(device)
        return FeatureNetwork(
            "fid", name, lambda images: inception((255 * _expand_to_rgb(images)).round().byte())[0]
        )
    network = load_hub_network(name, _FEATURE_MODEL_TYPES).to(device)
    processor = load_hub_object("AutoImageProcessor", name, trust_remote_code=False)
    mean, std = torch.tensor([processor.image_mean, processor.image_std], device=device)[
        ..., None, None
    ]

    def extract_features(images: Tensor) -> Tensor:
        is_reduced = max(images.shape[2:]) > image_size
        images = F.interpolate(images, image_size, mode="bicubic", antialias=is_reduced)
        features = network((images - mean) / std).last_hidden_state
        return features.mean(dim=(2, 3)) if features.ndim == 4 else features[:, 0].clone()

    return FeatureNetwork("frechet_distance", name, extract_features)


def _expand_to_rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1)


@contextmanager
def _convert_loading_errors(name: str) -> Iterator[None]:
    try:
        # torch.hub announces a download on stdout, which must hold only the results.
        with redirect_stdout(sys.stderr):
            yield
    except ImportError as error:
        raise TnfError(
            f"the network {name} requires more packages; run `pip install 'tnf[eval]'` ({error})"
        ) from error
    except OSError as error:
        raise TnfError(
            f"cannot download the weights of the network {name} to {torch.hub.get_dir()}: {error}; "
            "name a Hugging Face network instead, such as microsoft/resnet-50"
        ) from error
