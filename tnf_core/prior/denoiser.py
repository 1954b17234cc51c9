"""The prior as a denoiser of y = x + s * noise, for normalized tokens x and a noise level s.

The `ddpm` objective is the paper's: the DiT predicts the noise on a 1000-step schedule. The `flow`
objective is a rectified flow with time t = s / (1 + s), in which the DiT only corrects the optimal
linear denoiser. That model starts as a Gaussian with the tokens' covariance, and uses its capacity
for the non-Gaussian structure.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.learn_config import PriorSettings
from tnf_core.prior.dit import DiT
from tnf_core.prior.gaussian import Gaussian

DDPM_STEPS = 1000


def compute_ddpm_levels() -> Tensor:
    """Return the (DDPM_STEPS,) noise levels of DDPM's linear schedule, in ascending order."""
    alpha_bar = (1 - torch.linspace(1e-4, 0.02, DDPM_STEPS, dtype=torch.float64)).cumprod(0)
    return ((1 - alpha_bar) / alpha_bar).sqrt().float()


class Denoiser(nn.Module):
    """A DiT, with the token normalization and the Gaussian that its objective needs.

    Args:
        settings: Prior settings with defaults applied.
        token_shape: (N, d), the shape of one signal's tokens.
        class_count: The number of labels. The label id `class_count` means unconditional.
    """

    def __init__(
        self, settings: PriorSettings, token_shape: tuple[int, int], class_count: int
    ) -> None:
        super().__init__()
        assert settings.group
        self.is_flow, self.group_size = settings.objective == "flow", settings.group
        token_count, token_dim = token_shape
        group_count = -(-token_count // self.group_size)
        group_dim = token_dim * self.group_size
        input_dim = 2 * group_dim if self.is_flow else group_dim
        self.dit = DiT(group_count, input_dim, group_dim, class_count, settings)
        self.dit.places.requires_grad_(self.is_flow)
        self.gaussian = Gaussian(token_count * token_dim)
        self.token_mean = nn.Buffer(torch.zeros(token_dim))
        self.token_std = nn.Buffer(torch.ones(token_dim))
        self.levels = nn.Buffer(compute_ddpm_levels(), persistent=False)

    def normalize_tokens(self, tokens: Tensor) -> Tensor:
        """Standardize each channel of (..., d) `tokens` with the store's mean and std."""
        return (tokens - self.token_mean) / self.token_std

    def denormalize_tokens(self, x: Tensor) -> Tensor:
        """Convert normalized (..., d) tokens `x` back to the store's units."""
        return x * self.token_std + self.token_mean

    def forward(self, y: Tensor, s: Tensor, labels: Tensor) -> Tensor:
        """Return E[x | y] for (B, N, d) noisy tokens, (B, 1) noise levels and (B,) label ids."""
        scaled_y = y * (1 + s**2).rsqrt()[..., None]
        if not self.is_flow:
            # The fractional timestep of s, interpolated between its neighbors in the schedule.
            upper = torch.searchsorted(self.levels, s[:, 0].contiguous()).clamp(1, DDPM_STEPS - 1)
            low, high = self.levels[upper - 1], self.levels[upper]
            times = upper - (high - s[:, 0]) / (high - low)
            return y - s[..., None] * self._apply_dit([scaled_y], times, labels)
        linear_estimate = self.gaussian.denoise_tokens(y, s)
        times = DDPM_STEPS * (s / (1 + s))[:, 0]
        correction = self._apply_dit([scaled_y, linear_estimate], times, labels)
        return linear_estimate + self.gaussian.apply_posterior_covariance(correction, s)

    def _apply_dit(self, inputs: list[Tensor], times: Tensor, labels: Tensor) -> Tensor:
        """Run the DiT on (B, N, d) `inputs` in groups of consecutive tokens; return (B, N, d)."""
        token_count, token_dim = inputs[0].shape[1:]
        padded = F.pad(torch.cat(inputs, dim=2), (0, 0, 0, -token_count % self.group_size))
        output = self.dit(padded.unflatten(1, (-1, self.group_size)).flatten(2), times, labels)
        return output.reshape(len(output), -1, token_dim)[:, :token_count]

    def compute_losses(self, x: Tensor, labels: Tensor, noise: Tensor, quantiles: Tensor) -> Tensor:
        """Return the (B,) mean squared errors of the predicted noise, or of the flow's velocity.

        Args:
            x: (B, N, d) normalized tokens.
            labels: (B,) label ids.
            noise: (B, N, d) standard normal noise.
            quantiles: (B,) values in [0, 1] that select each example's noise level.
        """
        if self.is_flow:
            s = torch.special.ndtri(quantiles.clamp(1e-4, 1 - 1e-4)).mul(1.2).exp()[:, None]
            weights = ((1 + s) / s) ** 2
        else:
            s = self.levels[(quantiles * DDPM_STEPS).long().clamp_max(DDPM_STEPS - 1), None]
            weights = 1 / s**2
        errors = self(x + s[..., None] * noise, s, labels) - x
        return weights[:, 0] * errors.square().mean(dim=(1, 2))
