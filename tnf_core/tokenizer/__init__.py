"""The user API of a trained decoder: encodes signals to tokens, and decodes tokens."""

from tnf_core.tokenizer.module import Tokenizer

__all__ = ["Tokenizer"]
