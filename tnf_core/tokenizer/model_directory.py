"""Loads a decoder from a model directory, and saves one to a model directory with a README."""

import safetensors.torch
import torch

from tnf_core.artifacts.filenames import FIT_REQUEST_FILE, METADATA_FILE, README_FILE, WEIGHTS_FILE
from tnf_core.artifacts.metadata import DecoderMetadata, compute_fingerprint
from tnf_core.artifacts.weights import load_weights
from tnf_core.config import Config
from tnf_core.decoders import Decoder, build_decoder
from tnf_core.errors import ConflictError
from tnf_core.io.storage import Storage

# The front matter makes it a model card on the Hugging Face Hub.
_README_TEMPLATE = """\
---
library_name: tnf
tags: [tokenizer, neural-field]
---

# A tnf tokenizer

It encodes signals as tokens, and decodes tokens at any resolution.

| Property | Value |
|---|---|
{rows}

```python
from tnf_core import Tokenizer

tokenizer = Tokenizer.load("MODEL")  # this directory, or its URL: hf://OWNER/NAME
signals = tokenizer.preprocess("FILE")
tokens = tokenizer.encode(signals)
decoded = tokenizer.decode(tokens{shape_argument})
```

`tnf tokenize INPUT STORE --model MODEL` encodes a dataset, and `tnf eval MODEL INPUT` measures the
error on it. `model.json` has all settings.
"""


def load_decoder(directory: Storage, metadata: DecoderMetadata, config: Config) -> Decoder:
    """Return the decoder in `directory` on the CPU, with a `config` of the same architecture."""
    # Weight initialization must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]):
        decoder = build_decoder(config)
    load_weights(decoder, directory, metadata)
    return decoder


def save_decoder(decoder: Decoder, metadata: DecoderMetadata, directory: Storage) -> str:
    """Write `decoder` to `directory`, keeping any existing README. Return its fingerprint.

    Raises:
        ConflictError: If `directory` is a file, or holds another model or an unfinished fit.
    """
    weights = safetensors.torch.save(decoder.state_dict())
    metadata = metadata.model_copy(update={"fingerprint": compute_fingerprint(weights)})
    directory.validate_directory()
    names = set(directory.list_names())
    if METADATA_FILE in names:
        stored = DecoderMetadata.read(directory)
        has_conflict = stored.model_dump() != metadata.model_dump()
    else:
        stored_weights = directory.read_if_present(WEIGHTS_FILE)
        has_conflict = FIT_REQUEST_FILE in names or stored_weights not in (None, weights)
    if has_conflict:
        raise ConflictError(
            f"{directory.url} already holds another model. Nothing was changed; "
            "choose another directory"
        )
    directory.create(README_FILE, _format_readme(metadata).encode())
    metadata.write(directory, weights)
    return metadata.fingerprint


def _format_readme(metadata: DecoderMetadata) -> str:
    config, signal_type = metadata.config, metadata.config.signal
    size = "x".join(map(str, signal_type.size))
    properties = {
        "Signal type": f"{signal_type.kind}, {signal_type.channels} channels",
        "Size": f"any; fitted at {size}" if config.cell_size else size,
        "Preprocessing": signal_type.describe_preprocessing(),
        "Tokens": config.format_tokens(),
        "Decoder": config.decoder.kind,
    }
    if metadata.history and "psnr" in (score := metadata.history[-1]):
        samples = "held-out" if metadata.is_held_out else "training"
        properties["PSNR"] = f"{score['psnr']:.2f} dB on {samples} samples"
        properties["Training steps"] = f"{score['step']:.0f}"
    properties["SHA-256 of the weights"] = metadata.fingerprint
    is_resizable = config.cell_size or len(signal_type.size) == 1
    return _README_TEMPLATE.format(
        rows="\n".join(f"| {name} | {value} |" for name, value in properties.items()),
        shape_argument=", shape=signals.shape[2:]" if is_resizable else "",
    )
