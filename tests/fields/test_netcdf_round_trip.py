import base64
import io
import re
import shutil

import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
from PIL import Image

from tests.fields.helpers import assert_similar, make_climate, make_waves, tokenize
from tnf_core import TnfError, TokenStore


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A directory with `sst.nc`, and its model and store. A cloud masks part of one step."""
    directory = tmp_path_factory.mktemp("climate")
    (dataset := make_climate())["tos"][5, 8:, 10:14] = np.nan
    dataset.to_netcdf(directory / "sst.nc", encoding={"tos": {"_FillValue": 1e20}})
    tokenize(directory / "sst.nc", directory, tokens="24x8")
    return directory


def assert_restored(actual, expected):
    for name in expected.data_vars.keys() - {"time_bnds"}:
        assert_similar(actual[name], expected[name])
        actual = actual.assign({name: actual[name].copy(data=expected[name].values)})
    xr.testing.assert_identical(actual.reset_coords(), expected.reset_coords())


@pytest.mark.parametrize("extension", ["nc", "zarr"])
def test_decoded_file_has_the_mask_coordinates_and_attributes(tnf, run, tmp_path, extension):
    for _ in range(2):  # A rerun replaces its own output.
        tnf("decode", run / "tokens.zarr", output := tmp_path / f"result.{extension}")
    actual, expected = (xr.load_dataset(x, decode_times=False) for x in (output, run / "sst.nc"))
    assert_restored(actual, expected)
    assert "depth" in actual.coords
    if extension == "nc":
        with netCDF4.Dataset(output) as file:
            assert file["tos"]._FillValue == np.float32(1e20)
            assert file["tos"][:].mask.sum() == expected["tos"].isnull().sum()


def test_to_xarray_has_dates_and_reads_only_the_selected_rows(run, tmp_path):
    expected = xr.load_dataset(run / "sst.nc")
    assert_restored(TokenStore.open(run / "tokens.zarr").to_xarray(), expected)
    shutil.copytree(run / "tokens.zarr", tmp_path / "copy.zarr")
    lazy = TokenStore.open(tmp_path / "copy.zarr").to_xarray()["tos"]
    selection = {"time": [17, 5, 6], "lat": slice(None, None, -2), "lon": 11}
    assert_similar(lazy[selection], expected["tos"][selection])
    shutil.rmtree(tmp_path / "copy.zarr/tokens")
    with pytest.raises(TnfError):
        lazy[0].load()


def test_index_has_times_and_rows_have_masks(run):
    store, expected = TokenStore.open(run / "tokens.zarr"), xr.load_dataset(run / "sst.nc")
    assert store.index["time"].to_pylist() == [x.isoformat() for x in expected["time"].values]
    assert store.index["mask"].null_count == 19
    assert_similar(np.concatenate(store.decode_rows([4, 5])), expected["tos"][4:6])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_index_has_each_variables_errors_in_its_units(tnf, tmp_path, dtype):
    dataset = make_climate(10)
    levels = make_waves(10, 2, 16, 24) * np.array([1e-3, 1e-5])[:, None, None]
    dataset["q"] = ("time", "lev", "lat", "lon"), levels
    dataset["q"][3] = np.nan
    dataset.to_netcdf(source := tmp_path / "a.nc")
    flags = ["--variables", "tos,q", "--set", f"store.dtype={dtype}"]
    store = tokenize(source, tmp_path, *flags, tokens="2x4")
    for name in ("tos", "q"):
        errors = np.abs(store.to_xarray()[name].values - dataset[name].values).reshape(10, -1)
        errors = np.ma.masked_invalid(errors)
        for column, expected in {
            "rmse": (errors**2).mean(1) ** 0.5,
            "max_error": errors.max(1),
        }.items():
            actual = store.index[f"{name}_{column}"].to_numpy()
            np.testing.assert_allclose(actual, expected.filled(np.nan), rtol=0.01)


def test_geotiff_of_a_climate_grid_is_georeferenced(tnf, run, tmp_path):
    tnf("decode", run / "tokens.zarr", tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert (raster.crs, raster.xy(15, 2)) == ("EPSG:4326", (5, -60))
        assert_similar(raster.read(), xr.load_dataset(run / "sst.nc")["tos"])


def test_decode_replaces_no_other_data(tnf, run):
    store, content = run / "tokens.zarr", (run / "sst.nc").read_bytes()
    assert "--overwrite" in tnf("decode", store, run / "sst.nc", code=1).error
    assert "--overwrite" in tnf("decode", store, run, code=1).error
    assert "token store" in tnf("decode", store, store, "--overwrite", code=1).error
    assert "uint8" in tnf("decode", store, run / "a.mp4", code=1).error
    assert (run / "sst.nc").read_bytes() == content
    assert not (run / "a.mp4").exists()


def test_files_are_joined_in_order_of_time_despite_other_units(tnf, run, tmp_path):
    expected = xr.decode_cf(make_climate(12))
    (tmp_path / "in").mkdir()
    for name, steps, year in [("a", slice(6, 12), 1990), ("b", slice(0, 8), 2000)]:
        part = expected.isel(time=steps).drop_encoding().transpose("time", "lon", "lat", ...)
        encoding = {"time": {"units": f"hours since {year}-01-01"}}
        part.to_netcdf(tmp_path / f"in/{name}.nc", encoding=encoding)
    tnf("tokenize", tmp_path / "in/*.nc", store := tmp_path / "s.zarr", "--model", run / "model")
    assert_restored(
        TokenStore.open(store).to_xarray(), expected.transpose("time", "lon", "lat", ...)
    )


def test_files_on_other_grids_are_not_joined(tnf, tmp_path):
    make_climate(2).to_netcdf(tmp_path / "a.nc")
    (flipped := make_climate(2, first_step=2).isel(lat=slice(None, None, -1))).to_netcdf(
        tmp_path / "b.nc"
    )
    tokenize(tmp_path / "*.nc", tmp_path, "--tile", 8, tokens="4x8")
    store = tmp_path / "tokens.zarr"
    assert "not steps of one grid" in tnf("decode", store, tmp_path / "c.nc", code=1).error
    restored = TokenStore.open(store).to_xarray("b.nc")
    np.testing.assert_array_equal(restored["lat"], flipped["lat"])
    np.testing.assert_array_equal(restored["tos"].isnull(), flipped["tos"].isnull())


def test_zarr_attributes_that_netcdf_lacks_become_numbers_or_text(tnf, run, tmp_path):
    attrs = {"is_final": True, "tool": {"name": "x"}, "corners": [[0, 1], [2, 3]]}
    make_climate(1).assign_attrs(attrs).to_zarr(tmp_path / "a.zarr", consolidated=False)
    tnf("tokenize", tmp_path / "a.zarr", store := tmp_path / "s.zarr", "--model", run / "model")
    tnf("decode", store, tmp_path / "a.nc")
    restored = xr.load_dataset(tmp_path / "a.nc").attrs
    assert [restored[name] for name in attrs] == [1, '{"name": "x"}', "[[0, 1], [2, 3]]"]


def test_files_with_a_scalar_time_are_steps(tnf, run, tmp_path):
    expected = make_climate(3)
    for step in range(3):
        expected.isel(time=step).to_netcdf(tmp_path / f"{step}.nc")
    tnf("tokenize", tmp_path / "*.nc", store := tmp_path / "s.zarr", "--model", run / "model")
    assert_restored(TokenStore.open(store).to_xarray(), xr.decode_cf(expected))


def test_scenarios_with_the_same_times_are_decoded_separately(tnf, run, tmp_path):
    for name, offset in [("low", 0), ("high", 1)]:
        (tmp_path / "in" / name).mkdir(parents=True)
        (dataset := make_climate(3).assign_attrs(title=name))["tos"] += offset
        dataset.to_netcdf(tmp_path / "in" / name / "sst.nc")
    tnf("tokenize", tmp_path / "in", store := tmp_path / "s.zarr", "--model", run / "model")
    error = tnf("decode", store, tmp_path / "all.nc", code=1).error
    assert "different values at the time 2000-01-16" in error
    tnf("decode", store, tmp_path / "out")
    assert xr.load_dataset(tmp_path / "out/low_sst.nc").title == "low"
    assert TokenStore.open(store).to_xarray("high/sst.nc").title == "high"


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_append_adds_only_new_steps(tnf, run, tmp_path, zarr_format):
    options = {"zarr_format": zarr_format, "consolidated": False}
    make_climate(4).to_zarr(source := tmp_path / "sst.zarr", **options)
    command = ("tokenize", source, store := tmp_path / "s.zarr", "--model", run / "model")
    tnf(*command)
    xr.decode_cf(make_climate(3, first_step=4)).to_zarr(source, append_dim="time", **options)
    assert "--append" in tnf(*command, code=1).error
    tnf(*command, "--append")
    assert len(TokenStore.open(store)) == 7
    assert_restored(TokenStore.open(store).to_xarray(), xr.load_dataset(source, consolidated=False))


def test_report_shows_maps_and_escapes_names(tnf, tmp_path):
    dataset = make_climate(2).rename(tos="$x^<i>")
    dataset.to_zarr(source := tmp_path / "a<b>.zarr", consolidated=False)
    tokenize(source, tmp_path / "out", "--tile", 8, tokens="4x8")
    tnf("report", tmp_path / "out/tokens.zarr")
    page = (tmp_path / "out/report.html").read_text()
    assert "a&lt;b&gt;.zarr/2000-" in page and "<i>" not in page
    assert "<td>$x^&lt;i&gt;</td><td>K</td>" in page
    images = re.findall(r'image/png;base64,([^"]*)" alt="Row', page)
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(images[0]))).convert("RGB"))
    # The original, the reconstruction and the error each have a third of the width.
    assert all(np.ptp(panel, axis=2).max() > 100 for panel in np.array_split(pixels, 3, axis=1))


def test_tiles_of_variables_with_levels_and_invalid_time_units(tnf, tmp_path):
    shape = (3, 2, 20, 27)
    expected = xr.Dataset(
        {
            "q": (("time", "lev", "y", "x"), 1e-6 * make_waves(*shape)),
            "ps": (("time", "y", "x"), 1e5 + make_waves(3, 20, 27, seed=1).astype(float)),
        },
        {
            "time": ("time", [1.0, 2, 3], {"units": "days since 0000-00-00"}),
            "lev": ["top", "bottom"],
            "lat": (("y", "x"), make_waves(20, 27)),
        },
    )
    expected["q"][..., :8, :8] = expected["ps"][..., :8, :8] = np.nan
    expected.to_netcdf(source := tmp_path / "a.nc")
    store = tokenize(source, tmp_path, "--variables", "q,ps", "--tile", "8x8", tokens="4x24")
    assert (len(store), store.manifest.failures) == (3 * (3 * 4 - 1), 0)
    tnf("decode", tmp_path / "tokens.zarr", tmp_path / "result.nc")
    restored = xr.load_dataset(tmp_path / "result.nc", decode_times=False)
    assert_restored(restored, expected)
    window = {"y": slice(7, 17), "x": slice(23, 26)}
    xr.testing.assert_allclose(store.to_xarray()["q"][window], restored["q"][window], atol=1e-9)
