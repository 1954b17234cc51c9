"""Decoders: neural fields that all signals share, conditioned on one signal's tokens."""

from tnf_core.config import Config
from tnf_core.decoders.attention import AttentionDecoder
from tnf_core.decoders.base import Decoder
from tnf_core.decoders.lightfield import LightFieldDecoder
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.decoders.local.variable_shape import VariableShapeDecoder
from tnf_core.decoders.shared_grid.decoder import SharedGridDecoder

_DECODER_TYPES: dict[str, type[Decoder]] = {
    "attention": AttentionDecoder,
    "lightfield": LightFieldDecoder,
    "local": LocalDecoder,
}


def build_decoder(config: Config) -> Decoder:
    """Return an untrained decoder of the type that `config.decoder.kind` names."""
    if config.cell_size:
        return VariableShapeDecoder(config)
    if config.decoder.kind == "local" and config.signal.has_shared_grid:
        return SharedGridDecoder(config)
    return _DECODER_TYPES[config.decoder.kind](config)
