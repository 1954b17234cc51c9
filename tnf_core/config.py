"""The settings of decoders, stores and execution; see docs/configuration.md."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage
from tnf_core.kinds import Image, Kind, find_kind
from tnf_core.settings import Names, Settings
from tnf_core.token_shapes import (
    compute_default_token_shape,
    compute_grid_token_shape,
    compute_ratio_token_shape,
    parse_grid_tokens,
    parse_token_shape,
)

REMOVED_TRAIN_SETTINGS = ("perceptual", "perceptual_network")
"""`train.*` settings that models and stores of format 1 record. They do not affect decoding."""
_SOLVER_SETTINGS = {"polish", "solve_steps", "solve_rate"}
"""Decoder settings that affect how tokens are optimized, but not what they decode to."""
_AUTO_DECODER_SETTINGS = ("table_size", "token_rate", "decay", "learned_start")
_VARIABLE_SHAPE_SETTINGS = {"size", "resize", "max_pixels"}
"""Signal settings that a decoder with `fNcM` tokens does not depend on."""


class DecoderSettings(Settings):
    """`decoder.*` settings for token optimization and for auto-decoder training.

    Auto-decoder training is the TNF paper's method. Every decoder of scenes is trained with it.
    """

    points: PositiveInt | None = 4096
    """Coordinates or rays sampled per signal per step. If null, all are used."""
    solve_steps: PositiveInt = 300
    """Adam steps of token optimization. `local` needs them only for partially observed signals."""
    solve_rate: PositiveFloat = 1e-2
    """Learning rate of token optimization."""
    table_size: PositiveInt = 10_000
    """Number of signals in the token table, whose tokens are optimized jointly with the decoder."""
    token_rate: PositiveFloat = 1e-2
    """Learning rate of the token table."""
    decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Factor applied to `train.rate` and `token_rate` after each epoch over the token table.

    If null, the learning rate schedule is derived from the training budget.
    """
    learned_start: bool = True
    """Learn the initial tokens that all signals share, instead of keeping their random values."""


class LocalSettings(DecoderSettings):
    """`decoder.*` settings of the `local` decoder."""

    kind: Literal["local"] = "local"
    width: Annotated[int, Field(ge=8, multiple_of=8)] = 128
    """Hidden features per cell."""
    blocks: PositiveInt = 4
    """Number of gated blocks. Each extends the receptive field by one cell."""
    cell: PositiveInt = 150
    """Maximum pixels or voxels per cell. Below 150, applies only while a code keeps 8 elements."""
    steps: PositiveInt = 1
    """Learned gradient steps that refine the tokens after the linear projection."""
    exact_steps: NonNegativeInt = 0
    """Further learned steps, whose gradient includes the gates. Each costs about one of `steps`."""
    polish: NonNegativeInt = 0
    """Adam steps on the pixel error after the learned steps. Not in training or held-out PSNR."""
    points: PositiveInt | None = None
    solve_steps: PositiveInt = 100
    solve_rate: PositiveFloat = 0.05


class AttentionSettings(DecoderSettings):
    """`decoder.*` settings of the `attention` and `lightfield` decoders."""

    kind: Literal["attention", "lightfield"] = "attention"
    width: PositiveInt = 256
    """Hidden size of the attention layers."""
    heads: PositiveInt = 8
    """Number of attention heads. Must divide `width`."""
    blocks: PositiveInt = 8
    """Cross-attention blocks of `lightfield`; `attention` has one."""
    index_width: PositiveInt = 32
    """Size of the index embedding that is concatenated to each token."""
    mlp_width: PositiveInt = 512
    """Hidden size of the output MLP."""
    mlp_layers: PositiveInt = 5
    """Layers of the output MLP. A sigmoid follows the last if the signal's values are bounded."""
    frequency: NonNegativeFloat = 30
    """Maximum initial frequency of the coordinate sine layer. At 0, `lightfield` omits it."""
    float32: bool = False
    """Always compute in float32, never in bfloat16."""

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class BudgetSettings(Settings):
    """`train.*` settings that `tnf fit` and `tnf learn` share."""

    minutes: PositiveFloat | None = 10
    """Time budget, which the learning rate schedule spans. Prior and encoder each get half."""
    steps: PositiveInt | None = None
    """Step budget. If `minutes` is also set, training stops at whichever is reached first."""
    held_out: PositiveInt = 64
    """Signals held out for evaluation, at most 10% of the dataset. Default in `tnf learn`: 256."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seed for weight initialization, the held-out split and the sample order."""

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if self.minutes is None and self.steps is None:
            raise ValueError("minutes and steps are both null; set train.minutes or train.steps")
        return self


class TrainSettings(BudgetSettings):
    """`train.*` settings of decoder training."""

    batch: PositiveInt = 16
    """Batch size per CPU worker."""
    gpu_batch: PositiveInt = 512
    """Batch size per GPU worker."""
    rate: PositiveFloat = 7e-3
    """Peak learning rate of the decoder."""
    token_noise: NonNegativeFloat = 0
    """RMS of the noise added to tokens in training, as a fraction of each channel's std."""
    open_shards: PositiveInt = 8
    """Shards that each worker interleaves. It opens more if they are small and read in place."""

    @model_validator(mode="before")
    @classmethod
    def _drop_removed_settings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: values[name] for name in values if name not in REMOVED_TRAIN_SETTINGS}


class InputSettings(Settings):
    """`input.*` settings, which select the signals and labels of a dataset."""

    field: Annotated[str, StringConstraints(to_lower=True)] | None = None
    """The field or Parquet column that holds the signal, such as `jpg`, if there are several."""
    label: Annotated[
        str, Field(pattern=r"^(auto|none|folder|cls|txt|(json|column)(\.[^.]+)+)$")
    ] = "auto"
    """Source of the labels: `auto`, `none`, `folder`, `cls`, `txt`, `json.NAME`, `column.NAME`."""
    caption: Annotated[str, Field(min_length=1)] = "auto"
    """Source of the captions: `auto`, `none`, or the name of a column or a JSON field."""
    keep_columns: Names = ()
    """Columns of Parquet or metadata files, or fields of JSON files, to copy into the index."""
    label_table: str | None = None
    """URL of a table to use instead of `label`. Its columns: sample key or file name, and label."""
    limit: PositiveInt | None = None
    """Use only the first `limit` samples of the input."""

    @field_validator("label_table")
    @classmethod
    def _resolve_label_table_url(cls, url: str | None) -> str | None:
        """Make `url` absolute, so that it names the same file on every worker."""
        return url and Storage(url).url

    def without_annotations(self) -> InputSettings:
        """Return the settings that read the same signals, without labels, captions or a limit."""
        return InputSettings(field=self.field, label="none", caption="none")


class StoreSettings(Settings):
    """`store.*` settings, which control how a token store is written."""

    dtype: Literal["float16", "float32", "int8"] = "float16"
    """Data type of the stored tokens. int8 has a scale for each channel of each row."""
    flips: bool = False
    """Store each image's horizontal flip in the next row, marked `flipped` in the index."""
    piece_size: PositiveInt = 512
    """Maximum samples per work unit, which bounds the work lost when a worker crashes."""


class Config(Settings):
    """All settings that determine the contents of a decoder's model directory or a token store."""

    signal: SerializeAsAny[Kind] = Image()
    ratio: Annotated[float, Field(ge=1)] | None = Field(
        default=None, exclude_if=lambda ratio: not ratio
    )
    """Signal values for each token value, from which an unset `tokens` is derived."""
    cell_size: int | None = Field(default=None, exclude=True)
    """The factor of `tokens=fNcM`: pixels per token along each axis. None for `tokens=NxD`."""
    tokens: tuple[NonNegativeInt, NonNegativeInt] = Field(default=None, validate_default=True)
    """(N, d): tokens per signal of `signal.size`, and channels per token. N is 0 until that size
    is known. With a `cell_size`, it is serialized as `fNcM`."""
    decoder: Annotated[LocalSettings | AttentionSettings, Field(discriminator="kind")] = (
        LocalSettings()
    )
    train: TrainSettings = TrainSettings()
    input: InputSettings = InputSettings()
    store: StoreSettings = StoreSettings()

    @model_validator(mode="before")
    @classmethod
    def _copy_tokens_to_cell_size(cls, values: Any) -> Any:
        """Pass `tokens` to `_resolve_cell_size` too, since it determines both fields."""
        if not isinstance(values, dict):
            return values
        if "cell_size" in values:
            raise ValueError("cell_size is part of tokens; set tokens instead, as in f8c16")
        return values | {"cell_size": values.get("tokens")}

    @field_validator("cell_size", mode="before")
    @classmethod
    def _resolve_cell_size(cls, tokens: Any, info: ValidationInfo) -> int | None:
        grid_tokens = parse_grid_tokens(tokens, info.data.get("signal"))
        return grid_tokens[0] if grid_tokens else None

    @field_serializer("tokens")
    def _serialize_tokens(self, tokens: tuple[int, int]) -> tuple[int, int] | str:
        return self.format_tokens() if self.cell_size else tokens

    @field_validator("signal", mode="before")
    @classmethod
    def _parse_signal(cls, signal: Any, info: ValidationInfo) -> Any:
        """Parse a dict with the signal type that its `kind` key names."""
        if not isinstance(signal, dict):
            return signal
        allowed_paths = (info.context or {}).get("allowed_kinds", ())
        return find_kind(str(signal.get("kind", "image")), allowed_paths).model_validate(signal)

    @field_validator("tokens", mode="before")
    @classmethod
    def _resolve_token_shape(cls, tokens: Any, info: ValidationInfo) -> Any:
        """Parse `NxD` or `fNcM`. If `tokens` is unset or `auto`, derive it from `signal`."""
        signal = info.data.get("signal")
        if signal and (ratio := info.data.get("ratio")) and tokens in (None, (0, 0), [0, 0]):
            return compute_ratio_token_shape(signal, ratio)
        if grid_tokens := parse_grid_tokens(tokens, signal):
            return compute_grid_token_shape(*grid_tokens, signal.size if signal else ())
        if tokens not in (None, "auto", (0, 0), [0, 0]):
            return parse_token_shape(tokens)
        return compute_default_token_shape(signal, is_auto=tokens is not None)

    @model_validator(mode="after")
    def _validate_compatibility(self) -> Self:
        signal_type, decoder_type = self.signal.kind, self.decoder.kind
        if decoder_type == "local" and len(self.signal.domain) > 3:
            raise ValueError(
                f"the `local` decoder takes 1 to 3 dimensions, but signal.kind={signal_type} has "
                f"{len(self.signal.domain)}; choose a --preset for this signal type"
            )
        if decoder_type == "lightfield" and len(self.signal.domain) != 6:
            raise ValueError(
                f"the `lightfield` decoder takes 6D rays, but signal.kind={signal_type} has "
                f"{len(self.signal.domain)} dimensions; choose a --preset for this signal type"
            )
        if self.cell_size and not (decoder_type == "local" and self.signal.has_dense_samples):
            raise ValueError(
                f"tokens={self.format_tokens()} requires decoder.kind=local and signals on a grid, "
                f"not decoder.kind={decoder_type} and signal.kind={signal_type}; use NxD tokens, "
                "as in --tokens 512x32"
            )
        if self.signal.has_variable_shape and not self.cell_size:
            raise ValueError(
                f"tokens={self.format_tokens()} is for one image size, but --resize bucket and "
                "native give many; use --resize crop, or fit a model with fNcM tokens, as in "
                "--tokens f8c16"
            )
        if self.store.flips and not self.signal.supports_flips:
            raise ValueError(
                f"--flips is for images and CT slices, not signal.kind={signal_type}; omit --flips"
            )
        return self

    def import_signal_type(self, import_path: str | None) -> Config:
        """Return a copy whose custom signal type is imported, if `signal.kind` is `import_path`.

        Raises:
            TnfError: If the class cannot be imported, or rejects the `signal` settings.
        """
        context = {"allowed_kinds": [import_path]}
        try:
            return Config.model_validate(self.model_dump(), context=context)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise TnfError(f"cannot load the signal type {import_path}: {reason}") from error

    def with_signal(self, signal: Kind) -> Config:
        """Return a validated copy with `signal`. An unresolved `tokens` is derived from it."""
        values = {**dict(self), "signal": signal, "tokens": self._serialize_tokens(self.tokens)}
        del values["cell_size"]
        return Config.model_validate(values)

    def with_fixed_size(self, size: Sequence[int]) -> Config:
        """Return a copy in which images of variable shape are instead cropped to `size`."""
        return self.with_signal(self.signal.model_copy(update={"size": (*size,), "resize": "crop"}))

    @property
    def has_variable_shape(self) -> bool:
        """Whether signals may differ in shape and token count. With `fNcM` tokens, series do."""
        return self.signal.has_variable_shape or bool(self.cell_size and len(self.signal.size) < 2)

    def format_tokens(self) -> str:
        """Return `tokens` as the value of `--tokens`, such as `512x32` or `f8c16`."""
        token_count, token_dim = self.tokens
        return f"f{self.cell_size}c{token_dim}" if self.cell_size else f"{token_count}x{token_dim}"

    def get_token_grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the number of tokens along each axis of a signal of `shape`, without channels.

        Raises `ValueError` if `tokens` is `NxD`.
        """
        if self.cell_size is None:
            raise ValueError(
                f"tokens={self.format_tokens()} has no token grid; fit a model with fNcM tokens, "
                "as in --tokens f8c16"
            )
        return tuple(-(-int(side) // self.cell_size) for side in shape)

    def with_preprocessing_version(self, version: int) -> Config:
        """Return a copy with `version` as its `signal.preprocessing_version`."""
        signal = self.signal.model_copy(update={"preprocessing_version": version})
        return self.model_copy(update={"signal": signal})

    def find_unused_settings(self) -> dict[str, str]:
        """Return the dotted name of each setting that has no effect here, with the reason."""
        reasons = {}
        if self.decoder.kind == "attention":
            reasons["decoder.blocks"] = "decoder.kind=attention always has one block"
        elif self.decoder.kind == "local":
            subject = f"decoder.kind=local on signal.kind={self.signal.kind}"
            if self.signal.has_dense_samples:
                reason = f"{subject} is trained without a token table"
                reasons |= {f"decoder.{name}": reason for name in _AUTO_DECODER_SETTINGS}
            else:
                reason = f"{subject} computes tokens only with decoder.solve_steps"
                reasons |= {
                    f"decoder.{name}": reason for name in ("steps", "exact_steps", "polish")
                }
        if isinstance(self.signal, Image) and self.signal.resize != "native":
            reasons["signal.max_pixels"] = f"signal.resize is {self.signal.resize}, not native"
        return reasons

    def get_architecture(self) -> dict[str, Any]:
        """Return the settings that cannot change once a decoder is trained, as JSON values."""
        return self.model_dump(
            mode="json",
            include={"signal", "tokens", "decoder"},
            exclude={
                "decoder": _SOLVER_SETTINGS,
                "signal": _VARIABLE_SHAPE_SETTINGS if self.cell_size else set(),
            },
        )


class RunSettings(Settings):
    """`run.*` settings, which control execution. A rerun may change any of them."""

    executor: Literal["ray", "inline"] | None = None
    """`ray`, or `inline` to run in the calling process. If null, `ray`, except for short jobs."""
    workers: PositiveInt | None = None
    """Number of workers. If null, one per GPU of the cluster, or one per CPU if it has no GPU."""
    cpus: PositiveInt | None = None
    """CPUs per worker. If null, a GPU node's or single machine's CPUs are split among workers."""
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    """GPUs per worker: 0, 1, or a fraction for tokenizing. If null, 1 if GPUs are available."""
    batch: PositiveInt | None = None
    """Batch size for tokenizing. If null, sized for the CPU cache or the GPU."""
    gpu_decode: Annotated[float, Field(ge=0, le=1)] = 0
    """Fraction of work units whose plain JPEGs the GPU decodes, with nvJPEG. Experimental."""
    compile: bool = False
    """Fuse the `local` decoder's kernels with torch.compile, which needs a C++ compiler."""
    enlarge_on_gpu: bool = False
    """Give a new `local` decoder 1.5 times its width and twice its blocks, for a long GPU fit."""
    timeout: PositiveFloat = 600
    """Timeout of a work unit, in seconds. Each retry doubles it."""
    resource_timeout: PositiveFloat = 1200
    """Seconds to wait for the cluster to provide workers."""
    max_failures: Annotated[float, Field(ge=0, le=1)] = 0.05
    """Maximum fraction of samples that may fail without the command failing."""
    compare_stored: bool = True
    """Whether `--append` rereads the stored samples of a changed input, to detect modified ones."""
