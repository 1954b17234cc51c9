from fractions import Fraction

import av
import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from tests.fields.helpers import assert_similar, make_waves, read_signals, resolve_input, tokenize
from tnf_core import TnfError
from tnf_core.formats.fields.registry import open_source

TRANSFORM = rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)
PATIENT_NAME = "Lovelace^Ada"


def write_geotiff(path, values, **options):
    count, height, width = values.shape
    options |= {"crs": "EPSG:32633", "transform": TRANSFORM, "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", width, height, count, **options) as raster:
        raster.write(values)


def test_geotiff_keeps_its_type_nodata_and_georeference(tnf, tmp_path):
    values = (100 + 200 * make_waves(3, 40, 50)).clip(1, 255).astype(np.uint8)
    values[:, :16, :20] = 0
    write_geotiff(tmp_path / "a.tif", values, nodata=0)
    store = tokenize(tmp_path / "a.tif", tmp_path, "--tile", 16, tokens="16x16")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "result.tif")
    with rasterio.open(tmp_path / "result.tif") as raster:
        assert (raster.crs, raster.transform, raster.nodata) == ("EPSG:32633", TRANSFORM, 0)
        assert [color.name for color in raster.colorinterp] == ["red", "green", "blue"]
        restored = raster.read()
    assert restored.dtype == np.uint8
    np.testing.assert_array_equal(restored == 0, values == 0)
    assert_similar(restored, values)
    band = store.to_xarray()["band_2"]
    assert (band["x"][0], band["y"][0]) == TRANSFORM @ (0.5, 0.5)


def test_geotiff_scale_offset_and_alpha_are_applied(tmp_path):
    values = np.full((2, 6, 8), 255, np.uint8)
    values[0], values[1, 0] = np.arange(8), 0
    write_geotiff(path := tmp_path / "a.tif", values, alpha="yes")
    with rasterio.open(path, "r+") as raster:
        raster.scales, raster.offsets = (0.5, 1), (-3, 0)
    expected = np.where(values[1], values[0] * 0.5 - 3, np.nan)
    np.testing.assert_array_equal(read_signals(path)[1], expected[None, None])


def test_each_nifti_keeps_its_own_shape_and_affine(tnf, tmp_path):
    (tmp_path / "in").mkdir()
    for index, shape in enumerate([(20, 16, 12, 2), (16, 18, 5, 3)]):
        affine = np.array([[0, -2, 0, index], [2, 0, 0, 5], [0, 0, 3, -7], [0, 0, 0, 1]])
        image = nibabel.Nifti1Image(50 + 9 * make_waves(*shape), affine, dtype=np.int16)
        image.header.set_zooms((2, 2, 3, 1.5))
        image.header.set_xyzt_units("mm", "sec")
        image.to_filename(tmp_path / f"in/{index}.nii.gz")
    tokenize(tmp_path / "in", tmp_path, "--tile", 8, preset="volume", tokens="8x32")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "out")
    for name in ("0.nii.gz", "1.nii.gz"):
        actual, expected = (
            nibabel.load(tmp_path / directory / name) for directory in ("out", "in")
        )
        assert_similar(actual.get_fdata(), expected.get_fdata())
        np.testing.assert_array_equal(actual.affine, expected.affine)
        assert actual.header.get_zooms() == expected.header.get_zooms()
        assert actual.header.get_xyzt_units() == ("mm", "sec")
    assert "directory" in tnf("decode", tmp_path / "tokens.zarr", tmp_path / "a.nii", code=1).error


def test_sample_dim_makes_slices_of_a_volume(tmp_path):
    nibabel.save(nibabel.Nifti1Image(values := make_waves(5, 6, 9), None), tmp_path / "a.nii")
    signals = read_signals(tmp_path / "a.nii", sample_dim="z")[1]
    np.testing.assert_array_equal(signals[:, 0], values.transpose(2, 0, 1))


def write_series(directory, hounsfield, series_number=1, slice_indices=None):
    """Write coronal slices 3 mm apart, whose names and instance numbers are in another order."""
    directory.mkdir(exist_ok=True)
    series_uid = generate_uid()
    for index in slice_indices or range(len(hounsfield)):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SeriesInstanceUID = CTImageStorage, series_uid
        dataset.PatientName, dataset.PatientID, dataset.Modality = PATIENT_NAME, "ID-8675309", "CT"
        dataset.SeriesNumber, dataset.InstanceNumber = series_number, index * 5 % len(hounsfield)
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
        dataset.ImagePositionPatient, dataset.PixelSpacing = [10, 20 + 3 * index, 30], [0.5, 0.75]
        dataset.RescaleSlope, dataset.RescaleIntercept = 2, -1000 - 2 * index
        pixels = (hounsfield[index] + 1000 + 2 * index) / 2
        dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        path = directory / f"IM{series_number}{dataset.InstanceNumber:03}"
        dataset.save_as(path, enforce_file_format=True)


def test_dicom_series_becomes_a_nifti_without_identifiers(tnf, tmp_path):
    hounsfield = 2 * (200 * make_waves(8, 16, 24)).round()
    write_series(tmp_path / "scan", hounsfield)
    np.testing.assert_array_equal(read_signals(tmp_path / "scan")[1][0, 0], hounsfield)
    store = tokenize(tmp_path / "scan", output := tmp_path / "run", "--tile", 8, tokens="8x32")
    tnf("decode", output / "tokens.zarr", output / "result.nii.gz")
    image = nibabel.load(output / "result.nii.gz")
    assert_similar(image.get_fdata(), hounsfield.T)
    # Column 4, row 2 and slice 1 are at (13, 23, 29) in DICOM's LPS coordinates.
    np.testing.assert_allclose(image.affine @ [4, 2, 1, 1], [-13, -23, 29, 1])
    contents = [path.read_bytes() for path in output.rglob("*") if path.is_file()]
    for content in [*contents, str(store.index.to_pylist()).encode()]:
        assert b"Lovelace" not in content and b"8675309" not in content


def test_one_of_several_dicom_series_must_be_selected(tmp_path):
    write_series(tmp_path, np.zeros((4, 6, 6)))
    write_series(tmp_path, expected := np.full((3, 5, 5), 8), series_number=2)
    with pytest.raises(TnfError, match=r"series_1 \(4 files\), series_2 \(3 files\)"):
        resolve_input(tmp_path)
    np.testing.assert_array_equal(read_signals(tmp_path, variables="series_2")[1][0, 0], expected)


def test_dicom_series_with_a_missing_slice_has_no_affine(tmp_path):
    write_series(tmp_path, np.zeros((6, 4, 4)), slice_indices=[0, 1, 2, 4, 5])
    description = open_source(str(tmp_path)).description
    assert "affine" not in description.geometry
    assert description.read_coordinate("z").tolist() == [20, 23, 26, 32, 35]


def write_video(path, frame_count):
    """Write a clip that has B-frames, and a key frame every 6 frames."""
    frames = (128 + 100 * make_waves(frame_count, 32, 48, 3)).astype(np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", Fraction(30000, 1001), {"g": "6", "bf": "2"})
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def read_video(path):
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.stack(frames), container.streams.video[0].average_rate


@pytest.mark.parametrize("extension", ["mp4", "mkv", "avi"])
def test_seeking_gives_the_frames_of_sequential_decoding(tmp_path, extension):
    write_video(path := tmp_path / f"a.{extension}", 30)
    expected, source = read_video(path)[0], open_source(str(path))
    for start, stop in [(20, 30), (0, 5), (5, 9), (10, 11), (25, 28), (7, 19)]:
        frames = source.read_region("rgb", {"time": slice(start, stop)})
        np.testing.assert_array_equal(frames, expected[start:stop])
    part = source.read_region("rgb", {"time": slice(3, 8), "x": slice(5, 9)})
    np.testing.assert_array_equal(part, expected[3:8, :, 5:9])


def test_video_keeps_its_frame_count_and_rate(tnf, tmp_path):
    write_video(tmp_path / "a.mp4", 14)
    tokenize(tmp_path / "a.mp4", tmp_path, "--tile", "4x16x16", preset="video", tokens="16x32")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "result.mp4")
    frames, frame_rate = read_video(tmp_path / "result.mp4")
    assert frame_rate == Fraction(30000, 1001)
    assert_similar(frames, read_video(tmp_path / "a.mp4")[0], 0.15)


def test_one_axis_npy_round_trip(tnf, tmp_path):
    np.save(tmp_path / "a.npy", expected := make_waves(1000))
    tokenize(tmp_path / "a.npy", tmp_path, "--tile", 64, tokens="2x8")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "result.npy")
    assert_similar(np.load(tmp_path / "result.npy"), expected)
