"""Sizes a new `local` decoder for the hardware that trains it."""

import math

import torch

from pipeline.training_loop import load_or_compute_json
from tnf_core.artifacts.filenames import CHECKPOINT_FILE, PLAN_FILE
from tnf_core.config import Config, LocalSettings
from tnf_core.io.storage import Storage

# A larger network learns more slowly at first, so a shorter budget keeps the configured size.
_MIN_MINUTES, _MIN_STEPS = 3, 10_000


def select_decoder_size(
    config: Config, may_enlarge: bool, device: torch.device, model_directory: Storage
) -> Config:
    """Return `config` with a wider and deeper decoder, if `may_enlarge` and `device` is a GPU.

    All ranks must call this. A rerun keeps the size of the first run, on any hardware.
    """
    if not isinstance(settings := config.decoder, LocalSettings):
        return config

    def select_size() -> dict[str, int]:
        minutes, steps = config.train.minutes or math.inf, config.train.steps or math.inf
        is_budget_sufficient = minutes >= _MIN_MINUTES and steps >= _MIN_STEPS
        if not (may_enlarge and is_budget_sufficient and device.type == "cuda"):
            return {}
        # A checkpoint of format 1 has no plan, and has the configured size.
        if model_directory.get_revision(CHECKPOINT_FILE) is not None:
            return {}
        return {"width": 8 * math.ceil(1.5 * settings.width / 8), "blocks": 2 * settings.blocks}

    size = load_or_compute_json(model_directory, PLAN_FILE, select_size)
    return config.model_copy(update={"decoder": settings.model_copy(update=size)})
