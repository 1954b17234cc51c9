"""Other tools' `.npz` caches beside images are neither rows nor failures."""

import numpy as np
import pytest

from tests import data
from tnf_core import TokenStore


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "in").mkdir()
    for index in range(4):
        (directory / f"shot{index}.png").write_bytes(data.make_png(index))
        np.savez(directory / f"shot{index}_0512x0512_flux.npz", latents_64x64=np.ones((16, 8, 8)))
    return directory


@pytest.mark.parametrize("layout", ["directory", "tar", "packed"])
def test_latent_caches_are_skipped(tnf, model, image_directory, tmp_path, layout):
    source = image_directory
    if layout == "packed":
        tnf("pack", image_directory, source := tmp_path / "shards")
    elif layout == "tar":
        members = [(path.name, path.read_bytes()) for path in sorted(image_directory.iterdir())]
        (source := tmp_path / "a.tar").write_bytes(data.make_tar(members))
    # With one sample in each work unit, some parts are empty.
    tnf("tokenize", source, tmp_path / "store", "--model", model, "--set", "store.piece_size=1")
    tnf("verify", tmp_path / "store")
    store = TokenStore.open(tmp_path / "store")
    keys = [key.removesuffix(".png")[-5:] for key in store.index["key"].to_pylist()]
    assert (keys, len(store.failures)) == (["shot0", "shot1", "shot2", "shot3"], 0)


def test_other_arrays_beside_images_remain_rows_or_failures(tnf, model, image_directory, tmp_path):
    rng = np.random.default_rng(0)
    coords, values = rng.random((50, 2)), rng.random((50, 3))
    np.savez(image_directory / "shot0_points.npz", coords=coords, values=values)
    np.save(image_directory / "shot0_crop.npy", data.make_pixels(9))
    np.savez(image_directory / "shot1_misnamed.npz", xy=coords, values=values)
    (image_directory / "shot2_corrupt.npz").write_bytes(b"PK")
    np.savez(image_directory / "shot31.npz", latents=values)
    tnf("tokenize", image_directory, tmp_path / "store", "--model", model, code=1)
    store = TokenStore.open(tmp_path / "store")
    assert {"shot0_points.npz", "shot0_crop.npy"} < set(store.index["key"].to_pylist())
    assert store.failures["key"].to_pylist() == [
        "shot1_misnamed.npz",
        "shot2_corrupt.npz",
        "shot31.npz",
    ]
