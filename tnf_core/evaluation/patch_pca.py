"""Patch PCA, the optimal linear code of non-overlapping patches, as a baseline at equal budget.

Grids are (V, C, *size) tensors with NaN for missing values. V counts a scene's views, or is a
batch axis.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from statistics import fmean

import torch
import torch.nn.functional as F
from more_itertools import interleave
from torch import Tensor

from tnf_core.ops.masks import fill_missing_values, has_missing_values
from tnf_core.ops.metrics import compute_psnr

# Enough for 20x20 RGB pixels. The eigendecomposition's cost is cubic in this.
_MAX_PATCH_ELEMENTS = 1280
# Below this number of patches, fitting adds the patches of shifted grids.
_MIN_PATCH_COUNT, _MAX_SHIFT_COUNT = 8192, 8
_FOLD_COUNT = 4
_MAX_VALIDATION_ELEMENTS = 1 << 21


class PatchPCA:
    """The principal components of the patches of `train`.

    Args:
        train: Grids of any sizes.
        patch_shape: The length of a patch along each axis.
        subtracts_mean_signal: Whether to first subtract the mean at each position, which requires
            grids of one size.
    """

    def __init__(
        self,
        train: Sequence[Tensor],
        patch_shape: Sequence[int],
        subtracts_mean_signal: bool = False,
    ) -> None:
        self.patch_shape, self._mean_signal = tuple(patch_shape), None
        if subtracts_mean_signal:
            self._mean_signal = fill_missing_values(torch.cat(list(train)).nanmean(0, keepdim=True))
        patches = torch.cat(list(self._iter_training_patches([*map(self._center_grids, train)])))
        self._mean_patch = patches.mean(0)
        patches -= self._mean_patch
        self._basis = torch.linalg.eigh((patches.T @ patches).double())[1].flip(1).float()

    def count_components(self, shape: Sequence[int], max_float_count: int) -> int:
        """Return the components per patch for a code of grids of `shape` within that budget."""
        return max_float_count // (
            shape[0] * math.prod(_count_patches(shape[2:], self.patch_shape))
        )

    def encode(self, grids: Tensor, component_count: int) -> Tensor:
        """Return the (patch count, component_count) code of `grids`."""
        patches = self._extract_patches(self._center_grids(grids))
        return (patches - self._mean_patch) @ self._basis[:, :component_count]

    def decode(self, code: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the grids of `shape`, (V, C, *size), that a result of `encode` represents."""
        patches = code @ self._basis[:, : code.shape[1]].T + self._mean_patch
        view_count, channel_count, *size = shape
        counts, axis_count = _count_patches(size, self.patch_shape), len(size)
        blocks = patches.view(view_count, *counts, channel_count, *self.patch_shape)
        axis_order = interleave(range(1, axis_count + 1), range(axis_count + 2, blocks.ndim))
        padded_size = map(math.prod, zip(counts, self.patch_shape, strict=True))
        grids = blocks.permute(0, axis_count + 1, *axis_order).reshape(*shape[:2], *padded_size)
        return grids[:, :, *map(slice, size)] + self._get_mean_signal(size)

    def reconstruct_grids(self, grids: Tensor, max_float_count: int) -> tuple[Tensor, int]:
        """Encode and decode `grids` within that budget. Also return the number of floats used."""
        code = self.encode(grids, self.count_components(grids.shape, max_float_count))
        return self.decode(code, grids.shape), code.numel()

    def _get_mean_signal(self, size: Sequence[int]) -> Tensor | float:
        return 0 if self._mean_signal is None else F.interpolate(self._mean_signal, tuple(size))

    def _center_grids(self, grids: Tensor) -> Tensor:
        if self._mean_signal is not None:
            grids = grids - self._get_mean_signal(grids.shape[2:])
        return fill_missing_values(grids, 0) if has_missing_values(grids) else grids

    def _extract_patches(self, grids: Tensor) -> Tensor:
        """Return the (count, elements) patches of `grids`, whose edge values pad the last ones."""
        lengths = zip(grids.shape[:1:-1], self.patch_shape[::-1], strict=True)
        blocks = F.pad(grids, [x for n, side in lengths for x in (0, -n % side)], "replicate")
        for axis, side in enumerate(self.patch_shape, 2):
            blocks = blocks.unfold(axis, side, side)
        return blocks.movedim(1, grids.ndim - 1).flatten(grids.ndim - 1).flatten(0, -2)

    def _iter_training_patches(self, train: Sequence[Tensor]) -> Iterator[Tensor]:
        rng, patch_count = torch.Generator().manual_seed(0), 0
        for shift_index in range(_MAX_SHIFT_COUNT):
            for grids in train:
                region = [
                    slice(int(torch.randint(side, (), generator=rng)), None)
                    if shift_index and length > side
                    else slice(None)
                    for length, side in zip(grids.shape[2:], self.patch_shape, strict=True)
                ]
                yield (patches := self._extract_patches(grids[:, :, *region]))
                patch_count += len(patches)
            if patch_count >= _MIN_PATCH_COUNT:
                return


def _count_patches(size: Sequence[int], patch_shape: Sequence[int]) -> list[int]:
    return [-(-length // side) for length, side in zip(size, patch_shape, strict=True)]


def _list_patch_shapes(channel_count: int, size: Sequence[int]) -> list[tuple[int, ...]]:
    """Return a few patch shapes from the largest down, each with little padding at `size`."""

    def select_side(length: int, max_side: int) -> int:
        sides = range(max_side, (3 * max_side - 1) // 4, -1)
        return length if length <= max_side else min(sides, key=lambda side: -length % side)

    largest = min(int((_MAX_PATCH_ELEMENTS / channel_count) ** (1 / len(size))), max(size))
    divisors = (1, 2, 4) if len(size) > 1 else (1, 2, 4, 8, 16, 32)
    max_sides = (max(largest // divisor, 1) for divisor in divisors)
    return [*dict.fromkeys(tuple(select_side(n, side) for n in size) for side in max_sides)]


class PcaBaseline:
    """Patch PCA of the best patch shape, which never reconstructs a signal that it was fitted on.

    Args:
        signals: The grids of two or more signals to fit on.
        count_floats: Returns the budget of a signal of the given size.
        is_cross_validated: Whether `signals` are the first test signals. Each consecutive quarter
            of them is then reconstructed with a basis of the others.
    """

    def __init__(
        self,
        signals: Sequence[Tensor],
        count_floats: Callable[[Sequence[int]], int],
        is_cross_validated: bool,
    ) -> None:
        self.signal_count, self.is_cross_validated = len(signals), is_cross_validated
        self._count_floats = count_floats
        fold_count = min(_FOLD_COUNT, len(signals))
        folds = list(pairwise(len(signals) * i // fold_count for i in range(fold_count + 1)))
        validation, train = signals[: folds[0][1]], signals[folds[0][1] :]

        def compute_validation_psnr(pca: PatchPCA) -> float:
            return fmean(
                float(
                    compute_psnr(
                        pca.reconstruct_grids(x, count_floats(x.shape[2:]))[0], x
                    ).nanmean()
                )
                for x in validation[: max(_MAX_VALIDATION_ELEMENTS // signals[0].numel(), 1)]
            )

        has_one_size = len({signal.shape[1:] for signal in signals}) == 1
        patch_shapes = _list_patch_shapes(signals[0].shape[1], signals[0].shape[2:])
        options = product(patch_shapes, {False, has_one_size})
        best, best_options = max(
            ((PatchPCA(train, *option), option) for option in options),
            key=lambda candidate: compute_validation_psnr(candidate[0]),
        )
        self.patch_shape = best.patch_shape
        if not is_cross_validated:
            self._pca_by_index = [PatchPCA(signals, *best_options)]
            return
        self._pca_by_index = [best] * len(validation)
        for start, stop in folds[1:]:
            pca = PatchPCA([*signals[:start], *signals[stop:]], *best_options)
            self._pca_by_index += [pca] * (stop - start)

    def reconstruct_signal(self, index: int, grids: Tensor) -> tuple[Tensor, int]:
        """Return the reconstruction of test signal `index`, and its code's number of floats."""
        pca = self._pca_by_index[min(index, len(self._pca_by_index) - 1)]
        return pca.reconstruct_grids(grids, self._count_floats(grids.shape[2:]))
