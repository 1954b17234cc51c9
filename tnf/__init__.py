"""Neural-field tokens: one function for each command, and the classes that they return.

    tokenizer = tnf.fit("photos/", "out/model", tokens="f8c16", minutes=5)
    store = tnf.tokenize("photos/", "out/tokens.zarr", model=tokenizer)

Names are imported on first use, so importing this package loads neither torch nor Ray.
"""

import sys
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING

import tnf_core
from tnf_core.errors import (
    ConflictError,
    CorruptError,
    SampleError,
    ShardError,
    StorageError,
    TnfError,
)

if TYPE_CHECKING:
    from jobs.api import (
        LearnedModels,
        decode,
        evaluate,
        explain,
        fit,
        fit_perceptual,
        infer,
        inspect,
        learn,
        pack,
        report,
        run,
        sample,
        tokenize,
        verify,
    )
    from tnf_core import Encoder, Prior, TokenBatchSampler, Tokenizer, TokenStore, TokenStream

__all__ = [
    "ConflictError",
    "CorruptError",
    "Encoder",
    "LearnedModels",
    "Prior",
    "SampleError",
    "ShardError",
    "StorageError",
    "TnfError",
    "TokenBatchSampler",
    "TokenStore",
    "TokenStream",
    "Tokenizer",
    "decode",
    "evaluate",
    "explain",
    "fit",
    "fit_perceptual",
    "infer",
    "inspect",
    "learn",
    "pack",
    "report",
    "run",
    "sample",
    "tokenize",
    "verify",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in tnf_core.__all__:
        return getattr(tnf_core, name)
    for package_name in ("pipeline", "jobs"):
        _import_sibling_package(package_name)
    return getattr(import_module("jobs.api"), name)


def _import_sibling_package(name: str) -> None:
    """Import the package `name` from beside this one, even if the script is called `NAME.py`."""
    spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
    if not (spec and spec.loader):
        return
    if name not in sys.modules:
        _warn_if_hidden(PathFinder.find_spec(name), spec)
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    if not _is_same_file(getattr(sys.modules[name], "__file__", None), spec.origin):
        raise ImportError(
            f"tnf needs its own top-level package {name!r}, but {sys.modules[name]} is imported "
            "under that name; rename your module, or run the `tnf` command in a subprocess"
        )


def _warn_if_hidden(user_spec: ModuleSpec | None, own_spec: ModuleSpec) -> None:
    """Warn if `user_spec` is a module of the user, other than the script, that `own_spec` hides."""
    script_path = getattr(sys.modules.get("__main__"), "__file__", None)
    if not (user_spec and user_spec.origin):
        return
    if not any(_is_same_file(user_spec.origin, path) for path in (own_spec.origin, script_path)):
        warnings.warn(
            f"`import {own_spec.name}` now gives tnf's package of that name, not "
            f"{user_spec.origin}; rename your module if this program imports it",
            skip_file_prefixes=(str(Path(__file__)).removesuffix("__init__.py"),),
        )


def _is_same_file(first: str | None, second: str | None) -> bool:
    return bool(first and second and Path(first).resolve() == Path(second).resolve())


def __dir__() -> list[str]:
    return __all__
