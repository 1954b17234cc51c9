"""PONP encoders: invariances, training objectives, calibration, refinement and kriging."""

import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal

from tests import data
from tests.data import InMemoryTokens
from tests.jobs.test_kinds import RADIANCE
from tnf_core import Encoder, Tokenizer
from tnf_core.decoders import build_decoder
from tnf_core.encoders.inference import predict_distribution
from tnf_core.encoders.kriging import Kriging
from tnf_core.encoders.network import EncoderNetwork
from tnf_core.encoders.training import EncoderTraining, resolve_encoder_settings
from tnf_core.forward import Observed, Pixels, Points, Projection
from tnf_core.learn_config import EncoderSettings

CAMERA_SETTINGS = ["extent=1", "distance=2.6", "focal=1.3", "up=[0,0,1]", "elevations=[0,1]"]
# Name: (preset, overrides).
DECODER_CONFIGS = {
    "image": ("image", data.SMALL),
    "attention": ("image-attention", ["signal.size=8", "tokens=4x8"]),
    "ct": ("ct", ["signal.size=16", "tokens=4x8", "decoder.width=8"]),
    "series": ("series", ["signal.size=30", "signal.channels=2", "decoder.width=8"]),
    "radiance": ("radiance", [*RADIANCE, *(f"signal.{setting}" for setting in CAMERA_SETTINGS)]),
    "lightfield": (
        "lightfield",
        ["signal.size=16", *(f"signal.{setting}" for setting in CAMERA_SETTINGS)],
    ),
}
# (key of DECODER_CONFIGS, encoder type). None selects the default encoder type.
ENCODER_CASES = [
    *(("ct", encoder_type) for encoder_type in ("cnp", "lnp", "attn-cnp", "attn-lnp", "conv")),
    *(("image", "conv"), ("image", "attn-lnp"), ("attention", None), ("series", None)),
    *(("radiance", None), ("lightfield", None), ("lightfield", "cnp")),
]


def build_encoder_and_decoder(config_name, encoder_type, **overrides):
    """Return an untrained encoder network with no all-zero parameter, and its frozen decoder."""
    torch.manual_seed(0)
    preset, base = DECODER_CONFIGS[config_name]
    decoder = build_decoder(data.make_config(preset=preset, base=base)).requires_grad_(False)
    settings = resolve_encoder_settings(
        EncoderSettings(kind=encoder_type, width=16, depth=1, batch=4, **overrides), decoder
    )
    network = EncoderNetwork(settings, decoder, 1e-4)
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return network, decoder


@pytest.fixture(autouse=True)
def force_float32(monkeypatch):
    monkeypatch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)


@torch.no_grad()
@pytest.mark.parametrize(("config_name", "encoder_type"), ENCODER_CASES)
def test_prediction_is_invariant_to_context_order_and_batching(config_name, encoder_type):
    network, decoder = build_encoder_and_decoder(config_name, encoder_type)
    network.task.min_context = network.task.max_context = (
        0.4 if network.settings.observations == "points" else 3
    )
    context, _ = network.task.simulate_observations(
        decoder.to_field(torch.randn(2, *decoder.config.tokens)), 2
    )
    full_context = context[:1].gather_measurements(torch.arange(context.shape[1])[None])
    half_context = context[1:].gather_measurements(torch.arange(context.shape[1] // 2)[None])
    empty_context = replace(
        half_context, sensors=half_context.sensors[:, :0], values=half_context.values[:, :0]
    )

    def predict_tokens(observed):
        return predict_distribution(network, decoder, observed).compute_token_moments()[0]

    batched_tokens = predict_tokens(
        Observed.concat_batches([full_context, half_context, empty_context], decoder.device)
    )
    shuffled = full_context.gather_measurements(torch.randperm(full_context.shape[1])[None])
    unbatched_tokens = torch.cat(
        [predict_tokens(observed) for observed in (shuffled, half_context, empty_context)]
    )
    torch.testing.assert_close(batched_tokens, unbatched_tokens, atol=1e-3, rtol=1e-3)
    assert (batched_tokens[0] - batched_tokens[2]).abs().max() > 1e-2


@pytest.mark.parametrize(("config_name", "encoder_type"), ENCODER_CASES)
def test_every_parameter_receives_finite_gradient(config_name, encoder_type):
    network, decoder = build_encoder_and_decoder(
        config_name, encoder_type, objective="npvi" if encoder_type == "lnp" else "npml"
    )
    dataset = InMemoryTokens(torch.randn(4, *decoder.config.tokens))
    EncoderTraining(network, decoder, dataset).compute_losses().sum().backward()
    without_gradient = {
        name
        for name, parameter in network.named_parameters()
        if parameter.grad is None or not parameter.grad.any()
    }
    assert without_gradient <= {"log_gain", "gatherer.focus"}
    assert all(
        parameter.grad.isfinite().all()
        for parameter in network.parameters()
        if parameter.grad is not None
    )


def test_npml_gradient_matches_paper_monte_carlo_likelihood():
    network, decoder = build_encoder_and_decoder(
        "series", "lnp", even_weights=False, token_weight=0
    )
    tokens = 0.1 * torch.randn(4, *decoder.config.tokens)
    torch.manual_seed(1)
    actual = EncoderTraining(network, decoder, InMemoryTokens(tokens)).compute_losses().sum()
    torch.manual_seed(1)
    context, (target,) = network.task.simulate_observations(decoder.to_field(tokens), 4)
    log_likelihoods = []
    for latent in network.encode_latents(context).rsample((4,)):
        prediction = network(decoder, context, latent[None])
        mean = target.forward_map(decoder.to_field(prediction.tokens), target.sensors)
        normal = Normal(mean, target.forward_map.compute_std(prediction.std_field, target.sensors))
        log_likelihoods.append(normal.log_prob(target.values).sum(dim=(1, 2)))
    expected = -torch.stack(log_likelihoods).logsumexp(dim=0).sum() / 60
    weights = [network.slots.head.weight, network.slots.spread_head.weight]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weights) for loss in (actual, expected)), atol=1e-2, rtol=1e-2
    )


def test_npvi_loss_is_negative_evidence_lower_bound():
    network, decoder = build_encoder_and_decoder(
        "series", "lnp", objective="npvi", even_weights=False, token_weight=0
    )
    # Otherwise the latents barely depend on the context, and the KL divergence is negligible.
    network.latent.summarise[-1].weight.data *= 30
    tokens = 0.1 * torch.randn(4, *decoder.config.tokens)
    torch.manual_seed(1)
    actual = EncoderTraining(network, decoder, InMemoryTokens(tokens)).compute_losses()

    torch.manual_seed(1)
    (context, (target,)), (extra_context, _) = (
        network.task.simulate_observations(decoder.to_field(tokens), 4) for _ in "ab"
    )
    p = network.encode_latents(context)
    q = network.encode_latents(context.concat_measurements(extra_context))
    prediction = network(decoder, context, q.rsample((1,)))
    normal = Normal(
        target.forward_map(decoder.to_field(prediction.tokens), target.sensors),
        target.forward_map.compute_std(prediction.std_field, target.sensors),
    )
    kl_divergence = -q.entropy() - p.log_prob(q.mean) + q.variance / p.variance / 2
    elbo = normal.log_prob(target.values).sum(dim=(1, 2)) - kl_divergence.sum(dim=1)
    assert kl_divergence.sum(dim=1).max() / 60 > 0.01 * actual.abs().max()
    torch.testing.assert_close(actual, -elbo / 60 - math.log(2 * math.pi) / 2, atol=1e-4, rtol=1e-4)


def test_even_weights_gradient_matches_log_mse_of_measurements_and_tokens():
    network, decoder = build_encoder_and_decoder("series", "cnp", token_weight=0.3)
    tokens = 0.1 * torch.randn(4, *decoder.config.tokens)
    torch.manual_seed(1)
    actual = EncoderTraining(network, decoder, InMemoryTokens(tokens)).compute_losses().sum()

    torch.manual_seed(1)
    context, (target,) = network.task.simulate_observations(decoder.to_field(tokens), 4)
    predicted_tokens = network(decoder, context).tokens
    errors = (
        target.compute_mse(decoder.to_field(predicted_tokens)),
        (predicted_tokens - tokens).square().mean(dim=(1, 2)),
    )
    expected = (errors[0].log() + 0.3 * errors[1].log()).sum() / 2
    actual, expected = (
        torch.autograd.grad(loss, network.slots.head.weight)[0] for loss in (actual, expected)
    )
    assert (actual - expected).norm() < 0.01 * expected.norm()


@torch.no_grad()
def test_latent_encoder_token_moments_match_mixture_of_samples():
    network, decoder = build_encoder_and_decoder("series", "lnp", latent_samples=5)
    network.embed_latent[-1].weight *= 100
    context, _ = network.task.simulate_observations(
        decoder.to_field(torch.randn(1, *decoder.config.tokens)), 1
    )
    distribution = predict_distribution(network, decoder, context)
    components = Normal(*(moment.movedim(0, -1) for moment in distribution.prediction[:2]))
    mixture = MixtureSameFamily(Categorical(torch.ones(5)), components)
    torch.testing.assert_close(
        distribution.compute_token_moments(), (mixture.mean[None], mixture.stddev[None])
    )


def test_calibration_gives_untrained_encoder_90_percent_interval_coverage():
    network, decoder = build_encoder_and_decoder("series", "cnp")
    held_out_tokens, test_tokens = torch.randn(2, 256, *decoder.config.tokens)
    training = EncoderTraining(network, decoder, InMemoryTokens(held_out_tokens))
    training.evaluate()
    assert (network.calibration == 1).all()
    training.finish_training()
    truth = Tokenizer(decoder).decode(test_tokens)
    masked = truth.masked_fill(torch.rand(256, 1, 30) > 0.15, torch.nan)
    _, mean, std = Encoder(network, None, Tokenizer(decoder)).infer(masked)
    is_covered = ((mean - truth).abs() < 1.645 * std)[masked.isnan()]
    assert float(is_covered.float().mean()) == pytest.approx(0.9, abs=0.02)


def test_refinement_changes_only_tokens_with_high_uncertainty():
    network, decoder = build_encoder_and_decoder("series", "cnp")
    network.unit[:4] = 1e-4
    encoder = Encoder(network, None, Tokenizer(decoder))
    signal = encoder.tokenizer.decode(torch.randn(1, *decoder.config.tokens))
    token_change = (encoder.infer(signal, refine=50).tokens - encoder.infer(signal).tokens).abs()
    assert token_change[..., :4].max() < 1e-3 and token_change[..., 4:].mean() > 0.05


def simulate_projections(decoder, angles):
    torch.manual_seed(1)
    field = decoder.to_field(torch.randn(1, *decoder.config.tokens))
    forward_map, angles = Projection((16, 16), 16), angles[None, :, None]
    return Observed(forward_map, angles, forward_map(field, angles))


@pytest.mark.parametrize(("angle_count", "refine_steps"), [(6, 0), (7, 100)])
def test_context_over_twice_training_maximum_is_refined_by_default(angle_count, refine_steps):
    network, decoder = build_encoder_and_decoder("ct", "conv", context=(1, 3))
    observed = simulate_projections(decoder, torch.linspace(0, 3, angle_count))
    tokens, token_std = predict_distribution(network, decoder, observed).compute_token_moments()
    expected = (
        decoder.optimize_tokens(observed, tokens.detach(), token_std.detach(), refine_steps)
        if refine_steps
        else tokens
    )
    actual = Encoder(network, None, Tokenizer(decoder)).infer(observed).tokens
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_projection_rotated_by_pi_gives_same_prediction():
    network, decoder = build_encoder_and_decoder("ct", "conv")
    original, rotated = (
        predict_distribution(
            network, decoder, simulate_projections(decoder, torch.tensor([0.4, 2]) + angle_offset)
        ).compute_token_moments()
        for angle_offset in (0, math.pi)
    )
    torch.testing.assert_close(original, rotated, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("pixel_count", [3, 27])
def test_kriging_matches_gaussian_conditional_mean_for_pixels_and_points(pixel_count):
    torch.manual_seed(0)
    # Two channels mix a random walk and noise. Using both signs makes those exactly uncorrelated.
    increments, noise = torch.randn(2, 250, 1, 32) / 20
    sources = torch.cat(
        [torch.cat([increments.cumsum(dim=2), sign * noise], 1) for sign in (1, -1)]
    )
    signals = torch.tensor([[0.8, -0.6], [0.6, 0.8]]) @ sources
    (kriging := Kriging((32,), 2, 0)).fit(signals)
    flattened, pixels = signals.flatten(1), torch.randperm(32)[:pixel_count]
    mean, covariance = flattened.mean(dim=0), flattened.T.cov(correction=0)
    observed_indices = torch.cat([pixels, pixels + 32])
    expected = mean + covariance[:, observed_indices] @ torch.linalg.solve(
        covariance[observed_indices][:, observed_indices], (flattened[0] - mean)[observed_indices]
    )
    for forward_map in (Pixels((32,)), Points()):
        actual = kriging(
            Observed.of(forward_map, (pixels[:, None] + 0.5) / 32, signals[0, :, pixels].T)
        )
        torch.testing.assert_close(actual.flatten(), expected, atol=1e-3, rtol=0)
