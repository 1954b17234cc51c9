"""`tnf decode` of series that are shorter than the fitted size."""

import numpy as np
import torch

from tnf_core import TokenStore


def test_decode_at_original_length_is_not_filtered(tnf, tmp_path):
    (source := tmp_path / "in").mkdir()
    rng = np.random.default_rng(0)
    for index in range(40):
        np.save(source / f"{index:02d}.npy", rng.normal(size=[24, 64][index % 2]).cumsum())
    tnf("run", source, tmp_path / "out", "--preset", "series", "--tokens", "8x8", "--steps", 60)
    tnf("decode", tmp_path / "out/tokens.zarr", tmp_path / "decoded")
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    tokens = store.read(range(0, 40, 2))
    originals, actual = (
        np.stack([np.load(path) for path in sorted(directory.glob("*.npy"))[::2]])
        for directory in (source, tmp_path / "decoded")
    )
    coords = (torch.arange(24)[None, :, None] + 0.5) / 24
    np.testing.assert_allclose(actual, store.tokenizer.query(tokens, coords)[..., 0], atol=1e-3)
    filtered = store.tokenizer.decode(tokens, 24)[:, 0].numpy()
    assert np.std(actual - originals) < np.std(filtered - originals)
