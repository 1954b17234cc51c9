"""Baselines for the image benchmarks. All image tensors are (B, C, H, W), in [0, 1]."""

import io
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchcodec.decoders import decode_jpeg

from tnf_core.evaluation.patch_pca import PatchPCA


def read_with_pillow(files: Iterable[bytes], size: int) -> int:
    """Decode, center-crop and resize each of `files` to `size` x `size`, and return their count.

    Any tokenizer must do this first, so its rate is an upper bound, reported as the read ceiling.
    """
    image_count = 0
    for file in files:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        crop_size = min(image.size)
        left, top = (image.width - crop_size) // 2, (image.height - crop_size) // 2
        square = image.crop((left, top, left + crop_size, top + crop_size))
        np.asarray(square.resize((size, size), Image.Resampling.BICUBIC))
        image_count += 1
    return image_count


def decode_with_torchcodec(content: bytes, size: int) -> np.ndarray:
    """Like `read_with_pillow`, for one JPEG, by the fastest CPU decoder known. It ignores ICC."""
    (pixels,) = decode_jpeg([torch.frombuffer(bytearray(content), dtype=torch.uint8)])
    side = min(pixels.shape[1:])
    top, left = ((length - side) // 2 for length in pixels.shape[1:])
    square = pixels[None, :, top : top + side, left : left + side]
    return F.interpolate(square, size, mode="bicubic", antialias=True)[0].numpy()


class ImagePatchPCA:
    """`PatchPCA` of the 20x20 patches of `train` (8x8 for small images), on batches of images.

    The code of an image of the training size has at most `max_element_count` elements, and others
    have as many for each patch. `patch_size` overrides the side of a patch.
    """

    def __init__(
        self, train: Tensor, max_element_count: int, patch_size: int | None = None
    ) -> None:
        side = patch_size or (20 if min(train.shape[2:]) > 64 else 8)
        self._pca = PatchPCA([train], (side, side))
        self._component_count = self._pca.count_components(train[:1].shape, max_element_count)

    def encode(self, images: Tensor) -> Tensor:
        """Return the (B * patch count, component count) coefficients of `images`."""
        return self._pca.encode(images, self._component_count)

    def reconstruct_images(self, images: Tensor) -> Tensor:
        """Encode and decode `images`."""
        return self._pca.decode(self.encode(images), images.shape).clamp(0, 1)


class StableDiffusionVAE:
    """The pretrained VAE at `source`, a model name or a directory. Requires the `vae` extra.

    If `source` is None, it has the same architecture and random weights, which suffices for timing.
    """

    def __init__(
        self, source: str | None, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        from diffusers import AutoencoderKL

        self._dtype = dtype
        if source:
            vae = AutoencoderKL.from_pretrained(source, use_safetensors=True)
        else:
            vae = AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(128, 256, 512, 512),
                layers_per_block=2,
            )
        self._vae = vae.to(device, dtype).eval()

    @staticmethod
    def crop_images(images: Tensor) -> Tensor:
        """Return the largest top-left crop of `images` whose sides are multiples of 8."""
        return images[..., : images.shape[2] // 8 * 8, : images.shape[3] // 8 * 8]

    def encode(self, images: Tensor) -> Tensor:
        """Return the (B, latent channels, H // 8, W // 8) latent means of the cropped `images`."""
        return self._vae.encode((2 * self.crop_images(images) - 1).to(self._dtype)).latent_dist.mean

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of `latents`."""
        return ((self._vae.decode(latents).sample.float() + 1) / 2).clamp(0, 1)

    def reconstruct_images(self, images: Tensor) -> Tensor:
        """Encode and decode the cropped `images`."""
        return torch.cat([self.decode(self.encode(image)) for image in images.split(1)])
