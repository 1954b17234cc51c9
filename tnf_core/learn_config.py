"""The settings of `tnf learn`. docs/configuration.md describes how to set them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from tnf_core.config import BudgetSettings
from tnf_core.settings import Settings, validate_min_max_order


class NetworkSettings(Settings):
    """Settings that the prior and the PONP encoder share."""

    width: PositiveInt | None = None
    """Hidden size. If null, a default that depends on the hardware."""
    depth: PositiveInt | None = None
    """Number of blocks. If null, a default that depends on the hardware."""
    heads: PositiveInt | None = None
    """Number of attention heads. Must divide `width`. If null, about one per 48 features."""
    batch: PositiveInt | None = None
    """Batch size per worker, in store rows. If null, a default that depends on the hardware."""
    rate: PositiveFloat = 3e-3
    """Peak learning rate."""

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.heads and (not self.width or self.width % self.heads):
            raise ValueError(
                f"width must be set to a multiple of heads ({self.heads}), not {self.width}"
            )
        return self

    def apply_defaults(self, **defaults: Any) -> Self:
        """Return a copy whose null fields are taken from `defaults`, which must include `width`.

        `heads` defaults to the largest divisor of `width` that leaves 48 features per head, or 1.
        """
        values = {**defaults, **self.model_dump(exclude_none=True)}
        width = int(values["width"])
        heads = max(count for count in range(1, max(width // 48, 1) + 1) if width % count == 0)
        return self.model_validate({"heads": heads, **values})


class PriorSettings(NetworkSettings):
    """`prior.*` settings."""

    objective: Literal["flow", "ddpm"] = "flow"
    """`flow` learns a residual to a Gaussian denoiser (Muon); `ddpm` predicts the noise (AdamW)."""
    group: PositiveInt | None = None
    """Consecutive tokens concatenated into one DiT input. If null, 1 on a GPU and more on a CPU."""
    labels: bool = True
    """Condition on the store's labels, if it has any."""


class EncoderSettings(NetworkSettings):
    """`encoder.*` settings of the PONP encoder."""

    kind: Literal["cnp", "lnp", "attn-cnp", "attn-lnp", "conv", "vit", "gp"] | None = None
    """Architecture. If null: `gp` on a shared grid, `vit` for scenes, `conv` for the `local`
    decoder, else `attn-cnp`."""
    observations: Literal["points", "projections", "views"] | None = None
    """Type of observations that the encoder takes. If null, the signal type's default."""
    context: (
        Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(validate_min_max_order)]
        | None
    ) = None
    """(min, max) context size in training: a fraction of points, or a projection or view count."""
    objective: Literal["npml", "npvi"] = "npml"
    """Objective of `lnp` and `attn-lnp`: Monte Carlo likelihood, or variational inference."""
    latent_samples: PositiveInt = 4
    """Latent samples of `lnp` and `attn-lnp`, per `npml` training example and per prediction."""
    even_weights: bool = True
    """Train the mean with one variance per signal, as the paper's likelihood underweights edges."""
    token_weight: NonNegativeFloat = 0.1
    """Weight of the stored tokens' likelihood in the loss, relative to that of the measurements."""


class LearnTrainSettings(BudgetSettings):
    """`train.*` settings of `tnf learn`."""

    held_out: PositiveInt = 256


class LearnConfig(Settings):
    """The settings of `tnf learn`."""

    prior: PriorSettings = PriorSettings()
    encoder: EncoderSettings = EncoderSettings()
    train: LearnTrainSettings = LearnTrainSettings()

    def find_unused_settings(self) -> dict[str, str]:
        """Return the dotted name of each setting that has no effect here, with the reason."""
        if self.encoder.kind in ("lnp", "attn-lnp"):
            return {}
        if self.encoder.kind == "gp":
            names = EncoderSettings.model_fields.keys() - {"kind", "observations", "context"}
            return {f"encoder.{name}": "encoder.kind=gp has no network" for name in sorted(names)}
        reason = "encoder.kind is not lnp or attn-lnp"
        return {"encoder.objective": reason, "encoder.latent_samples": reason}
