"""Aggregators: permutation-invariant maps from a context set to (B, S, width) features.

S is the number of feature positions of the encoder's head: one for each token or cell.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.decoders.local.cells import CellGrid
from tnf_core.encoders.tasks import ContextSet, ProjectionsTask, Task
from tnf_core.forward import Observed, Points
from tnf_core.ops.fields import make_grid_coords
from tnf_core.ops.layers import AttentionBlock, build_mlp

_MASKED_ATTENTION_BIAS = -1e4


class MeanAggregator(nn.Module):
    """CNP's aggregator: an MLP of the mean embedding and the size of `task`'s context set."""

    def __init__(self, task: Task, width: int, output_dim: int) -> None:
        super().__init__()
        self.task = task
        self.embed = build_mlp(task.feature_dim, 2 * width, 2 * width, 2 * width)
        self.summarise = build_mlp(2 * width + 1, 2 * width, output_dim)  # The output MLP.

    def forward(self, observed: Observed, position_embedding: Tensor | None = None) -> Tensor:
        """Return (B, 1, output_dim) features for all positions; `position_embedding` is unused."""
        features, mask, _ = self.task.build_context_set(observed)
        context_sizes = mask.sum(dim=1, keepdim=True)
        mean = (self.embed(features) * mask[..., None]).sum(dim=1) / context_sizes.clamp_min(1)
        return self.summarise(torch.cat([mean, context_sizes.log1p()], dim=1))[:, None]


class AttentionAggregator(nn.Module):
    """AttnCNP's aggregator: cross-attention from the feature positions to the context elements.

    Args:
        task: Builds the context set.
        width: The feature dimension.
        head_count: The number of attention heads.
        self_attention_depth: Self-attention blocks over the elements, before the cross-attention.
            Only the `vit` encoder has any.
        grid_shape: The shape of the grid of feature positions.
    """

    def __init__(
        self,
        task: Task,
        width: int,
        head_count: int,
        self_attention_depth: int,
        grid_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.task = task
        self.embed = build_mlp(task.feature_dim, 2 * width, width)
        # A null element that is never masked, so that attention is defined for an empty set.
        self.nothing = nn.Parameter(torch.zeros(1, 1, width))
        # The self-attention blocks.
        self.meetings = nn.ModuleList(
            AttentionBlock(width, head_count) for _ in range(self_attention_depth)
        )
        self.norm = nn.LayerNorm(width)
        # The cross-attention blocks.
        self.readings = nn.ModuleList(AttentionBlock(width, head_count) for _ in range(2))
        # The coordinates of the feature positions, in [-1, 1].
        self.anchors = nn.Buffer(2 * make_grid_coords(grid_shape) - 1, persistent=False)
        # The log scale of each head's ray distance bias.
        self.focus = nn.Parameter(torch.linspace(4, 1, head_count).view(1, -1, 1, 1))

    def forward(self, observed: Observed, position_embedding: Tensor) -> Tensor:
        """Return the (B, S, width) update to the (S, width) `position_embedding`."""
        context_set = self.task.build_context_set(observed)
        embedded = self.embed(context_set.features)
        null_element = self.nothing.expand(len(embedded), -1, -1).to(embedded.dtype)
        context = torch.cat([null_element, embedded], dim=1)
        bias = F.pad(~context_set.mask, (1, 0))[:, None, None] * _MASKED_ATTENTION_BIAS
        for block in self.meetings:
            context = block(context, None, bias)
        context, bias = self.norm(context), bias + self._compute_ray_bias(context_set)
        x = position_embedding.expand(len(context), -1, -1)
        for block in self.readings:
            x = block(x, context, bias)
        return x - position_embedding

    def _compute_ray_bias(self, context_set: ContextSet) -> Tensor | float:
        """Bias each cell of a volume toward the patches whose rays pass near it; otherwise 0."""
        if context_set.rays is None or self.anchors.shape[1] != 3:
            return 0.0
        origins, directions = context_set.rays[:, None].chunk(2, dim=-1)
        offsets = self.anchors[:, None] - origins  # (B, S, K, 3)
        squared_distances = (
            offsets.square().sum(dim=-1) - (offsets * directions).sum(dim=-1).square()
        )
        return -self.focus.exp() * F.pad(squared_distances, (1, 0), value=0.1)[:, None]


class PatchAggregator(nn.Module):
    """ConvCNP's aggregator for points.

    Each cell of `grid` linearly embeds its observed values, their mask and an initial estimate.
    """

    def __init__(self, task: Task, width: int, grid: CellGrid) -> None:
        super().__init__()
        self.size, self.grid = task.signal_type.size, grid
        self.embed = nn.Linear(3 * grid.cell_element_count, width)

    def forward(self, observed: Observed, position_embedding: Tensor, estimate: Tensor) -> Tensor:
        """Return (B, S, width) features, given a (B, C, *size) initial `estimate` of the signals.

        `position_embedding` is unused.
        """
        with torch.autocast(estimate.device.type, enabled=False):
            mask = Points().accumulate_pixels(observed, self.size)[1].clamp_max(1)
            inputs = torch.cat(
                [4 * (estimate - 0.5) * mask + 0.5, 2 * mask - 0.5, 4 * estimate - 1.5], dim=1
            )
            return self.embed(self.grid.to_cells(inputs).flatten(1, -2))


class BackProjectionAggregator(nn.Module):
    """ConvCNP's aggregator for CT.

    Features of sliding windows over each projection are back-projected onto the cells of `grid`,
    averaged over the projections, and added to an embedding of an initial estimate.
    """

    # In detector bins.
    _STRIDE, _WINDOW_SIZE = 4, 32

    def __init__(self, task: ProjectionsTask, width: int, grid: CellGrid) -> None:
        super().__init__()
        self.task = task
        coarse_cell_shape = tuple(-(-side // 2) for side in grid.cell_shape)
        self.coarse_grid = replace(grid, cell_shape=coarse_cell_shape)
        self.embed_estimate = nn.Linear(self.coarse_grid.cell_element_count + 1, width)
        self.window_count = (task.projection.bins - 1) // self._STRIDE + 1
        self.embed_window = nn.Linear(2 * self._WINDOW_SIZE, 2 * width)
        # Embeds an entire projection with its angle.
        self.embed_whole = build_mlp(task.feature_dim, 2 * width, 2 * width)
        # The position embedding of the windows.
        self.places = nn.Parameter(0.1 * torch.randn(self.window_count, 2 * width))
        self.mix = build_mlp(2 * width, 2 * width, width)
        # The coordinates of the cell centers, in [-1, 1].
        self.anchors = nn.Buffer(2 * make_grid_coords(grid.shape) - 1, persistent=False)

    def forward(self, observed: Observed, position_embedding: Tensor) -> Tensor:
        """Return (B, S, width) features; `position_embedding` is unused."""
        observed = self.task.normalize_projections(observed)
        projection_features, mask, _ = self.task.build_normalized_context_set(observed)
        values, projection_counts = observed.fill_missing(), mask.sum(dim=1, keepdim=True)
        with torch.autocast(values.device.type, enabled=False):
            estimate = observed.estimate_grid(self.coarse_grid.coefficient_shape).clamp_max(2)
            estimate = self.coarse_grid.to_cells(estimate)
            filtered = self.task.projection.apply_ramp_filter(values)
            # (P, 2, bins), where P counts the observed projections of the entire batch.
            profiles = torch.stack([8 * values - 1, 4 * filtered], dim=2)[mask]
        margin = (self._WINDOW_SIZE - self._STRIDE) // 2
        padded = F.pad(profiles, (margin, margin + self._STRIDE - 1))
        windows = padded.unfold(2, self._WINDOW_SIZE, self._STRIDE)
        hidden = (
            self.embed_window(windows.transpose(1, 2).flatten(2))
            + self.embed_whole(projection_features[mask])[:, None]
        )
        window_features = self.mix(F.relu(hidden + self.places.to(hidden.dtype)))
        cell_features = self._interpolate_windows(window_features, observed.sensors[mask])

        signal_indices = mask.nonzero()[:, 0]
        mean_weights = F.one_hot(signal_indices, len(mask)).T / projection_counts.clamp_min(1)
        mean = (mean_weights @ cell_features.flatten(1)).unflatten(1, cell_features.shape[1:])
        log_counts = projection_counts.clamp_max(self.task.max_context).log1p()
        log_counts = log_counts[..., None].expand(-1, mean.shape[1], 1)
        return 4 * mean + self.embed_estimate(
            torch.cat([2 * estimate.flatten(1, -2), log_counts], dim=2)
        )

    def _interpolate_windows(self, features: Tensor, angles: Tensor) -> Tensor:
        """Back-project (P, window_count, width) `features` at (P, 1) `angles` to (P, S, width)."""
        projection, window_count = self.task.projection, self.window_count
        aspect_ratio = projection.size[0] / projection.size[1]
        # The detector coordinate of each cell center.
        s = self.anchors[:, 1] * angles.cos() - self.anchors[:, 0] * aspect_ratio * angles.sin()
        positions = ((s + 1) * projection.bins / 2 / self._STRIDE - 0.5).clamp(0, window_count - 1)
        left = positions.long().clamp_max(max(window_count - 2, 0))[..., None]
        fraction = (positions[..., None] - left).to(features.dtype)
        weights = features.new_zeros(*positions.shape, window_count).scatter_(2, left, 1 - fraction)
        return weights.scatter_add_(2, (left + 1) % window_count, fraction) @ features
