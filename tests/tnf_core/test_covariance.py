"""The covariance model of a grid, against dense linear algebra and Monte Carlo estimates."""

import numpy as np
import pytest
import torch

from tnf_core.covariance.ensemble import Ensemble
from tnf_core.covariance.fitting import compute_eigenvectors, compute_leave_one_out_errors
from tnf_core.covariance.model import GridCovariance


def build_model(size, channel_count=2, signal_count=6):
    torch.manual_seed(0)
    ensemble = Ensemble(torch.randn(signal_count, channel_count, *size))
    model = GridCovariance(size).requires_grad_(False)
    model.log_lengths.fill_(0.5)
    return model, ensemble.compute_statistics(ensemble.decompose_signals(), ensemble.valid_indices)


def test_statistics_omit_the_held_out_signals():
    signals = torch.randn(9, 2, 4, 5, generator=torch.Generator().manual_seed(0))
    ensemble = Ensemble(signals)
    decomposition = ensemble.decompose_signals(torch.tensor([0, 1]))
    statistics = ensemble.compute_statistics(decomposition, torch.arange(40))
    rows = signals[2:].flatten(1).numpy()
    np.testing.assert_allclose(statistics.mean, rows.mean(axis=0), atol=1e-5)
    covariance = statistics.factors @ statistics.factors.T
    np.testing.assert_allclose(covariance, np.cov(rows.T, bias=True), atol=1e-5)


def test_only_an_axis_whose_ends_meet_is_periodic():
    phases = torch.arange(10.0)[:, None, None, None]
    rows, columns = torch.arange(12)[:, None] / 4, torch.arange(30) * 2 * torch.pi / 30
    assert Ensemble((rows + columns + phases).sin()).detect_periodic_axes() == [False, True]


@pytest.mark.parametrize("size", [(9,), (2, 3, 2)])
def test_samples_have_the_covariance(size):
    model, statistics = build_model(size, signal_count=3)
    model.log_lengths.fill_(-0.2)
    rng, covariance = torch.Generator().manual_seed(0), model(statistics, statistics)
    samples = torch.stack([model.sample_anomalies(statistics, rng) for _ in range(200)])
    variances = model.compute_variances(statistics)
    torch.testing.assert_close(covariance.diagonal(), variances)
    errors = (samples.T @ samples / len(samples) - covariance) / variances.outer(variances).sqrt()
    assert errors.square().mean().sqrt() < 1.3 / len(samples) ** 0.5


def test_eigenvectors_match_dense_eigendecomposition():
    model, statistics = build_model((8, 9))
    vectors, stds = compute_eigenvectors(model, statistics, 5)
    covariance = model(statistics, statistics).numpy()
    expected = np.linalg.eigvalsh(covariance)[:-6:-1]
    np.testing.assert_allclose(stds.square(), expected, rtol=1e-2)
    np.testing.assert_allclose(
        np.diag(vectors.numpy() @ covariance @ vectors.numpy().T), expected, rtol=1e-2
    )


def test_leave_one_out_errors_match_explicit_conditioning():
    model, statistics = build_model((5,))
    covariance, values = model(statistics, statistics).double(), torch.randn(10).double()
    errors, variances = compute_leave_one_out_errors(covariance.inverse(), values)
    gains = torch.linalg.solve(covariance[1:, 1:], covariance[0, 1:])
    assert float(errors[0]) == pytest.approx(float(values[0] - gains @ values[1:]))
    assert float(variances[0]) == pytest.approx(float(covariance[0, 0] - gains @ covariance[0, 1:]))
