"""Fitting on images of many shapes, through random crops."""

import json
import random

import numpy as np
import pytest

from pipeline.stages.fit.crops import sample_crops
from tests import data
from tnf_core.forward import observe_masked_grid


def test_crops_are_windows_of_the_signal_in_proportion_to_its_area():
    signal = np.arange(40 * 50, dtype=np.float32).reshape(1, 40, 50)
    crops = sample_crops(signal, (16, 20), 16, random.Random(0))
    assert len(crops) == len({crop[0, 0, 0] for crop in crops}) == 6
    for crop in crops:
        top, left = divmod(int(crop[0, 0, 0]), 50)
        assert np.array_equal(crop, signal[:, top : top + 16, left : left + 20])
        assert not np.shares_memory(crop, signal)
    assert len(sample_crops(signal, (2, 2), 16, random.Random(0))) == 16


def test_short_axis_is_reflected():
    (crop,) = sample_crops(np.uint8([[[1, 2]]]), (2, 5), 16, random.Random(0))
    assert crop.tolist() == [[[1, 2, 2, 1, 1]] * 2]


@pytest.mark.parametrize("pixel", [(0, 0), (17, 30), (39, 49)])
def test_every_crop_of_a_masked_signal_has_an_observed_pixel(pixel):
    values = np.full((1, 3, 40, 50), np.nan, np.float32)
    values[0, :, *pixel] = 0.25, 0.5, 0.75
    for crop in sample_crops(observe_masked_grid(values), (8, 10), 16, random.Random(0)):
        assert crop.forward_map.size == (8, 10)
        assert crop.values[crop.values.isfinite()].tolist() == [0.25, 0.5, 0.75]


@pytest.mark.parametrize("resize", ["bucket", "native"])
def test_fit_accepts_mixed_shapes_masks_and_arrays(tnf, tmp_path, resize):
    (images := tmp_path / "images").mkdir()
    for index, (height, width) in enumerate([(1, 1), (20, 90), (101, 67), (150, 200)] * 3):
        pixels = data.PHOTO[10 * index :, :width][:height]
        alpha = np.where(np.arange(width) <= width // 2, 255, 0).repeat(height).astype(np.uint8)
        rgba = np.dstack([pixels, alpha.reshape(width, height).T])
        (images / f"{index}.png").write_bytes(data.encode_image(rgba if index % 3 else pixels))
    np.save(images / "floats.npy", data.PHOTO[:70, :45] / 255)
    settings = ["signal.background=null", "decoder.width=16", "decoder.solve_steps=2"]
    options = ["--resize", resize, "--size", 32, "--steps", 3, *data.to_set_flags(*settings)]
    tnf("fit", images, tmp_path / "model", *options)
    metadata = json.loads((tmp_path / "model/model.json").read_text())
    assert metadata["config"]["tokens"] == "f8c16"
    assert metadata["history"][-1]["psnr"] > 20
