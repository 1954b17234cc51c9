"""A bounded queue between an iterator, which a thread advances, and its consumer."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

_END: Any = object()


def prefetch_items[T](items: Iterable[T], buffer_size: int) -> Iterator[T]:
    """Yield `items`, of which a thread produces up to `buffer_size` in advance."""
    thread, iterator = ThreadPoolExecutor(1), iter(items)
    try:
        for item in thread.map(next, repeat(iterator), repeat(_END), buffersize=buffer_size):
            if item is _END:
                return
            yield item
    finally:
        # The garbage collector may close this generator in any thread, so a join could deadlock.
        thread.shutdown(wait=False, cancel_futures=True)
