"""Converts any exception that one sample raises into that sample's failure."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tnf_core.errors import SampleError, StorageError


class SkippedSampleError(SampleError):
    """A listed sample has no signal to store, so it is neither a row nor a failure."""


class UnexpectedSampleError(SampleError):
    """An exception that no reader anticipated. Its cause is either the sample or a bug."""


@contextmanager
def convert_sample_errors(*job_errors: type[Exception]) -> Iterator[None]:
    """Re-raise an exception of the block as `UnexpectedSampleError`.

    `SampleError`, `StorageError`, `MemoryError`, `job_errors`, and interruptions such as
    `KeyboardInterrupt` propagate unchanged.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (SampleError, StorageError, MemoryError, *job_errors)):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        message = f"{type(error).__name__}: {error} (raised at {location})"
        # The message is stored as UTF-8, which cannot encode an unpaired surrogate.
        raise UnexpectedSampleError(message.encode(errors="backslashreplace").decode()) from error
