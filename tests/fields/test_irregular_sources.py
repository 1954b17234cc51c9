"""Sources that are rewritten in place, incomplete, nested in groups, or on another grid."""

from fractions import Fraction

import av
import h5py
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from pipeline.inputs.csv.named_columns import NamedColumns
from tests.fields.helpers import assert_similar, make_climate, make_waves, read_signals, tokenize
from tests.fields.test_other_round_trips import write_series
from tnf_core import TnfError, TokenStore
from tnf_core.errors import SampleError
from tnf_core.kinds import CT

TRANSFORM = rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)


@pytest.fixture(scope="module")
def tile_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiles")
    make_climate(4).to_netcdf(directory / "sst.nc")
    tokenize(directory / "sst.nc", directory, "--tile", 8, tokens="4x8")
    return directory / "model"


def write_raster(path, values, **options):
    shape = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with rasterio.open(path, "w", driver="GTiff", dtype=values.dtype, **shape, **options) as raster:
        raster.write(values)


def test_append_sees_region_writes_to_a_zarr(tnf, tile_model, tmp_path):
    expected, source = make_climate(4), tmp_path / "sst.zarr"
    (preallocated := expected.copy(deep=True))["tos"][2:] = np.nan
    preallocated.to_zarr(source, consolidated=False)
    command = ("tokenize", source, store := tmp_path / "s.zarr", "--model", tile_model, "--append")
    tnf(*command)
    (array := zarr.open_array(source / "tos", mode="r+"))[2:] = expected["tos"].values[2:]
    for _ in range(2):
        tnf(*command)
        assert len(TokenStore.open(store)) == 4 * 6
    assert_similar(TokenStore.open(store).to_xarray()["tos"], expected["tos"])
    array[1, 10, 10] += 1
    assert "has changed since it was stored" in tnf(*command, code=1).error
    tnf(*command, "--set", "run.compare_stored=false")
    assert len(TokenStore.open(store)) == 4 * 6


def test_step_without_values_does_not_shift_an_array(tnf, tmp_path):
    (expected := make_waves(4, 16, 24))[1] = np.nan
    np.save(tmp_path / "in.npy", expected)
    tokenize(tmp_path / "in.npy", tmp_path, "--tile", "8x8", tokens="4x8")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "out.npy")
    assert_similar(np.load(tmp_path / "out.npy"), expected)


def test_shared_grid_rejects_other_coordinates(tmp_path):
    make_climate(8).to_netcdf(tmp_path / "train.nc")
    signal_type, _ = read_signals(tmp_path / "train.nc")
    make_climate(1).isel(lat=slice(None, None, -1)).to_netcdf(tmp_path / "flipped.nc")
    with pytest.raises(TnfError, match=r"lat \(-60.0 to 60.0\) differs"):
        signal_type.load_file(tmp_path / "flipped.nc")


def test_group_inherits_coordinates_and_attributes(tmp_path):
    expected, path = make_climate(2), tmp_path / "sst.nc"
    expected.drop_vars("tos").to_netcdf(path)
    xr.Dataset({"tos": expected["tos"].variable}).to_netcdf(path, "a", group="ocean/surface")
    signal_type, signals = read_signals(path)
    np.testing.assert_array_equal(signals[:, 0], expected["tos"])
    grid = signal_type.get_grid()
    np.testing.assert_array_equal(grid.read_coordinate("lat"), expected["lat"])
    assert "time_bnds" in grid.coords and grid.attrs["title"] == "Synthetic"


def test_group_of_axes_is_not_a_choice(tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file["steps"], file["axes/x"] = np.arange(3), np.arange(24.0)
        file["fields/density"] = expected = make_waves(3, 16, 24)
    for variables in ([], ["/fields/density"]):
        _, signals = read_signals(tmp_path / "run.h5", variables=variables)
        np.testing.assert_array_equal(signals[:, 0], expected)


def test_bands_are_tagged_with_their_time(tnf, tile_model, tmp_path):
    tnf("decode", tile_model.parent / "tokens.zarr", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as raster:
        assert raster.tags(2)["time"] == "2000-02-16T00:00:00"


def test_rasters_of_one_grid_are_stacked(tnf, tmp_path):
    expected, names = make_waves(2, 16, 24), ["june.tif", "september.tif"]
    (source := tmp_path / "in").mkdir()
    for name, values in zip(names, expected, strict=True):
        write_raster(source / name, values[None], crs="EPSG:32633", transform=TRANSFORM)
    tokenize(source, tmp_path, "--tile", 8, tokens="4x8")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "out.nc")
    actual = xr.load_dataset(tmp_path / "out.nc")
    assert actual["source"].values.tolist() == names
    assert_similar(actual["band_1"], expected)


def test_control_points_and_rpcs_are_restored(tnf, tmp_path):
    points = [(0, 0, 10, 50, 1), (0, 24, 11, 50, 2), (16, 0, 10, 49, 3)]
    coefficients = np.arange(20.0).tolist()
    rpcs = RPC(1, 2, 3, 4, *[coefficients] * 2, 5, 6, 7, 8, *[coefficients] * 2, 9, 10)
    options = {"gcps": [GroundControlPoint(*x) for x in points], "rpcs": rpcs, "crs": "EPSG:4326"}
    write_raster(source := tmp_path / "in.tif", make_waves(1, 16, 24), **options)
    tokenize(source, tmp_path, "--tile", 8, tokens="4x8")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "out.tif")
    with rasterio.open(source) as expected, rasterio.open(tmp_path / "out.tif") as actual:
        assert [(x.row, x.col, x.x, x.y, x.z) for x in actual.gcps[0]] == points
        assert (actual.gcps[1], actual.rpcs) == (expected.gcps[1], expected.rpcs)


def test_video_keeps_frame_times_and_display_properties(tnf, tmp_path):
    milliseconds, hlg_transfer = [0, 33, 67, 100, 200, 300, 450, 600], 18
    with av.open(tmp_path / "in.mkv", "w") as container:
        stream = container.add_stream("libx264", 30)
        stream.cctx.width, stream.cctx.height, stream.cctx.time_base = 24, 16, Fraction(1, 1000)
        stream.cctx.sample_aspect_ratio, stream.cctx.color_trc = Fraction(4, 3), hlg_transfer
        for timestamp, values in zip(milliseconds, make_waves(8, 16, 24, 3), strict=True):
            frame = av.VideoFrame.from_ndarray((128 + 100 * values).astype(np.uint8))
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    tokenize(tmp_path / "in.mkv", tmp_path, "--tile", "4x8x8", preset="video", tokens="4x8")
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "out.mp4")
    with av.open(tmp_path / "out.mp4") as container:
        assert [round(1000 * frame.time) for frame in container.decode(video=0)] == milliseconds
        stream = container.streams.video[0]
        assert (stream.sample_aspect_ratio, stream.cctx.color_trc) == (Fraction(4, 3), hlg_transfer)


def test_ct_reads_a_dicom_slice(tmp_path):
    write_series(tmp_path, expected := 2 * (200 * make_waves(1, 16, 16)).round())
    content = next(tmp_path.iterdir()).read_bytes()
    np.testing.assert_array_equal(CT(size=16).read(content, "dcm").signal, expected)
    with pytest.raises(SampleError, match="cannot read the DICOM file"):
        CT(size=16).read(content[:-9], "dcm")


def test_column_name_may_have_spaces_for_underscores():
    table = NamedColumns(b"Lat,Air Temperature\n1,2\n", "stations.csv")
    assert table.find_column(["air_temperature"]) == "Air Temperature"
