"""The settings of `tnf fit-perceptual`; see docs/generation.md."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from tnf_core.settings import Settings


class PerceptualSettings(Settings):
    """`perceptual.*` settings."""

    width: PositiveInt | None = None
    """Hidden features for each 4x4 pixels. If null, 64 on a CPU and 128 on a GPU."""
    blocks: PositiveInt | None = None
    """Number of residual blocks. If null, 4 on a CPU and 8 on a GPU."""
    batch: PositiveInt | None = None
    """Crops of 64x64 pixels for each worker's step. If null, 8 on a CPU and 64 on a GPU."""
    rate: PositiveFloat = 5e-3
    """Peak learning rate."""
    pixel_weight: NonNegativeFloat = 20
    """Weight of the squared pixel error. A larger one gives a higher PSNR, and less texture."""
    network: str = "microsoft/resnet-18"
    """The ResNet of the loss: a Hugging Face Hub model ID to download, or a directory."""
