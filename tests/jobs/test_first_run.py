"""Progress, the time budget, the advice on undertraining, and what `sample` and `infer` explain."""

import csv
import io
import logging
import time
from contextlib import redirect_stderr
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib import colormaps
from PIL import Image

import tnf
from pipeline.progress import listen_to_progress, report_activity
from pipeline.undertraining import describe_undertraining
from tests import data
from tests.jobs.test_api import FIXTURES, SMALL
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import BudgetSettings
from tnf_core.evaluation.uncertainty import render_std_rows
from tnf_core.kinds import Image as ImageKind
from tnf_core.prior.denoiser import Denoiser
from tnf_core.training.module import TrainingModule
from tnf_core.training.trainer import Trainer


class Terminal(io.StringIO):
    def isatty(self):
        return True


class ClockedModule(TrainingModule):
    """On the simulated `clock`, setup takes `setup_seconds`, a step 1 s, and an evaluation 4 s."""

    batch_size, finish_cost = 1, 3

    def __init__(self, clock, setup_seconds):
        self.clock, self.setup_seconds, self.model = clock, setup_seconds, torch.nn.Linear(1, 1)
        self.optimizers = [torch.optim.SGD(self.model.parameters())]

    def setup_training(self, step):
        self.clock.now += self.setup_seconds

    def compute_losses(self):
        self.clock.now += 1
        return self.model(torch.ones(1)).square()

    def evaluate(self):
        self.clock.now += 4
        return 0.0

    def finish_training(self):
        self.clock.now += 8


@pytest.mark.parametrize(("setup_seconds", "expected_seconds"), [(30, 120), (100, 100 + 40 + 12)])
def test_minutes_cover_setup_and_finishing_but_leave_a_third_for_steps(
    monkeypatch, setup_seconds, expected_seconds
):
    clock = SimpleNamespace(now=1, time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr("tnf_core.training.trainer.time", clock)
    Trainer(
        ClockedModule(clock, setup_seconds), BudgetSettings(minutes=2), None, start_time=1
    ).run()
    assert clock.now - 1 == pytest.approx(expected_seconds, abs=5)


def test_terminal_gets_bars_and_other_streams_nothing(tmp_path):
    shards = data.write_shards(tmp_path / "shards", 8)
    with redirect_stderr(Terminal()) as terminal:
        tnf.run(shards, tmp_path / "out", settings=SMALL)
    assert "fit 100%|" in terminal.getvalue()
    assert "tokenize 100%|" in terminal.getvalue()
    with redirect_stderr(io.StringIO()) as stream:
        tnf.decode(tmp_path / "out/tokens.zarr", tmp_path / "decoded")
    assert stream.getvalue() == ""


def test_activity_is_reported_while_it_runs():
    updates = []
    with listen_to_progress(updates.append), report_activity("prior", "evaluating"):
        while not updates:
            time.sleep(0.05)
    assert updates[0].message.startswith("prior: evaluating, 0:00:")


def test_infer_reports_sampling_progress_and_writes_an_uncertainty_image(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.progress._UPDATE_INTERVAL_SECONDS", 0)
    updates = []
    with listen_to_progress(updates.append):
        files = tnf.infer(FIXTURES, FIXTURES / "observations/image.npy", tmp_path, samples=1)
    fractions = [update.fraction_done for update in updates]
    assert (len(fractions), fractions[-1]) == (33, 1)
    assert fractions == sorted(set(fractions))
    assert Image.open(path := tmp_path / "image.std.png").format == "PNG"
    assert str(path) in files


def test_color_bar_has_the_colors_of_the_heat_map():
    stds = torch.tensor([0.0, 0.2]).view(2, 1, 1, 1).expand(2, 3, 8, 8)
    ((low, high, bar),) = render_std_rows(ImageKind(size=(8, 8)), stds)
    expected = np.round(255 * colormaps["inferno"]([0.0, 1.0])[:, :3]).tolist()
    assert [list(image.getpixel((0, 0))) for image in (low, high)] == expected
    assert [list(bar.getpixel((0, y))) for y in (bar.height - 1, 0)] == expected


def test_sample_names_the_class_that_the_denoiser_received(tmp_path):
    run, label_ids = FIXTURES / "runs/image-local/flow", []

    def record_labels(module, arguments):
        if isinstance(module, Denoiser):
            label_ids[:] = arguments[2].tolist()

    with torch.nn.modules.module.register_module_forward_pre_hook(record_labels):
        tnf.sample(run, tmp_path, count=8, steps=2, seed=3)
    metadata = tnf.Prior.load(run).metadata
    rows = list(csv.DictReader((tmp_path / "seed3_labels.csv").read_text().splitlines()))
    assert [metadata.get_label_id(row["label"]) for row in rows] == label_ids
    assert len(set(label_ids)) > 1
    assert rows[7]["file_name"] == "seed3_000007.png"


@pytest.mark.parametrize(
    ("scores", "parent_steps", "expected"),
    [
        (
            {50: 20, 100: 25},
            0,
            "--steps 500 or more: about 5 min",
        ),
        ({50: 25, 100: 20}, 0, "it had 100 steps"),
        ({50: 20, 100: 25}, 400, None),
        ({128: 25, 300: 24}, 0, None),
        ({250: 20, 500: 25}, 0, None),
    ],
)
def test_undertraining_advice(scores, parent_steps, expected):
    history = [{"step": step, "seconds": 0.6 * step, "psnr": psnr} for step, psnr in scores.items()]
    metadata = DecoderMetadata(
        config=data.make_config(), history=history, parent_steps=parent_steps
    )
    advice = describe_undertraining(metadata)
    assert expected in advice if expected else advice is None


def test_undertraining_is_in_the_log_and_the_report(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tnf"), "handlers", [caplog.handler])
    tnf.run(data.write_shards(tmp_path / "shards", 4), tmp_path / "out", settings=SMALL)
    assert "the tokenizer is undertrained" in caplog.text
    assert "the tokenizer is undertrained" in (tmp_path / "out/report.html").read_text()
