"""Training checkpoints: one safetensors file, which can be resumed at any world size.

The stored keys are `model/*` (weights), `best/*` (the best weights so far), `own/*` (the ranks'
local state), `optimizer{index}/{parameter index}/*`, and `position` (`TrainerState` as JSON).
"""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from tnf_core.artifacts.filenames import CHECKPOINT_FILE
from tnf_core.errors import CorruptError
from tnf_core.io.storage import Storage
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule


@dataclass
class TrainerState:
    """The progress of a training run. The field names are stored in checkpoints."""

    step: int = 0
    """The number of completed steps."""
    seconds: float = 0.0
    """The elapsed training time on rank 0, summed over restarts."""
    setup_seconds: float = 0.0
    """The part of `train.minutes` that was used before the first step."""
    history: list[dict[str, float]] = field(default_factory=list)
    """The `step`, `seconds` and held-out score of each evaluation."""
    workers: int = field(default_factory=distributed.get_world_size)
    """The world size at which `best_score` was computed."""
    best_step: int = 0
    best_score: float = 0.0
    """The held-out score at `best_step`, negated if it is a loss."""
    best: dict[str, Tensor] = field(default_factory=dict)
    """The weights at `best_step`, or empty if none were recorded."""


def save_checkpoint(directory: Storage, module: TrainingModule, state: TrainerState) -> None:
    """Write `module` and `state` to the checkpoint in `directory`. All ranks must call this.

    Raises `TnfError` on rank 0 if any tensor is not finite; the previous checkpoint then remains.
    """
    local_states = distributed.gather_object(module.get_local_state())
    if distributed.get_rank():
        return
    tensors = _add_prefix("model", module.model.state_dict()) | _add_prefix("best", state.best)
    for local_state in local_states:
        tensors |= _add_prefix("own", local_state)
    for optimizer_index, optimizer in enumerate(module.optimizers):
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
            tensors |= _add_prefix(f"optimizer{optimizer_index}/{parameter_index}", parameter_state)
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise module.make_divergence_error(f"tensor {key} is not finite at step {state.step}")
    state_json = bytearray(json.dumps(vars(state) | {"best": {}}).encode())
    tensors["position"] = torch.frombuffer(state_json, dtype=torch.uint8)
    directory.write(CHECKPOINT_FILE, safetensors.torch.save(tensors))


def restore_checkpoint(directory: Storage, module: TrainingModule) -> TrainerState:
    """Load the checkpoint in `directory` into `module`. All ranks must call this.

    Returns the saved state, or the initial state if there is no checkpoint. Raises `CorruptError`
    if the file cannot be parsed.
    """
    # Read once and broadcast, since a duplicate job may replace the file between two ranks' reads.
    content = distributed.broadcast_object(lambda: directory.read_if_present(CHECKPOINT_FILE))
    if content is None:
        return TrainerState()
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise CorruptError(
            f"{directory.url}/{CHECKPOINT_FILE} is corrupt; delete it to restart from step 0"
        ) from error
    module.model.load_state_dict(_extract_prefix("model", tensors))
    module.load_local_state(_extract_prefix("own", tensors))
    for optimizer_index, optimizer in enumerate(module.optimizers):
        parameter_states: dict[int, dict[str, Any]] = {}
        for key, tensor in _extract_prefix(f"optimizer{optimizer_index}", tensors).items():
            parameter_index, name = key.split("/")
            parameter_states.setdefault(int(parameter_index), {})[name] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": parameter_states})
    state = TrainerState(**json.loads(tensors["position"].numpy().tobytes()))
    state.best = _extract_prefix("best", tensors)
    return state


def _add_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": tensor.contiguous() for key, tensor in tensors.items()}


def _extract_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose key starts with `prefix/`, with that prefix removed."""
    return {
        key.removeprefix(f"{prefix}/"): tensor
        for key, tensor in tensors.items()
        if key.startswith(f"{prefix}/")
    }
