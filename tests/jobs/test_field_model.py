"""`--ratio`, the decoder of a shared grid, and completion from a table of stations."""

import numpy as np
import pytest
import xarray as xr
from PIL import Image
from scipy.ndimage import gaussian_filter

from tests import data
from tests.jobs.test_learning import TINY
from tnf_core import Encoder, Tokenizer, TokenStore
from tnf_core.config import Config
from tnf_core.kinds import Field

LATITUDES, LONGITUDES = np.linspace(50, 20, 16), np.linspace(230, 276, 24)


def make_temperatures(count, seed, shape=(16, 24)):
    """Return a rough climatology plus smooth anomalies of std 1, with NaN in the first corner."""
    noise = np.random.default_rng(seed).normal(size=(count, *shape))
    anomalies = gaussian_filter(noise, 1.5, axes=(1, 2), mode="wrap")
    values = 280 + np.random.default_rng(0).normal(0, 3, shape) + anomalies / anomalies.std()
    values[:, :4, :5] = np.nan
    return values.astype(np.float32)


TRAIN, TEST = make_temperatures(30, 1), make_temperatures(12, 2)


def compute_rmse(errors):
    return np.sqrt(np.nanmean(np.square(np.asarray(errors))))


def fit_and_learn(tnf, directory, dataset, *options):
    dataset.to_netcdf(directory / "train.nc")
    tnf("fit", directory / "train.nc", directory / "model", "--preset", "field", *options)
    tnf(
        "tokenize",
        directory / "train.nc",
        directory / "tokens.zarr",
        "--model",
        directory / "model",
    )
    tnf("learn", directory / "tokens.zarr", directory, "--only", "encoder", "--steps", 40)
    return directory


@pytest.fixture(scope="module")
def run(tnf, tmp_path_factory):
    dataset = xr.Dataset(
        {"tas": (("time", "lat", "lon"), TRAIN, {"units": "K"})},
        {"time": np.arange(30), "lat": LATITUDES, "lon": LONGITUDES},
    )
    return fit_and_learn(tnf, tmp_path_factory.mktemp("run"), dataset, "--ratio", 8, "--steps", 30)


def infer_table(tnf, run, directory, text, *options, code=0):
    (directory / "stations.csv").write_text(text)
    result = tnf("infer", run, directory / "stations.csv", directory / "out", *options, code=code)
    return result if code else (xr.load_dataset(directory / "out/stations.nc"), result.log)


def format_stations(is_observed, values):
    return "time,Latitude,Longitude,tas\n" + "".join(
        f"{step},{LATITUDES[row]},{LONGITUDES[column] - 360},{values[step, row, column]}\n"
        for step, row, column in zip(*is_observed.nonzero(), strict=True)
    )


@pytest.mark.parametrize("ratio", [3, 16, 64])
@pytest.mark.parametrize("size", [(1024,), (37, 49), (64, 64), (721, 1440), (8, 64, 64)])
@pytest.mark.parametrize("channels", [1, 3, 42])
def test_ratio_nearly_fills_its_budget(size, channels, ratio):
    token_count, token_dim = Config(signal=Field(size=size, channels=channels), ratio=ratio).tokens
    assert 0.88 < token_count * token_dim / (np.prod(size) * channels // ratio) <= 1


def test_ratio_replaces_the_tokens_of_a_preset_and_conflicts_with_explicit_tokens(tnf, run):
    config = data.make_config("ratio=12", "signal.size=32", preset="image-f8c16", base=[])
    assert np.prod(config.tokens) == 3 * 32 * 32 // 12
    arguments = ("tokenize", run / "train.nc", run / "other.zarr", "--model", run / "model")
    assert "only one" in tnf(*arguments, "--ratio", 8, "--tokens", "4x4", code=1).error
    assert "tokens" in tnf(*arguments, "--ratio", 16, code=1).error
    tnf(*arguments, "--ratio", 8)
    assert TokenStore.open(run / "other.zarr").read([0]).numel() == 16 * 24 // 8


def test_new_steps_have_under_half_the_error_of_pca(run):
    tokenizer, mean = Tokenizer.load(run / "model"), TRAIN.mean(axis=0)
    train, test = (
        np.nan_to_num(values - mean).reshape(len(values), -1) for values in (TRAIN, TEST)
    )
    basis = np.linalg.svd(train, full_matrices=False).Vh
    decoded = tokenizer.decode(tokenizer.encode(TEST[:, None]))[:, 0].numpy()
    assert compute_rmse(decoded - TEST) < compute_rmse(test @ basis.T @ basis - test) / 2


def test_varying_mask_does_not_degrade_the_observed_cells(run):
    tokenizer, masked = Tokenizer.load(run / "model"), TEST[:, None].copy()
    masked[..., 8:13, 10:18] = np.nan
    dense_rmse, masked_rmse = (
        compute_rmse(tokenizer.decode(tokenizer.encode(values)).numpy() - masked)
        for values in (TEST[:, None], masked)
    )
    assert masked_rmse < 1.05 * dense_rmse


@pytest.mark.slow
def test_large_grid_has_a_cell_mean_and_a_local_decoder(tnf, tmp_path):
    values = make_temperatures(14, 3, (96, 128))
    dataset = xr.Dataset({"tas": (("time", "y", "x"), values[:12])})
    fit_and_learn(tnf, tmp_path, dataset, "--ratio", 8, "--steps", 5, "--set", "decoder.width=16")
    tokenizer = Tokenizer.load(tmp_path / "model")
    decoded = tokenizer.decode(tokenizer.encode(values[12:, None]))[:, 0].numpy()
    # The climatology alone has a std of 3 from cell to cell.
    assert tokenizer.decoder.local
    assert compute_rmse(decoded - values[12:]) < 0.5
    # Over 1,024 observations are processed by region.
    given = np.where(np.random.default_rng(0).random((96, 128)) < 0.1, values[12], np.nan)
    mean = Encoder.load(tmp_path).infer(given[None, None]).mean[0, 0].numpy()
    assert compute_rmse(mean - values[12]) < 0.7


@pytest.mark.parametrize("tile", [[], ["--tile", 8]])
@pytest.mark.parametrize("dims", ["x", "zyx"])
def test_masked_grids_of_one_and_three_axes(tnf, tmp_path, dims, tile):
    values = np.sin(np.indices((12, *[10] * len(dims))).sum(axis=0) / 4)
    values[..., :2] = np.nan
    xr.Dataset({"u": (("time", *dims), values)}).to_netcdf(tmp_path / "u.nc")
    options = ["--ratio", 2, "--steps", 2, "--set", f"signal.axes={len(dims)}", *tile]
    tnf("fit", tmp_path / "u.nc", tmp_path / "model", "--preset", "field", *options)
    tokenizer = Tokenizer.load(tmp_path / "model")
    signals = values[:, None, *map(slice, tokenizer.signal_type.size)]
    assert compute_rmse(tokenizer.decode(tokenizer.encode(signals)).numpy() - signals) < 0.1


def test_stations_give_calibrated_intervals_and_samples(tnf, run, tmp_path):
    is_observed = (np.random.default_rng(0).random(TEST.shape) < 0.15) & ~np.isnan(TEST)
    result, _ = infer_table(tnf, run, tmp_path, format_stations(is_observed, TEST), "--samples", 4)
    panels = np.array_split(np.asarray(Image.open(tmp_path / "out/stations.png")), 2, axis=1)
    assert all((np.ptp(panel[..., :3], axis=2) > 30).mean() > 0.3 for panel in panels)
    assert result.tas.dims == ("time", "lat", "lon")
    assert result.tas_std.units == "K"
    np.testing.assert_array_equal(result.lat, LATITUDES)
    np.testing.assert_array_equal(result.tas.isnull(), np.isnan(TEST))
    errors, std = result.tas.values - TEST, result.tas_std.values
    is_target = ~is_observed & ~np.isnan(TEST)
    assert np.abs(errors[is_observed]).max() < 0.02
    assert compute_rmse(errors[is_target]) < 0.65
    assert 0.85 < np.mean((np.abs(errors) < 1.645 * std)[is_target]) < 0.95
    z_scores = (result.tas_samples.values - result.tas.values) / std
    assert compute_rmse(z_scores[:, is_target]) == pytest.approx(1, abs=0.15)


def test_noise_std_lowers_the_error_from_noisy_stations(tnf, run, tmp_path):
    rng = np.random.default_rng(0)
    is_observed = (rng.random(TEST.shape) < 0.3) & ~np.isnan(TEST)
    text = format_stations(is_observed, TEST + rng.normal(0, 1, TEST.shape))
    exact, noisy = (
        compute_rmse(infer_table(tnf, run, tmp_path, text, "--overwrite", *options)[0].tas - TEST)
        for options in ([], ["--noise-std", "tas=1"])
    )
    assert noisy < 0.8 * exact


def test_overstated_noise_widens_the_intervals(tnf, run, tmp_path):
    text = format_stations((np.random.default_rng(0).random(TEST.shape) < 0.3) & (TEST > 0), TEST)
    exact, noisy = (
        infer_table(tnf, run, tmp_path, text, "--overwrite", "--noise-std", std)[0].tas_std.mean()
        for std in (0, 2)
    )
    assert noisy > 1.5 * exact


def test_unusable_stations_are_reported(tnf, run, tmp_path):
    text = "name;lat;lon;tas\nA;30;250;281,5\nB;60;250;280\nC;50;230;280\nD;30;260;\nE;30;10;280\n"
    result, log = infer_table(tnf, run, tmp_path, text)
    assert float(result.tas.sel(lat=30, lon=250)) == pytest.approx(281.5, abs=0.02)
    assert "2 outside the grid (lines 3, 6)" in log
    assert "1 in masked cells (line 4)" in log
    assert "1 without a value (line 5)" in log


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lat,lon,temp\n30,250,280\n", "the variables are tas"),
        ("lat,x,tas\n30,250,280\n", "no column for the grid axis lon"),
        ("lat,lon,tas\n30,250,7\n", "convert its units"),
        ("lat,lon,tas\n30,250,280\n31,250,281\n32,250,-999\n", "line 4: -999"),
        ("lat,lon,tas\n30N,250,280\n", "'30N' in the column 'lat' is not a number"),
        ("lon,lat,tas\n30,250,280\n", "no usable station: 1 outside the grid"),
        ("lat,lon,tas,tas\n30,250,280,281\n", "2 columns named 'tas'"),
    ],
)
def test_invalid_table_names_the_cause(tnf, run, tmp_path, text, message):
    assert message in infer_table(tnf, run, tmp_path, text, code=1).error
    assert not (tmp_path / "out").exists()


def test_curvilinear_grid_with_levels_and_a_nonnegative_variable(tnf, tmp_path):
    rows, columns = np.mgrid[:16, :24]
    levels = np.stack([TRAIN[:12], TRAIN[12:24] - 30], axis=1)
    dataset = xr.Dataset(
        {
            "tas": (("time", "lev", "y", "x"), levels),
            "rain": (("time", "y", "x"), (TRAIN[:12] - 280).clip(0)),
        },
        {
            "lev": [850, 500],
            "lat": (("y", "x"), rows + columns / 2),
            "lon": (("y", "x"), 170.0 + columns - rows / 2),
        },
    )
    fit_and_learn(tnf, tmp_path, dataset, "--variables", "tas,rain", "--steps", 3)
    text = "date,lat,lon,lev,tas\n2020-01-31,18,-174,500,251\n2020-01-31,40,-174,500,251\n"
    result, log = infer_table(tnf, tmp_path, tmp_path, text)
    assert float(result.tas.sel(time="2020-01-31", lev=500)[8, 20]) == pytest.approx(251, abs=0.02)
    assert "1 outside the grid" in log
    assert result.rain.min() == 0


@pytest.mark.slow
def test_prior_trains_and_samples_on_a_shared_grid(tnf, run):
    tnf("learn", run / "tokens.zarr", run, "--only", "prior", "--steps", 2, *TINY)
    tnf("sample", run, run / "samples", "--count", 1, "--steps", 2)
    (path,) = (run / "samples").glob("*.nc")
    assert xr.load_dataset(path).tas.mean() == pytest.approx(280, abs=2)
