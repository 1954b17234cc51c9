"""Data-parallel training of a `TrainingModule`, within a budget of steps or minutes."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from tnf_core.config import BudgetSettings
from tnf_core.errors import TnfError, TrainingPaused
from tnf_core.io.storage import Storage
from tnf_core.ops.cuda import DelayedReader
from tnf_core.training import checkpoint, distributed
from tnf_core.training.checkpoint import TrainerState
from tnf_core.training.gradients import GradientReducer
from tnf_core.training.module import TrainingModule

log = logging.getLogger("tnf")

_MAX_NONFINITE_STEPS = 20
# Evaluation and checkpointing each take about this fraction of the training time. Both also run
# after each quarter of the budget.
_CALLBACK_TIME_FRACTION = 0.03
# Setup and finishing count toward `train.minutes`, but leave this fraction of it for training.
_MIN_TRAINING_FRACTION = 1 / 3


class Trainer:
    """The training loop. All ranks must construct it, and call `run` or `step`, together.

    Control flow depends only on values that all ranks share, including rank 0's clock, so the
    ranks call the same collectives in the same order.

    Args:
        module: The model, optimizers and loss to train.
        settings: The budget and the random seed.
        checkpoint_directory: Where to save checkpoints, and to resume from if it has one. None
            disables checkpoints.
        start_time: The `time.time()` from which `settings.minutes` counts. It then also covers
            the work after the last step. If None, it covers only the steps.

    Raises:
        CorruptError: The existing checkpoint cannot be parsed.
    """

    def __init__(
        self,
        module: TrainingModule,
        settings: BudgetSettings,
        checkpoint_directory: Storage | None,
        start_time: float | None = None,
    ) -> None:
        self.module, self.settings = module, settings
        self.checkpoint_directory = checkpoint_directory
        parameters = [
            parameter for parameter in module.model.parameters() if parameter.requires_grad
        ]
        self._reducer = GradientReducer(parameters, scalar_count=4)
        # Reading a step's totals at once would leave a GPU idle while the next step is launched.
        is_delayed = parameters[0].is_cuda and not module.has_local_gradients
        self._read_totals = DelayedReader().read_values if is_delayed else torch.Tensor.tolist
        self._peak_learning_rates = [group["lr"] for group in self._list_parameter_groups()]
        if checkpoint_directory:
            self.state = checkpoint.restore_checkpoint(checkpoint_directory, module)
        else:
            self.state = TrainerState()
        # Restoring a checkpoint replaces the optimizers' parameter groups.
        self._parameter_groups = self._list_parameter_groups()
        torch.manual_seed(hash((settings.seed, distributed.get_rank(), self.state.step)))
        module.setup_training(self.state.step)
        distributed.broadcast_module(module.model)
        if self.state.best and self.state.workers != distributed.get_world_size():
            self._refresh_best_score()
        self.state.workers = distributed.get_world_size()
        if start_time and not self.state.step:
            self.state.setup_seconds = distributed.broadcast_object(
                lambda: max(time.time() - start_time, 0)
            )
        self._reserves_finish_time = bool(start_time)
        self._finish_seconds = 0.0
        self._should_pause = False
        self._saved_step = self.state.step
        self._start_time = time.monotonic() - self.state.seconds
        self._nonfinite_step_count = 0

    @property
    def progress(self) -> float:
        """The used fraction, in [0, 1], of the step or time budget, whichever is larger."""
        if self.module.is_closed_form:
            return 1
        steps, seconds = self.settings.steps or math.inf, 60 * (self.settings.minutes or math.inf)
        overhead_seconds = self.state.setup_seconds + self._finish_seconds
        seconds = max(seconds - overhead_seconds, _MIN_TRAINING_FRACTION * seconds)
        return min(max(self.state.step / steps, self.state.seconds / seconds), 1)

    def run(self, on_step: Callable[[Trainer], None] = lambda _: None) -> None:
        """Train until the budget is used. The last entry of `state.history` is the final score.

        Args:
            on_step: Called with this trainer after each step, and once more at the end.

        Raises:
            TnfError: Training diverged, or no rank has a training example.
            TrainingPaused: A rank set `distributed.pause_requested`. A checkpoint is saved first.
        """
        # The value of `state.seconds` at which each periodic callback next runs.
        due_times = {self._record_score: 0.0, self._save_checkpoint: 0.0}
        # How often each one's duration passes after the last step.
        finish_counts = {self._record_score: self.module.finish_cost, self._save_checkpoint: 1.0}
        finish_seconds = dict.fromkeys(due_times, 0.0)
        while self.progress < 1:
            quarter = int(4 * self.progress)
            self.step()
            start_step = self.module.best_checkpoint_start_step or math.inf
            if self.state.step >= start_step and self.state.step.bit_count() == 1:
                self._record_score()
                self._update_best_weights()
            for callback, due_time in due_times.items():
                seconds, is_new_quarter = self.state.seconds, int(4 * self.progress) > quarter
                if seconds >= 3 and (seconds >= due_time or is_new_quarter) and self.progress < 1:
                    callback_start = time.monotonic()
                    callback()
                    durations = distributed.all_gather_object(time.monotonic() - callback_start)
                    interval = max(max(durations) / _CALLBACK_TIME_FRACTION, min(seconds, 30))
                    due_times[callback] = seconds + interval
                    if self._reserves_finish_time:
                        finish_seconds[callback] = finish_counts[callback] * max(durations)
                        self._finish_seconds = sum(finish_seconds.values())
            on_step(self)
            if self._should_pause and self.progress < 1:
                self._save_checkpoint()
                distributed.wait_for_all_ranks()
                raise TrainingPaused
        self._save_checkpoint()
        self._record_score()
        self._update_best_weights()
        if self.state.best and self.state.best_step < self.state.step:
            log.info(
                "keeping the weights of step %d, which had the best held-out %s",
                self.state.best_step,
                self.module.score_name,
            )
            self.module.model.load_state_dict(self.state.best)
            self._record_score()
        self.module.finish_training()
        on_step(self)

    def step(self) -> None:
        """Update the weights once, by the mean gradient over the examples of all ranks.

        Skips the update if the gradient is not finite. Raises `TnfError` after
        `_MAX_NONFINITE_STEPS` consecutive skips, or if no rank has an example.
        """
        self.module.progress = self.progress
        gradient_norm, example_count, seconds = self._reduce_gradients()
        if not example_count:
            raise TnfError("the input has no usable sample to train on")

        lr_multiplier = self.module.get_lr_multiplier(self.state.step, self.progress)
        self.state.step, self.state.seconds = self.state.step + 1, seconds
        if not math.isfinite(gradient_norm):
            self._nonfinite_step_count += 1
            if self._nonfinite_step_count >= _MAX_NONFINITE_STEPS:
                raise self.module.make_divergence_error(
                    f"gradient norm was not finite for {self._nonfinite_step_count} consecutive "
                    f"steps, up to step {self.state.step}"
                )
            return
        self._nonfinite_step_count = 0
        self._reducer.assign_gradients()
        for group, peak in zip(self._parameter_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak * lr_multiplier
        for optimizer in self.module.optimizers:
            optimizer.step()
        self.module.update_local_state(lr_multiplier)

    def _list_parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.module.optimizers for group in optimizer.param_groups]

    def _reduce_gradients(self) -> tuple[float, float, float]:
        """Average the ranks' gradients. Return the sum's norm, its count and rank 0's seconds.

        On a GPU the results are those of the previous step, so an invalid gradient is also zeroed.
        """
        while True:
            local_count = self._run_backward()
            local_seconds = 0.0 if distributed.get_rank() else time.monotonic() - self._start_time
            is_pause_requested = distributed.pause_requested.is_set()
            scalars = self._reducer.finish_reduction(
                [local_count or 0, local_seconds, local_count is None, is_pause_requested]
            )
            gradient = self._reducer.gradient
            norm = gradient.norm()[None]
            # Converts the sum to the mean, clipped to a norm of 1.
            gradient.div_(torch.maximum(scalars[0], norm))
            if gradient.is_cuda:
                gradient.masked_fill_(~norm.isfinite() | (scalars[0] == 0) | (scalars[2] > 0), 0)
            totals = self._read_totals(torch.cat([norm, scalars]))
            gradient_norm, example_count, seconds, is_incomplete, pause_count = totals
            self._should_pause = pause_count > 0
            # A rank that ran out of memory has sent part of a gradient, so all repeat the step.
            if not is_incomplete:
                return gradient_norm, example_count, seconds

    def _run_backward(self) -> int | None:
        """Return the number of examples, or None after halving a batch that ran out of memory."""
        self.module.model.zero_grad()
        try:
            with self._reducer.overlap_backward():
                losses = self.module.compute_losses()
                if len(losses):
                    losses.sum().backward()
            return len(losses)
        except torch.OutOfMemoryError:
            if self.module.batch_size == 1:
                raise
            self.module.batch_size //= 2
            log.warning("out of memory; halving the batch size to %d", self.module.batch_size)
            return None

    def _refresh_best_score(self) -> None:
        """Evaluate the best weights again: a score's random draws depend on the world size."""
        current_weights = self._copy_weights()
        self.module.model.load_state_dict(self.state.best)
        self.state.best_score = self._to_higher_is_better(self.module.evaluate())
        self.module.model.load_state_dict(current_weights)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        weights = self.module.model.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def _to_higher_is_better(self, score: float) -> float:
        return -score if self.module.score_name == "loss" else score

    def _record_score(self) -> None:
        """Append the held-out score to the history if it is finite, as the final one must be."""
        state, score_name = self.state, self.module.score_name
        score = self.module.evaluate()
        if math.isfinite(score):
            state.history.append({"step": state.step, "seconds": state.seconds, score_name: score})
        elif self.progress >= 1:
            raise self.module.make_divergence_error(
                f"the held-out score is not finite ({score_name} is {score} at step {state.step})"
            )

    def _update_best_weights(self) -> None:
        """Copy the weights to `state.best` if this step's score is the best so far.

        A model soon overfits a small dataset, so the last weights need not be the best.
        """
        state = self.state
        has_current_score = state.history and state.history[-1]["step"] == state.step
        if self.module.best_checkpoint_start_step and has_current_score:
            score = self._to_higher_is_better(state.history[-1][self.module.score_name])
            if not state.best or score >= state.best_score:
                state.best = self._copy_weights()
                state.best_step, state.best_score = state.step, score

    def _save_checkpoint(self) -> None:
        """Save a checkpoint, unless it is up to date or the last gradient was not finite."""
        # Rewriting an unchanged checkpoint would count as progress, and allow endless restarts.
        has_new_steps = self.state.step > self._saved_step
        if self.checkpoint_directory and not self._nonfinite_step_count and has_new_steps:
            checkpoint.save_checkpoint(self.checkpoint_directory, self.module, self.state)
            self._saved_step = self.state.step
