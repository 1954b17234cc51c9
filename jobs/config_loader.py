"""Merges presets, config files and command-line overrides into validated settings."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from importlib.resources import files
from types import MappingProxyType
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from tnf_core import config
from tnf_core.config import Config, RunSettings
from tnf_core.errors import TnfError
from tnf_core.io.reads import read_object
from tnf_core.io.urls import resolve_url
from tnf_core.kinds import BUILT_IN_KINDS, CT
from tnf_core.learn_config import EncoderSettings, LearnConfig, PriorSettings
from tnf_core.perceptual_config import PerceptualSettings
from tnf_core.settings import Settings

type SettingsDict = dict[str, Any]
"""Unvalidated settings, nested by section, as in `{"train": {"steps": 100}}`."""

_MAX_YAML_DEPTH = 16
_MAX_YAML_VALUE_COUNT = 100_000
_SCIENTIFIC_NOTATION = re.compile(r"\d{1,18}(\.\d*)?[eE]\+?\d{1,2}")

# Where a section has several classes, its `kind` setting selects one.
_SECTION_CLASSES: dict[str, Sequence[type[Settings]]] = {
    "signal": list(BUILT_IN_KINDS.values()),
    "decoder": [config.LocalSettings, config.AttentionSettings],
    "train": [config.TrainSettings],
    "input": [config.InputSettings],
    "store": [config.StoreSettings],
    "prior": [PriorSettings],
    "encoder": [EncoderSettings],
    "perceptual": [PerceptualSettings],
    "run": [RunSettings],
}


class _YamlLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and leaves numbers as strings for pydantic to parse.

    YAML would parse `0x32` as 50 and `010` as 8.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key_node.value for key_node, _ in node.value]
        if duplicate_keys := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"duplicate key {duplicate_keys[0]}")
        return super().construct_mapping(node, deep)


for _tag in ("int", "float"):
    _YamlLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


class ConfigSources(NamedTuple):
    """The user's sources of settings, in increasing order of precedence."""

    preset: str | None = None
    config_url: str | None = None
    """A YAML file."""
    overrides: Mapping[str, Any] = MappingProxyType({})
    """Nested by section, as in `{"train": {"steps": 100}}`."""

    def load_layers(
        self, default_preset: str | None = None, preset_directory: str = ""
    ) -> list[SettingsDict]:
        """Return one layer of settings for each source. Raises `TnfError` if one is unreadable.

        `default_preset` applies if `preset` is None. `preset_directory` is as in `read_preset`.
        """
        preset = self.preset or default_preset
        return [
            read_preset(preset, preset_directory) if preset else {},
            read_config_file(self.config_url) if self.config_url else {},
            dict(self.overrides),
        ]


def list_presets(preset_directory: str = "") -> list[str]:
    """Return the sorted names of the presets in `jobs/presets/PRESET_DIRECTORY`."""
    filenames = (file.name for file in (files("jobs") / "presets" / preset_directory).iterdir())
    return sorted(name.removesuffix(".yaml") for name in filenames if name.endswith(".yaml"))


def read_preset(name: str, preset_directory: str = "") -> SettingsDict:
    """Read `jobs/presets/PRESET_DIRECTORY/NAME.yaml`. Raises `TnfError` if it does not exist."""
    if name not in (preset_names := list_presets(preset_directory)):
        raise TnfError(
            f"unknown preset {name!r}{_format_suggestion(name, preset_names)}; "
            f"expected one of {', '.join(preset_names)}"
        )
    preset_file = files("jobs") / "presets" / preset_directory / f"{name}.yaml"
    return parse_config_text(preset_file.read_bytes(), name)


def read_config_file(url: str) -> SettingsDict:
    """Read the YAML file at `url`. Raises `TnfError` if it is unreadable or not a YAML mapping."""
    fs, path = resolve_url(url)
    try:
        return parse_config_text(read_object(fs, path), url)
    except OSError as error:
        raise TnfError(f"cannot read the config file {url}: {error}") from error


def parse_overrides(assignments: Sequence[str], values: Mapping[str, Any]) -> SettingsDict:
    """Return the settings given on the command line or as arguments as one layer.

    Args:
        assignments: The arguments of `--set`, each `section.name=value` with a YAML value.
        values: Settings or sections, keyed by dotted name. They take precedence over
            `assignments`, and later ones over earlier ones.

    Raises:
        TnfError: If an assignment has no `=`, or its value is not valid YAML.
    """
    overrides = []
    for assignment in assignments:
        path, separator, text = assignment.partition("=")
        if not separator:
            raise TnfError(f"--set expects name=value, as in train.rate=1e-3, not {assignment!r}")
        overrides.append((path.strip(), _parse_yaml(text, f"--set {path}")))
    overrides += values.items()
    return reduce(_merge_dicts, (_build_nested_dict(path, value) for path, value in overrides), {})


def _build_nested_dict(path: str, value: Any) -> SettingsDict:
    """Return `{"a": {"b": value}}` for the dotted `path` "a.b"."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def resolve_config(
    layers: Sequence[SettingsDict], model_settings: SettingsDict | None = None
) -> tuple[Config, RunSettings]:
    """Return the settings for fitting and tokenizing, and the `run` section.

    Args:
        layers: The user's settings, in increasing order of precedence.
        model_settings: The settings inherited from a fitted model, which `layers` override.

    Raises:
        TnfError: If a setting is unknown or invalid.
    """
    if any({"tokens", "ratio"} <= layer.keys() for layer in layers):
        raise TnfError("tokens and ratio both set the token budget; pass only one of them")
    _reject_removed_settings(layers)
    defaults = {"signal": {"kind": "image"}, "decoder": {"kind": "local"}}
    values = _merge_layers([defaults, model_settings or {}, *layers])
    run_values = values.pop("run", {})
    # A custom `signal.kind` imports code, so only `layers` may allow one, never `model_settings`.
    signal_sections = [layer["signal"] for layer in layers if isinstance(layer.get("signal"), dict)]
    context = {"allowed_kinds": [section.get("kind") for section in signal_sections]}
    resolved_config = _validate_settings(Config, values, context=context)
    # Only here can an explicit `--size 256` be distinguished from the default.
    has_explicit_size = any("size" in section for section in signal_sections)
    if isinstance(signal := resolved_config.signal, CT) and has_explicit_size:
        resolved_config = resolved_config.with_signal(signal.with_explicit_size())
    return resolved_config, _validate_settings(RunSettings, run_values, "run")


def _reject_removed_settings(layers: Sequence[SettingsDict]) -> None:
    """Raise `TnfError` for a setting that `Config` ignores, so that it can read stored settings."""
    for section in (layer["train"] for layer in layers if isinstance(layer.get("train"), dict)):
        if names := section.keys() & config.REMOVED_TRAIN_SETTINGS:
            raise TnfError(
                f"the setting train.{min(names)} no longer exists; remove it, run `tnf "
                "fit-perceptual INPUT MODEL` after fitting, and decode with --perceptual"
            )


def resolve_learn_config(layers: Sequence[SettingsDict]) -> tuple[LearnConfig, RunSettings]:
    """Return the settings of `tnf learn` and the `run` section. Later `layers` take precedence.

    Raises `TnfError` if a setting is unknown or invalid.
    """
    values = _merge_layers(layers)
    run_values = values.pop("run", {})
    learn_config = _validate_settings(LearnConfig, values)
    return learn_config, _validate_settings(RunSettings, run_values, "run")


def resolve_perceptual_settings(sources: ConfigSources) -> tuple[PerceptualSettings, SettingsDict]:
    """Return the `perceptual` section of `tnf fit-perceptual`, and its other settings as a layer.

    Raises `TnfError` if a setting is invalid, or is one of those that train the decoder.
    """
    values = _merge_layers(sources.load_layers())
    if other_sections := values.keys() - {"perceptual", "signal", "train", "input", "run"}:
        raise TnfError(
            "this command takes perceptual.*, signal.*, train.*, input.* and run.* settings, not "
            f"{min(map(str, other_sections))}"
        )
    _validate_settings(config.BudgetSettings, values.get("train", {}), "train")
    return _validate_settings(
        PerceptualSettings, values.pop("perceptual", {}), "perceptual"
    ), values


def resolve_run_settings(sources: ConfigSources) -> RunSettings:
    """Return the settings of a command that takes only `run.*`. Raises `TnfError` for others."""
    values = _merge_layers(sources.load_layers())
    if other_sections := values.keys() - {"run"}:
        raise TnfError(f"this command takes only run.* settings, not {min(other_sections)}")
    return _validate_settings(RunSettings, values.get("run", {}), "run")


def reject_unused_settings(
    resolved_config: Config | LearnConfig, user_layers: Sequence[SettingsDict]
) -> None:
    """Raise `TnfError` if `user_layers` set a setting that has no effect in `resolved_config`."""
    for path, reason in resolved_config.find_unused_settings().items():
        section, name = path.split(".")
        # A layer that changes a section's `kind` discards the section of the layers before it.
        is_retained = name in getattr(resolved_config, section).model_fields_set
        sections = (layer.get(section) for layer in user_layers)
        if is_retained and any(isinstance(values, dict) and name in values for values in sections):
            raise TnfError(f"the setting {path} has no effect, since {reason}; remove it")


def _merge_layers(layers: Iterable[SettingsDict]) -> SettingsDict:
    merged: SettingsDict = {}
    for layer in layers:
        train_section = layer.get("train")
        if isinstance(train_section, dict) and train_section.keys() & {"minutes", "steps"}:
            # Setting either limit resets both, so a preset's `minutes` cannot end a run with
            # `--steps` early.
            layer = {**layer, "train": {"minutes": None, "steps": None, **train_section}}
        if layer.keys() & {"tokens", "ratio"}:
            merged = {name: merged[name] for name in merged.keys() - {"tokens", "ratio"}}
        merged = _merge_dicts(merged, layer)
    return merged


def _merge_dicts(base: SettingsDict, overrides: SettingsDict) -> SettingsDict:
    """Return a copy of `base` that is recursively updated with `overrides`."""
    merged = dict(base)
    for key, value in overrides.items():
        base_value = base.get(key)
        if isinstance(base_value, dict) and isinstance(value, dict):
            # If `kind` selects a class with different fields, changing it replaces the section.
            changes_kind = value.get("kind", base_value.get("kind")) != base_value.get("kind")
            replaces_section = changes_kind and len(_SECTION_CLASSES.get(key, ())) > 1
            if not replaces_section:
                value = _merge_dicts(base_value, value)
        merged[key] = value
    return merged


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        document = yaml.load(text, _YamlLoader)
    except RecursionError as error:
        raise _make_nesting_error(source) from error
    except (yaml.YAMLError, ValueError) as error:
        raise TnfError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
    # Aliases can form a cycle, or expand exponentially, without recursion in the parser.
    values, value_count = [document], 0
    for _ in range(_MAX_YAML_DEPTH):
        collections = [value for value in values if isinstance(value, dict | list | tuple)]
        value_count += sum(map(len, collections))
        if not collections:
            return document
        if value_count > _MAX_YAML_VALUE_COUNT:
            break
        values = [
            value
            for collection in collections
            for value in (collection.values() if isinstance(collection, dict) else collection)
        ]
    raise _make_nesting_error(source)


def _make_nesting_error(source: str) -> TnfError:
    return TnfError(
        f"{source} exceeds {_MAX_YAML_DEPTH} levels of nesting or {_MAX_YAML_VALUE_COUNT} values; "
        "expected sections of settings, as in `train: {steps: 100}`"
    )


def parse_config_text(text: bytes, source: str) -> SettingsDict:
    """Parse `text` as a YAML mapping, whose keys may be dotted and whose sections may be empty.

    Raises `TnfError`, naming `source`, if it is not a mapping or has a setting twice.
    """
    values = _parse_yaml(text, source)
    if not isinstance(values, dict):
        raise TnfError(f"{source} must contain a YAML mapping of settings, as in `tokens: 512x32`")
    layer: SettingsDict = {
        key: {} if value is None and key in _SECTION_CLASSES else value
        for key, value in values.items()
        if "." not in str(key)
    }
    for key in (key for key in values if key not in layer):
        section, _, name = str(key).partition(".")
        section_values = layer.get(section, {})
        if not isinstance(section_values, dict) or name in section_values:
            raise TnfError(f"{source} sets {key} both as a dotted key and in {section}; remove one")
        layer[section] = section_values | {name: values[key]}
    return layer


def _replace_with_integer(values: Any, text: str) -> Any:
    """Return `values` with each `text` replaced, if `text` is an integer in scientific notation."""
    if isinstance(values, dict):
        return {key: _replace_with_integer(value, text) for key, value in values.items()}
    if isinstance(values, list):
        return [_replace_with_integer(value, text) for value in values]
    if values == text and _SCIENTIFIC_NOTATION.fullmatch(text):
        numerator, denominator = Decimal(text).as_integer_ratio()
        return numerator if denominator == 1 else values
    return values


def _validate_settings[SettingsT: Settings](
    cls: type[SettingsT], values: Any, *path_prefix: str, context: dict[str, Any] | None = None
) -> SettingsT:
    """Build `cls` from `values`, converting pydantic's first error into a one-line `TnfError`.

    `path_prefix` is the section of `values`, for the setting's name in that error.
    """
    try:
        return cls.model_validate(values, context=context)
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"] == "int_parsing":
            # pydantic does not parse `1e4` as an integer. A text setting must keep such a value.
            converted_values = _replace_with_integer(values, first_error["input"])
            if converted_values != values:
                return _validate_settings(cls, converted_values, *path_prefix, context=context)
        path = [*path_prefix, *(part for part in first_error["loc"] if isinstance(part, str))]
        if path[:1] == ["decoder"]:
            del path[1:2]  # pydantic inserts the union's tag, which is `decoder.kind`.
        name = ".".join(path[:2]) or "the settings"
        if first_error["type"] == "extra_forbidden":
            if name in (setting_names := list_setting_names()):
                raise TnfError(
                    f"the setting {name} does not apply to this command, signal type or decoder; "
                    "remove it"
                ) from error
            suggestion = _format_suggestion(name, setting_names)
            raise TnfError(f"unknown setting {name}{suggestion}") from error
        reason, value = first_error["msg"].removeprefix("Value error, "), first_error["input"]
        subject = name if isinstance(value, dict) else f"{name} cannot be {value!r}"
        raise TnfError(f"{subject}: {reason}") from error


def list_setting_names() -> list[str]:
    """Return `tokens`, `ratio`, the section names, and each built-in setting's dotted name."""
    dotted_names = (
        f"{section}.{field}"
        for section, classes in _SECTION_CLASSES.items()
        for cls in classes
        for field in cls.model_fields
    )
    return ["tokens", "ratio", *_SECTION_CLASSES, *dict.fromkeys(dotted_names)]


def _format_suggestion(name: str, valid_names: Sequence[str]) -> str:
    """Return " (did you mean X?)" for the best match of `name` in `valid_names`, or ""."""
    field = name.rpartition(".")[2]
    same_field_names = [valid for valid in valid_names if valid.rpartition(".")[2] == field]
    matches = same_field_names or difflib.get_close_matches(name, valid_names, 1)
    return f" (did you mean {matches[0]}?)" if matches else ""
