"""Writes docs/api.md from the signatures and docstrings of the names that `tnf` exports."""

import inspect
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path
from typing import Any

import tnf
from jobs.options import RunOptions, list_options

PAGE = Path(__file__).with_name("api.md")
_INTRODUCTION = """\
# API reference

<!-- `make docs` writes this page from the docstrings. -->

[Python API](python.md) explains inputs, settings and progress. `Url` and `Location` are paths or
fsspec URLs. A `StoreArgument` may also be a `TokenStore`, and a `Model` a `Tokenizer`.
"""
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?)+)", re.M)
_SOURCE_OPTIONS = {
    "preset": "the name of a [preset](configuration.md)",
    "config": "a YAML file of settings",
    "settings": 'any settings, as in `{"train.rate": 1e-3}`',
}


def render_page() -> str:
    """Return the Markdown of the reference."""
    exports = {name: getattr(tnf, name) for name in tnf.__all__}
    classes = {name: value for name, value in exports.items() if inspect.isclass(value)}
    errors = {name: cls for name, cls in classes.items() if issubclass(cls, Exception)}
    parts = [_INTRODUCTION, "## Functions"]
    parts += (
        _render_function(f"### tnf.{name}", name, exports[name])
        for name in sorted(exports.keys() - classes.keys())
    )
    parts += [
        "## Options",
        "Functions with `**options` take these, as their commands do.",
        _render_options(exports),
    ]
    for name in sorted(classes.keys() - errors.keys()):
        parts += _render_class(name, classes[name])
    parts += [
        "## Exceptions",
        "\n".join(f"- `{name}`: {cls.__doc__}" for name, cls in errors.items()),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _render_options(exports: dict[str, Any]) -> str:
    functions = {
        name: inspect.signature(value).parameters
        for name, value in sorted(exports.items())
        if inspect.isfunction(value) and "**options" in _format_signature(name, value)
    }
    descriptions = _SOURCE_OPTIONS | {
        name: f"{option.help} (`{option.path}`)"
        for name, option in list_options(RunOptions).items()
    }
    rows = (
        f"| `{option}` | {description} | "
        f"{', '.join(name for name, parameters in functions.items() if option in parameters)} |"
        for option, description in descriptions.items()
    )
    return "\n".join(["| Option | Meaning | Functions |", "|---|---|---|", *rows])


def _render_class(name: str, cls: type) -> list[str]:
    parts, properties = [f"## {name}", _render_docstring(cls)], []
    if "Args:" in (cls.__doc__ or "") and not {"load", "open"} & vars(cls).keys():
        parts.insert(1, _format_signature(name, cls.__init__))
    elif "Args:" in (inspect.getdoc(cls.__init__) or ""):
        parts.append(_render_function("", name, cls.__init__))
    for member_name, member in vars(cls).items():
        if member_name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            properties.append(f"- `{member_name}`: {' '.join(member.__doc__.split())}")
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            function = getattr(member, "__func__", member)
            parts.append(_render_function(f"### {name}.{member_name}", member_name, function))
    return parts + ([f"### {name} properties", "\n".join(properties)] if properties else [])


def _render_function(heading: str, name: str, function: Any) -> str:
    return f"{heading}\n\n{_format_signature(name, function)}\n\n{_render_docstring(function)}"


def _format_signature(name: str, function: Any) -> str:
    signature = inspect.signature(inspect.unwrap(function), annotation_format=Format.STRING)
    parameters = [
        value for key, value in signature.parameters.items() if key not in ("self", "cls")
    ]
    text = signature.replace(parameters=parameters).format(
        max_width=90, quote_annotation_strings=False
    )
    return f"```text\n{name}{text.replace('tnf_core.', '')}\n```"


def _render_docstring(value: Any) -> str:
    """Return a Google-style docstring as Markdown, with a list for each section of named items."""

    def render_section(match: re.Match[str]) -> str:
        title, body = match.groups()
        items = [" ".join(item.split()) for item in re.split(r"\n    (?=\S)", body)]
        if title in ("Returns", "Yields"):
            return f"**{title}:** {' '.join(items)}\n"
        lines = (re.sub(r"^([^:]+):", r"- `\1`:", item) for item in items)
        return ("" if title == "Args" else f"**{title}:**\n\n") + "\n".join(lines) + "\n"

    return _SECTION_PATTERN.sub(render_section, inspect.getdoc(value) or "")


if __name__ == "__main__":
    PAGE.write_text(render_page())
