"""Audio files with unusual headers are read in full, and incomplete ones are rejected."""

import io
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile

from tnf_core.errors import SampleError
from tnf_core.kinds.loading import read_signal_path
from tnf_core.kinds.series import Series

LENGTH, SAMPLE_RATE = 40_000, 8000
SAMPLES = np.random.default_rng(0).integers(-8000, 8000, (LENGTH, 2)) / 32768
ID3_TAG = b"ID3\x03\0\0\0\0\x01\0" + bytes(128)


def encode_audio(file_format, subtype=None, samples=SAMPLES, sample_rate=SAMPLE_RATE):
    soundfile.write(file := io.BytesIO(), samples, sample_rate, subtype, format=file_format)
    return file.getvalue()


def encode_mp3_without_xing(samples, bit_rate):
    """Return an MP3 of mono `samples`, and its number of 576-sample frames."""
    options = {"write_xing": "0", "id3v2_version": "0"}
    with av.open(file := io.BytesIO(), "w", "mp3", options=options) as container:
        stream = container.add_stream("libmp3lame", SAMPLE_RATE, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate = SAMPLE_RATE
        packets = [*stream.encode(frame), *stream.encode(None)]
        container.mux(packets)
    return file.getvalue(), len(packets)


def read_samples(content, **settings):
    return Series(**settings).read(content, "wav").signal.T


def replace_bytes(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


@pytest.mark.parametrize(
    ("file_format", "subtype"),
    [
        *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_24", "FLOAT", "ULAW", "MS_ADPCM")),
        *(("FLAC", subtype) for subtype in ("PCM_S8", "PCM_16", "PCM_24")),
        *(("OGG", subtype) for subtype in ("VORBIS", "OPUS")),
        *((file_format, None) for file_format in ("RF64", "AIFF", "MP3")),
    ],
)
def test_complete_file_matches_libsndfile_and_truncated_file_fails(file_format, subtype):
    content = encode_audio(file_format, subtype)
    expected = soundfile.read(io.BytesIO(content))[0]
    tolerance = 1e-5 if file_format == "MP3" else 0
    for trailer in (b"", b"TAG" + b"title".ljust(125)):
        actual = read_samples(content + trailer, preprocessing_version=1)
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
    for byte_count in (len(content) // 2, len(content) - 20, len(content) - 8):
        with pytest.raises(SampleError, match="is truncated"):
            read_samples(content[:byte_count])


def test_gsm_wav_has_its_encoded_length():
    tone = np.sin(np.arange(3 * 320) / 5) / 2
    actual = read_samples(encode_audio("WAV", "GSM610", tone))[:, 0]
    assert len(actual) == len(tone)
    assert np.corrcoef(actual, tone)[0, 1] > 0.95


@pytest.mark.parametrize("data_size", [0, 4000, 4 * LENGTH + 44, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_incorrect_data_size_is_read_in_full(data_size):
    content = replace_bytes(encode_audio("WAV"), 40, data_size.to_bytes(4, "little"))
    if data_size != 4 * LENGTH + 44:
        content = replace_bytes(content, 4, min(data_size + 36, 2**32 - 1).to_bytes(4, "little"))
    np.testing.assert_array_equal(read_samples(content), SAMPLES)


@pytest.mark.parametrize("file_format", ["wav", "aiff", "flac"])
def test_file_written_to_a_pipe_is_read_in_full(file_format):
    class Pipe:
        write = (chunks := []).append

    codec = {"wav": "pcm_s16le", "aiff": "pcm_s16be", "flac": "flac"}[file_format]
    with av.open(Pipe(), "w", file_format) as container:
        stream = container.add_stream(codec, SAMPLE_RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray((SAMPLES * 32768).astype(np.int16).reshape(1, -1))
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    content = b"".join(Pipe.chunks)
    np.testing.assert_array_equal(read_samples(content), SAMPLES)
    if file_format == "flac":
        with pytest.raises(SampleError, match="is truncated"):
            read_samples(content[: len(content) // 2])


def test_metadata_chunk_after_the_samples_is_not_audio():
    content = encode_audio("WAV") + b"LIST\x0c\0\0\0INFOINAM\0\0\0\0"
    np.testing.assert_array_equal(read_samples(content), SAMPLES)


def test_mp3_without_xing_header_is_read_past_its_estimated_length():
    start, start_frame_count = encode_mp3_without_xing(SAMPLES[:2000, 0], 64_000)
    end, end_frame_count = encode_mp3_without_xing(SAMPLES[2000:9000, 0], 16_000)
    content = start + end
    assert len(read_samples(content)) == 576 * (start_frame_count + end_frame_count)
    with pytest.raises(SampleError, match="new store"):
        read_samples(content, preprocessing_version=1)
    for truncated in (content[:-10], content[: len(start) + 1]):
        with pytest.raises(SampleError, match="is truncated"):
            read_samples(truncated)


@pytest.mark.parametrize("file_format", ["OGG", "MP3"])
def test_concatenated_files_are_read_in_full(file_format):
    content = (ID3_TAG if file_format == "MP3" else b"") + encode_audio(file_format)
    assert 2 * LENGTH <= len(read_samples(2 * content)) < 2 * LENGTH + 6 * 576
    with pytest.raises(SampleError, match="sample rate"):
        read_samples(content + encode_audio(file_format, sample_rate=16000))


@pytest.mark.parametrize("file_format", ["FLAC", "OGG", "MP3"])
def test_zeroed_block_fails(file_format):
    content = encode_audio(file_format)
    with pytest.raises(SampleError, match=r"truncated|corrupt"):
        read_samples(replace_bytes(content, len(content) // 2, bytes(4096)))


@pytest.mark.parametrize("file_format", ["WAV", "FLAC"])
def test_audio_over_the_length_limit_fails(file_format):
    with pytest.raises(SampleError, match="over 1048576 samples"):
        read_samples(encode_audio(file_format, samples=np.zeros(2**20 + 1)))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\nother.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_does_not_open_another_file(tmp_path, monkeypatch, playlist):
    (tmp_path / "other.mp3").write_bytes(encode_audio("MP3"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SampleError, match="not a readable audio file"):
        read_samples(playlist.encode())


def test_opus_is_read_and_unsupported_audio_is_a_failure(tmp_path):
    (tmp_path / "a.opus").write_bytes(encode_audio("OGG", "OPUS"))
    assert read_signal_path(Series(), tmp_path / "a.opus").signal.shape == (2, LENGTH)
    with av.open(tmp_path / "a.m4a", "w") as container:
        stream = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with pytest.raises(SampleError, match="convert it to WAV"):
        read_signal_path(Series(), tmp_path / "a.m4a")


def test_signal_types_do_not_import_audio_libraries():
    script = "import sys, tnf_core.kinds; assert not {'av', 'soundfile'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
