"""The interfaces between the trainer, the model that it trains, and the dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from tnf_core.errors import TnfError
from tnf_core.forward.base import Signal


class TrainingDataset(Protocol):
    """One rank's view of a dataset of signals."""

    def get_held_out(self) -> Sequence[Signal]:
        """Return this rank's partition of the held-out signals."""

    def sample_subset(
        self, count: int, partition_index: int = 0, partition_count: int = 1
    ) -> dict[str, Signal]:
        """Return one of `partition_count` partitions of a fixed set of `count` training signals.

        The keys are sample ids. A small dataset may have fewer than `count` signals.
        """

    def stream_signals(self, seed: int) -> Iterator[Signal]:
        """Yield this rank's partition of the training signals, shuffled by `seed`.

        The iterator is infinite, unless the partition is empty.
        """


class TrainingModule(ABC):
    """A model with its optimizers, batches, loss and evaluation, as `Trainer` runs it."""

    model: nn.Module
    """The weights, which are replicated on all ranks."""
    optimizers: Sequence[torch.optim.Optimizer]
    batch_size: int
    """Examples per step on this rank. The trainer halves it after an out-of-memory error."""
    score_name = "psnr"
    """The name of the metric that `evaluate` returns. Higher is better, except for `loss`."""
    learning_rate_setting = "the learning rate"
    """The setting that divergence errors tell the user to lower, such as `train.rate`."""
    has_local_gradients = False
    """Whether `update_local_state` applies gradients, so that it must skip every invalid step."""
    best_checkpoint_start_step: int | None = None
    """From this step on, the trainer evaluates at each step that is a power of two, and ends with
    the weights that scored best. If None, it ends with the last weights."""
    is_closed_form = False
    """Whether `setup_training` fits the model, so that the trainer takes no step."""

    progress = 0.0
    """The used fraction of the budget, which the trainer sets before each step."""
    finish_cost = 1.5
    """The time from the last step to the saved model and its preview, in calls of `evaluate`."""

    @abstractmethod
    def setup_training(self, step: int) -> None:
        """Prepare to train from `step`, which is 0 unless a checkpoint was restored."""

    def compute_losses(self) -> Tensor:
        """Return the (B,) per-example losses of this rank's next batch. B may be 0.

        Subclasses define this, unless `is_closed_form`.
        """
        raise NotImplementedError

    @abstractmethod
    def evaluate(self) -> float:
        """Return the held-out score over all ranks. All ranks must call this."""

    def finish_training(self) -> None:  # noqa: B027
        """Compute any state that depends on the final weights. All ranks must call this."""

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        """Return the learning rate's multiplier at `step` and budget fraction `progress`.

        The default warms up over 20 steps, and decays linearly to zero over the last 70% of the
        budget.
        """
        return min((step + 1) / 20, 1, (1 - progress) / 0.7)

    def update_local_state(self, lr_multiplier: float) -> None:  # noqa: B027
        """Update any state that `optimizers` do not, after their step at `lr_multiplier`."""

    def get_local_state(self) -> dict[str, Tensor]:
        """Return the state that only this rank holds, under keys that do not depend on the rank."""
        return {}

    def load_local_state(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """Load this rank's entries of `state`, the union of all ranks' `get_local_state`."""

    def make_divergence_error(self, symptom: str) -> TnfError:
        """Return an error that states `symptom`, and the learning rate setting to lower."""
        # `defaults` has the configured value; the schedule overwrites that of `param_groups`.
        learning_rate = self.optimizers[0].defaults["lr"]
        return TnfError(
            f"training diverged: {symptom}; lower {self.learning_rate_setting} "
            f"(now {learning_rate:g}) and use a new output directory"
        )
