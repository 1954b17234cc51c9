"""Commands replace the files of the same request, and other files only with `--overwrite`."""

import json
import os
import shutil
import time

import fsspec
import numpy as np
import pytest

from tests import data
from tnf_core import Prior

pytestmark = pytest.mark.slow

FIXTURES = data.ROOT / "tests/fixtures/format-1"
OBSERVATION = FIXTURES / "observations/image.npy"
STORE = FIXTURES / "runs/image-local/tokens.zarr"
SAMPLE = ["sample", FIXTURES, "--count=2", "--steps=2"]
INFER = ["infer", FIXTURES, OBSERVATION, "--samples=1"]
DECODE = ["decode", STORE, "--limit=4"]
USER_CONTENT = b"the user's content"

parametrize_outputs = pytest.mark.parametrize(
    ("command", "filename"),
    [
        (DECODE, "000002_cat_001.png"),
        (SAMPLE, "seed0_000001.png"),
        (INFER, "image.png"),
        (INFER, "image.std.npy"),
        (INFER, "image.tokens.npy"),
        (INFER, "image.sample0.png"),
        (["explain", STORE], "interpolation.png"),
    ],
)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_user_file(path):
    """Write `path` with an mtime that no run shares, given the kernel's timestamp resolution."""
    path.parent.mkdir(parents=True, exist_ok=True)
    time.sleep(0.02)
    path.write_bytes(USER_CONTENT)
    time.sleep(0.02)


@parametrize_outputs
@pytest.mark.parametrize("is_rerun", [False, True])
def test_user_file_is_replaced_only_with_overwrite(tnf, tmp_path, command, filename, is_rerun):
    if is_rerun:
        tnf(*command, tmp_path)
    write_user_file(tmp_path / filename)
    files = read_files(tmp_path)
    error = tnf(*command, tmp_path, code=1).error
    assert filename in error and "--overwrite" in error
    assert read_files(tmp_path) == files
    tnf(*command, tmp_path, "--overwrite")
    assert (tmp_path / filename).read_bytes() != USER_CONTENT
    tnf(*command, tmp_path)


@parametrize_outputs
def test_rerun_restores_deleted_file_and_ignores_other_names(tnf, tmp_path, command, filename):
    write_user_file(caption := (tmp_path / filename).with_suffix(".txt"))
    tnf(*command, tmp_path)
    content = (tmp_path / filename).read_bytes()
    (tmp_path / filename).unlink()
    tnf(*command, tmp_path)
    assert (tmp_path / filename).read_bytes() == content
    assert caption.read_bytes() == USER_CONTENT
    (record,) = tmp_path.glob(".*")
    assert record.stat().st_size < 200


@pytest.mark.parametrize(
    ("command", "option"), [(DECODE, "--size=16"), (SAMPLE, "--steps=3"), (INFER, "--refine=1")]
)
def test_files_of_another_request_need_overwrite(tnf, tmp_path, command, option):
    tnf(*command, tmp_path)
    assert "--overwrite" in tnf(*command, tmp_path, option, code=1).error
    tnf(*command, tmp_path, option, "--overwrite")
    assert "--overwrite" in tnf(*command, tmp_path, code=1).error


def test_rerun_can_add_samples_but_not_over_a_user_file(tnf, tmp_path):
    tnf(*SAMPLE, tmp_path)
    write_user_file(tmp_path / "seed0_000003.png")
    tnf(*SAMPLE, tmp_path, "--seed=1")
    tnf(*SAMPLE, tmp_path, "--count=3")
    assert len(list(tmp_path.glob("*.png"))) == 6
    assert "seed0_000003.png" in tnf(*SAMPLE, tmp_path, "--count=4", code=1).error


def test_older_file_moved_over_an_output_is_not_replaced(tnf, tmp_path):
    write_user_file(tmp_path / "photo.png")
    tnf(*SAMPLE, tmp_path / "out")
    os.replace(tmp_path / "photo.png", tmp_path / "out/seed0_000000.png")
    assert "--overwrite" in tnf(*SAMPLE, tmp_path / "out", code=1).error


def test_killed_run_resumes(tnf, tmp_path, monkeypatch):
    sample = Prior.sample

    def copy_output_and_sample(*arguments, first, **keywords):
        if first == 1:  # The copy has the state that SIGKILL would leave.
            shutil.copytree(tmp_path / "out", tmp_path / "killed")
        return sample(*arguments, first=first, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Prior, "sample", copy_output_and_sample)
        tnf(*SAMPLE, tmp_path / "out", "--workers=2")
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "killed").rename(tmp_path / "out")
    assert "resuming: 1 samples" in tnf(*SAMPLE, tmp_path / "out", "--workers=2").log
    tnf(*SAMPLE, tmp_path / "out")


def test_sampling_interrupted_in_the_first_release_resumes(tnf, tmp_path):
    fingerprint = json.loads((FIXTURES / "prior/model.json").read_text())["fingerprint"]
    key = (
        f"{fingerprint} Request(out='{FIXTURES}/prior', folder='{tmp_path}', label=None, seed=0, "
        "guidance=1, sampler=None, steps=2, size=None, views=None, poses=None, allow_kind=None)"
    )
    (tmp_path / ".unfinished-samples.json").write_text(json.dumps({key: [[0, 1]]}))
    (tmp_path / "seed0_000000.png").write_bytes(data.make_png(0))
    assert "resuming: 1 samples" in tnf(*SAMPLE, tmp_path, "--workers=2").log
    tnf(*SAMPLE, tmp_path)


def test_infer_checks_subdirectories(tnf, tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    shutil.copy(OBSERVATION, tmp_path / "in/a/v1.0.npy")
    write_user_file(tmp_path / "out/a/v1.0.png")
    command = ["infer", FIXTURES, tmp_path / "in", tmp_path / "out"]
    assert "a/v1.0.png" in tnf(*command, code=1).error
    tnf(*command, "--overwrite")
    tnf(*command)


@pytest.mark.parametrize("name", ["audio-local", "ct-local", "radiance-local", "series-local"])
def test_decode_protects_the_files_of_each_signal_type(tnf, tmp_path, name):
    command = ["decode", FIXTURES / "runs" / name / "tokens.zarr", tmp_path, "--limit=1"]
    tnf(*command)
    (path,) = tmp_path.glob("[!.]*")
    write_user_file(path)
    assert path.name in tnf(*command, code=1).error


def test_npz_of_the_user_or_of_another_request_needs_overwrite(tnf, tmp_path):
    write_user_file(npz := tmp_path / "a.npz")
    command = [*SAMPLE, tmp_path / "out", "--npz", npz]
    assert "a.npz" in tnf(*command, code=1).error
    assert list(tmp_path.iterdir()) == [npz] and npz.read_bytes() == USER_CONTENT
    tnf(*command, "--overwrite")
    tnf(*command)
    assert "a.npz" in tnf(*command, "--count=1", code=1).error
    assert len(np.load(npz)["arr_0"]) == 2


def test_remote_file_is_replaced_only_with_overwrite(tnf, tmp_path):
    url, memory = f"memory://{tmp_path}", fsspec.filesystem("memory")
    tnf(*SAMPLE, url)
    tnf(*SAMPLE, url)
    memory.pipe_file(f"{url}/seed0_000000.png", USER_CONTENT)
    assert "--overwrite" in tnf(*SAMPLE, url, code=1).error
    memory.rm(url, recursive=True)


def test_option_rejected_by_a_worker_leaves_no_output_directory(tnf, tmp_path):
    tnf(*SAMPLE, tmp_path / "out", "--size=2x2x2", code=1)
    assert not (tmp_path / "out").exists()


def test_demo_reruns_in_its_own_directory_only(tnf, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.demo._CROPS_PER_CLASS", 3)
    write_user_file(readme := tmp_path / "user/README.txt")
    assert "other files" in tnf("demo", readme.parent, code=1).error
    assert list(readme.parent.iterdir()) == [readme]
    for _ in range(2):
        tnf("demo", tmp_path / "demo", "--minutes", "0.000001", "--workers", 1)
