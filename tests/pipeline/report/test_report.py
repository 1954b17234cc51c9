"""The report, in a real browser."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

from tests import data
from tests.jobs.test_learning import TINY
from tnf_core import Encoder, Prior, TokenStore

HTML_INJECTION = "<img src=x onerror=document.title='ran'><script>document.title='ran'<script>"
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def output_directory(tnf, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    members = [
        *data.generate_members(range(60), corrupt_indices=[7]),
        ("short.png", b"no"),
        (f"{HTML_INJECTION}.png", data.encode_image(noise)),
        (f"{HTML_INJECTION}.txt", HTML_INJECTION.encode()),
    ]
    (directory / "a.tar").write_bytes(data.make_tar(members))
    tnf("run", directory / "a.tar", directory, *data.to_set_flags(*data.SMALL), "--flips")
    tnf("learn", directory / "tokens.zarr", directory, "--steps", 2, *TINY)
    return directory


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on the PATH")
def test_report_is_self_contained_and_escapes_user_text(output_directory):
    store, requests = TokenStore.open(output_directory / "tokens.zarr"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page(viewport={"width": 400, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto((output_directory / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert (
            page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 18
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.title() != "ran"
        assert page.inner_text("#psnr") == f"{np.mean(store.index['psnr']):.2f} dB"
        assert page.inner_text("#failures tr:nth-child(2)").split()[:4] == [
            "2",
            "not",
            "an",
            "image",
        ]
        assert page.inner_text("#bottleneck b") == max(
            ["fetch", "decode", "encode", "write"], key=store.manifest.seconds.get
        )
        assert HTML_INJECTION in page.locator("figure").nth(5).inner_text()


def extract_preview_grid(page, alt):
    """The (rows, columns, 3, 24, 24) images of the first grid with this alt text, in [0, 1]."""
    content = base64.b64decode(re.search(f'base64,([^"]*)" alt="{alt}', page)[1])
    grid = torch.tensor(np.array(Image.open(io.BytesIO(content)))) / 255
    centers = ((torch.arange(24) + 0.5) * 128 / 24).long()
    return grid.unfold(0, 128, 132).unfold(1, 128, 132)[..., centers[:, None], centers]


def test_typical_and_worst_rows_are_shown_below_their_originals(output_directory):
    store, page = (
        TokenStore.open(output_directory / "tokens.zarr"),
        (output_directory / "report.html").read_text(),
    )
    rows, index = list(map(int, re.findall(r'alt="Row (\d+)', page))), store.index.to_pylist()
    ranked = sorted(row["psnr"] for row in index)
    assert [index[row]["psnr"] for row in rows] == ranked[30:91:15] + ranked[:5]
    # All but the noise image and its flip, which are the worst.
    for row in rows[:5] + rows[7:]:
        original = data.make_images([int(index[row]["key"])])
        pair = original.flip(3) if row % 2 else original, store.tokenizer.decode(store.read([row]))
        torch.testing.assert_close(
            extract_preview_grid(page, f'Row {row}"'), torch.stack(pair), atol=0.01, rtol=0
        )


def test_previews_pair_samples_with_nearest_rows_and_completions_with_observations(
    output_directory,
):
    store, page = (
        TokenStore.open(output_directory / "tokens.zarr"),
        (output_directory / "report.html").read_text(),
    )
    sampled, stored = Prior.load(output_directory).sample(8), store.read(range(len(store)))
    nearest = ((sampled[:, None] - stored) / store.token_std).flatten(2).norm(dim=2).argmin(dim=1)
    expected = torch.stack(
        [store.tokenizer.decode(tokens) for tokens in (sampled, stored[nearest])]
    )
    torch.testing.assert_close(extract_preview_grid(page, "Samples"), expected, atol=0.01, rtol=0)

    ground_truth, observed, completed, _ = extract_preview_grid(page, "From the top")[:, :-1]
    is_missing = (observed - torch.tensor([0.3, 0.35, 0.5]).view(3, 1, 1)).abs().amax(
        1, True
    ) < 0.003
    repeated = (
        Encoder.load(output_directory).infer(observed.masked_fill(is_missing, torch.nan)).mean
    )
    assert (completed - repeated).norm() < (completed - ground_truth).norm() / 2


def test_report_works_without_the_input_and_overwrites_only_a_report(
    tnf, output_directory, tmp_path
):
    (output_directory / "a.tar").rename(tmp_path / "a.tar")
    tnf("report", output_directory / "tokens.zarr", "--output", tmp_path / "page.html")
    (tmp_path / "a.tar").rename(output_directory / "a.tar")
    assert (tmp_path / "page.html").read_text().count("<figure>") == 10
    (tmp_path / "page.html").write_text("mine")
    tnf("report", output_directory / "tokens.zarr", "--output", tmp_path / "page.html", code=1)
    assert (tmp_path / "page.html").read_text() == "mine"
