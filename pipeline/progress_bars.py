"""Shows progress updates as tqdm bars, in a terminal and in Jupyter."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from pipeline.progress import ProgressUpdate, listen_to_progress

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
_STATUS_FORMAT = "{desc}{postfix}"


def _make_bar(**options: Any) -> Any:
    # In a notebook without ipywidgets, this import warns before it selects the text bar.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm

    return tqdm(**options)


class _StageBars:
    """One bar for each stage. Updates without a fraction give a status line, which is erased."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._finished_stage: str | None = None

    def update_bar(self, update: ProgressUpdate) -> None:
        stage, _, state = update.message.partition(": ")
        has_fraction, is_last = update.fraction_done is not None, update.fraction_done == 1
        if self._bar is not None and (self._bar.desc, self._bar.leave) != (stage, has_fraction):
            self.close_bar(is_complete=True)
        if self._bar is None and stage and not (is_last and stage == self._finished_stage):
            bar_format = _BAR_FORMAT if has_fraction else _STATUS_FORMAT
            self._bar = _make_bar(
                desc=stage, total=1, leave=has_fraction, bar_format=bar_format, dynamic_ncols=True
            )
        if self._bar is not None:
            self._bar.n = update.fraction_done or 0
            self._bar.set_postfix_str(state)
        if is_last:
            self._finished_stage = stage
            self.close_bar(is_complete=True)

    def close_bar(self, is_complete: bool) -> None:
        if self._bar is not None:
            self._bar.n = 1 if is_complete else self._bar.n
            self._bar.close()
        self._bar = None


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Show updates as bars if stderr is a terminal or a notebook. Elsewhere they are log lines."""
    if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        yield
        return
    bars = _StageBars()
    try:
        with listen_to_progress(bars.update_bar):
            yield
        bars.close_bar(is_complete=True)
    finally:
        bars.close_bar(is_complete=False)


def hide_progress_bar() -> AbstractContextManager[Any]:
    """Return a context in which a line can be printed to stderr, above the current bar."""
    tqdm = sys.modules.get("tqdm")
    return tqdm.tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext()
