"""The `gp` encoder: Gaussian process regression on a shared grid, with a learned covariance."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tnf_core.covariance.ensemble import MAX_RANK, Ensemble, Statistics, compute_max_signal_count
from tnf_core.covariance.fitting import compute_leave_one_out_errors, fit_covariance
from tnf_core.covariance.model import GridCovariance
from tnf_core.decoders import Decoder
from tnf_core.decoders.shared_grid.basis import NO_LOWER_BOUND
from tnf_core.decoders.shared_grid.model import SharedGridModel
from tnf_core.encoders.calibration import COVERAGE, Z_SCORE
from tnf_core.encoders.tasks import PointsTask
from tnf_core.errors import TnfError
from tnf_core.forward import Observed
from tnf_core.forward.points import compute_pixel_indices
from tnf_core.learn_config import EncoderSettings
from tnf_core.ops import lanczos

_DEFAULT_CONTEXT_RANGE = (0.01, 0.1)
# With more observations, each region of the grid uses only this many: the nearest.
_MAX_OBSERVATION_COUNT = 1024
_MAX_REGION_OBSERVATION_COUNT = _MAX_OBSERVATION_COUNT // 3
_MAX_SIMULATED_COUNT = 128
_TARGET_BLOCK_LENGTH = 2048
# The weight of the training signals in the calibration, as a number of observations.
_PRIOR_OBSERVATION_COUNT = 8
_MIN_STD_FACTOR = 0.1


class Posterior(NamedTuple):
    """The distribution of one signal given its observations, in normalized units."""

    mean: Tensor
    """(C, *size). Like the other two, it is NaN where no training signal had a value."""
    std: Tensor
    """(C, *size)"""
    samples: Tensor
    """(sample_count, C, *size)"""


class GaussianProcess(nn.Module):
    """The statistics of the signals on one grid, and their conditioning on point observations.

    Raises:
        TnfError: If the signals of `decoder` have no shared grid, or are not observed at points.
    """

    def __init__(self, settings: EncoderSettings, decoder: Decoder, decoder_mse: float) -> None:
        super().__init__()
        signal_type = decoder.config.signal
        if not signal_type.has_shared_grid or settings.observations != "points":
            raise TnfError(
                "encoder.kind=gp takes points of fields that share one untiled grid, not "
                f"{settings.observations} of this store; use --set encoder.kind=conv"
            )
        self.shape = (signal_type.channels, *signal_type.size)
        value_count = math.prod(self.shape)
        self._max_density = (settings.context or _DEFAULT_CONTEXT_RANGE)[1]
        # The task simulates the observations of the held-out score and of the preview.
        density = min(self._max_density / 3, _MAX_SIMULATED_COUNT / value_count)
        self.task = PointsTask(signal_type, (density, density), decoder_mse**0.5)
        self.task.allows_dense_context = False
        max_rank = min(compute_max_signal_count(value_count), MAX_RANK)
        self.covariance = GridCovariance(signal_type.size)
        # The fields of `Statistics`. Only the first `rank` factors are used.
        self.mean = nn.Buffer(torch.zeros(value_count))
        self.factors = nn.Buffer(torch.zeros(value_count, max_rank))
        self.log_stds = nn.Buffer(torch.zeros(value_count, 2))
        self.rank = nn.Buffer(torch.ones((), dtype=torch.int64))
        self.is_valid = nn.Buffer(torch.ones(value_count, dtype=torch.bool))
        # The factor on the std that calibrates the cross-validation errors of training.
        self.std_factor = nn.Buffer(torch.ones(()))
        self.lower_bounds = nn.Buffer(
            torch.tensor(NO_LOWER_BOUND).repeat(self.shape[0], *[1] * len(signal_type.size))
        )
        if isinstance(decoder, SharedGridModel):
            self.lower_bounds.copy_(decoder.basis.lower_bounds)

    @torch.no_grad()
    def fit_covariance(self, signals: Tensor, max_steps: int | None) -> None:
        """Train the covariance and the calibration on (n, C, *size) `signals`."""
        ensemble = Ensemble(signals)
        z_scores = fit_covariance(self.covariance, ensemble, max_steps, self._max_density)
        if len(z_scores):
            self.std_factor.copy_(_compute_std_factor(z_scores))

    @torch.no_grad()
    def fit_statistics(self, signals: Tensor) -> None:
        """Set the mean and the EOFs from (n, C, *size) `signals`."""
        ensemble = Ensemble(signals)
        all_indices = torch.arange(len(self.mean), device=signals.device)
        statistics = ensemble.compute_statistics(ensemble.decompose_signals(), all_indices)
        rank = min(statistics.factors.shape[1], self.factors.shape[1])
        self.mean[:], self.log_stds[:] = statistics.mean, statistics.log_stds
        self.factors[:, :rank] = statistics.factors[:, :rank]
        self.rank.fill_(rank)
        self.is_valid.zero_()[ensemble.valid_indices] = True

    @torch.no_grad()
    def compute_posterior(
        self,
        observed: Observed,
        noise_std: Tensor | float = 0,
        sample_count: int = 0,
        rng: torch.Generator | None = None,
    ) -> Posterior:
        """Condition on the points of one signal. Those in cells that are not valid are ignored.

        The std is scaled so that 90% intervals cover 90% of the observations, each predicted from
        the others. So it also widens for a signal that is unlike the training signals.

        Args:
            observed: The measurements, in a batch of size 1.
            noise_std: The std of their errors in normalized units, for all or each of C channels.
            sample_count: The number of samples to draw.
            rng: A CPU generator for the samples.
        """
        indices, anomalies, noise_variances = self._average_cells(observed, noise_std)
        valid_indices = self.is_valid.nonzero()[:, 0]
        # Row 0 becomes the mean's anomaly. Each other row starts as a draw from the prior, and
        # becomes one of the posterior's error (Matheron's rule).
        fields = self.mean.new_zeros(1 + sample_count, len(self.mean))
        for field in fields[1:]:
            field[valid_indices] = self.covariance.sample_anomalies(
                self._get_statistics(valid_indices), rng
            )
        noise = torch.randn(sample_count, len(indices), generator=rng).to(fields.device)
        right_sides = torch.cat(
            [anomalies[None], noise * noise_variances.sqrt() - fields[1:, indices]]
        ).double()
        variances = torch.zeros_like(self.mean)
        z_scores, noise_fractions = anomalies.new_zeros(2, len(indices))
        for targets, rows in self._iter_regions(valid_indices, indices):
            statistics = self._get_statistics(indices[rows])
            precision = self.covariance.compute_precision(statistics, noise_variances[rows])
            errors, error_variances = compute_leave_one_out_errors(precision, right_sides[0, rows])
            is_inside = torch.isin(indices[rows], targets)
            z_scores[rows[is_inside]] = (errors / error_variances.sqrt())[is_inside].float()
            noise_fractions[rows] = noise_variances[rows] / error_variances.float()
            for block in targets.split(_TARGET_BLOCK_LENGTH):
                block_statistics = self._get_statistics(block)
                covariances = self.covariance(block_statistics, statistics).double()
                gains = covariances @ precision
                fields[:, block] += (right_sides[:, rows] @ gains.T).float()
                explained_variances = (gains * covariances).sum(dim=1).float()
                variances[block] = (
                    self.covariance.compute_variances(block_statistics) - explained_variances
                )
        factor: Tensor = self.std_factor
        if len(indices):
            weight = len(indices) / (len(indices) + _PRIOR_OBSERVATION_COUNT)
            # An error that is mostly noise says little about the signal's variance.
            weight *= 1 - float(noise_fractions.mean())
            factor = factor ** (1 - weight) * _compute_std_factor(z_scores) ** weight
        mean = (self.mean + fields[0]).where(self.is_valid, torch.nan)
        std = (factor * variances.clamp_min(1e-12).sqrt()).where(self.is_valid, torch.nan)
        samples = (mean + factor * fields[1:]).unflatten(1, self.shape)
        return Posterior(
            mean.view(self.shape).maximum(self.lower_bounds),
            std.view(self.shape),
            samples.maximum(self.lower_bounds),
        )

    def _get_statistics(self, indices: Tensor) -> Statistics:
        factors = self.factors[indices, : int(self.rank)]
        return Statistics(indices, self.mean[indices], factors, self.log_stds[indices])

    def _average_cells(
        self, observed: Observed, noise_std: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each observed value's index, its mean anomaly, and that mean's noise variance.

        A point's anomaly is relative to the mean at its exact position, not at its cell's center.
        """
        is_observed = observed.values[0].isfinite().any(dim=1)
        coords, values = observed.sensors[0, is_observed], observed.values[0, is_observed]
        anomalies = values.float()
        if len(coords):
            anomalies = (
                anomalies - lanczos.sample_points(self.mean.view(1, *self.shape), coords[None])[0]
            )
        cell_count = math.prod(self.shape[1:])
        channels = torch.arange(self.shape[0], device=coords.device)
        indices = compute_pixel_indices(coords, self.shape[1:])[:, None] + cell_count * channels
        is_used = anomalies.isfinite() & self.is_valid[indices]
        indices, rows, counts = indices[is_used].unique(return_inverse=True, return_counts=True)
        sums = anomalies.new_zeros(len(indices)).index_add_(0, rows, anomalies[is_used])
        channel_variances = (noise_std * torch.ones_like(channels).float()).square()
        return indices, sums / counts, channel_variances[indices // cell_count] / counts

    def _iter_regions(self, targets: Tensor, observed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Partition the value indices `targets`. Yield each region, with its rows of `observed`."""
        if len(observed) <= _MAX_OBSERVATION_COUNT:
            yield targets, torch.arange(len(observed), device=observed.device)
            return
        target_cells, observed_cells = (
            torch.stack(self.covariance.unravel_indices(indices)[1:], dim=1)
            for indices in (targets, observed)
        )
        low, high = target_cells.aminmax(dim=0)
        distances = (observed_cells - observed_cells.clamp(low, high)).square().sum(dim=1)
        if (distances == 0).sum() <= _MAX_REGION_OBSERVATION_COUNT or low.equal(high):
            yield targets, distances.topk(_MAX_OBSERVATION_COUNT, largest=False).indices
            return
        axis = (high - low).argmax()
        is_lower = 2 * target_cells[:, axis] <= low[axis] + high[axis]
        for half in (targets[is_lower], targets[~is_lower]):
            yield from self._iter_regions(half, observed)


def _compute_std_factor(z_scores: Tensor) -> Tensor:
    """Return the factor on the std with which intervals cover a new error like `z_scores`."""
    count = len(z_scores)
    # In expectation, the k-th smallest of n errors exceeds a fraction k / (n + 1) of new ones.
    level = min((COVERAGE * (count + 1) - 1) / max(count - 1, 1), 1)
    return (z_scores.abs().quantile(level) / Z_SCORE).clamp_min(_MIN_STD_FACTOR)
