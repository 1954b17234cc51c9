"""The DataLoader that is calling a `TokenStream`, which is found on the call stack.

A DataLoader does not pass its settings to an iterable dataset, and has no public way to end a batch
early. Padding the batch instead would give repeated rows to every custom `collate_fn`.
"""

import inspect
from types import FrameType
from typing import NamedTuple


def _find_frame(qualified_name: str) -> FrameType | None:
    """Return the innermost frame of the function `qualified_name`, if it is on the call stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != qualified_name:
        frame = frame.f_back
    return frame


class BatchRequest(NamedTuple):
    """The batch that a DataLoader is filling with rows."""

    indices: list[None]
    """The list that the DataLoader is iterating. It takes one row for each item."""
    drop_last: bool

    def finish_batch(self) -> None:
        """Make the row that is being fetched the last one of the batch."""
        self.indices.clear()


def find_batch_request() -> BatchRequest | None:
    """Return the batch for which the caller is fetching a row, or None if there is none."""
    frame = _find_frame("_IterableDatasetFetcher.fetch")
    if frame is None or not (fetcher := frame.f_locals["self"]).auto_collation:
        return None
    return BatchRequest(frame.f_locals["possibly_batched_index"], fetcher.drop_last)


def find_length_request() -> tuple[int, bool] | None:
    """Return the `batch_size` and `drop_last` of the DataLoader whose `len` is being computed."""
    frame = _find_frame("DataLoader.__len__")
    if frame is None or (loader := frame.f_locals["self"]).batch_size is None:
        return None
    return loader.batch_size, loader.drop_last
