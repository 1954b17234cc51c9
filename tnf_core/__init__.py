"""Neural-field tokens: decoders, their training, and the token store. Does not need Ray."""

from importlib import import_module
from typing import TYPE_CHECKING

from tnf_core.errors import TnfError

if TYPE_CHECKING:
    from tnf_core.encoders.inference import Encoder
    from tnf_core.prior.inference import Prior
    from tnf_core.store.batch_sampler import TokenBatchSampler
    from tnf_core.store.reader import TokenStore
    from tnf_core.store.stream import TokenStream
    from tnf_core.tokenizer import Tokenizer

__all__ = [
    "Encoder",
    "Prior",
    "TnfError",
    "TokenBatchSampler",
    "TokenStore",
    "TokenStream",
    "Tokenizer",
]

# Imported lazily: importing torch takes seconds, and the driver process never needs it.
_EXPORT_MODULES = {
    "Encoder": "encoders.inference",
    "Prior": "prior.inference",
    "TokenBatchSampler": "store.batch_sampler",
    "TokenStore": "store.reader",
    "TokenStream": "store.stream",
    "Tokenizer": "tokenizer",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
