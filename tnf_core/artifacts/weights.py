"""Loads a model directory's weights into a network."""

import safetensors.torch
from torch import nn

from tnf_core.artifacts.metadata import Metadata
from tnf_core.io.storage import Storage


def load_weights(network: nn.Module, directory: Storage, metadata: Metadata) -> None:
    """Load the weights in `directory` into `network`.

    Raises:
        CorruptError: If the weights file is missing, or does not match `metadata.fingerprint`.
    """
    network.load_state_dict(safetensors.torch.load(metadata.read_weights(directory)))
