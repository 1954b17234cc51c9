"""Ray, imported on first use: it reads environment variables at import, so they are set first."""

from importlib import import_module
from typing import Any


class _LazyRay:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("ray"), name)


ray = _LazyRay()
