"""Training-free guidance of a prior by observations through any forward map.

Each step moves the denoised tokens to the mode of p(x | y) p(observed | x), where p(x | y) has the
prior's mean and the posterior covariance of the tokens' Gaussian. For a Gaussian prior and a linear
forward map, that mode is E[x | y, observed], so the samples are exact.
"""

import torch
from torch import Tensor

from tnf_core.decoders import Decoder
from tnf_core.forward import Observed
from tnf_core.prior.denoiser import Denoiser
from tnf_core.prior.samplers import DenoiseFunction

_ITERATIONS = 24
"""The maximum number of L-BFGS iterations in each sampler step."""
# A floor on the noise variance, as a fraction of the unguided estimate's squared error. Noise far
# below the prior's uncertainty does not change the result, and would stall L-BFGS.
_MIN_RELATIVE_VARIANCE = 1e-4


def make_guided_denoiser(
    denoise: DenoiseFunction,
    denoiser: Denoiser,
    decoder: Decoder,
    observed: Observed,
    noise_variance: float,
) -> DenoiseFunction:
    """Return a version of `denoise` that is also conditioned on `observed`.

    Args:
        denoise: The unguided denoising function.
        denoiser: The prior's network, which provides the Gaussian and the token normalization.
        decoder: The decoder that maps tokens to fields.
        observed: The observations of one signal.
        noise_variance: The variance of each measurement's error.
    """
    rng = torch.Generator().manual_seed(0)

    def denoise_with_guidance(y: Tensor, s: float) -> Tensor:
        x, level = denoise(y, s), y.new_full((1, 1), s)
        measurements = observed.subsample_measurements(decoder.config.decoder.points, rng)

        def apply_offset(offset: Tensor) -> Tensor:
            return x + denoiser.gaussian.apply_posterior_covariance(offset, level)

        def compute_mse(offset: Tensor) -> Tensor:
            tokens = denoiser.denormalize_tokens(apply_offset(offset))
            return measurements.compute_mse(decoder.to_field(tokens))

        # The offset from x is whitened: it is standard normal under p(x | y).
        offset = torch.zeros_like(x, requires_grad=True)
        variance = noise_variance + _MIN_RELATIVE_VARIANCE * compute_mse(offset).mean()
        weight = measurements.count_observed() / variance
        optimizer = torch.optim.LBFGS([offset], 1, _ITERATIONS, line_search_fn="strong_wolfe")

        def compute_energy() -> Tensor:
            energy = (weight * compute_mse(offset)).sum() + offset.square().sum()
            offset.grad = torch.autograd.grad(energy, offset)[0].contiguous()
            return energy.detach()

        optimizer.step(compute_energy)
        return apply_offset(offset.detach())

    return denoise_with_guidance
