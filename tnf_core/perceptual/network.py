"""The network of the perceptual decoder: a residual CNN on blocks of 4x4 pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.decoders.local.windows import plan_windows
from tnf_core.ops.layers import enable_autocast
from tnf_core.perceptual_config import PerceptualSettings

BLOCK_SIZE = 4
"""The side in pixels of the blocks that the network computes features for."""
_MIN_CONTRAST = 0.004
# The side of the periodic noise image, in blocks.
_NOISE_PERIOD = 61
_MAX_WINDOW_BLOCKS = 1 << 17


def _blur_blocks(values: Tensor, radius: int) -> Tensor:
    return F.avg_pool2d(values, 2 * radius + 1, 1, radius, count_include_pad=False)


def _blur_pixels(images: Tensor) -> Tensor:
    blocks = _blur_blocks(F.avg_pool2d(images, BLOCK_SIZE), 1)
    return F.interpolate(blocks, scale_factor=BLOCK_SIZE, mode="bilinear")


class _Convolution(nn.Module):
    """A 3x3 convolution whose kernel is stored as a matrix, for Muon."""

    def __init__(self, input_dim: int, output_dim: int, gain: float = 1) -> None:
        super().__init__()
        bound = gain * (9 * input_dim) ** -0.5
        self.weight = nn.Parameter(torch.empty(output_dim, 9 * input_dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(output_dim))

    def forward(self, features: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (3, 3, -1)).movedim(-1, 1)
        return F.conv2d(features, kernel, self.bias, padding=1)


class PerceptualNetwork(nn.Module):
    """Maps decoded images of `channel_count` channels to sharper ones. `settings` has no nulls."""

    def __init__(self, settings: PerceptualSettings, channel_count: int) -> None:
        super().__init__()
        assert settings.width and settings.blocks
        width, block_dim = settings.width, channel_count * BLOCK_SIZE**2
        self.stem = _Convolution(block_dim + channel_count + 1 + BLOCK_SIZE**2, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(_Convolution(width, width), nn.LeakyReLU(0.1), _Convolution(width, width))
            for _ in range(settings.blocks)
        )
        self.head = _Convolution(width, block_dim, gain=0.1)
        # Stored noise makes an image depend only on its tokens, on any device.
        self.noise = nn.Buffer(torch.randn(BLOCK_SIZE**2, _NOISE_PERIOD, _NOISE_PERIOD))

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        """Refine (B, C, 4 h, 4 w) `images`, with (B, 16, h, w) Gaussian `noise`."""
        # Normalizing the local contrast lets faint and strong textures share their filters.
        details = images - _blur_pixels(images)
        contrast = (_blur_pixels(details.square().mean(1, keepdim=True)) + _MIN_CONTRAST**2).sqrt()
        context = F.avg_pool2d(torch.cat([2 * images - 1, contrast.log() / 2 + 2], 1), BLOCK_SIZE)
        inputs = torch.cat([F.pixel_unshuffle(details / contrast, BLOCK_SIZE), context, noise], 1)
        with enable_autocast(images.device):
            hidden = self.stem(inputs.contiguous(memory_format=torch.channels_last))
            for block in self.blocks:
                hidden = hidden + block(hidden)
            output = self.head(hidden).float()
        # A pattern that repeats in every block would show as a grid.
        output = output - _blur_blocks(output, 2)
        return torch.addcmul(images, contrast, F.pixel_shuffle(output, BLOCK_SIZE), value=0.2)

    def refine_images(self, images: Tensor) -> Tensor:
        """Refine (B, C, H, W) `images` of any size, large ones in windows. It is deterministic."""
        height, width = images.shape[2:]
        if height % BLOCK_SIZE or width % BLOCK_SIZE:
            images = F.pad(images, (0, -width % BLOCK_SIZE, 0, -height % BLOCK_SIZE), "replicate")
        grid_shape = [length // BLOCK_SIZE for length in images.shape[2:]]
        # Two `_blur_pixels` and `_blur_blocks` reach 2 blocks each, and a convolution reaches 1.
        halo = 6 + 2 * len(self.blocks) + 2
        result = torch.empty_like(images)
        for window in plan_windows(grid_shape, (halo, halo), _MAX_WINDOW_BLOCKS // len(images)):
            rows, columns = (
                torch.arange(span.start, span.stop, device=images.device) % _NOISE_PERIOD
                for span in window.extent
            )
            pixel_window = window.convert_to_pixels(BLOCK_SIZE)
            noise = self.noise[:, rows[:, None], columns].expand(len(images), -1, -1, -1)
            refined = self(images[:, :, *pixel_window.extent], noise)
            result[:, :, *pixel_window.core] = refined[:, :, *pixel_window.local_core]
        return result[:, :, :height, :width]

    def list_weight_matrices(self) -> list[nn.Parameter]:
        """Return the weight matrices that Muon trains."""
        return [module.weight for module in self.modules() if isinstance(module, _Convolution)]
