"""The scripts in `examples/`."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from examples import classify
from tests import data, docs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store_path(tnf, model, tmp_path_factory):
    """The path of a store of 64 images in two classes: dark and bright."""
    directory = tmp_path_factory.mktemp("classes")
    members = [
        (f"{i % 2}/{i}.png", data.encode_image(data.make_pixels(i) // 3 + np.uint8(i % 2 * 160)))
        for i in range(64)
    ]
    (directory / "a.tar").write_bytes(data.make_tar(members))
    tnf("tokenize", directory / "a.tar", directory / "s.zarr", "--model", model)
    return str(directory / "s.zarr")


def test_classifier_labels_all_samples_correctly(store_path, capsys):
    classify.main(store_path)
    assert "64 of 64" in capsys.readouterr().out


def test_classifier_under_ddp_labels_each_rank_partition_correctly(store_path):
    ddp_environment = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29617",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, classify.__file__, store_path],
            env={**os.environ, **ddp_environment, "RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert [re.findall(r"\d+", process.communicate()[0]) for process in processes] == [
        [rank, "32", "32"] for rank in "01"
    ]


def test_extending_page_snippet_matches_spectra_example():
    snippet = docs.extract_code_blocks("docs/extending.md", "python")[0]
    assert snippet in (data.ROOT / "examples/spectra.py").read_text()
