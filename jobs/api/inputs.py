"""Converts the `inputs` and `model` arguments of the API's functions to URLs."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs
from weakref import WeakKeyDictionary

import tnf_core
from jobs.api.arguments import Url
from tnf_core.artifacts.filenames import FIT_REQUEST_FILE
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import Config
from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage

if TYPE_CHECKING:
    from ray.data import Dataset as RayDataset
    from torch.utils.data import Dataset as TorchDataset

type Inputs = Url | Sequence[Url] | Iterable[Any] | TorchDataset[Any] | RayDataset
"""Paths, URLs or patterns; or an array, an xarray object, a dataset or an iterable of signals."""
type Model = Url | tnf_core.Tokenizer

_fit_requests = WeakKeyDictionary[Any, bytes]()
"""For each result of `fit`, the file that tells which input its `input.*` settings describe."""


def is_url(value: object) -> TypeIs[Url]:
    """Return whether `value` is a path or a URL."""
    return isinstance(value, str | os.PathLike)


def _list_urls(inputs: Inputs) -> list[str] | None:
    """Return the paths, URLs and patterns of `inputs`, or None if it is data in memory."""
    if is_url(inputs):
        return [os.fspath(inputs)]
    if isinstance(inputs, list | tuple) and inputs and all(map(is_url, inputs)):
        return [os.fspath(url) for url in inputs]
    return None


def _is_sample_path_list(inputs: Inputs, config: Config) -> bool:
    """Return whether `inputs` is a list of `Path`s of one signal each, as `Path.glob` finds."""
    # A field's file has many samples, and so may an `.npy` file.
    suffixes = {f".{extension}" for extension in config.signal.extensions} - {".npy"}
    return (
        config.signal.kind != "field"
        and isinstance(inputs, list | tuple)
        and all(isinstance(item, Path) and item.suffix.lower() in suffixes for item in inputs)
    )


def select_default_preset(inputs: Inputs) -> str:
    """Return the preset that applies to `inputs` if the user names none."""
    if _list_urls(inputs):
        return "image"
    from pipeline.inputs.memory.staging import select_preset

    return select_preset(inputs)


@contextmanager
def open_inputs(inputs: Inputs, config: Config, output: Storage) -> Iterator[list[str]]:
    """Yield the URLs of `inputs`. Data in memory is in temporary files next to `output`."""
    if (urls := _list_urls(inputs)) and not _is_sample_path_list(inputs, config):
        yield urls
        return
    from pipeline.inputs.memory.staging import stage_input

    with stage_input(inputs, config, output) as urls:
        yield urls


def load_fitted_model(directory: Storage, allow_kind: str) -> tnf_core.Tokenizer:
    """Return the tokenizer in `directory`. As a `model` argument, it equals that directory."""
    tokenizer = tnf_core.Tokenizer.load(directory.url, allow_kind=allow_kind)
    _fit_requests[tokenizer] = directory.read(FIT_REQUEST_FILE)
    return tokenizer


@contextmanager
def open_model(model: Model) -> Iterator[Storage]:
    """Yield the directory of `model`. A `Tokenizer` is saved with its current weights."""
    if is_url(model):
        yield DecoderMetadata.resolve_directory(os.fspath(model))
        return
    if not isinstance(model, tnf_core.Tokenizer):
        raise TnfError(f"the model has type {type(model).__name__}; expected a path or a Tokenizer")
    with tempfile.TemporaryDirectory(prefix="tokenizer-") as path:
        model.save(path)
        if fit_request := _fit_requests.get(model):
            Storage(path).write(FIT_REQUEST_FILE, fit_request)
        yield Storage(path)
