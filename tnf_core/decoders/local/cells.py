"""The layout of the `local` decoder: how pixels map to cells, and cell codes to tokens.

A field is a grid of Lanczos basis coefficients, partitioned into equal blocks called cells. Each
cell is represented by a vector called its code, and a token holds the codes of one or more cells.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import torch
import torch.nn.functional as F
from more_itertools import interleave
from torch import Tensor

from tnf_core.ops import lanczos
from tnf_core.ops.banded import multiply_banded_matrix
from tnf_core.ops.fields import make_grid_coords
from tnf_core.ops.resampling import resample_lanczos

_MAX_ASPECT_RATIO = 4
# A series up to this length is one cell, so that its linear basis is the PCA of entire series.
_MAX_SINGLE_CELL_SERIES_LENGTH = 512
_MAX_SERIES_CELL_LENGTH = 128
# Splitting a cell of at most this many pixels lowers quality if the codes get shorter than this.
_SMALL_CELL_PIXELS, _MIN_SMALL_CELL_CODE_DIM = 150, 8
MID_GRAY = 0.5


def _list_grid_shapes(max_count: int, axis_count: int) -> list[tuple[int, ...]]:
    """Return the shapes of at most `max_count` elements whose last axis is as long as fits."""
    if axis_count == 1:
        return [(max_count,)]
    return [
        (length, *other_lengths)
        for length in range(1, max_count + 1)
        for other_lengths in _list_grid_shapes(max_count // length, axis_count - 1)
    ]


def _select_token_grid(size: Sequence[int], token_count: int) -> tuple[int, ...]:
    """Return the number of tokens along each axis of a signal of `size`."""

    def compute_log_aspect_ratio(shape: Sequence[int]) -> float:
        sides = [length / count for length, count in zip(size, shape, strict=True)]
        return round(math.log(max(sides) / min(sides)), 6)

    shapes = _list_grid_shapes(token_count, len(size))
    limit = math.log(_MAX_ASPECT_RATIO) + 1e-6
    candidates = [shape for shape in shapes if compute_log_aspect_ratio(shape) < limit] or shapes
    return min(candidates, key=lambda shape: (-math.prod(shape), compute_log_aspect_ratio(shape)))


def _should_halve_cell(pixel_count: float, code_dim: int, max_cell_pixels: int) -> bool:
    """Return whether a 2D or 3D cell of `pixel_count` pixels is better represented as two cells."""
    # Several small cells per token train faster and better than one large cell. On validation
    # images, halving the cell size gains 0.2 to 0.4 dB for twice the computation.
    is_code_too_short = (
        pixel_count <= _SMALL_CELL_PIXELS and code_dim < 2 * _MIN_SMALL_CELL_CODE_DIM
    )
    return pixel_count > max_cell_pixels and code_dim % 2 == 0 and not is_code_too_short


@dataclass(frozen=True)
class CellGrid:
    """A partition of a 1D, 2D or 3D grid of coefficients into equal cells."""

    shape: tuple[int, ...]
    """The number of cells along each axis."""
    cell_shape: tuple[int, ...]
    """The number of coefficients along each axis of a cell."""
    cells_per_token: tuple[int, ...]
    """The number of cells along each axis of a token. In a series it is 1, and a cell's code may
    span several tokens."""
    code_dim: int
    """The length of a cell's code."""
    channels: int
    """The number of signal channels, C."""
    padding: tuple[int, ...] | None = None
    """If set, each pixel is one coefficient, and the grid extends this many coefficients past the
    end of each axis of the signal. If None, the signal is resampled to span the grid."""

    @classmethod
    def from_cell_size(
        cls,
        size: Sequence[int],
        channels: int,
        cell_size: int,
        token_dim: int,
        max_cell_pixels: int,
    ) -> CellGrid:
        """Return the grid with a token of `token_dim` for each `cell_size` pixels along each axis.

        Only `shape` and `padding` depend on `size`. The other arguments are as in
        `from_token_shape`.
        """
        cell_shape, code_dim = [cell_size] * len(size), token_dim
        while len(size) > 1 and _should_halve_cell(
            math.prod(cell_shape), code_dim, max_cell_pixels
        ):
            if max(cell_shape) % 2:
                break
            cell_shape[cell_shape.index(max(cell_shape))] //= 2
            code_dim //= 2
        cells_per_token = tuple(cell_size // side for side in cell_shape)
        shape = tuple(
            -(-length // cell_size) * count
            for length, count in zip(size, cells_per_token, strict=True)
        )
        padding = tuple(-length % cell_size for length in size)
        return cls(shape, tuple(cell_shape), cells_per_token, code_dim, channels, padding)

    @classmethod
    def from_token_shape(
        cls, size: Sequence[int], channels: int, token_shape: tuple[int, int], max_cell_pixels: int
    ) -> CellGrid:
        """Return the grid that uses all N tokens and has the aspect ratio closest to 1.

        If every such grid exceeds `_MAX_ASPECT_RATIO`, as for a prime N, the last few tokens stay
        unused instead.

        Args:
            size: The signal's length along each axis.
            channels: The number of signal channels.
            token_shape: (N, d), the token count and the token dimension.
            max_cell_pixels: In 2D and 3D, cells with more pixels are halved, as long as their
                codes can be halved too.
        """
        (token_count, code_dim), axis_count = token_shape, len(size)
        shape = list(_select_token_grid(size, token_count))
        cells_per_token = [1] * axis_count
        if axis_count == 1:
            is_single_cell = size[0] <= _MAX_SINGLE_CELL_SERIES_LENGTH
            max_cell_length = size[0] if is_single_cell else _MAX_SERIES_CELL_LENGTH
            max_tokens_per_cell = max(max_cell_length * token_count // size[0], 1)
            tokens_per_cell = max(
                divisor
                for divisor in range(1, max_tokens_per_cell + 1)
                if token_count % divisor == 0
            )
            shape, code_dim = [token_count // tokens_per_cell], code_dim * tokens_per_cell
        while axis_count > 1 and _should_halve_cell(
            math.prod(size) / math.prod(shape), code_dim, max_cell_pixels
        ):
            longest_axis = max(range(axis_count), key=lambda axis: size[axis] / shape[axis])
            code_dim //= 2
            shape[longest_axis] *= 2
            cells_per_token[longest_axis] *= 2
        cell_shape = [math.ceil(length / count) for length, count in zip(size, shape, strict=True)]
        # A cell must have at least as many elements as its code.
        while math.prod(cell_shape) * channels < code_dim:
            cell_shape[cell_shape.index(min(cell_shape))] += 1
        return cls(tuple(shape), tuple(cell_shape), tuple(cells_per_token), code_dim, channels)

    @property
    def cell_count(self) -> int:
        return math.prod(self.shape)

    @property
    def cell_element_count(self) -> int:
        """The number of coefficients in a cell, over all channels."""
        return self.channels * math.prod(self.cell_shape)

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        """The number of coefficients along each axis of the entire grid."""
        return tuple(count * side for count, side in zip(self.shape, self.cell_shape, strict=True))

    @property
    def field_shape(self) -> tuple[int, ...]:
        """The number of coefficients along each axis that span the unit box, without `padding`."""
        if self.padding is None:
            return self.coefficient_shape
        return tuple(map(operator.sub, self.coefficient_shape, self.padding, strict=True))

    @property
    def token_grid_shape(self) -> tuple[int, ...]:
        """The number of tokens along each axis, except in a series whose cells span tokens."""
        return tuple(map(operator.floordiv, self.shape, self.cells_per_token, strict=True))

    def pack_tokens(self, codes: Tensor, token_shape: tuple[int, int]) -> Tensor:
        """Rearrange (B, *shape, code_dim) `codes` into (B, *token_shape) tokens.

        Tokens are in row-major order, and unused tokens are zero.
        """
        (token_count, token_dim), axis_count = token_shape, len(self.shape)
        block_shape = interleave(self.token_grid_shape, self.cells_per_token)
        blocks = codes.reshape(len(codes), *block_shape, self.code_dim)
        token_axes, cell_axes = range(1, 2 * axis_count, 2), range(2, 2 * axis_count + 1, 2)
        blocks = blocks.permute(0, *token_axes, *cell_axes, -1)
        used_tokens = blocks.flatten(1).unflatten(1, (-1, token_dim))
        return F.pad(used_tokens, (0, 0, 0, token_count - used_tokens.shape[1]))

    def unpack_tokens(self, tokens: Tensor) -> Tensor:
        """Rearrange (B, N, d) `tokens` into (B, *shape, code_dim) codes; inverts `pack_tokens`."""
        batch_size, axis_count = len(tokens), len(self.shape)
        used_values = tokens.flatten(1)[:, : self.cell_count * self.code_dim]
        blocks = used_values.reshape(
            batch_size, *self.token_grid_shape, *self.cells_per_token, self.code_dim
        )
        axis_order = interleave(range(1, axis_count + 1), range(axis_count + 1, 2 * axis_count + 1))
        return blocks.permute(0, *axis_order, -1).reshape(batch_size, *self.shape, self.code_dim)

    def to_cells(self, signals: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Convert (B, C, *size) `signals` to (B, *shape, cell_element_count) coefficients.

        The result has type `dtype`, and is offset so that mid-gray, 0.5, maps to zero.
        """
        if self.padding is not None and signals.shape[2:] != self.coefficient_shape:
            lengths = zip(self.coefficient_shape[::-1], signals.shape[:1:-1], strict=True)
            pad_widths = [width for padded, length in lengths for width in (0, padded - length)]
            signals = F.pad(signals, pad_widths, mode="replicate")
        if len(self.shape) == 2:
            return self._convert_images_to_cells(signals, dtype)
        if len(self.shape) == 1:
            series = lanczos.compute_series_coefficients(
                signals - MID_GRAY, self.coefficient_shape[0]
            )
            return series.mT.reshape(len(signals), *self.shape, -1).to(dtype)
        if (depth := signals.shape[2]) != self.coefficient_shape[0]:
            analysis = lanczos.make_analysis_matrix(
                self.coefficient_shape[0], depth, signals.dtype, signals.device
            )
            signals = torch.einsum("kd,bcdhw->bckhw", analysis, signals)
        # Each layer of cells in a volume is processed as an image, with its slices as channels.
        images = signals.transpose(1, 2).reshape(
            len(signals) * self.shape[0], -1, *signals.shape[3:]
        )
        return self._convert_images_to_cells(images, dtype).unflatten(0, (len(signals), -1))

    def to_pixels(self, cells: Tensor, size: Sequence[int]) -> Tensor:
        """Render (B, *shape, cell_element_count) `cells` as (B, C, *size) values in float32."""
        if self.padding is None:
            return self._resample_cells(cells, size)
        coefficients = self._resample_cells(cells, self.coefficient_shape)
        for axis, length in enumerate(self.field_shape, 2):
            coefficients = coefficients.narrow(axis, 0, length)
        return resample_lanczos(coefficients, size)

    def _resample_cells(self, cells: Tensor, size: Sequence[int]) -> Tensor:
        """Render the entire grid of `cells`, including any padding, as (B, C, *size) values."""
        if len(self.shape) == 2:
            return self._convert_cells_to_images(cells, size)
        if len(self.shape) == 1:
            series = cells.float().reshape(len(cells), -1, self.channels).mT
            return lanczos.resample_series(series, size[0]) + MID_GRAY
        images = self._convert_cells_to_images(cells.flatten(0, 1), size[1:])
        volumes = images.reshape(len(cells), -1, self.channels, *size[1:]).transpose(1, 2)
        if size[0] == self.coefficient_shape[0]:
            return volumes
        synthesis = lanczos.make_synthesis_matrix(
            size[0], self.coefficient_shape[0], volumes.dtype, volumes.device
        )
        return torch.einsum("dk,bckhw->bcdhw", synthesis, volumes)

    def make_cosine_basis(self) -> Tensor:
        """Return a cell's lowest-frequency DCT basis vectors, as (code_dim, cell_element_count).

        Each vector is nonzero in one channel, and has a mean square of 1 / channels.
        """
        frequencies = sorted(
            product(*map(range, self.cell_shape)),
            key=lambda frequency: sum(k * k for k in frequency),
        )
        angles = math.pi * make_grid_coords(self.cell_shape)
        vectors = []
        pairs = product(frequencies, torch.eye(self.channels))
        for frequency, channel_mask in islice(pairs, self.code_dim):
            cosine = (angles * torch.tensor(frequency)).cos().prod(dim=1)
            vectors.append(torch.outer(channel_mask, cosine / cosine.square().mean().sqrt()))
        signals = torch.stack(vectors).unflatten(2, self.cell_shape) + MID_GRAY
        single_cell_grid = replace(self, shape=(1,) * len(self.shape))
        return single_cell_grid.to_cells(signals).flatten(1)

    # The two methods below resample each axis with one matrix product. Their memory layouts are
    # chosen so that every copy moves long contiguous runs.

    def _convert_images_to_cells(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        batch_size, _, height, width = images.shape
        row_count, column_count = self.coefficient_shape[-2:]
        grid = (images.transpose(1, 2) - MID_GRAY).to(dtype, memory_format=torch.contiguous_format)
        grid = grid.flatten(2)  # (B, height, C * width)
        if row_count != height:
            analysis = lanczos.make_analysis_matrix(row_count, height, dtype, grid.device)
            grid = multiply_banded_matrix(analysis, grid)
        grid = grid.reshape(-1, width).T  # (width, B * row_count * C)
        if column_count != width:
            analysis = lanczos.make_analysis_matrix(column_count, width, dtype, grid.device)
            grid = multiply_banded_matrix(analysis, grid)
        cells = grid.view(self.shape[-1], self.cell_shape[-1], batch_size, self.shape[-2], -1)
        return cells.permute(2, 3, 0, 1, 4).contiguous().flatten(3)

    def _convert_cells_to_images(self, cells: Tensor, size: Sequence[int]) -> Tensor:
        batch_size, (height, width) = len(cells), size
        row_count, column_count = self.coefficient_shape[-2:]
        grid = cells.unflatten(3, (self.cell_shape[-1], -1)).permute(2, 3, 0, 1, 4)
        grid = grid.reshape(column_count, -1)  # (column_count, B * row_count * C)
        if column_count != width:
            synthesis = lanczos.make_synthesis_matrix(width, column_count, grid.dtype, grid.device)
            grid = multiply_banded_matrix(synthesis, grid, is_column_major=True)
        grid = grid.T.reshape(batch_size, row_count, -1)  # (B, row_count, C * width)
        if row_count != height:
            synthesis = lanczos.make_synthesis_matrix(height, row_count, grid.dtype, grid.device)
            grid = multiply_banded_matrix(synthesis, grid)
        pixels = grid.to(torch.float32, copy=True).add_(MID_GRAY)
        return pixels.unflatten(2, (-1, width)).transpose(1, 2)
