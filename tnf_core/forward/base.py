"""The forward map interface F(field; sensors), and the measurements that a forward map produces.

In shapes, B is the batch size, K the sensors per signal, S the parameters per sensor, and V the
values that each sensor measures.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tnf_core.ops.fields import ContinuousField

MIN_STD = 2e-4


@dataclass(frozen=True)
class ForwardMap(ABC):
    """A differentiable measurement model, such as point sampling, CT projection or rendering.

    Subclasses are frozen dataclasses, because signals are batched by equal forward maps.
    """

    @abstractmethod
    def __call__(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        """Measure a batch of fields. Must be differentiable with respect to the fields' values.

        Args:
            field: B fields.
            sensors: (B, K, S) sensors, or (1, K, S) if all fields share them.

        Returns:
            (B, K, V) measurements.
        """

    def compute_std(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        """Return the (B, K, V) standard deviations of the measurements at `sensors` (PONP 3.3).

        `field` is not the signal but a second field, centered on 0.5, that encodes the uncertainty.
        """
        std_field = field.map_values(lambda values: (8 * values - 6.5).clamp_max(2).exp())
        return self(std_field, sensors).clamp_min(0) + MIN_STD

    @property
    def noise_variance_ratio(self) -> float:
        """The error variance of a measurement, divided by that of the field's values."""
        return 1

    def rough(self, observed: Observed, size: Sequence[int]) -> Tensor:
        """Compute a cheap initial estimate of the fields, from which token optimization starts.

        Args:
            observed: Measurements of B signals under this forward map.
            size: Grid size of the estimate.

        Returns:
            (B, C, *size) normalized values.

        Raises:
            NotImplementedError: If the subclass provides no initial estimate.
        """
        raise NotImplementedError

    def subsample_measurements(
        self, observed: Observed, count: int, rng: torch.Generator | None
    ) -> Observed:
        """Return a random minibatch of `observed` for one optimization step.

        It has about `count` of the smallest units that can be evaluated separately, such as points
        or rays, per signal. The default returns `observed` unchanged.
        """
        return observed


@dataclass(frozen=True)
class Observed:
    """The measurements of a batch of signals under one forward map."""

    forward_map: ForwardMap
    sensors: Tensor
    """(B, K, S), or (1, K, S) if all signals share them: coordinates, angles, rays or cameras."""
    values: Tensor
    """(B, K, V), normalized to [0, 1]. NaN marks missing values and padding."""
    counts: Tensor | None = None
    """(B,) measurement counts, excluding padding. None if every signal has K."""

    @classmethod
    def of(cls, through: ForwardMap, sensors: Any, values: Any) -> Observed:
        """Build the measurements of a single signal.

        Args:
            through: The forward map that produced `values`.
            sensors: (K, S) array or tensor of sensor parameters.
            values: (K, V) array or tensor of measurements, with NaN for missing values.

        Returns:
            A batch of size 1.
        """
        sensors, values = torch.as_tensor(sensors), torch.as_tensor(values)
        return cls(through, sensors.float()[None], values[None])

    @classmethod
    def concat_batches(cls, batches: Sequence[Observed], device: torch.device) -> Observed:
        """Concatenate `batches`, which share a forward map, on `device`. Pads to the largest K."""
        values = [row for batch in batches for row in batch.values]
        sensors = [row for batch in batches for row in batch.sensors.expand(len(batch), -1, -1)]
        counts = torch.cat([batch.count_measurements() for batch in batches])
        padded_values = pad_sequence(values, batch_first=True, padding_value=torch.nan)
        padded_sensors = pad_sequence(sensors, batch_first=True)
        # Pad with a copy of a valid sensor, since an all-zero camera would produce NaNs.
        is_valid = torch.arange(padded_values.shape[1], device=counts.device) < counts[:, None]
        padded_sensors = padded_sensors.where(is_valid[..., None], max(sensors, key=len)[:1])
        return cls(batches[0].forward_map, padded_sensors, padded_values, counts).to(device)

    def to(self, device: torch.device) -> Observed:
        """Return this batch on `device`, with `values` cast to float32 unless they are float16."""
        values = self.values if self.values.dtype == torch.float16 else self.values.float()
        counts = None if self.counts is None else self.counts.to(device)
        return Observed(self.forward_map, self.sensors.to(device), values.to(device), counts)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Observed:
        """Select signals by a slice or a sequence of indices."""
        sensors = self.sensors if len(self.sensors) == 1 else self.sensors[rows]
        counts = None if self.counts is None else self.counts[rows]
        return Observed(self.forward_map, sensors, self.values[rows], counts)

    @property
    def shape(self) -> torch.Size:
        """The shape of `values`: (B, K, V)."""
        return self.values.shape

    def concat_measurements(self, other: Observed) -> Observed:
        """Return these measurements followed by `other`'s, which must be of the same signals."""
        sensors = [batch.sensors.expand(len(self), -1, -1) for batch in (self, other)]
        return Observed(
            self.forward_map, torch.cat(sensors, 1), torch.cat([self.values, other.values], 1)
        )

    def count_measurements(self) -> Tensor:
        """Return the (B,) number of sensors of each signal, excluding padding."""
        if self.counts is not None:
            return self.counts
        return torch.full((len(self),), self.shape[1], device=self.values.device)

    def to_channel_array(self) -> np.ndarray:
        """Return `values`, which must be on the CPU, as a (V, B * K) array."""
        return self.values.flatten(0, 1).T.numpy()

    def count_observed(self) -> Tensor:
        """Return the (B,) number of finite elements in each signal's `values`."""
        return self.values.isfinite().sum(dim=(1, 2))

    def compute_mse(self, field: ContinuousField, is_bounded: bool = False) -> Tensor:
        """Return the (B,) mean squared error of `field`'s measurements over the observed values.

        If `is_bounded`, the predicted measurements are first clamped to [0, 1].
        """
        predicted = self.forward_map(field, self.sensors)
        if is_bounded:
            predicted = predicted.clamp(0, 1)
        return self.average_observed(predicted.sub(self.fill_missing()).square())

    def fill_missing(self) -> Tensor:
        """Return `values` as float32, with 0 in place of NaN."""
        return self.values.float().nan_to_num()

    def average_observed(self, terms: Tensor) -> Tensor:
        """Return the (..., B) means of finite (..., B, K, V) `terms` over the observed values."""
        sums = (terms * self.values.isfinite()).sum(dim=(-2, -1))
        return sums / self.count_observed().clamp_min(1)

    def estimate_grid(self, size: Sequence[int]) -> Tensor:
        """Return the forward map's (B, C, *size) initial estimate of the signals."""
        return self.forward_map.rough(self, size)

    def subsample_measurements(
        self, count: int | None, rng: torch.Generator | None = None
    ) -> Observed:
        """Return about `count` random points or rays per signal, or all if `count` is None."""
        return self.forward_map.subsample_measurements(self, count, rng) if count else self

    def gather_measurements(self, indices: Tensor) -> Observed:
        """Return the measurements at (B, n) or shared (1, n) `indices` along the K axis."""
        sensors, values = (
            tensor.take_along_dim(indices[..., None], dim=1)
            for tensor in (self.sensors, self.values)
        )
        return replace(self, sensors=sensors, values=values, counts=None)


type Signal = np.ndarray | Observed
"""One sample: a dense (C, *size) array, uint8 or normalized to [0, 1], or its measurements."""


def sample_stratified_indices(totals: Tensor, count: int, rng: torch.Generator | None) -> Tensor:
    """Return (B, count) indices: for row b, one from each of `count` strata of range(totals[b]).

    A row whose total is at most `count` gets range(count), which includes all of its indices. All
    rows share the random offsets, so a signal's tokens do not depend on the rest of its batch.
    """
    positions = (torch.arange(count) + torch.rand(count, generator=rng).double()).to(totals.device)
    stratum_sizes = totals.clamp_min(count).double() / count
    return (positions * stratum_sizes[:, None]).long()
