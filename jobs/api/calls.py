"""What every function of the API does around its body."""

import inspect
import time
from annotationlib import Format
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import cast, get_type_hints

from jobs import options
from pipeline.executors.host_process import is_process_owned, preserve_process_state
from pipeline.progress_bars import show_progress_bars

_start_time = ContextVar[float]("start_time")


def api_function[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` show progress bars and preserve its caller's process state.

    In its signature, `**options: Unpack[CLASS]` is replaced by the fields of that class of
    `jobs.options`, so that `help` and completion show them, and other names raise `TypeError`.
    """
    signature = _expand_options(inspect.signature(function, annotation_format=Format.STRING))

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        with _start_time.set(time.time()), preserve_process_state(), show_progress_bars():
            return function(*arguments, **keywords)

    call_function.__signature__ = signature  # type: ignore[attr-defined]
    return call_function


def get_start_time() -> float:
    """Return the `time.time()` of the current call's start, which is before it imports torch."""
    return _start_time.get()


def load_result[T](load: Callable[[], T]) -> T:
    """Return `load()`, or None to the command line, which would import torch to discard it."""
    return cast(T, None) if is_process_owned() else load()


def _expand_options(signature: inspect.Signature) -> inspect.Signature:
    *parameters, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    options_class = getattr(options, last.annotation.removeprefix("Unpack[").removesuffix("]"))
    parameters += (
        inspect.Parameter(name, last.KEYWORD_ONLY, default=None, annotation=hint | None)
        for name, hint in get_type_hints(options_class).items()
    )
    return signature.replace(parameters=parameters)
