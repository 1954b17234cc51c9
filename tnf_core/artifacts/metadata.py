"""The schemas of a model directory's `model.json`. This module does not import torch."""

import hashlib
from collections.abc import Iterable
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel

from tnf_core.artifacts.filenames import DECODER_DIRECTORY, METADATA_FILE, WEIGHTS_FILE
from tnf_core.artifacts.pretrained import resolve_pretrained_name
from tnf_core.config import Config
from tnf_core.errors import CorruptError, TnfError
from tnf_core.io.storage import Storage
from tnf_core.io.urls import Location
from tnf_core.io.versioned_json import parse_versioned_json
from tnf_core.learn_config import EncoderSettings, PriorSettings
from tnf_core.perceptual_config import PerceptualSettings


class Metadata(BaseModel):
    """The fields that every `model.json` has."""

    fingerprint: str = ""
    """The SHA-256 of the weights file."""
    history: list[dict[str, float]] = []
    """`step`, `seconds` and the held-out `psnr` or `loss` at each evaluation."""
    is_held_out: bool = True
    """False if there were too few samples to hold any out, so `history` has training scores."""

    def count_steps(self) -> int:
        """Return the number of training steps."""
        return int(self.history[-1]["step"]) if self.history else 0

    @classmethod
    def read(cls, directory: Storage) -> Self:
        """Read the metadata of the model in `directory`.

        Raises:
            TnfError: If the file is missing, or has another format or an unsupported version.
            CorruptError: If the file cannot be parsed.
        """
        content = directory.read_if_present(METADATA_FILE)
        if content is None:
            raise TnfError(
                f"no finished model at {directory.url}: {METADATA_FILE} is missing; "
                "check the path, or rerun the training command to finish it"
            )
        return parse_versioned_json(cls, content, f"{directory.url}/{METADATA_FILE}")

    def read_weights(self, directory: Storage) -> bytes:
        """Return the content of the weights file in `directory`.

        Raises:
            CorruptError: If the file is missing, or its SHA-256 is not `fingerprint`.
        """
        weights = directory.read_if_present(WEIGHTS_FILE)
        if weights is None or compute_fingerprint(weights) != self.fingerprint:
            raise CorruptError(
                f"{directory.url}/{WEIGHTS_FILE} is missing, truncated or modified (expected "
                f"SHA-256 {self.fingerprint[:12]}...); restore the file from a copy"
            )
        return weights

    def write(self, directory: Storage, weights: bytes) -> None:
        """Write `weights` to `directory`, and then this metadata, which marks the model finished.

        Files that another job has already written are not overwritten, so the recorded fingerprint
        is computed from the stored weights.
        """
        directory.create(WEIGHTS_FILE, weights)
        fingerprint = compute_fingerprint(directory.read(WEIGHTS_FILE))
        metadata = self.model_copy(update={"fingerprint": fingerprint})
        directory.create(METADATA_FILE, metadata.model_dump_json(indent=1).encode())


class DecoderMetadata(Metadata):
    """Metadata of a decoder that `tnf fit` trained."""

    format: Literal["tnf model"] = "tnf model"
    format_version: int = 1
    config: Config
    classes: list[str] = []
    """Class names, indexed by class ID."""
    parent_steps: int = 0
    """The training steps of the models that this one was fine-tuned from."""

    def count_steps(self) -> int:
        return super().count_steps() + self.parent_steps

    @classmethod
    def resolve_directory(cls, url: Location) -> Storage:
        """Return the decoder's directory in a store, or in an output of `tnf run` or `tnf learn`.

        Returns `url` itself if it has none. It lists no directory, which an HTTP server may refuse.
        `url` may also be `pretrained:NAME`.
        """
        directory = Storage(resolve_pretrained_name(url))
        if directory.get_revision(METADATA_FILE) is not None:
            return directory
        for name in ("model", f"prior/{DECODER_DIRECTORY}", f"encoder/{DECODER_DIRECTORY}"):
            if directory.get_revision(f"{name}/{METADATA_FILE}") is not None:
                return directory / name
        return directory


class PerceptualMetadata(Metadata):
    """Metadata of a perceptual decoder, which `tnf fit-perceptual` trained."""

    name: ClassVar[str] = "perceptual decoder"
    format: Literal["tnf perceptual decoder"] = "tnf perceptual decoder"
    format_version: int = 1
    decoder_fingerprint: str
    settings: PerceptualSettings


class LearnedModelMetadata(Metadata):
    """Metadata of a network trained on a token store. Its directory has a copy of the decoder."""

    name: ClassVar[str]
    """The model's subdirectory in the output directory of `tnf learn`."""
    decoder_fingerprint: str
    decoder_mse: float
    """Mean squared error between the store's signals and their reconstructions from tokens."""

    @classmethod
    def resolve_directory(cls, url: Location) -> Storage:
        """Return the model directory: `url` itself, or its subdirectory `cls.name`."""
        directory = Storage(url)
        if METADATA_FILE in directory.list_names() and cls.name not in directory.list_names():
            return directory
        return directory / cls.name


class PriorMetadata(LearnedModelMetadata):
    """Metadata of a prior."""

    name = "prior"
    format: Literal["tnf prior"] = "tnf prior"
    format_version: int = 1
    settings: PriorSettings
    labels: list[int]
    """The store's class IDs, indexed by the prior's label ID."""
    label_counts: list[int]
    """Number of rows with each label, indexed by the prior's label ID."""
    classes: list[str]
    """Class names, indexed by the store's class ID. Empty if the classes have no names."""

    def list_label_names(self) -> list[str]:
        """Return the class name, or else the store's class ID, of each of the prior's label IDs."""
        return [
            self.classes[class_id] if self.classes else str(class_id) for class_id in self.labels
        ]

    def draw_label_id(self, rng: np.random.Generator) -> int:
        """Return a label ID, at the frequencies in the store. The prior must have labels."""
        cumulative_counts = np.cumsum(self.label_counts)
        return int(cumulative_counts.searchsorted(rng.integers(cumulative_counts[-1]), "right"))

    def draw_label_names(self, seed: int, indices: Iterable[int]) -> list[str]:
        """Return the class that `Prior.sample` draws without `label`, for each of `indices`."""
        names = self.list_label_names()
        return [names[self.draw_label_id(make_sample_rng(seed, index))] for index in indices]

    def get_label_id(self, label: int | str | None) -> int | None:
        """Return the prior's label ID for a class name or a store's class ID, or None for None.

        Raises:
            TnfError: If the prior was not trained on `label`.
        """
        if label is None:
            return None
        names = self.list_label_names()
        if isinstance(label, str) and label in names:
            return names.index(label)
        if str(label).isdecimal() and int(label) in self.labels:
            return self.labels.index(int(label))
        available = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
        raise TnfError(
            f"this prior has no label {label!r}; available labels: {available or 'none'}"
        )

    def validate_guidance(self, guidance: float) -> None:
        """Raise `TnfError` if the `guidance` scale is not 1 and the prior has no labels."""
        if guidance != 1 and not self.labels:
            raise TnfError(
                f"guidance {guidance:g} has no effect, since this prior was trained without "
                "labels; omit guidance, or train the prior on a labeled store"
            )


class EncoderMetadata(LearnedModelMetadata):
    """Metadata of a PONP encoder."""

    name = "encoder"
    format: Literal["tnf encoder"] = "tnf encoder"
    format_version: int = 2
    settings: EncoderSettings


def make_sample_rng(seed: int, index: int) -> np.random.Generator:
    """Return the generator of a prior's sample `index`. It draws the label, and then the noise."""
    return np.random.default_rng([seed, index])


def compute_fingerprint(weights: bytes) -> str:
    """Return the hexadecimal SHA-256 of the content of a weights file."""
    return hashlib.sha256(weights).hexdigest()
