"""Loads pretrained vision networks with `transformers`, which is an optional dependency."""

from typing import Any

from tnf_core.errors import TnfError


def load_hub_object(class_name: str, name: str, **options: Any) -> Any:
    """Return `transformers.<class_name>.from_pretrained(name, **options)`.

    Raises:
        TnfError: If `transformers` is not installed, or `name` cannot be loaded.
    """
    try:
        import transformers
    except ImportError as error:
        raise TnfError(
            f"the network {name} requires transformers; run `pip install 'tnf[perceptual]'`"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, class_name).from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise TnfError(
            f"cannot load the network {name}: {error} (expected a Hugging Face Hub model ID, or a "
            "directory)"
        ) from error


def load_hub_network(name: str, model_types: tuple[str, ...]) -> Any:
    """Return the frozen backbone `name`. Raise `TnfError` unless it has one of `model_types`."""
    config = load_hub_object("AutoConfig", name, trust_remote_code=False)
    if config.model_type not in model_types:
        raise TnfError(
            f"the network {name} has the type {config.model_type}; expected "
            f"{' or '.join(model_types)}, as in microsoft/resnet-50"
        )
    network = load_hub_object("AutoModel", name, use_safetensors=True, trust_remote_code=False)
    return network.float().eval().requires_grad_(False)
