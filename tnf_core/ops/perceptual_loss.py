"""Perceptual distance between images, from a pretrained ResNet. Needs `tnf[perceptual]`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.ops.hub_networks import load_hub_network
from tnf_core.ops.layers import enable_autocast

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PerceptualLoss(nn.Module):
    """The first stages of a frozen, pretrained ResNet.

    Args:
        network: A Hugging Face Hub model ID, or a directory.
        stage_count: Number of stages to use, including the stem.

    Raises:
        TnfError: If `transformers` is not installed, or `network` cannot be loaded.
    """

    def __init__(self, network: str, stage_count: int = 3) -> None:
        super().__init__()
        resnet = load_hub_network(network, ("resnet",))
        self.stages = nn.ModuleList([resnet.embedder, *resnet.encoder.stages][:stage_count])
        self.mean, self.std = (
            nn.Buffer(torch.tensor(values).view(3, 1, 1))
            for values in (_IMAGENET_MEAN, _IMAGENET_STD)
        )
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each stage's float32 feature map for (B, 1 or 3, H, W) `images` in [0, 1]."""
        normalized = (images - self.mean) / self.std
        feature_maps = [normalized.contiguous(memory_format=torch.channels_last)]
        with enable_autocast(images.device):
            for stage in self.stages:
                feature_maps.append(stage(feature_maps[-1]))
        return [features.float() for features in feature_maps[1:]]

    def compute_distances(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B,) distances between (B, 1 or 3, H, W) `images` and `targets`.

        This is LPIPS with uniform weights: the squared distance between unit-normalized features,
        averaged over positions and summed over stages.
        """
        distances = []
        for features, target_features in zip(self(images), self(targets), strict=True):
            difference = F.normalize(features, eps=1e-4) - F.normalize(target_features, eps=1e-4)
            distances.append(difference.square().sum(dim=1).mean(dim=(1, 2)))
        return torch.stack(distances).sum(dim=0)
