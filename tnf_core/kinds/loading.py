"""Loading of one signal from a path or URL."""

import os

from tnf_core.errors import SampleError
from tnf_core.io.urls import Location
from tnf_core.kinds.base import Kind, Reading


def read_signal_path(signal_type: Kind, url: Location) -> Reading:
    """Load the sample at `url`, and return it as `signal_type.preprocess_sample` does.

    Raises:
        SampleError: If the sample is missing or invalid.
    """
    try:
        return signal_type.preprocess_sample(*signal_type.load_file(url))
    except (SampleError, FileNotFoundError) as error:
        raise SampleError(f"cannot read {os.fspath(url)}: {error}") from error
