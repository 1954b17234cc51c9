"""Tells from its training history whether a model is undertrained, and what budget would do."""

import logging
import math

from pipeline.progress import format_score
from tnf_core.artifacts.metadata import DecoderMetadata, LearnedModelMetadata, PerceptualMetadata
from tnf_core.io.storage import Storage

log = logging.getLogger("tnf")

type _Metadata = DecoderMetadata | LearnedModelMetadata | PerceptualMetadata

_RECOMMENDED_STEPS = {"tokenizer": 500, "prior": 1000, "encoder": 500, "perceptual decoder": 2000}
# In fewer steps, an early best score may be noise, or precede the learning rate's warm-up.
_MIN_PLATEAU_STEPS = 200


def log_training_result(directory: Storage, metadata: _Metadata) -> None:
    """Log the final score of the model in `directory`, and a warning if it is undertrained."""
    log.info("%s: %s", directory.url, format_score(metadata.history[-1], metadata.is_held_out))
    if advice := describe_undertraining(metadata):
        log.warning("%s", advice)


def describe_undertraining(metadata: _Metadata) -> str | None:
    """Return a sentence with the budget that the model needs, or None if it had enough.

    A model had enough if it reached the recommended steps, or had its best held-out score in the
    first half of training.
    """
    name = "tokenizer" if isinstance(metadata, DecoderMetadata) else metadata.name
    step_count, recommended_count = metadata.count_steps(), _RECOMMENDED_STEPS[name]
    if not 0 < step_count < recommended_count:  # A closed-form fit takes no step.
        return None
    last = metadata.history[-1]
    best = max(
        metadata.history, key=lambda entry: entry["psnr"] if "psnr" in entry else -entry["loss"]
    )
    if last["step"] >= max(_MIN_PLATEAU_STEPS, 2 * best["step"]):
        return None
    minutes = math.ceil(recommended_count * last["seconds"] / last["step"] / 60)
    action = (
        "Delete its directory, and train"
        if isinstance(metadata, PerceptualMetadata)
        else "Train into a new output"
    )
    return (
        f"the {name} is undertrained: it had {step_count} steps. {action} with "
        f"--steps {recommended_count} or more: about {minutes} min for this model, at this run's "
        "speed"
    )
