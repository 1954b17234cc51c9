"""Series whose variation is below float32's resolution at their offset survive decoding."""

import numpy as np

from tnf_core import Tokenizer


def test_series_with_a_large_offset_keeps_its_variation(tnf, tmp_path):
    series = 1e9 + np.sin(np.arange(32) / 5 + np.arange(12)[:, None])
    np.save(tmp_path / "all.npy", series)
    tnf("pack", tmp_path / "all.npy", tmp_path / "shards")
    tnf("run", tmp_path / "shards", tmp_path / "out", "--preset", "series", "--steps", 2)
    tnf("decode", tmp_path / "out/tokens.zarr", tmp_path / "decoded")
    files = sorted((tmp_path / "decoded").rglob("*.npy"))
    np.testing.assert_allclose([np.load(file) for file in files], series, atol=0.01, rtol=0)
    signal = Tokenizer.load(tmp_path / "out/model").read(files[0])
    np.testing.assert_allclose(signal[0, 0], series[0], atol=0.01, rtol=0)
