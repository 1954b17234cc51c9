"""Decides which `input.*` settings a command takes from its model or from its existing output."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jobs.config_loader import SettingsDict
from pipeline.inputs.label_table import has_label_row
from pipeline.inputs.sampling import iter_sampled_sidecars
from pipeline.inputs.shard import Shard
from tnf_core.artifacts.filenames import FIT_REQUEST_FILE
from tnf_core.config import Config, InputSettings
from tnf_core.errors import TnfError
from tnf_core.io.hashing import compute_short_hash
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import MANIFEST_FILE, Manifest

# These name a table or columns of one dataset.
_DATASET_SETTINGS = ("label_table", "caption", "keep_columns")


def resolve_input_settings(
    config: Config,
    user_layers: Sequence[SettingsDict],
    shards: Sequence[Shard],
    model: Storage,
    output: Storage,
) -> Config:
    """Return `config` with the `input.*` settings that apply where `user_layers` set none.

    Those of an existing `output` apply. Otherwise those of `model` do, but its `_DATASET_SETTINGS`
    only if it was fitted on one of `shards`.

    Args:
        config: The model's settings without `input.limit`, overridden by `user_layers`.
        user_layers: The settings of this command.
        shards: The input.
        model: The model that the command tokenizes with, or continues to train.
        output: The store or the model that the command writes.

    Raises:
        TnfError: If the model's label table matches keys of an input that it was not fitted on.
    """
    user_names = {name for layer in user_layers for name in layer.get("input") or ()} | {"limit"}
    values = config.input.model_dump()
    if "label" in user_names and "label_table" not in user_names:
        values["label_table"] = None
    if (stored := _read_input_settings(output)) is not None:
        return _replace_input(
            config, values, stored, InputSettings.model_fields.keys() - user_names
        )
    if is_fitted_on(model, shards):
        return _replace_input(config, values, {}, set())
    table_url = None if "label_table" in user_names else values["label_table"]
    config = _replace_input(config, values, {}, set(_DATASET_SETTINGS) - user_names)
    if table_url and (key := _find_labeled_key(table_url, shards, config)):
        raise TnfError(
            f"the model was fitted on another input with the label table {table_url}, which has a "
            f"row for {key!r} of this input; pass --set input.label_table={table_url} if that is "
            "its label, or else --set input.label_table=null"
        )
    return config


def is_fitted_on(model: Storage, shards: Sequence[Shard]) -> bool:
    """Return whether any of `shards` has the URL of one that `model` was fitted on."""
    fitted_hashes = set(_read_fit_request(model).get("shards", ()))
    return any(compute_short_hash(shard.url) in fitted_hashes for shard in shards)


def _replace_input(
    config: Config, values: dict[str, Any], updates: dict[str, Any], names: set[str]
) -> Config:
    """Return `config` with the input `values`, but with `names` from `updates` or at defaults."""
    updates = InputSettings().model_dump() | updates
    settings = InputSettings(**values | {name: updates[name] for name in names})
    return config.model_copy(update={"input": settings})


def _read_fit_request(model: Storage) -> dict[str, Any]:
    return json.loads(model.read_if_present(FIT_REQUEST_FILE) or "{}")


def _read_input_settings(output: Storage) -> dict[str, Any] | None:
    """Return the `input` section of the store or the model `output`, or None if it is new."""
    output.validate_directory()
    if MANIFEST_FILE in output.list_names():
        return Manifest.read(output).config.input.model_dump()
    return _read_fit_request(output).get("settings", {}).get("input")


def _find_labeled_key(table_url: str, shards: Sequence[Shard], config: Config) -> str | None:
    """Return a key of `shards` that has a row in the table at `table_url`, if that is readable."""
    with suppress(TnfError):
        has_label_row(table_url, "")
        keys = (sample.ref.key for sample in iter_sampled_sidecars(shards, config))
        return next((key for key in keys if has_label_row(table_url, key)), None)
    return None
