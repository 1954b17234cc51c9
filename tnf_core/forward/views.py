"""Pinhole camera images: casts one ray per pixel, and measures it with another forward map."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.forward.base import ForwardMap, Observed, sample_stratified_indices
from tnf_core.ops.fields import ContinuousField, make_grid_coords


@dataclass(frozen=True)
class Views(ForwardMap):
    """A sensor is a 16-element camera (`formats/cameras.py`), and measures a flattened image."""

    ray_map: ForwardMap
    """The forward map from a ray to its color."""
    size: tuple[int, int]
    """(H, W) of each image, which is flattened in (H, W, C) order."""
    extent: float
    """The distance in world coordinates that corresponds to 1 in ray coordinates."""

    def __call__(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        return self._render_images(partial(self.ray_map, field), sensors)

    def compute_std(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        return self._render_images(partial(self.ray_map.compute_std, field), sensors)

    def _render_images(self, measure_rays: Callable[[Tensor], Tensor], cameras: Tensor) -> Tensor:
        """Return (B, K, H * W * C) images from (B or 1, K, 16) `cameras`."""
        rays = self.compute_rays(cameras[:, :, None], make_grid_coords(self.size, cameras.device))
        return measure_rays(rays.flatten(1, 2)).unflatten(1, rays.shape[1:3]).flatten(2)

    def compute_rays(self, cameras: Tensor, coords: Tensor) -> Tensor:
        """Return the (..., 6) origin and unit direction of the rays through image coordinates.

        (..., 16) `cameras` broadcast with (..., 2) `coords`, which are (row, column) in [0, 1].
        """
        poses = cameras[..., :12].unflatten(-1, (3, 4))
        xy = (coords.flip(-1) - cameras[..., 14:]) / cameras[..., 12:14]
        directions = poses[..., 0] * xy[..., :1] + poses[..., 1] * xy[..., 1:] + poses[..., 2]
        origins = (poses[..., 3] / self.extent).expand_as(directions)
        return torch.cat([origins, F.normalize(directions, dim=-1)], dim=-1)

    def subsample_measurements(
        self, observed: Observed, count: int, rng: torch.Generator | None
    ) -> Observed:
        """Return `count` random pixels per scene, as measurements under `ray_map`.

        Returns `observed` unchanged if it has at most `count` pixels per scene.
        """
        pixel_count = math.prod(self.size)
        if observed.shape[1] * pixel_count <= count:
            return observed
        indices = sample_stratified_indices(observed.count_measurements() * pixel_count, count, rng)
        cameras = observed.sensors.take_along_dim(indices[..., None] // pixel_count, dim=1)
        coords = make_grid_coords(self.size, indices.device)[indices % pixel_count]
        colors = observed.values.unflatten(2, (pixel_count, -1)).flatten(1, 2)
        return Observed(
            self.ray_map,
            self.compute_rays(cameras, coords),
            colors.take_along_dim(indices[..., None], dim=1),
        )


def compute_nearest_points(rays: Tensor) -> Tensor:
    """Return the (..., 3) point on each of (..., 6) `rays` that is nearest to the scene's center.

    The result is invariant to moving a ray's origin along the ray.
    """
    origins, directions = rays.chunk(2, dim=-1)
    return origins - (origins * directions).sum(dim=-1, keepdim=True) * directions
