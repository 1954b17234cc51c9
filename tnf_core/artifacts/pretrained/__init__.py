"""The models that ship in the package. Each subdirectory is a model directory."""

import os
from pathlib import Path

from tnf_core.artifacts.filenames import METADATA_FILE
from tnf_core.errors import TnfError
from tnf_core.io.urls import Location

DEFAULT_MODEL = "pretrained:image-f8c16"
_PREFIX, _DIRECTORY = "pretrained:", Path(__file__).parent


def is_pretrained_name(url: Location) -> bool:
    """Return whether `url` has the form `pretrained:NAME`."""
    return os.fspath(url).startswith(_PREFIX)


def resolve_pretrained_name(url: Location) -> Location:
    """Return the directory of `pretrained:NAME`, and any other `url` unchanged.

    Raises:
        TnfError: If no model has that name.
    """
    if not is_pretrained_name(url):
        return url
    metadata_files = sorted(_DIRECTORY.glob(f"*/{METADATA_FILE}"))
    directories = {_PREFIX + file.parent.name: file.parent for file in metadata_files}
    if directory := directories.get(os.fspath(url)):
        return directory
    raise TnfError(f"unknown model {os.fspath(url)!r}; expected {' or '.join(directories)}")
