"""The covariance between the values of a grid, as a regularized function of their `Statistics`.

The sample covariance of n signals has rank n - 1, and its long-range entries are mostly noise. The
model is therefore a sum of tapered copies of it, of stationary kernels, and of a diagonal:

    sum_m (F W_m F^T) * k_m(distance)  +  sum_m (s_m s_m^T) * k_m(distance)  +  diag(s_0^2)

F holds the EOFs, and W_m is diagonal and smooth in their rank. Each s_m is a product of powers of
the two standard deviations, and each k_m a Matern-3/2 correlation with one length for each axis.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tnf_core.covariance.ensemble import MAX_RANK, Statistics

# The initial lengths, in cells.
_TAPER_LENGTHS, _KERNEL_LENGTHS = (100.0, 20.0, 5.0), (20.0, 4.0, 1.5)
_TAPER_COUNT = len(_TAPER_LENGTHS)
_RANK_KNOT_COUNT = 6
# Relative to each value's variance. It exceeds the rounding error of the covariances.
_JITTER = 2e-5
_BLOCK_ELEMENTS = 1 << 18


class GridCovariance(nn.Module):
    """The learned parameters of the covariance on a grid of `size`; see `fit_covariance`."""

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        self.size = tuple(size)
        log_lengths = torch.tensor([*_TAPER_LENGTHS, *_KERNEL_LENGTHS]).log()
        self.log_lengths = nn.Parameter(log_lengths[:, None].repeat(1, len(size)))
        self.log_taper_weights = nn.Parameter(torch.full((_TAPER_COUNT, _RANK_KNOT_COUNT), -1.5))
        # The last entry of these two is for the diagonal.
        self.log_kernel_weights = nn.Parameter(torch.tensor([-2, -3.5, -5, -7]))
        self.std_exponents = nn.Parameter(torch.full((len(_KERNEL_LENGTHS) + 1, 2), 0.4))
        # The mean variance of the values, which is the unit of `log_kernel_weights`.
        self.variance = nn.Buffer(torch.ones(()))
        self.is_periodic = nn.Buffer(torch.zeros(len(size), dtype=torch.bool))

    def forward(self, rows: Statistics, columns: Statistics) -> Tensor:
        """Return the (I, J) covariances between the values of `rows` and those of `columns`."""
        correlations = self._tabulate_correlations(self.size).flatten(1)
        weights = self._compute_taper_weights(rows.factors.shape[1])
        row_scales, column_scales = map(self._compute_kernel_scales, (rows, columns))
        (row_channels, *row_cells), (column_channels, *column_cells) = (
            self.unravel_indices(statistics.indices) for statistics in (rows, columns)
        )
        blocks, block_length = [], max(_BLOCK_ELEMENTS // max(len(columns.indices), 1), 1)
        for start in range(0, max(len(rows.indices), 1), block_length):
            block, offsets = slice(start, start + block_length), row_channels.new_zeros(())
            for left, right, length in zip(row_cells, column_cells, self.size, strict=True):
                offsets = offsets * length + (left[block, None] - right).abs()
            terms = correlations.index_select(1, offsets.flatten()).unflatten(1, offsets.shape)
            tapers, kernels = terms.split([_TAPER_COUNT, len(_KERNEL_LENGTHS)])
            tapered = (rows.factors[block] * weights[:, None]) @ columns.factors.T * tapers
            stationary = row_scales[:-1, block, None] * column_scales[:-1, None] * kernels
            independent = row_scales[-1, block, None].square() * (offsets == 0)
            is_same_channel = row_channels[block, None] == column_channels
            blocks.append(tapered.sum(0) + (stationary.sum(0) + independent) * is_same_channel)
        return torch.cat(blocks)

    def compute_variances(self, statistics: Statistics) -> Tensor:
        """Return the (I,) diagonal of `forward(statistics, statistics)`."""
        weights = self._compute_taper_weights(statistics.factors.shape[1]).sum(dim=0)
        kernel_variances = self._compute_kernel_scales(statistics).square().sum(dim=0)
        return statistics.factors.square() @ weights + kernel_variances

    def compute_precision(self, statistics: Statistics, noise_variances: Tensor | float) -> Tensor:
        """Return the (I, I) inverse covariance of noisy observations of the values, in float64."""
        covariances = self(statistics, statistics).double()
        diagonal = _JITTER * covariances.diagonal() + noise_variances
        return torch.cholesky_inverse(torch.linalg.cholesky(covariances + diagonal.diag()))

    def sample_anomalies(self, statistics: Statistics, rng: torch.Generator | None) -> Tensor:
        """Return one (I,) draw with this covariance and a mean of zero.

        Each term is a stationary process, drawn by circulant embedding, times an EOF or a scale.
        """
        device, axes = statistics.mean.device, tuple(range(-len(self.size), 0))
        lengths = [
            length if is_periodic else 2 * length
            for length, is_periodic in zip(self.size, self.is_periodic.tolist(), strict=True)
        ]
        # Correlations that are longer than the grid have slightly negative eigenvalues.
        spectra = torch.fft.fftn(self._tabulate_correlations(lengths, True), dim=axes).real.relu()
        amplitudes = (spectra / spectra.sum(axes, keepdim=True)).sqrt()
        channels, *cells = self.unravel_indices(statistics.indices)

        def sample_process(term_index: int) -> Tensor:
            noise = torch.randn(lengths, generator=rng).to(device) * amplitudes[term_index]
            transform = torch.fft.fftn(noise)
            process: Tensor = (transform.real + transform.imag)[*cells]
            return process

        *kernel_scales, independent_scales = self._compute_kernel_scales(statistics)
        anomalies = independent_scales * torch.randn(len(channels), generator=rng).to(device)
        for term_index, weights in enumerate(
            self._compute_taper_weights(statistics.factors.shape[1])
        ):
            for factor, weight in zip(statistics.factors.T, weights, strict=True):
                anomalies += weight.sqrt() * factor * sample_process(term_index)
        for term_index, scales in enumerate(kernel_scales, _TAPER_COUNT):
            for channel in channels.unique():
                anomalies += scales * (channels == channel) * sample_process(term_index)
        return anomalies

    def unravel_indices(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Return the channel of each of `indices`, and its cell index along each axis."""
        cell_count = math.prod(self.size)
        return indices // cell_count, *torch.unravel_index(indices % cell_count, self.size)

    def _compute_taper_weights(self, rank: int) -> Tensor:
        """Return the (taper_count, rank) diagonals W_m: piecewise linear on a log-log scale."""
        device = self.variance.device
        positions = torch.arange(rank, device=device).log1p() / math.log(MAX_RANK)
        knots = torch.arange(_RANK_KNOT_COUNT, device=device)[:, None]
        interpolation = (1 - (positions * (_RANK_KNOT_COUNT - 1) - knots).abs()).relu()
        return (self.log_taper_weights @ interpolation).exp()

    def _compute_kernel_scales(self, statistics: Statistics) -> Tensor:
        """Return the (kernel_count + 1, I) scales s_m, with s_0 last."""
        log_scales = self.std_exponents @ statistics.log_stds.T
        return (log_scales + self.log_kernel_weights[:, None] / 2).exp() * self.variance.sqrt()

    def _tabulate_correlations(self, lengths: Sequence[int], is_circular: bool = False) -> Tensor:
        """Return the (term_count, *lengths) correlations k_m at each offset between two cells.

        If `is_circular`, the second half of each axis holds the negative offsets.
        """
        squares = self.log_lengths.new_zeros(len(self.log_lengths))
        for axis, (length, period) in enumerate(zip(lengths, self.size, strict=True)):
            offsets = torch.arange(length, device=squares.device)
            offsets = offsets.minimum(length - offsets) if is_circular else offsets
            chords = (offsets * math.pi / period).sin() * period / math.pi
            scaled = (
                chords.where(self.is_periodic[axis], offsets) / self.log_lengths[:, [axis]].exp()
            )
            squares = squares[..., None] + scaled.square().view(len(scaled), *[1] * axis, length)
        # The upper bound avoids denormal numbers, which CPUs multiply slowly.
        distances = (3 * squares + 1e-12).sqrt().clamp_max(40)
        return (1 + distances) * (-distances).exp()
