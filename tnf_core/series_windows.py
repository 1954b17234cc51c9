"""Splits series of any length into windows of the length that a prior or encoder was trained on."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.config import Config
from tnf_core.forward import Observed, observe_masked_grid
from tnf_core.forward.batching import get_signal_shape
from tnf_core.forward.points import restore_masked_grid


class SeriesWindows:
    """Windows of `signal.size` that overlap by at least half, and are aligned to `fNcM` tokens.

    Resampling a series to `signal.size` would change the time scale of its tokens. Each token of
    the result comes from the window with the nearest center.

    Attributes:
        length: The length of the series.
    """

    def __init__(self, config: Config, observed: Observed, length: int) -> None:
        assert config.cell_size
        self.length, self._observed, self._cell_size = length, observed, config.cell_size
        (self._window_length,), window_tokens = config.signal.size, config.tokens[0]
        (token_count,) = config.get_token_grid([length])
        last_start = max(token_count - window_tokens, 0)
        self._starts = [*range(0, last_start, max(window_tokens // 2, 1)), last_start]
        bounds = [(left + right + window_tokens) // 2 for left, right in pairwise(self._starts)]
        spans = zip(self._starts, pairwise([0, *bounds, token_count]), strict=True)
        self._cores = [(first - start, end - start) for start, (first, end) in spans]

    @classmethod
    def from_observed(cls, config: Config, observed: Observed) -> Self | None:
        """Return the windows of `observed`, or None if the model takes it without splitting."""
        shape = get_signal_shape(observed, config.signal.size)
        if not config.cell_size or len(shape) > 1 or shape == config.signal.size:
            return None
        return cls(config, observed, shape[0])

    def __iter__(self) -> Iterator[Observed]:
        """Yield the observations in each window. Values past the end of the series are missing."""
        values = restore_masked_grid(self._observed, [self.length])
        values = F.pad(values, (0, self._window_length), value=torch.nan)
        for start in self._starts:
            yield observe_masked_grid(
                values.narrow(2, start * self._cell_size, self._window_length)
            )

    def join_tokens(self, windows: Sequence[Tensor]) -> Tensor:
        """Return the (B, N, d) tokens of the series, from the tokens of each window."""
        pairs = zip(windows, self._cores, strict=True)
        return torch.cat([tokens[:, start:end] for tokens, (start, end) in pairs], dim=1)

    def join_values(self, windows: Sequence[Tensor]) -> Tensor:
        """Return the (B, C, length) values of the series, from the values of each window."""
        cells = [values.mT.unflatten(1, (-1, self._cell_size)) for values in windows]
        return self.join_tokens(cells).flatten(1, 2)[:, : self.length].mT
