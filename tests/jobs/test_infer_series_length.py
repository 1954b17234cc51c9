"""`tnf infer` with `fNcM` tokens, on series whose length differs from the training crops'."""

import numpy as np
import pytest
import torch

from tests import data
from tests.jobs.test_learning import TINY
from tnf_core import Encoder, Prior


def make_series(length, phase=0):
    return 10 + np.sin(np.arange(length) / 4 + phase)


@pytest.fixture(scope="module")
def run_directory(tnf, tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    (directory / "series").mkdir()
    for index in range(30):
        np.save(directory / f"series/{index:02d}.npy", make_series(32 + index // 5 * 7, index))
    options = ["--preset", "series", "--tokens", "f8c4", "--steps", 2]
    flags = data.to_set_flags("store.dtype=int8")
    tnf("run", directory / "series", directory / "out", *options, *flags)
    tnf("learn", directory / "out/tokens.zarr", directory / "out", "--steps", 4, *TINY)
    return directory / "out"


@pytest.mark.parametrize("length", [5, 32, 45])
def test_results_have_the_length_and_time_scale_of_the_series(tnf, run_directory, tmp_path, length):
    expected = make_series(length)
    np.save(tmp_path / "a.npy", np.where(np.arange(length) % 7 == 3, np.nan, expected))
    tnf(
        "infer", run_directory, tmp_path / "a.npy", tmp_path / "out", "--samples", 1, "--refine", 50
    )
    assert np.load(tmp_path / "out/a.std.npy").shape == (length,)
    tokenizer = Encoder.load(run_directory).tokenizer
    decoded = tokenizer.decode(np.load(tmp_path / "out/a.tokens.npy")[None], shape=length)[0, 0]
    for values in (
        decoded,
        np.load(tmp_path / "out/a.npy"),
        np.load(tmp_path / "out/a.sample0.npy"),
    ):
        np.testing.assert_allclose(values, expected, atol=0.2)


def test_gap_longer_than_a_window_has_finite_results(run_directory):
    series = torch.tensor(make_series(150))[None, None]
    series[..., 20:120] = torch.nan
    tokens, mean, std = Encoder.load(run_directory).infer(series, refine=2)
    assert mean.shape == std.shape == series.shape
    samples = Prior.load(run_directory).sample(2, given=series, steps=2)
    assert samples.shape == (2, 19, 4)
    assert all(values.isfinite().all() for values in (tokens, mean, std, samples))
