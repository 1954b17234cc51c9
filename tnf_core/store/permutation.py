"""A random permutation that is evaluated at any index, in bounded memory."""

import numpy as np

_MAX_TABLE_LENGTH = 1 << 17
_ROUND_COUNT = 6


def _compute_hash(values: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 finalizer of the uint64 `values`."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


class Permutation:
    """A permutation of `range(count)`, drawn from `rng`.

    A short one is a table. A long one is a Feistel network on an even number of bits, which is
    applied again to a result of `count` or more.
    """

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self.count = count
        self._table = rng.permutation(count) if count <= _MAX_TABLE_LENGTH else None
        if self._table is None:
            self._keys = rng.integers(1 << 64, size=_ROUND_COUNT, dtype=np.uint64)

    def map_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the image of each of `indices`."""
        if self._table is not None:
            return self._table[indices]
        half_bits = ((self.count - 1).bit_length() + 1) // 2
        mask = (1 << half_bits) - 1
        values, pending = indices.astype(np.uint64), np.arange(len(indices))
        while len(pending):
            left, right = values[pending] >> half_bits, values[pending] & mask
            for key in self._keys:
                left, right = right, left ^ (_compute_hash(right + key) & mask)
            values[pending] = left << half_bits | right
            pending = pending[values[pending] >= self.count]
        return values.astype(np.int64)
