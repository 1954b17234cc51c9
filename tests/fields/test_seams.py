import numpy as np
import torch

from tests.fields.helpers import make_waves
from tnf_core.formats.fields.description import Description, Variable
from tnf_core.store.fields.mosaic import Mosaic
from tnf_core.store.fields.stored_field import StoredField

SIZES = {"y": 48, "x": 41}
VALUES = make_waves(48, 41)


def stitch_tiles(offsets, **region):
    """Return `VALUES` from 3x3 tiles of 16x16, each with one of `offsets` as its error."""
    tiles = [VALUES[None, y : y + 16, x : x + 16] for y in (0, 16, 32) for x in (0, 16, 25)]
    variables = {"a": Variable(dims=("y", "x"), dtype="float32")}
    description = Description(format="npy", sizes=SIZES, variables=variables, grid_dims=("y", "x"))
    mosaic = Mosaic(description, np.arange(9).reshape(1, 3, 3))
    field = StoredField(
        mosaic, (16, 16), lambda rows: [torch.tensor(tiles[i] + offsets[i]) for i in rows]
    )
    return field.read_region("a", region)


def test_discontinuities_between_tiles_are_smoothed():
    offsets = np.resize([0.1, -0.1], 9)
    errors = stitch_tiles(offsets) - VALUES
    for axis in (0, 1):
        assert np.abs(np.diff(errors, axis=axis)).max() < 0.2 / 5
    assert errors.std() < offsets.std()


def test_exact_tiles_are_nearly_unchanged():
    np.testing.assert_allclose(stitch_tiles(np.zeros(9)), VALUES, atol=1e-3)


def test_values_do_not_depend_on_the_region():
    offsets = np.random.default_rng(0).normal(size=9)
    window = stitch_tiles(offsets, y=slice(14, 16), x=slice(30, 34))
    np.testing.assert_array_equal(window, stitch_tiles(offsets)[14:16, 30:34])
