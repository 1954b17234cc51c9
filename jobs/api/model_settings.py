"""Resolves the settings and the shards of a command that fits or uses a model."""

from collections.abc import Sequence

from jobs.config_loader import ConfigSources, reject_unused_settings, resolve_config
from jobs.input_inheritance import resolve_input_settings
from pipeline.inputs.discovery import Shard, find_input_shards
from pipeline.inputs.sample_index import apply_limit
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import Config, RunSettings
from tnf_core.io.storage import Storage
from tnf_core.io.versioned_json import validate_same_settings

_SIZE_SETTINGS = {"width", "blocks"}


def resolve_fit_settings(
    settings: ConfigSources, model: Storage, parent: Storage | None, default_preset: str
) -> tuple[Config, RunSettings]:
    """Return the settings for fitting `model`: `settings` on top of `parent` or of a preset."""
    if parent:
        return resolve_model_settings(settings, parent, is_fine_tuning=True)
    model.validate_directory()
    preset_layer, *user_layers = settings.load_layers(default_preset)
    config, run_settings = resolve_config([preset_layer, *user_layers])
    # A rerun must repeat the stored settings, even those without effect.
    if not model.list_names():
        reject_unused_settings(config, user_layers)
    if any(_SIZE_SETTINGS & {*(layer.get("decoder") or ())} for layer in user_layers):
        run_settings = run_settings.model_copy(update={"enlarge_on_gpu": False})
    return config, run_settings


def resolve_model_settings(
    settings: ConfigSources,
    model: Storage,
    fitted: Config | None = None,
    is_fine_tuning: bool = False,
) -> tuple[Config, RunSettings]:
    """Apply `settings` on top of `fitted`, which defaults to the settings of `model`.

    If `is_fine_tuning`, `decoder.exact_steps` may differ.
    """
    fitted = fitted or DecoderMetadata.read(model).config
    # These describe one run's input, and are not inherited.
    excluded = {"input": {"limit"}, "store": {"flips"}}
    inherited = fitted.model_dump(mode="json", exclude=excluded)
    preset_layer, *user_layers = settings.load_layers()
    if preset_layer.get("run", {}).get("enlarge_on_gpu"):
        # The preset leaves the size to the hardware that fitted `model`.
        for name in _SIZE_SETTINGS:
            del preset_layer["decoder"][name]
    config, run_settings = resolve_config([preset_layer, *user_layers], inherited)
    advice = "omit those settings to use the model's, or fit a new model with them"
    is_resized = config.signal.size != fitted.signal.size
    if is_resized and fitted.signal.has_dense_samples and not fitted.cell_size:
        advice += ". A model fitted with fNcM tokens, as in --tokens f8c16, accepts any --size"
    stored, requested = fitted.get_architecture(), config.get_architecture()
    if is_fine_tuning and "exact_steps" in stored["decoder"]:
        stored["decoder"]["exact_steps"] = requested["decoder"].get("exact_steps")
    validate_same_settings(f"the model {model.url}", stored, requested, advice)
    return config, run_settings


def resolve_input(
    inputs: Sequence[str],
    config: Config,
    settings: ConfigSources,
    model: Storage | None,
    output: Storage,
) -> tuple[Config, list[Shard]]:
    """Return `config` with the `input.*` settings that apply to `inputs`, and their shards."""
    shards = find_input_shards(inputs, config.signal)
    if model:
        config = resolve_input_settings(config, settings.load_layers(), shards, model, output)
    return config, apply_limit(shards, config)
