"""Volume rendering of a radiance field in [-1, 1]^3, on a white background (PONP, Table 1).

color = sum_i T_i (1 - exp(-density_i step)) c_i + T_last,    T_i = exp(-sum_j<i density_j step)
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.forward.base import MIN_STD, ForwardMap
from tnf_core.ops.fields import ContinuousField

_RAY_CHUNK_SIZE = 4096
# Empty-space skipping: a voxel that absorbs less than this fraction of the light is unoccupied.
_MIN_VOXEL_OPACITY = 2e-3


def compute_density(values: Tensor) -> Tensor:
    """Map `values` of a field's first channel to volume densities, elementwise.

    The midpoint, 0.5, maps to a low density at which the gradient does not vanish.
    """
    return 25 * F.softplus(16 * (values - 0.5) - 4)


def compute_color(values: Tensor) -> Tensor:
    """Map `values` of a field's three color channels to (0, 1), elementwise."""
    return torch.sigmoid(4 * (values - 0.5))


@dataclass(frozen=True)
class VolumeRendering(ForwardMap):
    """A sensor is a ray (origin and unit direction, 6 elements), and measures an RGB color."""

    voxels: int
    """Side length of the grid on which the field is evaluated and trilinearly interpolated."""

    def __call__(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        volumes = field.grid((self.voxels,) * 3)
        occupancy = compute_density(volumes[:, 0].detach()) * 2 / self.voxels > _MIN_VOXEL_OPACITY
        # Dilate by one voxel, which interpolation reads and into which surfaces may move.
        for axis in (1, 2, 3):
            occupancy = occupancy | occupancy.roll(1, axis) | occupancy.roll(-1, axis)
        scene_rays = sensors.expand(len(volumes), -1, -1)
        colors = []
        for volume, is_occupied, rays in zip(volumes, occupancy, scene_rays, strict=True):
            chunks = rays.split(_RAY_CHUNK_SIZE)
            colors.append(
                torch.cat([self._render_rays(volume, is_occupied, chunk) for chunk in chunks])
            )
        return torch.stack(colors)

    def compute_std(self, field: ContinuousField, sensors: Tensor) -> Tensor:
        """Return 1 minus the color of `field`, rendered on a coarser grid, plus a minimum std."""
        coarse_map = VolumeRendering(max(self.voxels // 3, 2))
        return 1 + 20 * MIN_STD - coarse_map(field, sensors).clamp_max(1)

    def _render_rays(self, volume: Tensor, is_occupied: Tensor, rays: Tensor) -> Tensor:
        """Return the (R, 3) colors of (R, 6) `rays` through a (4, voxels, voxels, voxels) `volume`.

        Only the samples in voxels where the mask `is_occupied` is true are evaluated.
        """
        origins, directions = rays[:, :3], rays[:, 3:]
        # Ray-box intersection by the slab method.
        slopes = directions.where(directions.abs() > 1e-9, 1e-9)
        entries, exits = (-slopes.sign() - origins) / slopes, (slopes.sign() - origins) / slopes
        near, samples_per_ray = entries.amax(dim=1).clamp_min(0), 3 * self.voxels // 2
        step_sizes = (exits.amin(dim=1) - near).clamp_min(0) / samples_per_ray
        # The midpoint of each step, in voxels from the cube's corner: (3, R, samples_per_ray).
        starts = (origins + (near + step_sizes / 2)[:, None] * directions + 1) * self.voxels / 2
        strides = step_sizes[:, None] * directions * self.voxels / 2
        step_indices = torch.arange(samples_per_ray, device=rays.device, dtype=rays.dtype)
        positions = torch.addcmul(starts.T[..., None], strides.T[..., None], step_indices)
        x, y, z = positions.clamp(0, self.voxels - 1).int()
        voxel_indices = z.add(y.add(x, alpha=self.voxels), alpha=self.voxels).flatten()
        sample_indices = is_occupied.flatten().index_select(0, voxel_indices).nonzero()[:, 0]
        ray_indices = sample_indices // samples_per_ray

        points = positions.flatten(1)[:, sample_indices].flip(0).T * (2 / self.voxels) - 1
        values = F.grid_sample(
            volume[None], points[None, None, None], padding_mode="border", align_corners=False
        )[0, :, 0, 0]
        optical_depths = compute_density(values[0]) * step_sizes[ray_indices]
        # Segmented prefix sum: one cumsum over all rays, minus the total of the preceding rays.
        # In float32 the subtraction would lose the result to cancellation.
        ray_totals = step_sizes.new_zeros(len(rays), dtype=torch.float64)
        ray_totals = ray_totals.index_add(0, ray_indices, optical_depths.double())
        ray_offsets = (ray_totals.cumsum(0) - ray_totals).index_select(0, ray_indices)
        prefix_sums = (optical_depths.double().cumsum(0) - optical_depths - ray_offsets).float()
        weights = torch.exp(-prefix_sums) * -torch.expm1(-optical_depths)
        background = rays.new_ones(3, len(rays))
        return background.index_add(1, ray_indices, weights * (compute_color(values[1:]) - 1)).T
