"""Encoder tasks, which simulate observations of decoded fields and convert them to features."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.errors import TnfError
from tnf_core.forward import Observed, Points, Projection, Views, observe_masked_grid
from tnf_core.forward.views import compute_nearest_points
from tnf_core.kinds import Kind
from tnf_core.ops.fields import ContinuousField, make_grid_coords

MAX_CONTEXT_POINTS = 1024
"""The limit on the training context of a set encoder, whose cost grows with each point."""
_OCTAVE_COUNT = 6
# The probabilities that a context is empty, fully observed, or observed except for a box.
_EMPTY_PROBABILITY, _DENSE_PROBABILITY, _INPAINTING_PROBABILITY = 0.02, 0.1, 0.15
_TARGET_PIXEL_COUNT, _TARGET_RAY_COUNT = 8192, 768
_ANGLE_SETS_PER_BATCH = 4
_PATCHES_PER_SIDE = 8


class ContextSet(NamedTuple):
    """A batch of sets, each padded to K elements."""

    features: Tensor
    """(B, K, feature_dim)."""
    mask: Tensor
    """(B, K), True where an element was observed."""
    rays: Tensor | None = None
    """For patches of views, the (B, K, 6) origin and direction of each patch's central ray."""


def compute_fourier_features(coords: Tensor) -> Tensor:
    """Map (..., D) `coords` to (..., 2 * _OCTAVE_COUNT * D) sines and cosines."""
    angles = coords[..., None] * math.pi * 2 ** torch.arange(_OCTAVE_COUNT, device=coords.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def _sample_log_uniform(low: float, high: float, count: int) -> Tensor:
    return low * (high / low) ** torch.rand(count)


def _sample_target_pixels(grids: Tensor) -> Observed:
    dense = observe_masked_grid(grids)
    return replace(dense.subsample_measurements(_TARGET_PIXEL_COUNT), forward_map=dense.forward_map)


class Task(ABC):
    """One type of observations: how to simulate it for training, and how to compute its features.

    A subclass sets the three attributes below, and is registered in `TASKS`.

    Args:
        signal_type: The type of the signals.
        context_range: The minimum and maximum context size in training, or None for the default.
        noise_std: The standard deviation of the decoder's reconstruction error.
    """

    default_context_range: tuple[float, float]
    """The minimum and maximum context size: a fraction of points, or a count of other sensors."""
    sparsest_context: float = 1
    """The smallest nonempty context size in training, whatever the context range."""
    forward_map_type: type
    """The class of the forward maps that the task accepts."""
    feature_dim: int
    """The number of features of each context element."""

    def __init__(
        self, signal_type: Kind, context_range: tuple[float, float] | None, noise_std: float
    ) -> None:
        self.signal_type, self.noise_std = signal_type, noise_std
        self.min_context, self.max_context = context_range or self.default_context_range

    @abstractmethod
    def simulate_observations(
        self, field: ContinuousField, batch_size: int, sparse_probability: float = 0
    ) -> tuple[Observed, list[Observed]]:
        """Return a random context and a list of targets for the `batch_size` signals in `field`.

        The first target is used for evaluation and calibration. Any others are auxiliary.
        `sparse_probability` is passed to `sample_context_sizes`.
        """

    @abstractmethod
    def build_context_set(self, observed: Observed) -> ContextSet:
        """Convert `observed` to the input of an aggregator."""

    @abstractmethod
    def get_calibration_mask(self, context: Observed, target: Observed) -> Tensor:
        """Return a mask of the `target.values` that are neither in `context` nor background."""

    def is_out_of_range(self, observed: Observed) -> Tensor:
        """Return a (B,) mask of the contexts with over twice the training maximum of elements."""
        return observed.values.isfinite().any(dim=2).sum(dim=1) > 2 * self.max_context

    def sample_context_sizes(self, count: int, sparse_probability: float) -> Tensor:
        """Return (count,) log-uniform context sizes, each 0 with a small probability.

        With `sparse_probability`, a size lies between `sparsest_context` and the context range, so
        that the predicted uncertainty also holds below that range.
        """
        sizes = _sample_log_uniform(self.min_context, self.max_context, count)
        if sparse_probability and self.sparsest_context < self.min_context:
            sparse_sizes = _sample_log_uniform(self.sparsest_context, self.min_context, count)
            sizes = sparse_sizes.where(torch.rand(count) < sparse_probability, sizes)
        return sizes * (torch.rand(count) > _EMPTY_PROBABILITY)


class PointsTask(Task):
    """Contexts of scattered pixels, of all pixels, or of all pixels outside a random box."""

    forward_map_type = Points
    allows_dense_context = True
    """Whether to simulate dense contexts, which are too slow for a set encoder of large signals."""

    def __init__(
        self, signal_type: Kind, context_range: tuple[float, float] | None, noise_std: float
    ) -> None:
        size = signal_type.size
        self.sparsest_context = 2 / math.prod(size)
        self.default_context_range = (
            (min(self.sparsest_context, 0.05), 0.3) if len(size) == 1 else (0.04, 0.6)
        )
        self.feature_dim = 2 * _OCTAVE_COUNT * len(size) + 2 * signal_type.channels
        super().__init__(signal_type, context_range, noise_std)

    def simulate_observations(
        self, field: ContinuousField, batch_size: int, sparse_probability: float = 0
    ) -> tuple[Observed, list[Observed]]:
        size = self.signal_type.size
        grids = field.grid(size)
        # The noise models the detail of real signals that the tokens do not represent.
        grids = grids + self.noise_std * torch.randn_like(grids)
        coords, mask_selector = make_grid_coords(size), torch.rand(batch_size, 1)
        mask_noise = torch.rand(batch_size, len(coords))
        mask = mask_noise < self.sample_context_sizes(batch_size, sparse_probability)[:, None]
        centers, radii = torch.rand(2, batch_size, 1, coords.shape[1])
        is_outside_box = ((coords - centers).abs() > 0.1 + 0.5 * radii).any(dim=2)
        if self.allows_dense_context:
            mask = torch.where(
                mask_selector < _DENSE_PROBABILITY + _INPAINTING_PROBABILITY,
                is_outside_box | (mask_selector < _DENSE_PROBABILITY),
                mask,
            )
        is_missing = ~mask.view(batch_size, 1, *size).to(grids.device)
        context = observe_masked_grid(grids.masked_fill(is_missing, torch.nan))
        return context, [_sample_target_pixels(grids)]

    def is_out_of_range(self, observed: Observed) -> Tensor:
        """Return a (B,) mask of False: any number of points is accepted."""
        return torch.zeros(len(observed), dtype=torch.bool)

    def get_calibration_mask(self, context: Observed, target: Observed) -> Tensor:
        context_grids = context.values.mT.unflatten(2, self.signal_type.size)
        return target.forward_map(ContinuousField.from_grid(context_grids), target.sensors).isnan()

    def build_context_set(self, observed: Observed) -> ContextSet:
        point_mask = observed.values.isfinite().any(dim=2)
        # Move the observed points to the front, and truncate to the largest context.
        order = point_mask.argsort(dim=1, descending=True, stable=True)
        points = observed.gather_measurements(order[:, : int(point_mask.sum(dim=1).max())])
        value_mask = points.values.isfinite()
        features = [
            compute_fourier_features(points.sensors),
            4 * (points.fill_missing() - 0.5) * value_mask,
            value_mask.float(),
        ]
        return ContextSet(torch.cat(features, dim=2), value_mask.any(dim=2))


def _sample_angles(count: int) -> Tensor:
    """Return (count,) angles in units of pi.

    They are evenly spaced from 0 (as in the paper's tests), evenly spaced from a random offset, or
    independent and uniform.
    """
    evenly_spaced, selector = torch.arange(count) / count, float(torch.rand(()))
    if selector < 0.7:
        return evenly_spaced if selector < 0.4 else evenly_spaced + torch.rand(())
    return torch.rand(count)


class ProjectionsTask(Task):
    """Contexts of a few CT projections. Raises `TnfError` unless signals are 2D with 1 channel."""

    default_context_range, forward_map_type = (1, 14), Projection

    def __init__(
        self, signal_type: Kind, context_range: tuple[float, float] | None, noise_std: float
    ) -> None:
        size = signal_type.size
        if len(size) != 2 or signal_type.channels != 1:
            raise TnfError(
                "encoder.observations=projections needs 2D signals with 1 channel, not "
                f"{len(size)}D with {signal_type.channels}; set another encoder.observations"
            )
        self.projection = Projection(size, size[1])
        self.feature_dim = 2 * _OCTAVE_COUNT + size[1]
        super().__init__(signal_type, context_range, noise_std)

    def simulate_observations(
        self, field: ContinuousField, batch_size: int, sparse_probability: float = 0
    ) -> tuple[Observed, list[Observed]]:
        slices, contexts = field.grid(self.signal_type.size), []
        # A batch uses only a few sets of angles, since rays are traced once for each set.
        chunks = slices.chunk(_ANGLE_SETS_PER_BATCH)
        angle_counts = self.sample_context_sizes(len(chunks), sparse_probability).round().tolist()
        for chunk, angle_count in zip(chunks, angle_counts, strict=True):
            context = self._project_slices(chunk, _sample_angles(max(int(angle_count), 1)))
            contexts.append(
                context if angle_count else replace(context, values=context.values * torch.nan)
            )
        targets = [_sample_target_pixels(slices), self._project_slices(slices, torch.rand(1))]
        return Observed.concat_batches(contexts, field.device), targets

    def _project_slices(self, slices: Tensor, angles_over_pi: Tensor) -> Observed:
        angles = math.pi * angles_over_pi.to(slices.device)[None, :, None]
        values = self.projection(ContinuousField.from_grid(slices), angles)
        return Observed(self.projection, angles, values)

    def get_calibration_mask(self, context: Observed, target: Observed) -> Tensor:
        return target.values > 0.03

    def normalize_projections(self, observed: Observed) -> Observed:
        """Return `observed` with the task's bin count, missing bins filled, and angles in [0, pi).

        A rotation by pi only flips a projection.
        """
        angles_over_pi = observed.sensors / math.pi + 1e-6
        values = observed.values.float()
        if (mask := values.isfinite()).any(dim=2).ne(mask.all(dim=2)).any():
            rows = values.flatten(0, 1)[:, None]
            rows = observe_masked_grid(rows).estimate_grid(values.shape[2:])
            values = rows.view_as(values).where(mask.any(dim=2, keepdim=True), torch.nan)
        if values.shape[2] != self.projection.bins:
            rows = values.flatten(0, 1)[:, None, None]
            rows = F.interpolate(rows, (1, self.projection.bins), mode="bilinear", antialias=True)
            values = rows.view(*values.shape[:2], -1)
        values = torch.where(angles_over_pi.floor() % 2 == 1, values.flip(2), values)
        angles = (math.pi * (angles_over_pi % 1)).expand(len(values), -1, -1)
        return Observed(self.projection, angles, values)

    def build_context_set(self, observed: Observed) -> ContextSet:
        return self.build_normalized_context_set(self.normalize_projections(observed))

    def build_normalized_context_set(self, observed: Observed) -> ContextSet:
        """Convert a result of `normalize_projections` to one element for each projection."""
        angle_features = compute_fourier_features(observed.sensors / math.pi)
        features = torch.cat([angle_features, 8 * observed.fill_missing() - 1], dim=2)
        return ContextSet(features, observed.values.isfinite().any(dim=2))


class ViewsTask(Task):
    """Contexts of views from cameras like the training set's. An element is a patch and its ray."""

    default_context_range, forward_map_type = (1, 2.5), Views

    def __init__(
        self, signal_type: Kind, context_range: tuple[float, float] | None, noise_std: float
    ) -> None:
        self.view_map = signal_type.make_view_map(signal_type.size)
        self._patch_shape = tuple(-(-side // _PATCHES_PER_SIDE) for side in signal_type.size)
        self.feature_dim = 3 * math.prod(self._patch_shape) + 6 * _OCTAVE_COUNT + 6
        super().__init__(signal_type, context_range, noise_std)

    def _sample_cameras(self, *shape: int) -> Tensor:
        """Return (*shape, 16) random cameras, on the CPU."""
        azimuths, heights = torch.rand(2, math.prod(shape)).numpy()
        cameras = self.signal_type.make_cameras(2 * np.pi * azimuths, heights)
        return torch.from_numpy(cameras).view(*shape, -1)

    def simulate_observations(
        self, field: ContinuousField, batch_size: int, sparse_probability: float = 0
    ) -> tuple[Observed, list[Observed]]:
        device, ray_map = field.device, self.view_map.ray_map
        view_counts = self.sample_context_sizes(batch_size, sparse_probability).round().to(device)
        cameras = self._sample_cameras(batch_size, max(int(view_counts.max()), 1)).to(device)
        is_padding = torch.arange(cameras.shape[1], device=device) >= view_counts[:, None]
        views = self.view_map(field, cameras).masked_fill(is_padding[..., None], torch.nan)
        image_coords = torch.rand(batch_size, _TARGET_RAY_COUNT, 2)
        target_cameras = self._sample_cameras(batch_size, _TARGET_RAY_COUNT)
        rays = self.view_map.compute_rays(target_cameras, image_coords).to(device)
        target = Observed(ray_map, rays, ray_map(field, rays))
        return Observed(self.view_map, cameras, views), [target]

    def get_calibration_mask(self, context: Observed, target: Observed) -> Tensor:
        return (target.values < 0.97).any(dim=2, keepdim=True).expand(target.shape)

    def build_context_set(self, observed: Observed) -> ContextSet:
        assert isinstance(observed.forward_map, Views)
        batch_size, view_count = observed.shape[:2]
        patches_per_view = _PATCHES_PER_SIDE**2
        # Masked pixels take the background's color.
        views = observed.values.float().nan_to_num(1)
        views = views.view(batch_size * view_count, *observed.forward_map.size, 3)
        resized_shape = [_PATCHES_PER_SIDE * side for side in self._patch_shape]
        views = F.interpolate(views.movedim(3, 1), resized_shape, mode="bilinear")
        patches = F.unfold(2 - 2 * views, self._patch_shape, stride=self._patch_shape).mT
        patches = patches.reshape(batch_size, view_count * patches_per_view, -1)
        patch_centers = make_grid_coords((_PATCHES_PER_SIDE, _PATCHES_PER_SIDE), views.device)
        cameras = observed.sensors.expand(batch_size, -1, -1)[:, :, None]
        rays = self.view_map.compute_rays(cameras, patch_centers).flatten(1, 2)
        nearest_points, directions = compute_nearest_points(rays), rays[..., 3:]
        point_features = compute_fourier_features(nearest_points / 2)
        features = torch.cat([patches, point_features, nearest_points, directions], dim=2)
        mask = observed.values.isfinite().any(dim=2).repeat_interleave(patches_per_view, dim=1)
        return ContextSet(features, mask, rays)


TASKS: dict[str, type[Task]] = {
    "points": PointsTask,
    "projections": ProjectionsTask,
    "views": ViewsTask,
}
"""The task for each value of the `encoder.observations` setting."""
