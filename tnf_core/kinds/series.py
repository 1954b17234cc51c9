"""The signal type of time series and audio."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from tnf_core.errors import SampleError, TnfError
from tnf_core.formats import audio
from tnf_core.formats.npy import read_array, read_arrays, to_channels_first, write_arrays
from tnf_core.kinds import observations
from tnf_core.kinds.base import Frame, Kind, Reading, Statistics
from tnf_core.settings import MAX_SERIES_LENGTH, Size


class Series(Kind):
    """A regularly or irregularly sampled 1D signal. Series of any length are mapped to [0, 1]."""

    extensions = ("npy", "npz", *audio.AUDIO_EXTENSIONS)
    infers_missing_values = True

    kind: str = "series"
    size: Annotated[Size, Field(max_length=1)] = ()
    """The field's grid resolution. If empty, the length of the longest training series."""
    channels: Annotated[int, Field(ge=0, le=4096)] = 0
    """The number of channels. If 0, inferred from the training set, unless that is ambiguous."""
    rate: NonNegativeInt | Literal["any"] = 0
    """The required audio sample rate in Hz, or `any`. If 0, inferred from the training set."""
    span: tuple[float, float] | Literal["own"] = (0, 1)
    """The interval of an irregular series' coords, or `own` for each series' minimum to maximum."""

    def read(self, data: bytes, extension: str) -> Reading:
        if extension == "npz":
            coords, values = read_arrays(data, observations.POINT_ARRAY_NAMES).values()
            return self._parse_irregular_series(coords, values)
        values, frame = self._read_npy(data) if extension == "npy" else self._read_audio(data)
        if "rate" in frame and self.rate not in (0, "any", frame["rate"]):
            raise SampleError(
                f"the sample rate is {frame['rate']} Hz, but signal.rate is {self.rate}; "
                "resample the audio"
            )
        _validate_length(values.shape[1])
        return Reading(values, {"size": [values.shape[1]], **frame})

    def _read_npy(self, content: bytes) -> tuple[np.ndarray, Frame]:
        """Return the (C, length) values of an .npy file, and a frame with its axis order."""
        array = read_array(content)
        if array.ndim == 2:
            self._validate_channel_axis(array.shape)
        values = to_channels_first(array, 1, (self.channels or min(array.shape, default=0),))
        return values, {"channels_last": True} if values.shape[-1] != array.shape[-1] else {}

    def _validate_channel_axis(self, shape: tuple[int, ...]) -> None:
        """Raise `SampleError` if either axis of the 2D `shape` could be the channel axis."""
        shorter, longer = sorted(shape)
        if shorter == 1:
            return
        if shorter == longer and self.channels in (0, shorter):
            raise SampleError(
                f"an array of shape {shape} may have its channels first or last, whatever "
                "signal.channels is; save it as an .npz of coords (L,) and values (L, C)"
            )
        if not self.channels and longer < shorter * max(shorter, 4):
            raise SampleError(
                f"an array of shape {shape} may have its channels first or last; pass --set "
                f"signal.channels={shape[0]} if it is (C, L), or signal.channels={shape[1]} if it "
                "is (L, C)"
            )

    def _read_audio(self, content: bytes) -> tuple[np.ndarray, Frame]:
        """Return the (C, length) values of an audio file, and a frame with its sample rate."""
        samples, sample_rate = audio.read_audio(content, MAX_SERIES_LENGTH)
        if self.preprocessing_version < 2:
            declared_length = audio.read_declared_length(content)
            # Version 1 rejected the files whose declared length is out of range.
            if 0 < (declared_length or 0) < samples.shape[1]:
                self.validate_preprocessing_version(2, "audio is read past its declared length")
        return samples, {"rate": sample_rate}

    def _parse_irregular_series(self, coords: np.ndarray, values: np.ndarray) -> Reading:
        coords = coords.astype(np.float64)
        first, last = (coords.min(), coords.max()) if self.span == "own" else self.span
        if not first <= coords.min() <= coords.max() <= last:
            raise SampleError(
                f"coords range from {coords.min():g} to {coords.max():g}, outside {first:g} to "
                f"{last:g}; rescale them, or fit with signal.span set to [FIRST, LAST] or to `own`"
            )
        _validate_length(len(coords))
        observed = observations.parse_points(self, (coords - first) / (last - first or 1), values)
        frame = {} if self.span == (0, 1) else {"span": [float(first), float(last)]}
        return Reading(observed, frame)

    def write(self, values: np.ndarray, frame: Frame) -> tuple[str, bytes]:
        if "span" in frame:
            centers = (np.arange(values.shape[1]) + 0.5) / values.shape[1]
            coords = np.interp(centers, [0, 1], frame["span"])
            point_values = super().restore_layout(values, frame).T
            return "npz", write_arrays(coords=coords, values=point_values)
        if "rate" not in frame:
            return super().write(values, frame)
        # Scale the sample rate with the decoded length, to preserve the duration.
        sample_rate = max(round(frame["rate"] * values.shape[1] / frame["size"][0]), 1)
        return "wav", audio.write_wav(audio.Audio(values, sample_rate))

    def restore_layout(self, values: np.ndarray, frame: Frame) -> np.ndarray:
        return values.T if frame.get("channels_last") else super().restore_layout(values, frame)

    def compute_sample_statistics(self, reading: Reading) -> Statistics:
        signal = reading.signal
        # An irregular series needs more grid points than it has measurements.
        length = reading.frame["size"][0] if "size" in reading.frame else 2 * signal.shape[1]
        sample_rate = np.array(reading.frame.get("rate", np.nan), float)
        return super().compute_sample_statistics(reading) | {
            "length": np.array(min(length, MAX_SERIES_LENGTH)),
            "rate": sample_rate,
        }

    @property
    def needs_statistics(self) -> bool:
        return super().needs_statistics or not self.rate

    def infer_settings(self, minima: Statistics, maxima: Statistics) -> dict[str, Any]:
        if not self.rate and minima["rate"] < maxima["rate"]:
            raise TnfError(
                f"the audio files have different sample rates, from {minima['rate']:g} to "
                f"{maxima['rate']:g} Hz; resample them, or accept all with --set signal.rate=any"
            )
        sample_rate = "any" if np.isnan(minima["rate"]) else int(minima["rate"])
        settings = {"size": [int(maxima["length"])], "rate": sample_rate}
        return super().infer_settings(minima, maxima) | settings


def _validate_length(length: int) -> None:
    if not 0 < length <= MAX_SERIES_LENGTH:
        raise SampleError(
            f"the series has length {length}, expected 1 to {MAX_SERIES_LENGTH}; "
            "split longer series"
        )
