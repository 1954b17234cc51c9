"""Nearest-neighbor search in token space, to detect memorization (TNF Figures 10 and 12)."""

from collections.abc import Callable

import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor

from tnf_core.store.reader import TokenStore

_MAX_CHUNK_ELEMENTS = 1 << 23
_MAX_SEARCH_BYTES, _MAX_SEARCH_ROWS = 4 << 30, 1 << 18


def get_search_limit(store: TokenStore) -> int:
    """Return how many rows of `store` a report searches: up to 262,144, and up to 4 GiB."""
    return min(len(store), _MAX_SEARCH_ROWS, _MAX_SEARCH_BYTES // store.mean_row_bytes)


def find_nearest_rows(
    store: TokenStore,
    tokens: Tensor,
    max_rows: int | None = None,
    read_rows: Callable[[list[int]], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Find the row of `store` that is nearest to each token set.

    Args:
        store: The store to search.
        tokens: (B, N, d) queries.
        max_rows: The number of evenly spaced rows to search. If None, all rows.
        read_rows: Returns the (B, N, d) tokens of rows. If None, `store.read`.

    Returns:
        The (B,) row indices and the (B,) Euclidean distances, in units of `store.token_std`.
    """
    std = store.token_std.clamp_min(1e-6)
    queries = (tokens.cpu() / std).flatten(1)
    best_distances = torch.full((len(queries),), torch.inf)
    best_rows = torch.zeros(len(queries), dtype=torch.int64)
    row_indices = np.linspace(0, len(store) - 1, max_rows or len(store)).round().astype(int)
    for chunk in chunked(row_indices.tolist(), max(_MAX_CHUNK_ELEMENTS // queries.shape[1], 1)):
        candidates = ((read_rows or store.read)(chunk) / std).flatten(1)
        distances, indices = torch.cdist(queries, candidates).min(dim=1)
        best_rows = best_rows.where(best_distances <= distances, torch.tensor(chunk)[indices])
        best_distances = best_distances.minimum(distances)
    return best_rows, best_distances
