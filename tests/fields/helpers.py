"""Synthetic fields, and a small tokenizer for them."""

import numpy as np
import xarray as xr

from pipeline.inputs.discovery import find_input_shards
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.samples import read_samples
from pipeline.stages.fit.field_statistics import infer_field_settings
from tests import data
from tests.conftest import run_inline
from tnf_core import TokenStore
from tnf_core.config import Config
from tnf_core.kinds import Field

SMALL = ["--steps", 1, *data.to_set_flags("decoder.width=8", "decoder.blocks=1")]


def make_waves(*shape, seed=0):
    """Return a smooth array in [-1, 1] that has no symmetry."""
    rng, grids = np.random.default_rng(seed), np.indices(shape)
    frequencies = rng.uniform(-0.3, 0.3, (3, len(shape)))
    waves = [np.sin(np.tensordot(row, grids, 1) + rng.uniform(0, 6)) for row in frequencies]
    return np.mean(waves, axis=0).astype(np.float32)


def make_climate(step_count=20, first_step=0, shape=(16, 24)):
    """Return monthly sea temperatures in a 360-day calendar, with a land mask."""
    values = 290 + 10 * make_waves(first_step + step_count, *shape)[first_step:]
    values[:, :4, :6] = np.nan
    days = 30.0 * np.arange(first_step, first_step + step_count)
    time_attrs = {"units": "days since 2000-01-01", "calendar": "360_day", "bounds": "time_bnds"}
    return xr.Dataset(
        {
            "tos": (("time", "lat", "lon"), values, {"units": "K", "long_name": "Sea <b> & ice"}),
            "time_bnds": (("time", "bnds"), np.stack([days, days + 30], axis=1)),
        },
        {
            "time": ("time", days + 15, time_attrs),
            "lat": ("lat", np.linspace(60, -60, shape[0]), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(shape[1]) * 2.5, {"units": "degrees_east"}),
            "depth": ((), 0.5, {"units": "m"}),
        },
        {"title": "Synthetic"},
    )


def tokenize(source, output, *flags, preset="field", tokens="64x8"):
    """Fit `output/model` on `source`, and return the store `output/tokens.zarr` of `source`."""
    model, store = f"{output}/model", f"{output}/tokens.zarr"
    run_inline("fit", source, model, "--preset", preset, "--tokens", tokens, *SMALL, *flags)
    run_inline("tokenize", source, store, "--model", model)
    return TokenStore.open(store)


def resolve_input(source, **settings):
    """Return the shards of `source`, and a config with the settings inferred from them."""
    shards = find_input_shards([str(source)], Field(**settings))
    return shards, Config(signal=infer_field_settings(shards, Field(**settings)), tokens="4x8")


def read_signals(source, **settings):
    """Return the signal type inferred from `source`, and its samples in the user's units."""
    shards, config = resolve_input(source, **settings)
    signals = [
        sample.decode_signal(config, preprocess=False).signal
        for reader in map(open_shard, shards)
        for sample in read_samples(reader, reader.list_samples(config))
    ]
    return config.signal, np.stack(signals)


def assert_similar(actual, expected, tolerance=0.1):
    """Assert equal NaNs, and an RMSE below `tolerance` standard deviations of `expected`."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert np.nanmean((actual - expected) ** 2) ** 0.5 < tolerance * np.nanstd(expected)
