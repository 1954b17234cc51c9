"""The documented commands and snippets run, and the documented settings match the code."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

from jobs import config_loader
from tests import data
from tests.docs import ROOT, extract_code_blocks, run_script
from tests.jobs.test_commands import SMALL, write_photos
from tests.jobs.test_kinds import RADIANCE, SLICES
from tests.jobs.test_learning import TINY

PAGES = ["README.md", *(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
SNIPPET_ASSERTIONS = {
    "README.md": ["images.shape == (2, 3, 356, 356)"],
    "docs/data.md": [],
    "docs/learning.md": ["mean.shape == std.shape == given.shape and len(possible) == 3"],
    "docs/reading.md": [
        "[key[:3] for key in batch['key']] == ['cat'] * 20",
        "large.shape == (3, 3, 512, 512) and again.shape == tokens.shape",
        "len(tokens) == 8 and len(loader) == 5",  # The next epoch is a full one.
        "batch['caption'] == [''] * len(batch['psnr']) and batch['key'][0][:3] == 'cat'",
        "array.shape[0] == len(index) == 40",
    ],
}


def run_commands(tnf, page, get_extra_flags):
    """Run the `tnf` commands of `page`, with `get_extra_flags` replacing their size and time."""
    for line in re.findall(r"^tnf ([^#\n]*)", "".join(extract_code_blocks(page, "sh")), re.M):
        command, *arguments = shlex.split(re.sub(r"--(size|tokens|minutes) \S+", "", line))
        tnf(command, *arguments, *get_extra_flags(command, arguments))


@pytest.mark.slow
def test_commands_and_snippets_run(tnf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("photos", "other-photos"):
        write_photos(tmp_path / directory, cat=20, horse=20)
    (tmp_path / "masked").mkdir()
    (tmp_path / "masked/a.png").write_bytes(data.make_png(0))
    extra_flags = {"run": SMALL, "fit": SMALL, "learn": ["--steps", 2, *TINY]}
    for page, assertions in SNIPPET_ASSERTIONS.items():
        run_commands(tnf, page, lambda command, _: extra_flags.get(command, []))
        for snippet, assertion in zip(extract_code_blocks(page, "python"), assertions, strict=True):
            run_script(
                snippet.replace("size=256, minutes=5", "size=32, steps=2"), tmp_path, assertion
            )
    assert len(list(tmp_path.glob("completed/a.*"))) == 6


def test_signals_page_commands_write_series_and_turntables(tnf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = np.random.default_rng(0).random((5, 20)).cumsum(axis=1)
    np.savetxt("table.csv", np.c_[np.arange(5), table], delimiter=",")
    preset_flags = {"series": [], "ct": SLICES, "radiance": data.to_set_flags(*RADIANCE)}

    def get_extra_flags(command, arguments):
        if command == "run":
            return [*preset_flags[arguments[-1]], "--steps", 2]
        return ["--size", 16] if arguments[0].startswith("generate") else []

    run_commands(tnf, "docs/signals.md", get_extra_flags)
    np.testing.assert_allclose(
        [np.load(file) for file in sorted(tmp_path.glob("series-back/[!.]*"))], table, atol=0.3
    )
    assert [Image.open(file).size for file in tmp_path.glob("turntables/[!.]*")] == [(192, 16)] * 2


def test_configuration_page_documents_every_setting_and_preset():
    text = (ROOT / "docs/configuration.md").read_text()
    setting_names = {name for name in config_loader.list_setting_names() if "." in name}
    first_column = " ".join(re.findall(r"^\| (.*?) \|", text, re.M))
    assert set(re.findall(r"`(\w+\.\w+)`", first_column)) == setting_names
    for preset in config_loader.list_presets():
        assert f"| `{preset}` |" in text
        data.make_config(preset=preset, base=[])
    for preset in config_loader.list_presets("learn"):
        layer = config_loader.read_preset(preset, "learn")
        prior = config_loader.resolve_learn_config([layer])[0].prior
        assert re.search(f"`{preset}` .* {prior.depth}x{prior.width}x{prior.heads} ", text)
    (example,) = extract_code_blocks("docs/configuration.md", "yaml")
    layer = config_loader.parse_config_text(example, "example")
    assert config_loader.resolve_config([layer])[0].signal.size == (192, 256)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_point_to_existing_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text())
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
