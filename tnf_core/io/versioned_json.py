"""Parsing and comparison of the versioned JSON metadata of stores and models."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from tnf_core.errors import ConflictError, CorruptError, TnfError

# These only determine which samples fail, and never change a stored value.
_UNCOMPARED_SETTINGS = {"signal.crop"}


def parse_versioned_json[ModelT: BaseModel](
    cls: type[ModelT], content: bytes, url: str, parent_key: str | None = None
) -> ModelT:
    """Parse JSON `content` as an instance of `cls`.

    Args:
        cls: A model whose `format` and `format_version` defaults are the expected format and the
            latest supported version.
        content: The JSON text.
        url: The source of `content`, for error messages.
        parent_key: Key of the nested object to parse, instead of the top-level object.

    Raises:
        TnfError: If `content` has another format, or a newer version than `cls` supports.
        CorruptError: If `content` is not valid JSON, or does not match the schema of `cls`.
    """
    expected_format = cls.model_fields["format"].default
    max_version = cls.model_fields["format_version"].default
    try:
        fields = json.loads(content)
        fields = fields.get(parent_key, {}) if parent_key else fields
        if (actual_format := fields.get("format")) != expected_format:
            raise TnfError(
                f"{url} is not a {expected_format}: its format is {actual_format!r}; check the path"
            )
        if fields["format_version"] > max_version:
            raise TnfError(
                f"{url} has {expected_format} format version {fields['format_version']}, but this "
                f"tnf supports up to version {max_version}; upgrade tnf"
            )
        return cls.model_validate(fields)
    except ValidationError as error:
        raise CorruptError(
            f"{url} is corrupt: field {error.errors()[0]['loc']} is missing or invalid; "
            "restore the file from a copy"
        ) from error
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise CorruptError(f"{url} is corrupt: {error}; restore the file from a copy") from error


def validate_same_settings(
    url: str,
    stored: dict[str, Any],
    requested: dict[str, Any],
    advice: str | None = None,
) -> None:
    """Raise `ConflictError`, with `url`, each difference and `advice`, if the settings differ."""
    if differences := list(_describe_differences(stored, requested)):
        raise ConflictError(
            f"{url} was created with other settings: {'; '.join(differences)}. "
            f"Nothing was changed; {advice or 'choose another output directory'}"
        )


def _describe_differences(
    stored: dict[str, Any], requested: dict[str, Any], prefix: str = ""
) -> Iterator[str]:
    """Yield one message per differing setting, or per section if its `kind` differs."""
    for name in dict.fromkeys([*stored, *requested]):
        old, new = stored.get(name), requested.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and old.get("kind") != new.get("kind"):
            yield f"{prefix}{name} is {old.get('kind')} (requested: {new.get('kind')})"
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from _describe_differences(old, new, f"{prefix}{name}.")
        elif old != new and f"{prefix}{name}" not in _UNCOMPARED_SETTINGS:
            yield f"{prefix}{name} is {old} (requested: {new})"
