"""The tutorial and the Python API's page run, and the API reference matches the docstrings."""

import re
import runpy

import numpy as np
import pytest
from PIL import Image

from tests.docs import ROOT, extract_code_blocks


def run_page(page):
    """Run the Python blocks of `page` with budgets of 2 steps, and return their variables."""
    variables = {}
    for block in extract_code_blocks(page, "python"):
        exec(re.sub(r"minutes=[\d.]+", "steps=2", block), variables)
    return variables


def write_colored_photos(directory, count, rng):
    for class_name, channel in {"red": 0, "green": 1}.items():
        (directory / class_name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 128, (6, 8, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).resize((160, 130)).save(directory / f"{class_name}/{index}.jpg")


@pytest.mark.slow
def test_tutorial_trains_an_accurate_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    write_colored_photos(tmp_path / "photos/train", 24, rng)
    write_colored_photos(tmp_path / "photos/test", 4, rng)
    variables = run_page("docs/tutorial.md")
    assert (variables["accuracy"], variables["class_name"]) == (1, "green")
    assert variables["row"]["tokens"].shape == (256, 16)
    assert (tmp_path / "out/train.html").exists()


@pytest.mark.slow
def test_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_colored_photos(tmp_path / "photos", 6, np.random.default_rng(0))
    variables = run_page("docs/python.md")
    assert len(variables["files"]) == 4
    assert variables["store"].index["caption"][39].as_py() == "noise 39"


def test_api_reference_is_current():
    page = runpy.run_path(ROOT / "docs/make_api_reference.py")["render_page"]()
    assert (ROOT / "docs/api.md").read_text() == page, "run `make docs`"
