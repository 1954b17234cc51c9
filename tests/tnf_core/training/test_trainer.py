"""The training loop: schedule, checkpoints, resume, divergence and out-of-memory handling."""

import pytest
import safetensors.torch
import torch

from tests import data
from tnf_core import TnfError
from tnf_core.artifacts.filenames import CHECKPOINT_FILE
from tnf_core.config import TrainSettings
from tnf_core.decoders import build_decoder
from tnf_core.errors import TrainingPaused
from tnf_core.io.storage import Storage
from tnf_core.training import checkpoint, distributed
from tnf_core.training.module import TrainingModule
from tnf_core.training.trainer import Trainer


class LinearRegression(TrainingModule):
    """Least squares on fixed data, so runs are deterministic. The loss is NaN at `nan_steps`."""

    def __init__(self, nan_steps=()):
        torch.manual_seed(0)
        self.model, self.inputs = torch.nn.Linear(3, 1), torch.randn(8, 3)
        self.optimizers = [torch.optim.Adam(self.model.parameters(), 0.1)]
        self.nan_steps, self.step = nan_steps, 0

    def setup_training(self, step):
        self.step = step

    def compute_losses(self):
        self.step += 1
        losses = (self.model(self.inputs)[:, 0] - self.inputs.sum(1)).square()
        return losses * torch.nan if self.step in self.nan_steps else losses

    def evaluate(self):
        return 0.0


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    settings, directory = TrainSettings(steps=40, minutes=None), Storage(tmp_path)
    Trainer(uninterrupted := LinearRegression(), settings, None).run()
    first_trainer = Trainer(LinearRegression(), settings, directory)
    for _ in range(25):
        first_trainer.step()
    checkpoint.save_checkpoint(directory, first_trainer.module, first_trainer.state)
    second_trainer = Trainer(resumed := LinearRegression(), settings, directory)
    assert second_trainer.state.step == 25
    second_trainer.run()
    assert torch.equal(resumed.model.weight, uninterrupted.model.weight)


def test_steps_match_clipped_scheduled_adam_and_skip_nan_gradients():
    Trainer(module := LinearRegression(nan_steps=[5, 6]), TrainSettings(steps=50), None).run()
    reference = LinearRegression()
    (adam,) = reference.optimizers
    for step in (*range(4), *range(6, 50)):
        adam.param_groups[0]["lr"] = 0.1 * min((step + 1) / 20, (50 - step) / 35)
        adam.zero_grad()
        reference.compute_losses().mean().backward()
        torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 1)
        adam.step()
    torch.testing.assert_close(module.model.weight, reference.model.weight)


def test_divergence_does_not_overwrite_valid_checkpoint(tmp_path):
    trainer = Trainer(
        LinearRegression(nan_steps=range(2, 999)), TrainSettings(steps=99), Storage(tmp_path)
    )
    trainer.step()
    checkpoint.save_checkpoint(trainer.checkpoint_directory, trainer.module, trainer.state)
    valid_checkpoint = (tmp_path / CHECKPOINT_FILE).read_bytes()
    with pytest.raises(TnfError, match="diverged"):
        trainer.run()
    trainer.module.model.weight.data[0, 0] = torch.nan
    with pytest.raises(TnfError, match="diverged"):
        checkpoint.save_checkpoint(trainer.checkpoint_directory, trainer.module, trainer.state)
    assert (tmp_path / CHECKPOINT_FILE).read_bytes() == valid_checkpoint


def test_learning_rate_schedule_spans_time_budget_across_restart(monkeypatch, tmp_path):
    module, learning_rates, settings = LinearRegression(), [], TrainSettings(minutes=1)
    monkeypatch.setattr("time.monotonic", lambda: module.step / 2)

    def record_learning_rate(_):
        learning_rates.append(module.optimizers[0].param_groups[0]["lr"])
        if len(learning_rates) == 70:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Trainer(module, settings, Storage(tmp_path)).run(record_learning_rate)
    resumed = Trainer(module := LinearRegression(), settings, Storage(tmp_path))
    # The trainer saves a checkpoint in each quarter of the time budget.
    assert resumed.state.step >= 60
    resumed.run(record_learning_rate)
    assert module.step == 120
    assert max(learning_rates) == pytest.approx(0.1)
    assert learning_rates[-1] < 0.002


@pytest.mark.parametrize("preset", ["image", "image-attention"])
def test_checkpoint_round_trip_preserves_all_decoder_training_state(tmp_path, preset):
    config = data.make_config(preset=preset, base=["signal.size=24", "tokens=16x8"])
    checkpoints = []
    for _ in range(2):
        module = build_decoder(config).recipe(data.InMemorySignals(range(20)))
        trainer = Trainer(module, config.train, Storage(tmp_path))
        if not checkpoints:
            trainer.step()
        checkpoint.save_checkpoint(trainer.checkpoint_directory, module, trainer.state)
        checkpoints.append(safetensors.torch.load((tmp_path / CHECKPOINT_FILE).read_bytes()))
    torch.testing.assert_close(*checkpoints, atol=0, rtol=0)


@pytest.mark.parametrize(("score_name", "sign"), [("psnr", -1), ("loss", 1)])
def test_best_held_out_weights_are_kept_across_restart(tmp_path, score_name, sign):
    module, weights_by_step = LinearRegression(), {}
    module.best_checkpoint_start_step, module.score_name = 1, score_name

    def evaluate():
        weights_by_step.setdefault(module.step, module.model.weight.detach().clone())
        best_weight = weights_by_step.get(8, torch.tensor(9))
        return sign * float((module.model.weight.detach() - best_weight).abs().sum())

    module.evaluate = evaluate
    # The second run resumes from the final checkpoint of the first run.
    for steps in (20, 50):
        Trainer(module, TrainSettings(steps=steps), Storage(tmp_path)).run()
        assert torch.equal(module.model.weight, weights_by_step[8])
    assert list(weights_by_step) == [1, 2, 4, 8, 16, 20, 32, 50]


def test_paused_run_resumes_at_other_world_size_with_best_weights(tmp_path):
    module, settings = LinearRegression(), TrainSettings(steps=40, minutes=None)
    module.best_checkpoint_start_step, module.evaluate = 1, lambda: -abs(module.step - 4.0)
    trainer = Trainer(module, settings, Storage(tmp_path))
    trainer.state.workers = 2
    with pytest.raises(TrainingPaused):
        trainer.run(lambda _: module.step == 10 and distributed.pause_requested.set())
    distributed.pause_requested.clear()

    best_weight = trainer.state.best["weight"]
    module = LinearRegression()
    # The new world size has scores on another scale, all below the recorded best score.
    module.best_checkpoint_start_step = 1
    module.evaluate = lambda: -9 - float((module.model.weight.detach() - best_weight).abs().sum())
    resumed = Trainer(module, settings, Storage(tmp_path))
    assert (resumed.state.step, resumed.state.best_score) == (11, -9)
    assert torch.equal(module.model.weight, trainer.module.model.weight)
    resumed.run()
    assert torch.equal(module.model.weight, best_weight)


def test_rerun_with_exhausted_budget_does_not_rewrite_checkpoint(tmp_path):
    revisions = set()
    for _ in range(2):
        Trainer(LinearRegression(), TrainSettings(steps=3), Storage(tmp_path)).run()
        revisions.add(Storage(tmp_path).get_revision(CHECKPOINT_FILE))
    assert len(revisions) == 1


def test_trainer_halves_batch_size_on_out_of_memory():
    module = LinearRegression()
    module.batch_size, compute_losses = 64, module.compute_losses

    def compute_losses_with_memory_limit():
        if module.batch_size > 10:
            raise torch.OutOfMemoryError
        return compute_losses()

    module.compute_losses = compute_losses_with_memory_limit
    Trainer(module, TrainSettings(steps=3), None).run()
    assert (module.batch_size, module.step) == (8, 3)
