"""The name of every file in a model directory. They are part of the format (docs/store.md)."""

METADATA_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
PLAN_FILE = "plan.json"
"""The sizes that were chosen for the hardware, until training ends."""
LOGS_DIRECTORY = "logs"

# Files of a decoder.
README_FILE = "README.md"
FIT_REQUEST_FILE = "fit.json"
LABELS_FILE = "labels.json"
STATISTICS_FILE = "survey.json"
PARENT_MODEL_DIRECTORY = "start"
"""A copy of the `--from` model, which the workers may be unable to read at its original path."""
PERCEPTUAL_DIRECTORY = "perceptual"
"""The optional perceptual decoder, which is itself a model directory."""

# Files of a prior or an encoder.
LEARN_REQUEST_FILE = "learn.json"
PREVIEW_FILE = "picture.png"
DECODER_DIRECTORY = "decoder"
