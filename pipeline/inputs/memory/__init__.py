"""Input that is a Python object. It is written as files, which any worker can read."""

import sys


def is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is of one of a module's classes, without importing the module."""
    module = sys.modules.get(module_name)
    return bool(module) and isinstance(value, tuple(getattr(module, name) for name in class_names))
