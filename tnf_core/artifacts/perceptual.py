"""Finds and copies the perceptual decoder, an optional subdirectory of a decoder's directory."""

from contextlib import suppress

from tnf_core.artifacts.filenames import METADATA_FILE, PERCEPTUAL_DIRECTORY, WEIGHTS_FILE
from tnf_core.artifacts.metadata import DecoderMetadata, PerceptualMetadata
from tnf_core.errors import StorageError, TnfError
from tnf_core.io.storage import Storage
from tnf_core.kinds import Image

# The paths of the decoder's copies in the output of `tnf run` and `tnf learn`.
_COPY_PATHS = ("tokens.zarr/model", "prior/decoder", "encoder/decoder")


def find_perceptual_directory(model_directory: Storage, fingerprint: str) -> Storage | None:
    """Return the directory of the perceptual decoder for the decoder with `fingerprint`, if any.

    A copy of a decoder in the output of `tnf run` uses the original's, if that has one.

    Raises:
        CorruptError: If the perceptual decoder's metadata is corrupt.
    """
    run_url, *names = model_directory.url.rsplit("/", 2)
    is_in_run = "/".join(names) in _COPY_PATHS
    # The original comes first, since it may have been retrained after it was copied.
    for path in ("model", _COPY_PATHS[0]) if is_in_run else ():
        directory = Storage(f"{run_url}/{path}/{PERCEPTUAL_DIRECTORY}")
        # The credentials for a store need not cover the directories beside it.
        with suppress(StorageError):
            if _is_perceptual_decoder_of(directory, fingerprint):
                return directory
    directory = model_directory / PERCEPTUAL_DIRECTORY
    return directory if _is_perceptual_decoder_of(directory, fingerprint) else None


def resolve_perceptual_directory(
    model_directory: Storage | None, metadata: DecoderMetadata
) -> Storage:
    """Return the result of `find_perceptual_directory`. Raises `TnfError` instead of None."""
    if not isinstance(signal_type := metadata.config.signal, Image):
        raise TnfError(
            f"perceptual decoding is for signal.kind=image, not {signal_type.kind}; omit "
            "--perceptual"
        )
    if model_directory and (
        found := find_perceptual_directory(model_directory, metadata.fingerprint)
    ):
        return found
    url = model_directory.url if model_directory else "MODEL"
    raise TnfError(
        f"{url} has no perceptual decoder for its weights; train one with "
        f"`tnf fit-perceptual INPUT {url}`, or copy the original model's "
        f"`{PERCEPTUAL_DIRECTORY}` directory there"
    )


def write_perceptual_decoder(
    model_directory: Storage, metadata: PerceptualMetadata, weights: bytes
) -> None:
    """Write a perceptual decoder into `model_directory`, unless that has or is training one."""
    directory = model_directory / PERCEPTUAL_DIRECTORY
    names = directory.list_names()
    # An interrupted write leaves only the weights.
    if not names or (names == [WEIGHTS_FILE] and directory.read(WEIGHTS_FILE) == weights):
        metadata.write(directory, weights)


def copy_perceptual_decoder(source: Storage, destination: Storage, fingerprint: str) -> None:
    """Copy any perceptual decoder between directories of the decoder with `fingerprint`."""
    if directory := find_perceptual_directory(source, fingerprint):
        metadata = PerceptualMetadata.read(directory)
        write_perceptual_decoder(destination, metadata, metadata.read_weights(directory))


def _is_perceptual_decoder_of(directory: Storage, fingerprint: str) -> bool:
    is_finished = directory.get_revision(METADATA_FILE) is not None
    return is_finished and PerceptualMetadata.read(directory).decoder_fingerprint == fingerprint
