"""Converts and validates the arguments of the API's functions."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import tnf_core
from jobs.config_loader import ConfigSources, parse_overrides, resolve_run_settings
from jobs.options import RunOptions, list_options
from tnf_core.config import RunSettings
from tnf_core.errors import TnfError

type Url = str | os.PathLike[str]
"""A local path or an fsspec URL."""
type StoreArgument = Url | tnf_core.TokenStore
type Size = int | str | Sequence[int]
"""A side length, `"HEIGHTxWIDTH"`, or one length for each axis."""


def get_store_url(store: StoreArgument) -> str:
    """Return the URL of `store`, which may be open."""
    if isinstance(store, str | os.PathLike):
        return os.fspath(store)
    if not isinstance(store, tnf_core.TokenStore):
        raise TnfError(
            f"the store has type {type(store).__name__}; expected a path, or the TokenStore that "
            "`tokenize` or `run` returns"
        )
    return store.storage.url


def get_optional_url(url: Url | None) -> str | None:
    """Return `url` as a string, or None."""
    return None if url is None else os.fspath(url)


def make_config_sources(options: Mapping[str, Any]) -> ConfigSources:
    """Return the settings in `options`, whose keys are fields of `RunOptions`. None is skipped."""
    named_values = {
        option.path: value
        for name, option in list_options(RunOptions).items()
        if (value := options.get(name)) is not None
    }
    # As nested sections, `settings` have no dotted key whose position a named value would take.
    sections = parse_overrides([], options.get("settings") or {})
    overrides = parse_overrides([], sections | named_values)
    return ConfigSources(options.get("preset"), get_optional_url(options.get("config")), overrides)


def resolve_run_options(**options: Any) -> RunSettings:
    """Return the `run.*` settings of a function with no others. See `make_config_sources`."""
    return resolve_run_settings(make_config_sources(options))


def parse_size(size: Size | None) -> list[int] | None:
    """Return `size` as a list of positive lengths. Raises `TnfError` if it is not one."""
    if size is None:
        return None
    sides: Any = re.split("[xX×]", size) if isinstance(size, str) else size
    texts = [
        str(side).strip() for side in ([sides] if isinstance(sides, Integral | float) else sides)
    ]
    if not texts or not all(text.isdecimal() and int(text) for text in texts):
        raise TnfError(f"size cannot be {size!r}; expected a positive integer or HEIGHTxWIDTH")
    return list(map(int, texts))


def validate_integers(minimum: int, **values: int | None) -> None:
    """Raise `TnfError` unless each of `values` is None, or an integer of at least `minimum`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= minimum):
            raise TnfError(f"{name} cannot be {value!r}; expected an integer of at least {minimum}")
