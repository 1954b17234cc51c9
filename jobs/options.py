"""The options that stand for one setting each, shared by the Python API and the command line.

A field `max_pixels` is both a keyword argument and the flag `--max-pixels`, of every command whose
function unpacks its class.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_type_hints

SIZE_HELP = "side length in pixels, HEIGHTxWIDTH, or the length of a series"


class Option(NamedTuple):
    """The setting that an option stands for, and its help."""

    path: str
    metavar: str | None
    """None for a flag without a value."""
    help: str


class ConfigOptions(TypedDict, total=False):
    """The sources of settings, and the options of every command that trains or tokenizes."""

    config: str | os.PathLike[str]
    settings: Mapping[str, Any]
    workers: Annotated[int, Option("run.workers", "N", "default: one per GPU, or else one per CPU")]
    seed: Annotated[int, Option("train.seed", "N", "the random seed of training")]


class _ImageOptions(TypedDict, total=False):
    size: Annotated[int | str | Sequence[int], Option("signal.size", "S", SIZE_HELP)]
    resize: Annotated[
        Literal["crop", "bucket", "native"],
        Option("signal.resize", "MODE", "for images: crop (the default), bucket or native"),
    ]
    max_pixels: Annotated[
        int, Option("signal.max_pixels", "N", "--resize native scales down images above N pixels")
    ]
    limit: Annotated[int, Option("input.limit", "N", "use only the first N samples")]


class _InputOptions(_ImageOptions, total=False):
    variables: Annotated[
        str | Sequence[str],
        Option("signal.variables", "A,B", "for fields: the variables; default: inferred"),
    ]
    sample_dim: Annotated[
        str | int,
        Option("signal.sample_dim", "DIM", "for fields: one sample per index; default: time"),
    ]
    tile: Annotated[
        int | str | Sequence[int],
        Option("signal.tile", "HxW", "for fields: cut the grid into tiles of this shape"),
    ]
    tokens: Annotated[
        str, Option("tokens", "T", "NxD: N tokens of D channels; f8c16: 16 channels per 8x8 pixels")
    ]
    ratio: Annotated[
        float, Option("ratio", "R", "instead of --tokens: one token value for each R signal values")
    ]


class _PresetOptions(TypedDict, total=False):
    preset: str


class _TrainingOptions(ConfigOptions, total=False):
    minutes: Annotated[float, Option("train.minutes", "M", "the training budget in minutes")]
    steps: Annotated[int, Option("train.steps", "N", "the training budget in steps")]


class LearnOptions(_PresetOptions, _TrainingOptions, total=False):
    """The options of `learn`."""


class PerceptualOptions(_ImageOptions, _TrainingOptions, total=False):
    """The options of `fit_perceptual`."""


class FitOptions(_InputOptions, LearnOptions, total=False):
    """The options of `fit`."""


class TokenizeOptions(_InputOptions, _PresetOptions, ConfigOptions, total=False):
    """The options of `tokenize`."""

    max_failures: Annotated[
        float, Option("run.max_failures", "FRACTION", "of the samples that may fail; default: 0.05")
    ]
    flips: Annotated[
        bool, Option("store.flips", None, "store each image's horizontal flip as a second row")
    ]
    keep_columns: Annotated[
        str | Sequence[str],
        Option("input.keep_columns", "A,B", "copy these columns or JSON fields to the index"),
    ]


class EvaluateOptions(_InputOptions, total=False):
    """The options of `evaluate`."""

    config: str | os.PathLike[str]
    settings: Mapping[str, Any]


class RunOptions(FitOptions, TokenizeOptions, total=False):
    """The options of `run`."""


def list_options(options_class: type) -> dict[str, Option]:
    """Return the fields of `options_class` that stand for one setting, by name."""
    hints = get_type_hints(options_class, include_extras=True)
    return {
        name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")
    }
