"""Lets the DataLoader workers of one `TokenStream` download each window of remote rows once."""

import hashlib
import pickle
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from tnf_core.store.row_fetcher import StoredRows
from tnf_core.store.shared_file import SharedFile

_CACHED_WINDOW_COUNT = 3
_SLOT_BYTES = 1 << 30
_RANK_SLOT_COUNT = 16
"""Ranks that are started from one process share its file, so each has its own slots."""
_KEY_BYTES, _LENGTH_BYTES = 32, 8

type RowFetch = Callable[[list[int]], StoredRows]


class WindowCache:
    """A sparse temporary file with one slot for each stripe of the most recent windows.

    A slot holds a key, the length of a pickled header, that header, and the values of its rows.
    """

    def __init__(self) -> None:
        self._file = SharedFile()

    def read_rows(
        self,
        fetch: RowFetch,
        rank: int,
        window_index: int,
        window: np.ndarray,
        rows: np.ndarray,
        worker_id: int,
        worker_count: int,
    ) -> StoredRows:
        """Return `rows`, which are among the rows of `window`. `fetch` is called on a cache miss.

        The window has one stripe for each worker. Workers start at different stripes, so they
        download in parallel. One waits only for a download in progress, never for one to start.
        """
        stripes = np.array_split(np.sort(window), worker_count)
        values: list[Any] = [None] * len(rows)
        columns: dict[str, list[Any]] = {}
        for stripe_index in np.roll(np.arange(worker_count), -worker_id).tolist():
            stripe = stripes[stripe_index]
            positions = np.flatnonzero(np.isin(rows, stripe))
            if not len(positions):
                continue
            slot = stripe_index * _CACHED_WINDOW_COUNT + window_index % _CACHED_WINDOW_COUNT
            slot = slot * _RANK_SLOT_COUNT + rank % _RANK_SLOT_COUNT
            stored = self._read_slot(fetch, slot, stripe, stripe.searchsorted(rows[positions]))
            for name, source in stored.columns.items():
                _assign_items(source, positions, columns.setdefault(name, [None] * len(rows)))
            _assign_items(stored.values, positions, values)
        return StoredRows(values, columns)

    def _read_slot(
        self, fetch: RowFetch, slot: int, stripe: np.ndarray, indices: np.ndarray
    ) -> StoredRows:
        """Return the rows `stripe[indices]`, after filling `slot` with `stripe` if necessary."""
        file, start = self._file, slot * _SLOT_BYTES
        key, header_start = hashlib.sha256(stripe).digest(), start + _KEY_BYTES + _LENGTH_BYTES
        with file.lock_offset(start):
            if file.read(start, _KEY_BYTES) != key:
                stored = fetch(stripe.tolist())
                self._write_slot(start, key, stored)
                values, columns = [stored.values[index] for index in indices], stored.columns
            else:
                header_bytes = int.from_bytes(file.read(start + _KEY_BYTES, _LENGTH_BYTES))
                dtype, channel_count, offsets, columns = pickle.loads(
                    file.read(header_start, header_bytes)
                )
                values_start = header_start + header_bytes
                values = [
                    np.frombuffer(
                        file.read(values_start + offsets[i], offsets[i + 1] - offsets[i]), dtype
                    ).reshape(-1, channel_count)
                    for i in indices.tolist()
                ]
        return StoredRows(
            values, {name: [column[i] for i in indices] for name, column in columns.items()}
        )

    def _write_slot(self, start: int, key: bytes, stored: StoredRows) -> None:
        """Replace the content of the slot at `start`, unless `stored` does not fit."""
        offsets = list(accumulate((row.nbytes for row in stored.values), initial=0))
        first_row = stored.values[0]
        header = pickle.dumps((first_row.dtype, first_row.shape[1], offsets, stored.columns))
        prefix = bytes(_KEY_BYTES) + len(header).to_bytes(_LENGTH_BYTES) + header
        if len(prefix) + offsets[-1] > _SLOT_BYTES:
            return
        self._file.write(start, prefix)
        for offset, row in zip(offsets, stored.values, strict=False):
            self._file.write(start + len(prefix) + offset, row.data)
        # The key is written last, so that an interrupted write is a cache miss.
        self._file.write(start, key)


def _assign_items(items: Any, positions: np.ndarray, destination: list[Any]) -> None:
    for position, item in zip(positions.tolist(), items, strict=True):
        destination[position] = item
