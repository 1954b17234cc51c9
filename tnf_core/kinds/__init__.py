"""Signal types, which `signal.kind` selects. Importing this package does not import torch."""

import os
import pkgutil
import sys
from collections.abc import Collection

from tnf_core.kinds.base import Kind, Reading, UnloadedKind
from tnf_core.kinds.ct import CT
from tnf_core.kinds.field import Field
from tnf_core.kinds.image import Image
from tnf_core.kinds.scene import LightField, Radiance
from tnf_core.kinds.series import Series

__all__ = ["BUILT_IN_KINDS", "Kind", "Reading", "find_kind"]

BUILT_IN_KINDS: dict[str, type[Kind]] = {
    "image": Image,
    "series": Series,
    "ct": CT,
    "field": Field,
    "lightfield": LightField,
    "radiance": Radiance,
}


def find_kind(name: str, allowed_paths: Collection[str]) -> type[Kind]:
    """Return the class of the signal type `name`: a built-in name, or a `module.Class` path.

    Importing executes code, so a path that is not in `allowed_paths` gives `UnloadedKind`.

    Raises:
        ValueError: If `name` is unknown, cannot be imported, or is not a subclass of `Kind`.
    """
    if name in BUILT_IN_KINDS:
        return BUILT_IN_KINDS[name]
    if "." not in name:
        raise ValueError(
            f"unknown signal type {name!r}; expected {', '.join(BUILT_IN_KINDS)}, or the "
            "module.Class path of a custom type"
        )
    if name not in allowed_paths:
        return UnloadedKind
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        cls = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {name}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Kind)):
        raise ValueError(f"{name} is not a subclass of tnf_core.kinds.Kind")
    return cls
