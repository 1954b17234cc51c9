"""Loads a prior or an encoder that `tnf learn` wrote, with the decoder it was trained for."""

from collections.abc import Callable

import torch
from torch import nn

from tnf_core.artifacts.filenames import DECODER_DIRECTORY
from tnf_core.artifacts.metadata import LearnedModelMetadata
from tnf_core.artifacts.weights import load_weights
from tnf_core.errors import CorruptError
from tnf_core.io.urls import Location
from tnf_core.tokenizer import Tokenizer


def load_learned_model[MetadataT: LearnedModelMetadata, NetworkT: nn.Module](
    metadata_cls: type[MetadataT],
    url: Location,
    build_network: Callable[[MetadataT, Tokenizer], NetworkT],
    device: str | torch.device,
    allow_kind: str | None,
) -> tuple[NetworkT, MetadataT, Tokenizer]:
    """Return the frozen network at `url`, its metadata, and the tokenizer of its decoder.

    Args:
        metadata_cls: `PriorMetadata` or `EncoderMetadata`.
        url: The model directory, or the output directory of `tnf learn`.
        build_network: Constructs the network that the weights are loaded into.
        device: Device of the network and the tokenizer.
        allow_kind: Import path of a custom signal type, as in `Tokenizer.load`.

    Raises:
        TnfError: If `url` has no finished model in the format of `metadata_cls`.
        CorruptError: If a file is corrupt, or the decoder's fingerprint is not the recorded one.
    """
    directory = metadata_cls.resolve_directory(url)
    metadata = metadata_cls.read(directory)
    tokenizer = Tokenizer.load((directory / DECODER_DIRECTORY).url, device, allow_kind)
    if tokenizer.fingerprint != metadata.decoder_fingerprint:
        raise CorruptError(
            f"{directory.url}/{DECODER_DIRECTORY} is not the decoder that this {metadata.name} was "
            f"trained for: its fingerprint is {tokenizer.fingerprint[:12]}, expected "
            f"{metadata.decoder_fingerprint[:12]}; restore the original decoder"
        )
    with torch.random.fork_rng(devices=[]):
        network = build_network(metadata, tokenizer)
    load_weights(network, directory, metadata)
    return network.to(device).eval().requires_grad_(False), metadata, tokenizer
