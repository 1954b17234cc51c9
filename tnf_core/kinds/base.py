"""The base class of signal types: their settings, and conversion between files and fields."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field, NonNegativeInt

from tnf_core.errors import SampleError, TnfError
from tnf_core.formats.npy import write_array
from tnf_core.io.storage import split_path
from tnf_core.io.urls import Location
from tnf_core.settings import Settings, Size, validate_min_max_order

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from tnf_core.forward import ForwardMap, Views
    from tnf_core.forward.base import Signal
    from tnf_core.ops import fields

# At this ratio of a range's offset to its width, float32 rounding alone limits PSNR to about 77 dB.
_MAX_FLOAT32_OFFSET_RATIO = 4096

type MeasureStd = Callable[[ForwardMap, Tensor], Tensor]
"""Takes a forward map and (1, K, S) sensors; returns the measurements' (B, K, V) std."""
Frame = Mapping[str, Any]
"""JSON metadata about a sample's original format, such as its length or sample rate."""
Statistics = dict[str, np.ndarray]
"""Named statistics of one sample, or their elementwise minima or maxima over a dataset."""


class Reading(NamedTuple):
    """A parsed sample, as `Kind.read` returns it."""

    signal: Signal
    """A (C, *size) array with NaN for missing values, or an `Observed` set of measurements."""
    frame: Frame = MappingProxyType({})
    """JSON-serializable metadata with which `Kind.write` restores the sample's original format."""


class EncoderDefaults(NamedTuple):
    """The hyperparameters of a PONP encoder that depend on the signal type."""

    kind: str | None
    """The default `encoder.kind`, or None to select it by the decoder."""
    cpu_batch_size: int
    coordinate_frequency: float
    """The largest initial frequency of the standard deviation head's coordinate embedding."""
    std_cell_shape: tuple[int, ...] | None
    """The coefficients in each cell of the standard deviation field; None for the decoder's."""


class Kind(Settings):
    """A signal type: how its files are read, normalized, rendered and written.

    A subclass defines `extensions`, `size`, `channels` and `read`, and may override `write`. Its
    Pydantic fields are the `signal.*` settings. "The user's units" are those of the input files;
    decoders use values that are normalized to [0, 1].
    """

    extensions: ClassVar[Sequence[str]] = ()
    """The extensions of the files that contain a signal, in lowercase and without the dot."""
    fallback_extensions: ClassVar[Sequence[str]] = ()
    """Extensions that are used only if a sample has no file with one of `extensions`."""
    is_bounded: ClassVar[bool] = False
    """Whether values always lie in [0, 1], so that decoded values are clamped."""
    has_dense_samples: ClassVar[bool] = True
    """Whether samples contain the field's values on a grid, rather than renderings of it."""
    infers_missing_values: ClassVar[bool] = False
    """Whether the slower iterative solver encodes a masked signal, and so predicts its gaps."""
    uses_augmentation: ClassVar[bool] = False
    """Whether the `local` decoder trains on shifted and flipped copies of a small dataset."""
    default_ratio: ClassVar[float | None] = None
    """The `ratio` that applies if neither it nor `tokens` is set."""
    reads_directories: ClassVar[bool] = False
    """Whether a path to one sample may be a directory."""
    observations: ClassVar[str] = "points"
    """The default `encoder.observations`: `points`, `projections` or `views`."""

    kind: str
    """The name of a built-in signal type, or the `module.Class` path of a custom one."""
    size: Size
    """The length of each axis of a signal, without the channel axis."""
    channels: NonNegativeInt = 1
    """The number of channels. If 0, inferred from the training set."""
    range: tuple[Annotated[tuple[float, float], AfterValidator(validate_min_max_order)], ...] = ()
    """Each channel's minimum and maximum. If empty, inferred from the training set."""
    preprocessing_version: Annotated[int, Field(ge=1, le=2)] = 2
    """How files are read. An append uses its store's version, which is 1 for format-1 stores."""

    def validate_preprocessing_version(self, version: int, correction: str) -> None:
        """Raise `SampleError` if the sample needs the `correction` that came with `version`.

        `read` calls this for a file that earlier versions read incorrectly, so that one store never
        holds both readings.
        """
        if self.preprocessing_version < version:
            raise SampleError(
                f"{correction}, unlike in the store's rows of signal.preprocessing_version="
                f"{self.preprocessing_version}; tokenize the input into a new store"
            )

    def read(self, data: bytes, extension: str) -> Reading:
        """Parse one file.

        Args:
            data: The file's content.
            extension: The file's extension, in lowercase and without the dot.

        Returns:
            The signal, in the user's units, and the metadata that `write` needs.

        Raises:
            SampleError: If the file is invalid.
        """
        raise NotImplementedError

    def load_file(self, url: Location) -> tuple[bytes, str]:
        """Return the content and the extension of the sample at `url`, as `read` takes them.

        Raises:
            SampleError: If the extension is not one of this signal type's.
        """
        directory, name = split_path(url)
        if (extension := name.rpartition(".")[2].lower()) not in self.list_extensions():
            expected = ", ".join(sorted(self.list_extensions()))
            raise SampleError(
                f"{name!r} has no extension of the signal type {self.kind}; expected {expected}"
            )
        return directory.read(name), extension

    def get_dense_shape(self, batch_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the (C, *size) that each signal in a batch of `batch_shape` must have.

        A series may have any length. Raises `ValueError` if signals are not encoded from tensors.
        """
        is_series = len(self.size) == 1 and len(batch_shape) == 3
        return (self.channels, *(batch_shape[2:] if is_series else self.size))

    def preprocess_sample(self, data: bytes, extension: str) -> Reading:
        """Parse a file with `read`, validate the result, and convert it to a decoder's input.

        Values are normalized to [0, 1], except that a bounded type's uint8 values are unchanged.
        With `infers_missing_values`, an array with NaNs becomes an `Observed`.

        Raises:
            SampleError: If `read` or `validate_reading` rejects the sample.
        """
        signal, frame = self.validate_reading(self.read(data, extension))
        if not isinstance(signal, np.ndarray):
            values = signal.values
            if not self.is_bounded:
                values = self.normalize_values(values.double(), axis=2).float()
            return Reading(replace(signal, values=values), frame)
        if not self.is_bounded:
            signal = self.normalize_values(signal.astype(np.float64)).astype(np.float32)
        if not (self.infers_missing_values and np.isnan(signal).any()):
            return Reading(signal, frame)
        from tnf_core.forward import observe_masked_grid

        return Reading(observe_masked_grid(signal[None]), frame)

    def read_for_validation(self, data: bytes, extension: str) -> Reading:
        """Like `read`, for a driver, whose start-up should not include importing torch."""
        return self.read(data, extension)

    def read_header(self, data: bytes, extension: str) -> tuple[Any, Frame] | None:
        """Return a picklable item for `decode_batch` and the frame, or None if it needs `read`."""
        return None

    def decode_batch(self, items: Sequence[Any], device: torch.device) -> list[Tensor]:
        """Decode the `items` of `read_header` on `device`, to the signals of `preprocess_sample`.

        Raises `SampleError` if any of them is invalid. `read` then parses each file.
        """
        raise NotImplementedError

    def validate_reading(self, reading: Reading) -> Reading:
        """Return `reading` unchanged if it is valid.

        Raises:
            SampleError: If an array has the wrong number of axes or channels, a value is infinite,
                or all values are missing.
        """
        signal = reading.signal
        values = signal if isinstance(signal, np.ndarray) else signal.values.numpy()
        ndim, channel_count = len(self.size) or 1, self.channels or len(values)
        if values is signal and (values.ndim - 1, len(values)) != (ndim, channel_count):
            raise SampleError(
                f"the signal has shape {values.shape}; expected {ndim + 1} axes, with "
                f"{channel_count} channels first"
            )
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            if np.isinf(values).any():
                raise SampleError("the signal has infinite values; use NaN for missing values")
            if np.isnan(values).all():
                raise SampleError("all values of the signal are missing (NaN)")
        return reading

    def write(self, values: np.ndarray, frame: Frame) -> tuple[str, bytes]:
        """Encode one decoded signal as a file; by default, as .npy.

        Args:
            values: The (C, *size) signal, or a scene's (V, 3, *size) views, in the user's units.
            frame: The sample's `Reading.frame`. It is empty for a generated signal.

        Returns:
            The file's extension, without the dot, and its content.
        """
        return "npy", write_array(self.restore_layout(values, frame))

    def restore_layout(self, values: np.ndarray, frame: Frame) -> np.ndarray:
        """Return `values`, as `write` takes them, with the axis order of the user's arrays."""
        return values[0] if len(values) == 1 else values

    def with_observation_settings(self) -> Self:
        """Return the settings with which `tnf infer` reads partial observations."""
        return self

    def get_render_size(self, size: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
        """Return the size at which to sample a field, before filtering it down to `size`.

        `shape` is the encoded signal's. A series may be shorter than `self.size`, and its values
        are then point samples of the field, which a filter would smooth.
        """
        return tuple(map(max, size, map(min, shape, self.size, strict=True), strict=True))

    def get_output_shape(self, size: Sequence[int], cameras: Any = None) -> tuple[int, ...]:
        """Return the shape of one signal of `render_field`."""
        return (self.channels, *size)

    def render_field(
        self, field: fields.ContinuousField, size: Sequence[int], cameras: Any = None
    ) -> Tensor:
        """Render a batch of fields as normalized (B, C, *size) signals. Scenes use `cameras`."""
        return field.grid(size)

    def render_std(
        self, measure_std: MeasureStd, size: Sequence[int], cameras: Any, device: torch.device
    ) -> Tensor:
        """Return the standard deviation of each value of `render_field`, in the user's units."""
        from tnf_core.forward import Pixels
        from tnf_core.ops.fields import make_grid_coords

        std = measure_std(Pixels(tuple(size)), make_grid_coords(size, device)[None])
        return (std * self.get_offset_and_scale(std, axis=2)[1]).mT.unflatten(2, size)

    def resolve_cameras(
        self, view_count: int | None, poses_url: str | None, size: Sequence[int]
    ) -> Any:
        """Return the `cameras` for `render_field` that `--views` or `--poses` select, if any.

        Raises:
            TnfError: If either is given, and this signal type has no cameras.
        """
        if view_count or poses_url:
            raise TnfError(f"--views and --poses are for scenes, but signal.kind is {self.kind}")

    def make_preview_cameras(self) -> Any:
        """Return the `cameras` for `render_field` that give one preview image for each signal."""

    def select_preview_slice(self, values: np.ndarray) -> np.ndarray:
        """Return the (C, H, W) image that previews one 4-D output of `render_field`."""
        return values[:, values.shape[1] // 2]

    def make_view_map(self, size: Sequence[int]) -> Views:
        """Return the forward map from cameras to views of `size`. Only scenes have one."""
        raise TnfError(f"encoder.observations=views needs scenes, but signal.kind is {self.kind}")

    def make_cameras(self, azimuths: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Return (V, 16) cameras for `make_view_map`, positioned like the training cameras.

        Args:
            azimuths: (V,) angles in radians.
            heights: (V,) heights, from 0 at the minimum training elevation to 1 at the maximum.
        """
        raise NotImplementedError

    def validate_observations(self, observations: str) -> None:
        """Raise `TnfError` if this signal type requires another `encoder.observations`."""

    @property
    def has_variable_shape(self) -> bool:
        """Whether `read` gives each signal its own shape, instead of `size`."""
        return False

    @property
    def has_shared_grid(self) -> bool:
        """Whether every sample covers the same whole grid, so that a cell is one location."""
        return False

    @property
    def supports_flips(self) -> bool:
        """Whether `store.flips` can flip its signals horizontally."""
        return len(self.size) == 2

    @property
    def encoder_defaults(self) -> EncoderDefaults:
        """The default PONP encoder hyperparameters for this signal type."""
        return EncoderDefaults(None, 32 if math.prod(self.size) <= 64**2 else 8, 15, None)

    @classmethod
    def list_extensions(cls) -> frozenset[str]:
        """Return all extensions that `read` accepts, including `fallback_extensions`."""
        return frozenset([*cls.extensions, *cls.fallback_extensions])

    def list_channel_names(self) -> list[str]:
        """Return a name for each channel of a decoded signal; by default, its index."""
        return list(map(str, range(self.channels)))

    def describe_preprocessing(self) -> str:
        """Return the text of a store's `preprocessing` attribute."""
        return f"{self.kind}; each channel is scaled from signal.range to [0, 1]"

    @property
    def domain(self) -> tuple[int, ...]:
        """The field's grid resolution along each of its input dimensions."""
        return self.size

    def normalize_values[Array: (np.ndarray, Tensor)](self, values: Array, axis: int = 0) -> Array:
        """Map `values` from the user's units to [0, 1]. `axis` is their channel axis."""
        offset, scale = self.get_offset_and_scale(values, axis)
        return (values - offset) / scale

    def denormalize_values[Array: (np.ndarray, Tensor)](
        self, values: Array, axis: int = 0
    ) -> Array:
        """Invert `normalize_values`. A bounded type's `values` are clamped to [0, 1] instead.

        The result is float64 if a channel's range is too far from zero for float32 to resolve it.
        """
        if self.is_bounded:
            return values.clip(0, 1)
        if any(0 < _MAX_FLOAT32_OFFSET_RATIO * (high - low) < abs(low) for low, high in self.range):
            values = (
                values.astype(np.float64) if isinstance(values, np.ndarray) else values.double()
            )
        offset, scale = self.get_offset_and_scale(values, axis)
        return values * scale + offset

    def denormalize_query[Array: (np.ndarray, Tensor)](self, values: Array) -> Array:
        """Map a field's (B, K, C) `values` at query points to the user's units."""
        return self.denormalize_values(values, axis=2)

    def get_offset_and_scale(self, values: Any, axis: int = 0) -> tuple[Any, Any]:
        """Return each channel's minimum and the width of its range; (0, 1) if `range` is empty.

        Both broadcast against `values`, an array or a tensor whose channel axis is `axis`.
        """
        if not self.range:
            return 0, 1
        stacked = _stack_offset_and_scale(self.range).reshape(
            2, -1, *[1] * (values.ndim - 1 - axis)
        )
        return tuple(stacked if isinstance(values, np.ndarray) else values.new_tensor(stacked))

    @property
    def needs_statistics(self) -> bool:
        """Whether any setting is empty and must be inferred from the training set."""
        return not (
            math.prod(self.size or [0]) and self.channels and (self.is_bounded or self.range)
        )

    def compute_sample_statistics(self, reading: Reading) -> Statistics:
        """Return the statistics of one `reading`, which are reduced for `infer_settings`."""
        signal = reading.signal
        values = signal if isinstance(signal, np.ndarray) else signal.to_channel_array()
        values = values.reshape(len(values), -1).astype(np.float64)
        return {"lowest": np.fmin.reduce(values, 1), "highest": np.fmax.reduce(values, 1)}

    def infer_settings(self, minima: Statistics, maxima: Statistics) -> dict[str, Any]:
        """Return settings, by name, from the extremes of `compute_sample_statistics`.

        `minima` and `maxima` are elementwise over the training set. Overrides raise `TnfError` if
        the samples are inconsistent.
        """
        ranges = np.nan_to_num([minima["lowest"], maxima["highest"]]).T.tolist()
        return {"range": ranges, "channels": len(ranges)}

    def with_statistics(self, minima: Statistics, maxima: Statistics) -> Self:
        """Return a copy whose empty settings are filled from `infer_settings(minima, maxima)`."""
        inferred = self.infer_settings(minima, maxima)
        updates = {name: value for name, value in inferred.items() if not getattr(self, name)}
        return self.model_validate({**dict(self), **updates})


@lru_cache(maxsize=8)
def _stack_offset_and_scale(ranges: tuple[tuple[float, float], ...]) -> np.ndarray:
    low, high = np.array(ranges).T
    return np.stack([low, np.where(high > low, high - low, 1)])


class UnloadedKind(Kind):
    """A placeholder for a custom signal type that was not imported.

    Tokens can be read and decoded to arrays, but input files cannot be parsed.
    """

    model_config = ConfigDict(extra="allow")

    @classmethod
    def list_extensions(cls) -> frozenset[str]:
        raise TnfError(
            "this model has a custom signal type, which is not imported automatically; if you "
            "trust the signal.kind in its model.json, pass it with --set signal.kind=module.Class"
        )
