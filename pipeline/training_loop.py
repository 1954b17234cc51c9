"""Runs a trainer with progress lines and TensorBoard logs, and caches setup results for reruns."""

import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pipeline.progress import Progress, format_score, report_activity
from tnf_core.artifacts.filenames import LOGS_DIRECTORY
from tnf_core.config import BudgetSettings
from tnf_core.io.storage import Storage
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule
from tnf_core.training.trainer import Trainer

log = logging.getLogger("tnf")


def train_and_log(
    module: TrainingModule,
    settings: BudgetSettings,
    stage: str,
    output_directory: Storage,
    is_held_out: bool,
    start_time: float | None,
) -> list[dict[str, float]]:
    """Train `module` on this rank. Rank 0 also logs progress and writes TensorBoard events.

    Args:
        module: The model and its data.
        settings: The budget and the seed.
        stage: The prefix of the progress lines.
        output_directory: Holds the checkpoint. The event file is copied to its `logs/` after each
            evaluation.
        is_held_out: Whether the scores are measured on held-out samples or on training samples.
        start_time: The `time.time()` from which `settings.minutes` counts.

    Returns:
        The score history.
    """
    with report_rank_activity(stage, "initializing from the data"):
        trainer = Trainer(module, settings, output_directory, start_time)
    if distributed.get_rank():
        trainer.run()
        return trainer.state.history
    state, score_name, progress = trainer.state, module.score_name, Progress()
    logged_count, finishing, is_finishing = len(state.history), ExitStack(), False
    if state.step:
        log.info("resuming from step %d", state.step)

    def log_progress(_: Trainer) -> None:
        nonlocal logged_count, is_finishing
        for entry in state.history[logged_count:]:
            writer.add_scalar(f"held_out/{score_name}", entry[score_name], int(entry["step"]))
            writer.flush()
            for file in Path(local_directory).iterdir():
                output_directory.write(f"{LOGS_DIRECTORY}/{file.name}", file.read_bytes())
        logged_count = len(state.history)
        if is_finishing:
            return
        score = format_score(state.history[-1], is_held_out) if state.history else ""
        progress.log_rate(stage, state.step, "steps", trainer.progress, score, state.seconds)
        if is_finishing := trainer.progress == 1:
            finishing.enter_context(report_activity(stage, "evaluating the final weights"))

    # Events are written to a local directory first, because object storage cannot append.
    with (
        tempfile.TemporaryDirectory() as local_directory,
        SummaryWriter(local_directory) as writer,
        finishing,
    ):
        trainer.run(log_progress)
    return state.history


def report_rank_activity(stage: str, activity: str) -> AbstractContextManager[None]:
    """Return `report_activity` on rank 0, and a context that does nothing on other ranks."""
    return nullcontext() if distributed.get_rank() else report_activity(stage, activity)


def load_or_compute_json(
    output_directory: Storage, filename: str, compute: Callable[[], Any]
) -> Any:
    """Return the JSON value in `filename` of `output_directory`, or compute and save it first.

    All ranks must call this. All of them run `compute`, and all return rank 0's result. The saved
    value keeps a rerun consistent, even on different hardware.
    """
    if content := distributed.broadcast_object(lambda: output_directory.read_if_present(filename)):
        return json.loads(content)
    result = compute()
    if not distributed.get_rank():
        output_directory.write(filename, json.dumps(result).encode())
    return distributed.broadcast_object(lambda: result)
