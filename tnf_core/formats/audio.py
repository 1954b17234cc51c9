"""Decoding and encoding of audio files.

libsndfile decodes WAV, AIFF and Ogg, and FFmpeg (PyAV) decodes the rest: libsndfile stops at an
estimate of the length of an MP3, and cannot read a FLAC of unknown length.
Both libraries are imported lazily.
"""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tnf_core.errors import SampleError
from tnf_core.formats import audio_containers

if TYPE_CHECKING:
    import av

# Listed so that these files are recorded as failures instead of being skipped.
_UNSUPPORTED_EXTENSIONS = ("m4a", "aac", "wma")
_SUPPORTED_EXTENSIONS = ("wav", "flac", "ogg", "mp3", "aif", "aiff", "aifc", "oga", "opus")
AUDIO_EXTENSIONS = (*_SUPPORTED_EXTENSIONS, *_UNSUPPORTED_EXTENSIONS)
# FFmpeg selects a demuxer by the content. Others, such as `hls` and `concat`, open the files and
# URLs that the content names.
_FFMPEG_OPTIONS = {"format_whitelist": "mp3,flac,ogg,wav,aiff", "protocol_whitelist": "none"}


class Audio(NamedTuple):
    """A decoded audio file."""

    samples: np.ndarray
    """(C, length) float64, with full scale at 1."""
    sample_rate: int


def read_audio(content: bytes, max_length: int) -> Audio:
    """Decode all samples of an audio file, whatever length its header declares.

    Raises:
        SampleError: If the file is truncated, corrupt or not audio, if it has over `max_length`
            samples per channel, or if its sample rate or channel count changes.
    """
    if content.startswith(b"OggS"):
        streams = audio_containers.split_ogg_chain(content)
    else:
        streams = [audio_containers.repair_data_size(content)]
    segments: list[Audio] = []
    length = 0
    for stream in streams:
        segments += _decode_with_libsndfile(stream, max_length) or _decode_with_ffmpeg(
            stream, max_length
        )
        length = sum(segment.samples.shape[1] for segment in segments)
        _validate_length(length, max_length)
    if not length:
        raise SampleError("the audio file has no samples")
    if len(layouts := {(rate, len(samples)) for samples, rate in segments}) > 1:
        raise SampleError(
            f"the audio's (sample rate, channel count) changes from {min(layouts)} to "
            f"{max(layouts)}; convert it to one of them"
        )
    if len(segments) == 1:
        return segments[0]
    return Audio(np.hstack([segment.samples for segment in segments]), segments[0].sample_rate)


def read_declared_length(content: bytes) -> int | None:
    """Return the length that libsndfile declares for an audio file, or None if it is unreadable."""
    import soundfile

    try:
        return int(soundfile.info(io.BytesIO(content)).frames)
    except soundfile.LibsndfileError:
        return None


def write_wav(audio: Audio) -> bytes:
    """Encode `audio` as a float32 WAV file."""
    import soundfile

    soundfile.write(file := io.BytesIO(), audio.samples.T, audio.sample_rate, "FLOAT", format="WAV")
    return file.getvalue()


def _validate_length(length: int, max_length: int) -> None:
    if length > max_length:
        raise SampleError(f"the audio has over {max_length} samples; split it into shorter files")


def _decode_with_libsndfile(content: bytes, max_length: int) -> list[Audio]:
    """Return the audio as one segment, or no segment if FFmpeg must decode `content`."""
    import soundfile

    if content.startswith((b"ID3", b"\xff", b"fLaC")):
        return []
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            # libsndfile decodes the padding byte of a GSM WAV as one more block.
            is_gsm_wav = (file.format, file.subtype) == ("WAV", "GSM610")
            if is_gsm_wav or file.subtype.startswith("MPEG"):
                return []
            _validate_length(file.frames, max_length)
            samples = file.read(file.frames, always_2d=True)
            _validate_decoded_length(len(samples), file.frames)
            return [Audio(samples.T, file.samplerate)]
    except soundfile.LibsndfileError:
        return []


def _validate_decoded_length(length: int, declared_length: int) -> None:
    if length < declared_length:
        raise audio_containers.make_truncation_error(
            f"{length} of its {declared_length} samples can be decoded"
        )


def _decode_with_ffmpeg(content: bytes, max_length: int) -> list[Audio]:
    """Return one segment for each decoded frame of the first audio stream."""
    import av

    try:
        with av.open(io.BytesIO(content), "r", container_options=_FFMPEG_OPTIONS) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise SampleError("the file has no audio stream in a supported codec")
            stream = container.streams.audio[0]
            segments, packets, has_invalid_tail = _decode_stream(container, max_length)
            if not segments:
                raise SampleError("not a readable audio file: none of its frames can be decoded")
            if container.format.name == "mp3":
                audio_containers.validate_mp3_frames(content, packets, segments[-1].sample_rate)
            elif container.format.name == "flac" and stream.duration:
                length = sum(segment.samples.shape[1] for segment in segments)
                _validate_decoded_length(length, stream.duration)
            elif has_invalid_tail:
                raise audio_containers.make_truncation_error("its last frame is invalid")
            return segments
    except av.FFmpegError as error:
        raise SampleError(
            "not a readable audio file; convert it to WAV, AIFF, FLAC, Ogg or MP3"
        ) from error


def _decode_stream(
    container: av.container.InputContainer, max_length: int
) -> tuple[list[Audio], list[bytes], bool]:
    """Return the first audio stream's frames and packets, and whether its last packet is invalid.

    Raises `SampleError` if an invalid packet lies between two frames.
    """
    import av

    stream = container.streams.audio[0]
    stream.codec_context.thread_count = 1
    stream.codec_context.options = (
        {"err_detect": "crccheck+explode"} if stream.name == "flac" else {}
    )
    segments: list[Audio] = []
    packets, length, has_invalid_packet = [], 0, False
    for packet in container.demux(stream):
        if packet.size:
            packets.append(bytes(packet))
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            # Concatenated MP3 files have tags between their frames.
            has_invalid_packet |= bool(segments) and not packets[-1].startswith(b"ID3")
            continue
        if frames and has_invalid_packet:
            raise SampleError(
                f"the audio file is corrupt after sample {length}; restore it from a copy"
            )
        for frame in frames:
            segments.append(Audio(_convert_to_float(frame), frame.sample_rate))
            length += frame.samples
        _validate_length(length, max_length)
    return segments, packets, has_invalid_packet


def _convert_to_float(frame: av.AudioFrame) -> np.ndarray:
    """Return the (C, length) float64 samples of `frame`, with full scale at 1."""
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    if samples.dtype.kind == "f":
        return samples.astype(np.float64)
    return samples / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
