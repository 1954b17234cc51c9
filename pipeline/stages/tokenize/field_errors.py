"""Converts the per-channel errors of encoded fields to the index columns of each variable."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tnf_core.kinds import Field
from tnf_core.store.schema import get_error_columns


def add_error_columns(
    index_rows: Sequence[dict[str, Any]], signal_type: Field, channel_errors: np.ndarray
) -> None:
    """Add each variable's errors, in its units, to `index_rows`. They are null if it has no value.

    `channel_errors` is that of the rows' `EncodedBatch`.
    """
    square_sums, counts, maxima = channel_errors.astype(np.float64).swapaxes(0, 1)
    _, scale = signal_type.get_offset_and_scale(counts, axis=1)
    for name, channels in signal_type.get_grid().get_channel_slices().items():
        count = counts[:, channels].sum(axis=1)
        rmse = np.sqrt((square_sums * scale**2)[:, channels].sum(axis=1) / count.clip(1))
        errors = np.stack([rmse, (maxima * scale)[:, channels].max(axis=1)], axis=1).tolist()
        for row, values, has_values in zip(index_rows, errors, count > 0, strict=True):
            if has_values:
                row.update(zip(get_error_columns(name), values, strict=True))
