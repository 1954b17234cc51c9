"""The diffusion prior: Gaussian baseline, denoiser, samplers, training and guidance."""

import pytest
import torch

from tests import data
from tnf_core import Prior
from tnf_core.config import BudgetSettings
from tnf_core.learn_config import PriorSettings
from tnf_core.prior import samplers
from tnf_core.prior.denoiser import Denoiser
from tnf_core.prior.gaussian import Gaussian
from tnf_core.prior.training import PriorTraining
from tnf_core.training.trainer import Trainer

NOISE_LEVELS = torch.tensor([[0.3], [2.0]])


def sample_correlated_rows(row_count, element_count=6):
    rng = torch.Generator().manual_seed(0)
    rows = torch.randn(row_count, element_count, generator=rng)
    return rows @ torch.randn(element_count, element_count, generator=rng) + 3


def build_denoiser(objective, token_shape=(3, 2), group=1):
    settings = PriorSettings(objective=objective, width=16, depth=2, heads=2, group=group)
    return Denoiser(settings, token_shape, 0)


def test_gaussian_denoiser_matches_normal_equations():
    rows, y = sample_correlated_rows(500), torch.randn(2, 6)
    (gaussian := Gaussian(6)).fit(rows)
    mean, covariance = rows.mean(0), rows.T.cov(correction=0)
    for row, s in enumerate(NOISE_LEVELS):
        gain = covariance @ torch.linalg.inv(covariance + s**2 * torch.eye(6))
        torch.testing.assert_close(
            gaussian.denoise_tokens(y, NOISE_LEVELS)[row],
            mean + gain @ (y[row] - mean),
            atol=1e-3,
            rtol=0,
        )
        torch.testing.assert_close(
            gaussian.apply_posterior_covariance(y, NOISE_LEVELS, 1)[row],
            s**2 * gain @ y[row],
            atol=1e-3,
            rtol=0,
        )


def test_gaussian_fitted_on_few_rows_keeps_variance_in_every_direction():
    (gaussian := Gaussian(400)).fit(torch.randn(40, 400))
    assert 0.5 < gaussian.variances.mean() < 1.5 and 0.8 < gaussian.rest < 1.2


@pytest.mark.parametrize("group", [1, 2])
def test_untrained_dit_contributes_zero_to_denoiser_output(group):
    flow, ddpm = build_denoiser("flow", group=group), build_denoiser("ddpm", group=group)
    y = torch.randn(2, 3, 2)
    labels = torch.zeros(2, dtype=torch.int64)
    torch.testing.assert_close(
        flow(y, NOISE_LEVELS, labels), y / (1 + NOISE_LEVELS[..., None] ** 2)
    )
    torch.testing.assert_close(ddpm(y, NOISE_LEVELS, labels), y)


def test_ddpm_network_inputs_and_loss_match_paper():
    model, dit_inputs = build_denoiser("ddpm"), []
    model.dit.register_forward_pre_hook(lambda _, inputs: dit_inputs.extend(inputs))
    x, noise = torch.randn(2, 2, 3, 2)
    losses = model.compute_losses(
        x, torch.zeros(2, dtype=torch.int64), noise, torch.tensor([0.0105, 0.7005])
    )
    alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[[10, 700], None, None]
    torch.testing.assert_close(
        dit_inputs[0], alpha_bar.sqrt() * x + (1 - alpha_bar).sqrt() * noise, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(dit_inputs[1], torch.tensor([10.0, 700.0]))
    torch.testing.assert_close(losses, noise.square().mean(dim=(1, 2)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sampler", ["solver", "ddpm"])
def test_sampler_with_exact_denoiser_reproduces_gaussian_mixture(sampler):
    def denoise_mixture(y, s):
        """Return E[x | y] at noise level `s`, for x ~ 0.25 N(-1, 0.04) + 0.75 N(1, 0.04)."""
        variance = 0.04 + s**2
        center = torch.tanh(y / variance + torch.tensor(3.0).log() / 2)
        return center + 0.04 / variance * (y - center)

    torch.manual_seed(0)
    levels = (
        samplers.compute_solver_levels(32, 0.02)
        if sampler == "solver"
        else samplers.compute_ancestral_levels(250)
    )
    y = 0.5 + levels[0] * torch.randn(20_000)
    x = samplers.run_sampler(
        denoise_mixture, y, levels, lambda: torch.randn_like(y), sampler == "solver"
    )
    assert float((x > 0).float().mean()) == pytest.approx(0.75, abs=0.015)
    assert (float(x[x > 0].mean()), float(x[x > 0].std())) == pytest.approx((1, 0.2), abs=0.015)


def build_trainer(row_count):
    torch.manual_seed(0)
    settings = PriorSettings(width=8, depth=1, heads=1, group=1)
    dataset = data.InMemoryTokens(sample_correlated_rows(row_count).view(-1, 3, 2), label=7)
    training = PriorTraining(Denoiser(settings, (3, 2), 2), settings, dataset, [4, 7])
    return Trainer(training, BudgetSettings(steps=99), None)


def test_ema_weights_are_power_law_average_of_all_steps():
    trainer, expected = build_trainer(16), 0
    for step in range(1, 41):
        trainer.step()
        step_weight = (step / 40) ** 18 - ((step - 1) / 40) ** 18
        expected += step_weight * trainer.module.denoiser.dit.head.weight.data
    torch.testing.assert_close(trainer.module.get_ema_denoiser().dit.head.weight, expected)


def test_training_drops_10_percent_of_labels():
    training, dit_inputs = build_trainer(2000).module, []
    training.denoiser.dit.register_forward_pre_hook(lambda _, inputs: dit_inputs.extend(inputs))
    training.compute_losses()
    assert (dit_inputs[2].bincount() / 2000).tolist() == pytest.approx([0, 0.9, 0.1], abs=0.03)


@pytest.fixture
def prior():
    """A prior whose denoiser returns the label ID: 0 to 2, or 3 for no label."""
    prior = Prior.load(data.ROOT / "tests/fixtures/format-1")
    prior.denoiser.forward = lambda y, s, labels: labels[:, None, None] + torch.zeros_like(y)
    return prior


def test_guidance_extrapolates_from_unconditional_to_conditional_prediction(prior):
    samples = prior.denoiser.normalize_tokens(prior.sample(2, label=1, guidance=2.5))
    torch.testing.assert_close(
        samples, torch.full_like(samples, 3 + 2.5 * (1 - 3)), atol=1e-3, rtol=0
    )


def test_sampled_labels_follow_store_label_frequencies(prior):
    prior.metadata.label_counts = [1, 6, 3]
    label_ids = prior.denoiser.normalize_tokens(prior.sample(2000, steps=1))[:, 0, 0].round().long()
    assert (label_ids.bincount() / 2000).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.04)


@pytest.mark.parametrize(
    ("is_flow", "options", "expected_steps", "min_level"),
    [
        (True, {}, 32, 0.12),
        (True, {"sampler": "ddpm", "steps": 50}, 50, 0.01),
        (False, {}, 1000, 0.01),
        (False, {"sampler": "solver", "steps": 5}, 5, 0.12),
    ],
)
def test_sampler_defaults_follow_objective_unless_overridden(
    prior, is_flow, options, expected_steps, min_level
):
    prior.denoiser.is_flow, levels = is_flow, []
    prior.denoiser.register_forward_pre_hook(lambda _, inputs: levels.append(float(inputs[1])))
    prior.sample(1, **options)
    assert (len(levels), levels[-1]) == (expected_steps, pytest.approx(min_level, rel=0.01))
