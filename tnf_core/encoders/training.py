"""Training of an encoder with a Gaussian likelihood in measurement space (PONP 3.3)."""

import math
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from tnf_core.decoders import Decoder
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.encoders import calibration
from tnf_core.encoders.inference import predict_distribution
from tnf_core.encoders.network import EncoderNetwork
from tnf_core.encoders.tasks import MAX_CONTEXT_POINTS
from tnf_core.forward import Observed
from tnf_core.learn_config import EncoderSettings
from tnf_core.ops.cuda import copy_to_device
from tnf_core.ops.metrics import convert_mse_to_psnr
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule
from tnf_core.training.muon import build_optimizers

_AUXILIARY_TARGET_WEIGHT = 0.1
"""The loss weight of each target after the first."""
_MAX_KRIGING_ROWS = 12_288
_TRAINING_SPARSE_PROBABILITY, _CALIBRATION_SPARSE_PROBABILITY = 0.2, 0.6
"""The fraction of contexts below `encoder.context`. Evaluation uses none."""
_CALIBRATION_PASS_COUNT = 4
_MAX_CALIBRATION_VALUES_PER_SIGNAL = 256


def resolve_encoder_settings(settings: EncoderSettings, decoder: Decoder) -> EncoderSettings:
    """Return `settings` with the defaults for `decoder`, its signal type and its device."""
    signal_type, is_cuda = decoder.config.signal, decoder.device.type == "cuda"
    default_type = "conv" if isinstance(decoder, LocalDecoder) else "attn-cnp"
    default_type = signal_type.encoder_defaults.kind or default_type
    default_type = "gp" if signal_type.has_shared_grid else default_type
    max_fraction = min(MAX_CONTEXT_POINTS / math.prod(signal_type.size), 1)
    observations = settings.observations or signal_type.observations
    is_set_encoder = (settings.kind or default_type) not in ("conv", "gp")
    is_context_limited = is_set_encoder and observations == "points" and max_fraction < 0.6
    return settings.apply_defaults(
        kind=default_type,
        observations=observations,
        context=(max_fraction / 20, max_fraction) if is_context_limited else None,
        width=256 if is_cuda else 96,
        depth=8 if is_cuda else 4,
        batch=(8 if is_cuda else 1) * signal_type.encoder_defaults.cpu_batch_size,
    )


def compute_log_likelihood(errors: Tensor, std: Tensor) -> Tensor:
    """Return the elementwise log density of `errors` under N(0, std^2), without its constant."""
    return -(errors / std).square() / 2 - std.log()


class EncoderTraining(TrainingModule):
    """Trains `network` on observations simulated from `dataset` through the frozen `decoder`."""

    learning_rate_setting = "encoder.rate"
    best_checkpoint_start_step = 512
    finish_cost = 2.0 + _CALIBRATION_PASS_COUNT

    def __init__(self, network: EncoderNetwork, decoder: Decoder, dataset: TokenDataset) -> None:
        self.model = self.network = network
        self.decoder, self.dataset, self.settings = decoder, dataset, network.settings
        self.batch_size = self.settings.batch or 1
        learning_rate = self.settings.rate
        self.optimizers = build_optimizers(network, network.list_weight_matrices(), learning_rate)

    def setup_training(self, step: int) -> None:
        """Reset the stream. At step 0, rank 0 first fits the token statistics and the kriging."""
        if not step and not distributed.get_rank():
            self.network.centre[:] = self.dataset.sample_subset(256).mean(dim=0)
            self.network.unit[:] = self.dataset.get_token_statistics()[1]
            if kriging := self.network.kriging:
                tokens = self.dataset.sample_subset(_MAX_KRIGING_ROWS).to(self.decoder.device)
                batches = tokens.split(256)
                kriging.fit(
                    torch.cat([self.decoder.render_grid(batch, kriging.size) for batch in batches])
                )
        self.dataset.reset_stream(step)

    def compute_losses(self) -> Tensor:
        network = self.network
        tokens = copy_to_device(self.dataset.read_batch(self.batch_size)[0], self.decoder.device)
        context, targets = self._simulate_observations(tokens)
        if not network.is_latent:
            losses, _ = self._compute_sample_losses(tokens, context, targets, None)
            return losses[0]
        latent_prior = network.encode_latents(context)
        if self.settings.objective == "npml":
            latents = latent_prior.rsample((self.settings.latent_samples,))
            losses, log_likelihoods = self._compute_sample_losses(tokens, context, targets, latents)
            # These weights give the gradient of log-mean-exp over the latent samples.
            return (log_likelihoods.softmax(dim=0) * losses).sum(dim=0)
        extra_context, _ = self._simulate_observations(tokens)
        latent_posterior = network.encode_latents(context.concat_measurements(extra_context))
        latents = latent_posterior.rsample((1,))
        losses, _ = self._compute_sample_losses(tokens, context, targets, latents)
        divergences = kl_divergence(latent_posterior, latent_prior).sum(dim=1)
        return losses[0] + divergences / targets[0].count_observed()

    @torch.no_grad()
    def _simulate_observations(
        self, tokens: Tensor, sparse_probability: float = _TRAINING_SPARSE_PROBABILITY
    ) -> tuple[Observed, list[Observed]]:
        field = self.decoder.to_field(tokens)
        return self.network.task.simulate_observations(field, len(tokens), sparse_probability)

    def _compute_sample_losses(
        self, tokens: Tensor, context: Observed, targets: list[Observed], latents: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and the targets' total log likelihood for each latent sample and signal.

        Both are (L, B), where L is 1 if `latents` is None.
        """
        prediction = self.network(self.decoder, context, latents)
        sample_count = len(prediction.tokens) // len(tokens)
        field = self.decoder.to_field(prediction.tokens).cache_grids()
        std_field = prediction.std_field.cache_grids()
        errors = prediction.tokens - tokens.repeat(sample_count, 1, 1)
        token_losses, _ = self._compute_gaussian_loss(errors, prediction.token_std)
        losses = self.settings.token_weight * token_losses
        log_likelihoods = torch.zeros_like(losses)
        for target_index, target in enumerate(targets):
            is_auxiliary = target_index > 0
            target = target.subsample_measurements(self.decoder.config.decoder.points)
            if sample_count > 1:
                target = target[torch.arange(len(tokens)).repeat(sample_count)]
            errors = target.forward_map(field, target.sensors) - target.values
            std = target.forward_map.compute_std(std_field, target.sensors)
            if is_auxiliary:
                std = std * self.network.log_gain.exp()
            loss, log_likelihood = self._compute_gaussian_loss(errors, std)
            losses = losses + (_AUXILIARY_TARGET_WEIGHT if is_auxiliary else 1) * loss
            log_likelihoods = log_likelihoods + log_likelihood
        return losses.view(sample_count, -1), log_likelihoods.view(sample_count, -1)

    def _compute_gaussian_loss(self, errors: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce (B, K, V) `errors` and `std` to a (B,) loss and a (B,) detached log likelihood."""
        if not self.settings.even_weights:
            log_densities = compute_log_likelihood(errors, std)
            return -log_densities.mean(dim=(1, 2)), log_densities.detach().sum(dim=(1, 2))
        # The mean is trained with one variance for each signal. At the optimal variance, the
        # negative log likelihood is half the log of the mean squared error.
        log_densities = compute_log_likelihood(errors.detach(), std)
        mse_floor = self.network.task.noise_std**2 / 4
        log_mse = (errors.square().mean(dim=(1, 2)) + mse_floor).log()
        loss = log_mse / 2 - log_densities.mean(dim=(1, 2)) / 4
        return loss, log_densities.detach().sum(dim=(1, 2))

    def evaluate(self) -> float:
        """Return the PSNR on the targets of the held-out rows."""
        scores = [
            convert_mse_to_psnr(target.average_observed((mean - target.values).square()))
            for _, target, mean, _ in self._predict_held_out()
        ]
        return distributed.compute_global_mean(scores)

    def finish_training(self) -> None:
        """Scale the std so that 90% intervals cover 90% of held-out targets, by context size."""
        network, local_samples = self.network, []
        network.calibration.fill_(1)
        predictions = self._predict_held_out(
            _CALIBRATION_PASS_COUNT, _CALIBRATION_SPARSE_PROBABILITY
        )
        for context, target, mean, std in predictions:
            for position, ratios, mask in zip(
                calibration.compute_knot_positions(context).tolist(),
                ((mean - target.values).abs() / std).cpu(),
                network.task.get_calibration_mask(context, target).cpu(),
                strict=True,
            ):
                if len(ratios := ratios[mask]):
                    indices = torch.randperm(len(ratios))[:_MAX_CALIBRATION_VALUES_PER_SIGNAL]
                    local_samples.append((position, ratios[indices]))
        if samples := list(chain(*distributed.all_gather_object(local_samples))):
            network.calibration.copy_(calibration.fit_factors(*zip(*samples, strict=True)))

    @torch.no_grad()
    def _predict_held_out(
        self, pass_count: int = 1, sparse_probability: float = 0
    ) -> Iterator[tuple[Observed, Observed, Tensor, Tensor]]:
        """Yield each batch's context and target, and the predicted mean and std of the target."""
        held_out = self.dataset.get_held_out(32 * self.batch_size)[0].to(self.decoder.device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for tokens in pass_count * held_out.split(self.batch_size) if len(held_out) else ():
                context, (target, *_) = self._simulate_observations(tokens, sparse_probability)
                distribution = predict_distribution(self.network, self.decoder, context)
                mean, std = distribution.compute_measurement_moments(
                    target.forward_map, target.sensors
                )
                yield context, target, mean, std
