"""Conversion between float32 tokens and the number format in which a store keeps them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_INT8_MAX = 127


@dataclass(frozen=True)
class TokenCodec:
    """The conversion for one `store.dtype`. In shapes, `...` is any number of batch axes.

    int8 has one scale for each channel of each row, set by its largest magnitude, so that no value
    is clipped.
    """

    dtype: str

    @property
    def has_scales(self) -> bool:
        """Whether `encode` returns scales, which `decode` then needs."""
        return self.dtype == "int8"

    def encode(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the (..., N, d) stored values of `tokens`, and their (..., d) scales or None."""
        import torch

        if not self.has_scales:
            return tokens.to(getattr(torch, self.dtype)), None
        scales = tokens.float().abs().amax(dim=-2) / _INT8_MAX
        divisors = scales.clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(-2)
        return (tokens / divisors).round().to(torch.int8), scales

    def decode(self, values: Tensor, scales: Tensor | None) -> Tensor:
        """Return the float32 tokens that the result of `encode` represents."""
        return values.float() if scales is None else values * scales.unsqueeze(-2)
