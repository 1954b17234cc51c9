import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from pipeline.inputs.readers.factory import open_shard
from pipeline.stages.fit.field_dataset import FieldDataset
from pipeline.stages.tokenize.work_units import (
    compute_unit_count,
    parse_work_unit,
    split_work_units,
)
from tests import data
from tests.fields.helpers import make_climate, make_waves, read_signals, resolve_input
from tnf_core import TnfError


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_packed_and_unwritten_values_match_netcdf4(tmp_path, file_format):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=file_format) as file:
        for dim, length in {"time": 9, "y": 6, "x": 7}.items():
            file.createDimension(dim, length)
        packed = file.createVariable("packed", "i2", ("time", "y", "x"), fill_value=-99)
        packed.setncatts({"scale_factor": 0.01, "add_offset": 280.0})
        packed[:] = np.ma.masked_less(280 + make_waves(9, 6, 7), 279.7)
        file.createVariable("partial", "f4", ("time", "y", "x"))[:, :5] = make_waves(9, 5, 7)
        expected = np.stack([file[name][:].filled(np.nan) for name in file.variables], axis=1)
    signal_type, signals = read_signals(path)
    np.testing.assert_allclose(signals, expected)
    np.testing.assert_array_equal(signal_type.get_static_mask(), np.isnan(expected).all(axis=0))
    extremes = [function(expected, axis=(0, 2, 3)) for function in (np.nanmin, np.nanmax)]
    np.testing.assert_allclose(signal_type.range, np.transpose(extremes))


def test_levels_become_channels_wherever_their_axis_is(tmp_path):
    values = make_waves(6, 9, 7, 3)
    dataset = xr.Dataset(
        {
            "u": (("lat", "time", "lon", "plev"), values),
            "area": (("lat", "lon"), values[:, 0, :, 0]),
        }
    )
    dataset.to_netcdf(tmp_path / "a.nc")
    signal_type, signals = read_signals(tmp_path / "a.nc")
    np.testing.assert_array_equal(signals, values.transpose(1, 3, 0, 2))
    assert signal_type.list_channels()[2] == ("u", {"plev": 2})
    assert signal_type.has_shared_grid


def test_hdf5_group_without_dimension_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["run/density"] = values = make_waves(8, 10, 10)
    signal_type, signals = read_signals(tmp_path / "a.h5")
    assert signal_type.variables == ("run/density",)
    np.testing.assert_array_equal(signals[:, 0], values)


@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_tiles_with_channels_last(tmp_path, order):
    values = make_waves(2, 12, 20, 3).astype(">f4", order=order)
    np.save(tmp_path / "a.npy", values)
    _, signals = read_signals(tmp_path / "a.npy", tile="12x12")
    expected = [step[:, x : x + 12] for step in values for x in (0, 8)]
    np.testing.assert_array_equal(signals, np.moveaxis(expected, -1, 1))


def test_zarr_array_outside_a_group(tmp_path):
    zarr.create_array(tmp_path / "cube", data=(values := make_waves(8, 5, 6)), zarr_format=2)
    np.testing.assert_array_equal(read_signals(tmp_path / "cube")[1][:, 0], values)


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({"a": "time y x", "b": "time lev y x"}, {}, r"a\(time, y, x\), b\(.*--variables"),
        ({"a": "run member y x"}, {}, "along run or member; select one with --sample-dim"),
        ({"a": "time y x"}, {"variables": "b"}, r"no variable 'b', only a\("),
        ({"a": "time y x"}, {"sample_dim": "step"}, "the dimensions are time, y, x"),
        ({"a": "time y x", "b": "y x"}, {"variables": "a,b"}, "b has .* without time"),
        ({"a": "y x"}, {"axes": 3}, "a grid of 3 axes"),
    ],
)
def test_ambiguous_or_invalid_selection_names_the_option(tmp_path, variables, settings, message):
    arrays = {
        name: (dims.split(), np.ones([3] * len(dims.split()))) for name, dims in variables.items()
    }
    xr.Dataset(arrays).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(TnfError, match=message):
        resolve_input(tmp_path / "a.nc", **settings)


def test_files_in_different_units_are_rejected(tmp_path):
    make_climate().to_netcdf(tmp_path / "a.nc")
    (celsius := make_climate(first_step=20))["tos"].attrs["units"] = "degC"
    celsius.to_netcdf(tmp_path / "b.nc")
    with pytest.raises(TnfError, match=r"b\.nc: tos has the units 'degC'.*'K'"):
        resolve_input(tmp_path)


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_truncated_netcdf_is_an_error(tnf, tmp_path, file_format):
    make_climate().to_netcdf(path := tmp_path / "a.nc", format=file_format)
    path.write_bytes(path.read_bytes()[:-3000])
    assert "truncated" in tnf("fit", path, tmp_path / "model", "--preset", "field", code=1).error


def test_missing_extra_is_named_with_its_install_command(tmp_path):
    (tmp_path / "a.nii").touch()
    script = "import sys; sys.modules['nibabel'] = None; from jobs.cli.main import main; main()"
    arguments = ["fit", tmp_path / "a.nii", tmp_path / "model", "--preset", "volume"]
    command = [sys.executable, "-c", script, *arguments, "--set", "run.executor=inline"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=data.ROOT)
    assert "pip install 'tnf[nifti]'" in result.stderr


def test_work_units_consist_of_whole_chunks(tmp_path):
    dataset = xr.Dataset({"a": (("time", "y", "x"), np.ones((48, 64, 128), np.float32))})
    dataset.to_zarr(
        tmp_path / "a.zarr", encoding={"a": {"chunks": (24, 32, 64)}}, consolidated=False
    )
    (shard,), config = resolve_input(tmp_path / "a.zarr", tile="8")
    refs = open_shard(shard).list_samples(config)
    units = split_work_units(refs, compute_unit_count(refs, 512))
    assert len(units) == 8
    for unit in units:
        keys = (ref.key.replace("/y=", ",").replace("x=", "") for ref in parse_work_unit(unit))
        starts = np.array([key.removeprefix("a.zarr/").split(",") for key in keys], int)
        assert len(np.unique(starts // (24, 32, 64), axis=0)) == 1


def test_source_that_is_rewritten_after_listing_is_detected(tmp_path):
    np.save(path := tmp_path / "a.npy", make_waves(9, 8, 8))
    (shard,), config = resolve_input(path)
    refs = open_shard(shard).list_samples(config)
    np.save(path, make_waves(10, 8, 8, seed=1))
    with pytest.raises(TnfError, match="changed while it was read"):
        next(open_shard(shard, signal_type=config.signal).read_samples(refs, True))


def list_split_values(source, **settings):
    """Return the distinct values in the held-out signals and in the training signals."""
    shards, config = resolve_input(source, range=[(0, 1)], **settings)
    dataset = FieldDataset(shards, config)
    training = list(dataset.sample_subset(10_000).values())
    return [
        set(np.floor(signals).ravel().tolist()) for signals in (dataset.get_held_out(), training)
    ]


def test_last_steps_are_held_out_with_all_of_their_tiles(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(20)[:, None, None] + make_waves(20, 16, 16) ** 2)
    assert list_split_values(tmp_path, tile="8") == [{18, 19}, set(range(18))]


def test_last_file_is_held_out_if_there_are_no_steps(tmp_path):
    for index in range(4):
        np.save(tmp_path / f"{index}.npy", index + make_waves(16, 16) ** 2)
    assert list_split_values(tmp_path, tile="8") == [{3}, {0, 1, 2}]


def test_one_grid_holds_out_a_central_slab(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40)[:, None] // 8 + make_waves(40, 32) ** 2)
    assert list_split_values(tmp_path, tile="8") == [{2}, {0, 1, 3, 4}]
