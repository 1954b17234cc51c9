"""Creates a store, or validates that an existing one has the requested settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from tnf_core.artifacts.filenames import METADATA_FILE, PERCEPTUAL_DIRECTORY, WEIGHTS_FILE
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.artifacts.perceptual import copy_perceptual_decoder
from tnf_core.config import Config
from tnf_core.io.storage import Storage
from tnf_core.io.versioned_json import validate_same_settings
from tnf_core.store.layout import compute_chunks_per_object, compute_tokens_per_chunk
from tnf_core.store.manifest import MANIFEST_FILE, MODEL_DIRECTORY, Manifest
from tnf_core.store.schema import list_builtin_columns, serialize_schema
from tnf_core.token_codec import TokenCodec


def build_manifest(
    config: Config, metadata: DecoderMetadata, input_bytes: int = 1 << 40
) -> Manifest:
    """Return the manifest of an empty store, without kept columns, for the decoder `metadata`."""
    (token_count, channel_count), dtype = config.tokens, config.store.dtype
    is_variable_length = config.has_variable_shape
    if is_variable_length:
        token_count = compute_tokens_per_chunk(channel_count, dtype)
    return Manifest(
        config=config,
        preprocessing=config.signal.describe_preprocessing(),
        fingerprint=metadata.fingerprint,
        rows_per_object=compute_chunks_per_object((token_count, channel_count), dtype, input_bytes),
        tokens_per_chunk=token_count if is_variable_length else None,
        builtin_columns=list_builtin_columns(is_variable_length, TokenCodec(dtype).has_scales),
        classes=metadata.classes,
    )


@contextmanager
def initialize_store(
    store: Storage,
    model_directory: Storage,
    config: Config,
    input_bytes: int,
    infer_kept_schema: Callable[[], pa.Schema],
    extend_classes: Callable[[list[str]], list[str]] = list,
    append: bool = False,
) -> Iterator[Config]:
    """Create an empty store, or validate the settings of the existing one.

    Args:
        store: The store's directory.
        model_directory: The decoder's directory, whose metadata and weights the store copies.
        config: The settings for tokenization.
        input_bytes: The size of the input, from which a new store's object size is chosen.
        infer_kept_schema: Returns the additional index columns of a new store.
        extend_classes: Takes the decoder's class names, and returns those of a new store.
        append: Allow another URL in `input.label_table`, which may have moved with the input.

    Yields:
        `config` with the store's `signal.preprocessing_version`.

    Raises:
        ConflictError: `store` holds unrelated files, or a store with another decoder or settings.
    """
    metadata = DecoderMetadata.read(model_directory)
    weights = metadata.read_weights(model_directory)
    requested = build_manifest(config, metadata, input_bytes)
    if not store.list_names():
        requested.kept_schema = serialize_schema(infer_kept_schema())
        requested.classes = extend_classes(requested.classes)
    model_files = [
        f"{directory}/{filename}"
        for directory in (MODEL_DIRECTORY, f"{MODEL_DIRECTORY}/{PERCEPTUAL_DIRECTORY}")
        for filename in (METADATA_FILE, WEIGHTS_FILE)
    ]
    with store.reserve_directory(
        MANIFEST_FILE,
        requested.to_zarr_group(),
        model_files,
        progress_files=["commits/*", "parts/*"],
    ):
        manifest = Manifest.read(store)
        config = config.with_preprocessing_version(manifest.config.signal.preprocessing_version)
        requested.config = config
        settings = manifest.get_content_settings()
        if append and config.input.label_table and manifest.config.input.label_table:
            settings["input"]["label_table"] = config.input.label_table
        validate_same_settings(store.url, settings, requested.get_content_settings())
        if METADATA_FILE not in store.list_names(MODEL_DIRECTORY):
            # The copy gets this store's settings, so that `TokenStore.tokenizer` reproduces the
            # stored tokens.
            updates = {name: getattr(config, name) for name in ("signal", "tokens", "decoder")}
            stored_config = metadata.config.model_copy(update=updates)
            stored_metadata = metadata.model_copy(update={"config": stored_config})
            stored_metadata.write(store / MODEL_DIRECTORY, weights)
        copy_perceptual_decoder(model_directory, store / MODEL_DIRECTORY, metadata.fingerprint)
        yield config
