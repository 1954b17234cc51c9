"""An array whose axis order is ambiguous is rejected with the setting that resolves it."""

import io
import tarfile

import numpy as np
import pytest
from skimage.data import shepp_logan_phantom
from skimage.transform import radon, resize

from tnf_core.errors import SampleError
from tnf_core.formats.npy import write_array, write_arrays
from tnf_core.kinds.ct import CT
from tnf_core.kinds.series import Series

ANGLES = np.linspace(0, np.pi, 33, endpoint=False)


def make_array(*shape):
    return np.random.default_rng(0).random(shape)


def read_sinogram(sinogram, angles=ANGLES):
    reading = CT(size=33).read(write_arrays(sinogram=sinogram, angles=angles), "npz")
    return reading.signal.values[0].numpy()


@pytest.mark.parametrize("shape", [(1, 3), (2, 30), (9, 128), (12, 1000)])
def test_much_shorter_axis_is_the_channel_axis(shape):
    array = make_array(*shape)
    for stored in (array, array.T):
        np.testing.assert_array_equal(Series().read(write_array(stored), "npy").signal, array)


@pytest.mark.parametrize("shape", [(64, 50), (24, 321), (3, 5)])
def test_ambiguous_series_needs_a_channel_count(shape):
    content = write_array(array := make_array(*shape))
    with pytest.raises(SampleError, match=f"signal.channels={shape[0]} .*channels={shape[1]} "):
        Series().read(content, "npy")
    np.testing.assert_array_equal(Series(channels=shape[0]).read(content, "npy").signal, array)
    np.testing.assert_array_equal(Series(channels=shape[1]).read(content, "npy").signal, array.T)


def test_run_on_a_packed_ambiguous_array_names_the_setting(tnf, tmp_path):
    np.save(tmp_path / "all.npy", make_array(12, 10, 6))
    tnf("pack", tmp_path / "all.npy", tmp_path / "shards")
    arguments = [tmp_path / "shards", "--preset", "series", "--steps", 2]
    assert "signal.channels=10" in tnf("run", *arguments, tmp_path / "first", code=1).error


def test_square_sinogram_with_missing_projections_is_oriented_by_its_means():
    image = np.pad(resize(shepp_logan_phantom(), (23, 23)), 5)
    sinogram = radon(image, np.degrees(ANGLES)).T / 33
    sinogram[::2] = np.nan
    for stored in (sinogram, sinogram.T):
        np.testing.assert_array_equal(read_sinogram(stored), sinogram)


def test_missing_projections_do_not_change_the_centering_of_the_others():
    image = np.pad(resize(shepp_logan_phantom(), (22, 22)), 5)
    sinogram = radon(image, np.degrees(ANGLES)).T / 32
    expected = read_sinogram(sinogram[1:], ANGLES[1:, None])
    assert not np.allclose(expected, sinogram[1:])
    sinogram[0] = np.nan
    np.testing.assert_array_equal(read_sinogram(sinogram)[1:], expected)


def test_ambiguous_square_sinogram_needs_the_shape_of_its_angles():
    sinogram = make_array(33, 33)
    with pytest.raises(SampleError, match=r"\(33, 1\) for rows"):
        read_sinogram(sinogram)
    np.testing.assert_array_equal(read_sinogram(sinogram, ANGLES[:, None]), sinogram)
    np.testing.assert_array_equal(read_sinogram(sinogram, ANGLES[None]), sinogram.T)


def test_sinogram_shape_error_reports_the_stored_shape():
    with pytest.raises(SampleError, match=r"has shape \(5, 40\)"):
        read_sinogram(make_array(5, 40))


def test_pack_of_a_tall_array_needs_the_series_axis(tnf, tmp_path):
    np.save(source := tmp_path / "all.npy", array := make_array(40, 3))
    assert "--series columns" in tnf("pack", source, tmp_path / "rows", code=1).error
    for axis, expected in {"rows": array, "columns": array.T}.items():
        tnf("pack", source, tmp_path / axis, "--series", axis)
        with tarfile.open(next((tmp_path / axis).glob("*.tar"))) as tar:
            actual = [np.load(io.BytesIO(tar.extractfile(member).read())) for member in tar]
        np.testing.assert_array_equal(actual, expected)
