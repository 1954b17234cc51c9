"""The report contains no absolute path."""

import pytest

from pipeline.report.paths import shorten_path, strip_directories
from tests import data
from tnf_core.kinds import Image


def test_report_contains_no_absolute_path(tnf, model, tmp_path, monkeypatch):
    directory, read_image = tmp_path / "private/project", Image.read

    def read_or_raise(signal_type, content, extension):
        if content == b"not an image":
            raise FileNotFoundError(2, "No such file", str(directory / "profile.icc"))
        return read_image(signal_type, content, extension)

    monkeypatch.setattr(Image, "read", read_or_raise)
    directory.mkdir(parents=True)
    # `tar -P` stores absolute member names.
    members = data.generate_members(range(21), corrupt_indices=[3])
    (directory / "a.tar").write_bytes(
        data.make_tar((f"{directory}/{name}", content) for name, content in members)
    )
    tnf("tokenize", directory / "a.tar", directory / "store", "--model", model)
    tnf("report", directory / "store", "--output", directory / "report.html")
    page = (directory / "report.html").read_text()
    assert "private" not in page
    assert "project/00003 in project/a.tar" in page
    assert "profile.icc" in page


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/a.tar", "a.tar"), ("s3://bucket/x/y/a.tar", "y/a.tar"), ("x/y/a.jpg", "x/y/a.jpg")],
)
def test_only_absolute_paths_are_shortened(path, expected):
    assert shorten_path(path) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("cannot open '/home/A User/x.so': denied", "cannot open 'x.so': denied"),
        ("s3://bucket/a/b.npy: invalid", "b.npy: invalid"),
        ("/a/b.npy and file:///c/d.npy differ", "b.npy and d.npy differ"),
        ("rgb/0.png has 1 / 2 of the I/O", "rgb/0.png has 1 / 2 of the I/O"),
    ],
)
def test_directories_are_stripped_from_messages(message, expected):
    assert strip_directories(message) == expected
