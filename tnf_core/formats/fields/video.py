"""Reads and writes video through PyAV, as 8-bit RGB frames."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import av
import numpy as np

from tnf_core.errors import TnfError
from tnf_core.formats.fields.blocks import read_block
from tnf_core.formats.fields.description import Attributes, Description, Variable
from tnf_core.formats.fields.source import FieldSource, Region

_VARIABLE_NAME = "rgb"
# Decoding starts at a key frame, so reading fewer frames at a time would repeat much of it.
_FRAMES_PER_CHUNK = 64
_DEFAULT_FRAME_RATE = "25"
# Nearly lossless, so that the file shows the error of the tokens.
_ENCODER_OPTIONS = {"crf": "12", "preset": "fast", "colorspace": "smpte170m"}
_COLOR_PROPERTIES, _UNSPECIFIED_COLOR_PROPERTY = ("color_primaries", "color_trc"), 2
_VARIABLE_RATE_TIME_BASE = Fraction(1, 90_000)


class VideoSource(FieldSource):
    """The main video stream of the file at `path` of the fsspec file system `fs`."""

    axis_count = 3

    def __init__(self, fs: Any, path: str) -> None:
        # Without the list, a file could be a playlist that makes FFmpeg open other files or URLs.
        options = {"format_whitelist": "mov,matroska,avi"}
        self._container = av.open(fs.open(path, "rb"), "r", container_options=options)
        if not self._container.streams.video:
            raise ValueError("it has no video stream")
        self._stream = stream = self._container.streams.video[0]
        packets = [
            (packet.pts, packet.is_keyframe, packet.is_discard)
            for packet in self._container.demux(stream)
            if packet.size
        ]
        # AVI has no presentation times, so its frames are counted from the start of the file.
        self._is_seekable = self._container.format.name != "avi"
        self._timestamps = sorted(pts or 0 for pts, _, is_discard in packets if not is_discard)
        self._key_timestamps = sorted(pts or 0 for pts, is_key, _ in packets if is_key)
        self._frames = self._decode_frames(None)
        first = next(self._frames)
        if self._is_seekable:  # Frames before the first key frame cannot be decoded.
            self._timestamps = [pts for pts in self._timestamps if pts >= first.pts]
        self._quarter_turns = round(first.rotation / 90)
        self._width, self._height = first.width, first.height
        height, width, _ = self._convert_frame(first).shape
        self._next_index = len(self._timestamps)
        sizes = {"time": len(self._timestamps), "y": height, "x": width, "channel": 3}
        frame_rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
        self.description = Description(
            format="video",
            sizes=sizes,
            variables={_VARIABLE_NAME: Variable(dims=(*sizes,), dtype="uint8")},
            coords=self._describe_frame_times(Fraction(str(frame_rate))),
            geometry={"frame_rate": str(frame_rate), **self._describe_display()},
        )
        self.chunks = sizes | {"time": _FRAMES_PER_CHUNK}

    def _describe_frame_times(self, frame_rate: Fraction) -> dict[str, Variable]:
        """Return the coordinate `time`, unless the frames follow `frame_rate`."""
        time_base = float(self._stream.time_base or 0)
        times = np.subtract(self._timestamps, self._timestamps[0]) * time_base
        deviation = np.abs(times * float(frame_rate) - np.arange(len(times))).max()
        if deviation < 0.5 or not (self._is_seekable and (np.diff(times) > 0).all()):
            return {}
        return {"time": Variable.from_values(("time",), times, {"units": "s"})}

    def _describe_display(self) -> Attributes:
        """Return what a player needs besides the RGB values, where the stream specifies it."""
        stream = self._stream
        display: Attributes = {
            name: value
            for name in _COLOR_PROPERTIES
            if (value := int(getattr(stream.cctx, name))) != _UNSPECIFIED_COLOR_PROPERTY
        }
        if (ratio := stream.sample_aspect_ratio) and ratio != 1:
            ratio = Fraction(str(ratio))
            display["sample_aspect_ratio"] = str(1 / ratio if self._quarter_turns % 2 else ratio)
        return display

    def _decode_frames(self, timestamp: int | None) -> Iterator[Any]:
        """Return the frames from the key frame at or before `timestamp`, or from the start."""
        self._container.seek(timestamp or 0, stream=self._stream)
        return self._container.decode(self._stream)

    def _convert_frame(self, frame: Any) -> np.ndarray:
        pixels = frame.to_ndarray(format="rgb24", width=self._width, height=self._height)
        return np.rot90(pixels, self._quarter_turns)

    def read_frames(self, start: int, stop: int) -> np.ndarray:
        """Return the (time, y, x, channel) frames from `start` to `stop`."""
        timestamps = self._timestamps
        key_index = bisect_right(self._key_timestamps, timestamps[start]) - 1
        key_timestamp = self._key_timestamps[max(key_index, 0)] if self._is_seekable else 0
        if self._next_index > start or timestamps[self._next_index] < key_timestamp:
            self._frames, self._next_index = self._decode_frames(key_timestamp), 0
        index, self._next_index, frames = self._next_index - 1, len(timestamps), []
        for frame in self._frames:
            index = bisect_right(timestamps, frame.pts) - 1 if self._is_seekable else index + 1
            if index >= start:
                frames.append(self._convert_frame(frame))
            if index >= stop - 1:
                break
        if len(frames) != stop - start:
            raise ValueError(f"only {len(frames)} of the frames {start} to {stop} can be decoded")
        self._next_index = stop
        return np.stack(frames)

    def read_region(self, name: str, region: Region) -> np.ndarray:
        times, *slices = self.get_slices(name, region)
        sizes = self.description.sizes
        if [item.stop - item.start for item in slices[:2]] == [sizes["y"], sizes["x"]]:
            return self.read_frames(times.start, times.stop)[:, *slices]
        return _read_cached_frames(self, times.start, times.stop)[:, *slices].copy()


# Large frames are read in parts. The cache is shared, since many sources may be open.
_read_cached_frames = lru_cache(maxsize=2)(VideoSource.read_frames)


def open_video(fs: Any, path: str, variables: Sequence[str]) -> FieldSource:
    """Open a video."""
    return VideoSource(fs, path)


def write_video(source: FieldSource, path: str) -> None:
    """Write H.264 with the source's frame times. Raises `TnfError` unless it has 8-bit frames."""
    description = source.description
    dims = [dim for dim in (description.sample_dim, *description.grid_dims) if dim]
    channel_count = len(description.list_channels())
    dtypes = {variable.dtype for variable in description.variables.values()}
    if len(dims) != 3 or channel_count not in (1, 3) or dtypes != {"uint8"}:
        raise TnfError(
            f"a video has 3 dimensions and 1 or 3 channels of uint8, but this field has "
            f"({', '.join(dims)}) and {channel_count} of {min(dtypes)}; decode to .nc or .npy"
        )
    frame_count, height, width = (description.sizes[dim] for dim in dims)
    frame_rate = Fraction(description.geometry.get("frame_rate", _DEFAULT_FRAME_RATE))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", frame_rate, _ENCODER_OPTIONS)
        stream.cctx.height, stream.cctx.width = height, width
        stream.cctx.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        for name in description.geometry.keys() & _COLOR_PROPERTIES:
            setattr(stream.cctx, name, description.geometry[name])
        if ratio := description.geometry.get("sample_aspect_ratio"):
            stream.cctx.sample_aspect_ratio = Fraction(ratio)
        stream.cctx.time_base, timestamps = _compute_timestamps(description, frame_rate)
        block_length = source.chunks.get(dims[0], 1)
        for start in range(0, frame_count, block_length):
            region = {dims[0]: slice(start, min(start + block_length, frame_count))}
            block = np.moveaxis(read_block(source, description, region), 1, -1)
            for index, pixels in enumerate(block.reshape(-1, height, width, channel_count), start):
                pixels = np.nan_to_num(pixels).round().clip(0, 255).astype(np.uint8)
                pixels = pixels.repeat(3 // channel_count, axis=2)
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                frame.pts = timestamps[index]
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _compute_timestamps(
    description: Description, frame_rate: Fraction
) -> tuple[Fraction, Sequence[int]]:
    """Return a time base, and each frame's presentation time as a multiple of it."""
    has_times = description.format == "video" and "time" in description.coords
    # Frames without a row have no time.
    if has_times and np.isfinite(times := description.read_coordinate("time")).all():
        timestamps = np.rint(times / float(_VARIABLE_RATE_TIME_BASE)).astype(int)
        return _VARIABLE_RATE_TIME_BASE, timestamps.tolist()
    return 1 / frame_rate, range(max(description.sizes.values()))
