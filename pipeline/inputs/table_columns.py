"""Selects the caption and label columns of a Parquet file or a metadata file."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tnf_core.config import InputSettings
from tnf_core.errors import TnfError

CAPTION_COLUMN_PATTERN = re.compile(
    r"(caption|text|txt|prompt|sentence|description|transcript|transcription)s?", re.IGNORECASE
)
_QUALIFIED_CAPTION_PATTERN = re.compile(
    r"(?!negative_|label_)\w+_(caption|text|prompt)s?|caption_(?!id$)\w+", re.IGNORECASE
)
SPLIT_COLUMNS = ("split", "Split", "SPLIT")
LABEL_COLUMN_PATTERN = re.compile(r"labels?|cls|class(_?(name|label|id))?|category", re.IGNORECASE)


def select_caption_column(
    text_columns: Collection[str], settings: InputSettings, url: str
) -> str | None:
    """Return the column that `settings.caption` selects among `text_columns` of the table `url`.

    Raises `TnfError` if it is `auto`, and there are several equally likely columns.
    """
    if settings.caption != "auto":
        return None if settings.caption == "none" else settings.caption
    candidates = (
        [name for name in text_columns if name.lower() == "caption"]
        or list(filter(CAPTION_COLUMN_PATTERN.fullmatch, text_columns))
        or list(filter(_QUALIFIED_CAPTION_PATTERN.fullmatch, text_columns))
    )
    return select_single_column(candidates, url, "caption", "input.caption=")


def select_label_column(candidates: Sequence[str], settings: InputSettings, url: str) -> str | None:
    """Return the column of the table `url` that `settings` take labels from, if any.

    Raises `TnfError` if `settings.label` is `auto`, and none of several `candidates` is `label`.
    """
    if settings.label_table or settings.label in ("none", "folder"):
        return None
    if settings.label != "auto":
        return settings.label.split(".", 1)[-1]
    preferred = [name for name in candidates if name.lower() == "label"]
    return select_single_column(preferred or candidates, url, "label", "input.label=column.")


def select_single_column(
    candidates: Sequence[str], url: str, role: str, assignment_prefix: str
) -> str | None:
    """Return the only one of `candidates`, or None. Raises `TnfError` if there are several."""
    if len(candidates) > 1:
        # `tnf pack` takes no settings.
        alternative = "" if role == "signal" else f", or rename it to {role}"
        raise TnfError(
            f"{url} has several {role} columns ({', '.join(candidates)}); select one, for example "
            f"with --set {assignment_prefix}{candidates[0]}{alternative}"
        )
    return candidates[0] if candidates else None


def get_split_value(values: dict[str, Any]) -> Any:
    """Return the value of the first of `SPLIT_COLUMNS` that a table row has, or None."""
    return next((values[name] for name in SPLIT_COLUMNS if name in values), None)


def get_nested_value(values: Any, path: str) -> Any:
    """Return `values[path]`, or else `values["a"]["b"]` for the `path` "a.b", or else None."""
    if isinstance(values, dict) and path in values:
        return values[path]
    for name in path.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values
