"""Fits the parameters of a `GridCovariance` by cross-validation, and finds its eigenvectors."""

import math

import torch
from torch import Tensor

from tnf_core.covariance.ensemble import Ensemble, Statistics
from tnf_core.covariance.model import GridCovariance

MAX_STEP_COUNT = 200
_LEARNING_RATE = 0.12
_FOLD_COUNT = 8
# The number of values that one step observes, and their lowest density.
_MIN_POINT_COUNT, _MAX_POINT_COUNT, _MIN_DENSITY = 16, 320, 0.005
# The weight of the errors' log likelihood, relative to that of their log mean square.
_LIKELIHOOD_WEIGHT = 0.2
_MIN_VARIANCE = 1e-10
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# The Nystrom approximation uses this many columns for each eigenvector, within the bounds.
_COLUMNS_PER_EIGENVECTOR, _MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT = 12, 2048, 5120


def fit_covariance(
    model: GridCovariance, ensemble: Ensemble, max_steps: int | None, max_density: float
) -> Tensor:
    """Train `model` to predict values of held-out signals from other values of those signals.

    Each step holds out one fold of `ensemble`, picks random values in one region, and predicts each
    from the others.

    Args:
        model: Its parameters are updated in place.
        ensemble: The training signals.
        max_steps: Lowers the number of steps from `MAX_STEP_COUNT`.
        max_density: The largest fraction of a region's values that a step observes.

    Returns:
        The errors of the last steps, each divided by its predicted standard deviation.
    """
    decomposition = ensemble.decompose_signals()
    model.variance.copy_(decomposition.variances.sum().clamp_min(_MIN_VARIANCE))
    model.is_periodic.copy_(torch.tensor(ensemble.detect_periodic_axes()))
    if len(ensemble.anomalies) < 2:
        return model.variance.new_zeros(0)
    # Folds of similar signals keep neighboring time steps together, whatever the signals' order.
    order = decomposition.factor_weights[:, 0].argsort()
    folds = order.tensor_split(min(_FOLD_COUNT, len(order)))
    decompositions = list(map(ensemble.decompose_signals, folds))
    cells = torch.stack(model.unravel_indices(ensemble.valid_indices)[1:], dim=1).float()
    step_count, z_scores = min(max_steps or MAX_STEP_COUNT, MAX_STEP_COUNT), []
    min_density = min(_MIN_DENSITY, _MAX_POINT_COUNT / len(cells))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.8, 0.95))
    for step in range(step_count):
        density = max_density * (min_density / max_density) ** (step * _GOLDEN_RATIO % 1)
        indices = ensemble.valid_indices[_sample_region(cells, density)]
        statistics = ensemble.compute_statistics(decompositions[step % len(folds)], indices)
        anomalies = ensemble.anomalies[:, indices][folds[step % len(folds)]]
        anomalies = anomalies + (ensemble.mean[indices] - statistics.mean)
        with torch.enable_grad():
            precision = model.compute_precision(statistics, 0)
            errors, variances = compute_leave_one_out_errors(precision, anomalies.double())
            squares = errors.square() + _MIN_VARIANCE
            log_likelihood = -(squares / variances).mean().log() - variances.log().mean()
            optimizer.zero_grad()
            (squares.mean().log() - _LIKELIHOOD_WEIGHT * log_likelihood).backward()
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - step / step_count))
        optimizer.step()
        z_scores.append((errors / variances.sqrt()).detach().flatten().float())
    return torch.cat(z_scores[-4 * _FOLD_COUNT :])


def compute_leave_one_out_errors(precision: Tensor, anomalies: Tensor) -> tuple[Tensor, Tensor]:
    """Predict each of the (..., I) `anomalies` from the others, given their (I, I) `precision`.

    Returns the (..., I) errors, and their (I,) predicted variances.
    """
    variances = 1 / precision.diagonal()
    return anomalies @ precision * variances, variances


def _sample_region(cells: Tensor, density: float) -> Tensor:
    """Return random rows of the (I, axis_count) `cells`, at `density` around a random one."""
    distances = (cells - cells[torch.randint(len(cells), ())]).square().sum(dim=1)
    region_size = min(math.ceil(_MAX_POINT_COUNT / density), len(cells))
    region = distances.topk(region_size, largest=False, sorted=False).indices
    return region[torch.randperm(region_size)[: max(int(density * region_size), _MIN_POINT_COUNT)]]


@torch.no_grad()
def compute_eigenvectors(
    model: GridCovariance, statistics: Statistics, count: int
) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvectors of the covariance between the I values of `statistics`.

    The results are the (K, I) orthonormal vectors and the (K,) standard deviations along them,
    where K is at most `count`. For a large I, they are a Nystrom approximation.
    """
    column_count = min(max(_COLUMNS_PER_EIGENVECTOR * count, _MIN_COLUMN_COUNT), _MAX_COLUMN_COUNT)
    rows = torch.arange(len(statistics.indices), device=statistics.indices.device)
    columns = statistics.select_values(rows[torch.randperm(len(rows))[:column_count]])
    covariances = model(columns, columns) / model.variance
    vectors = covariances.new_empty(len(covariances), min(count + 64, len(covariances))).normal_()
    for _ in range(3):
        vectors = torch.linalg.qr(covariances @ vectors).Q
    eigenvalues, rotation = torch.linalg.eigh((vectors.T @ covariances @ vectors).double())
    vectors = vectors @ rotation.flip(1)[:, :count].float()
    variances = eigenvalues.flip(0)[:count].float() * model.variance * len(rows) / len(vectors)
    extended = [
        model(statistics.select_values(block), columns) @ vectors for block in rows.split(2048)
    ]
    return torch.linalg.qr(torch.cat(extended) / model.variance).Q.T, variances.relu().sqrt()
