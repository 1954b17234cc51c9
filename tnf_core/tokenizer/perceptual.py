"""Loads a model's perceptual decoder on first use, and decodes images with it."""

from collections.abc import Sequence
from functools import cached_property

import safetensors.torch
import torch
from torch import Tensor

from tnf_core.artifacts.metadata import DecoderMetadata, PerceptualMetadata
from tnf_core.artifacts.perceptual import (
    find_perceptual_directory,
    resolve_perceptual_directory,
    write_perceptual_decoder,
)
from tnf_core.decoders import Decoder
from tnf_core.decoders.batch_encoder import compute_batch_size
from tnf_core.io.storage import Storage
from tnf_core.ops.resampling import downsample_bicubic, resample_lanczos
from tnf_core.perceptual.network import PerceptualNetwork


class LazyPerceptualDecoder:
    """The perceptual decoder, if any, of the decoder with `metadata` in `model_directory`."""

    def __init__(self, model_directory: Storage | None, metadata: DecoderMetadata) -> None:
        self._model_directory, self._metadata = model_directory, metadata
        self._network: PerceptualNetwork | None = None

    def is_available(self) -> bool:
        """Return whether `load_network` finds a network."""
        if "files" in vars(self):
            return True
        directory, fingerprint = self._model_directory, self._metadata.fingerprint
        return bool(directory and find_perceptual_directory(directory, fingerprint))

    @cached_property
    def files(self) -> tuple[PerceptualMetadata, bytes]:
        """Its metadata and its weights file. Raises `TnfError` if they are missing or corrupt."""
        directory = resolve_perceptual_directory(self._model_directory, self._metadata)
        metadata = PerceptualMetadata.read(directory)
        return metadata, metadata.read_weights(directory)

    def load_network(self, device: torch.device) -> PerceptualNetwork:
        """Return the frozen network on `device`. Raises as `files` does."""
        # Tensors that are created in inference mode would make later calls non-differentiable.
        with torch.inference_mode(False):
            if self._network is None:
                metadata, weights = self.files
                with torch.random.fork_rng(devices=[]):
                    channel_count = self._metadata.config.signal.channels
                    network = PerceptualNetwork(metadata.settings, channel_count)
                network.load_state_dict(safetensors.torch.load(weights))
                self._network = network.requires_grad_(False)
            return self._network.to(device)

    def save_files(self, model_directory: Storage, decoder_fingerprint: str) -> None:
        """Write any files into `model_directory`, unless its decoder has other weights."""
        if decoder_fingerprint == self._metadata.fingerprint and self.is_available():
            write_perceptual_decoder(model_directory, *self.files)


def decode_perceptually(
    decoder: Decoder, network: PerceptualNetwork, tokens: Tensor, size: Sequence[int]
) -> Tensor:
    """Return (B, C, *size) images, from the results of `prepare_tokens`.

    `network` refines them at the encoded size, for which it was trained, before any resampling.
    """
    signal_type = decoder.config.signal
    if not len(tokens):
        return tokens.new_zeros(0, signal_type.channels, *size)
    batches = []
    with torch.autocast(tokens.device.type, enabled=False):
        for batch in tokens.split(compute_batch_size(decoder)):
            images = network.refine_images(decoder.render_grid(batch, signal_type.size).clamp(0, 1))
            if tuple(size) != signal_type.size:
                images = resample_lanczos(downsample_bicubic(images.clamp(0, 1), size), size)
            batches.append(images.clamp(0, 1))
    return torch.cat(batches)
