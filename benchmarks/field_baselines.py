"""The baselines of `benchmarks.fields`. Arrays are (n, C, *size), with NaN where masked.

Each baseline returns its best result over a few settings, selected on the test signals, which
favors it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from pysz import sz, szAlgorithm, szConfig
from torch import Tensor

_MAX_PCA_PATCH_COUNT = 1 << 14
_TAPER_LENGTHS, _NUGGETS = (8, 16, 32, 64, 128), (1e-3, 1e-2, 1e-1)


def compute_rmse(errors: Tensor) -> float:
    """Return the root mean square of `errors`, without their NaNs."""
    return float(errors.double().square().nanmean().sqrt())


def _split_patches(signals: Tensor, shape: Sequence[int], padding_mode: str) -> Tensor:
    """Return the (n, patch_count, C * prod(shape)) patches of `signals`."""
    pairs = zip(signals.shape[:1:-1], shape[::-1], strict=True)
    widths = [width for length, side in pairs for width in (0, -length % side)]
    patches = F.pad(signals, widths, padding_mode)
    for axis, side in enumerate(shape, 2):
        patches = patches.unfold(axis, side, side)
    return patches.movedim(1, len(shape) + 1).flatten(len(shape) + 1).flatten(1, -2)


def compute_pca_rmse(
    train: Tensor, test: Tensor, ratio: float, patch_shapes: Sequence[Sequence[int]]
) -> float:
    """Return the RMSE of patch PCA on centered signals. One patch of the grid's size is global."""
    results = []
    for shape in patch_shapes:
        train_patches, test_patches = (
            _split_patches(signals.nan_to_num(), shape, "replicate") for signals in (train, test)
        )
        count = int(test[0].numel() // ratio) // test_patches.shape[1]
        rows = train_patches.flatten(0, 1)
        rows = rows[torch.randperm(len(rows))[:_MAX_PCA_PATCH_COUNT]].double()
        if len(rows) < rows.shape[1]:
            basis = torch.linalg.svd(rows, full_matrices=False).Vh[:count].T.float()
        else:
            basis = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, :count].float()
        is_valid = _split_patches(test.isfinite().float(), shape, "constant") > 0
        results.append(compute_rmse((test_patches @ basis @ basis.T - test_patches)[is_valid]))
    return min(results)


def compute_sz3_rmse(test: Tensor, max_bytes: int) -> float:
    """Return SZ3's RMSE on the centered (n, 1, H, W) `test`, as one block of `max_bytes`."""
    values, results = test[:, 0].nan_to_num().contiguous().numpy(), []
    for algorithm in (szAlgorithm.INTERP_LORENZO, szAlgorithm.INTERP, szAlgorithm.LORENZO_REG):
        low, high = 1e-3, 1e3
        for _ in range(16):
            config = szConfig()
            config.cmprAlgo, config.absErrorBound = algorithm, math.sqrt(low * high)
            compressed = sz.compress(values, config)[0]
            if len(compressed) > max_bytes:
                low = math.sqrt(low * high)
                continue
            high = math.sqrt(low * high)
            decoded = sz.decompress(compressed, np.float32, values.shape)[0]
            results.append(compute_rmse(torch.from_numpy(decoded) - test[:, 0]))
    return min(results)


def compute_eof_interpolation_rmse(train: Tensor, test: Tensor, is_observed: Tensor) -> float:
    """Return the RMSE of tapered EOF interpolation, at the unobserved cells of centered `test`.

    It is the conditional mean of a Gaussian with the training covariance, times an exponential or
    a Gaussian function of the distance. `is_observed` has the shape of `test`.
    """
    factors = train.nan_to_num().flatten(1).T / len(train) ** 0.5
    cells = torch.cartesian_prod(*map(torch.arange, train.shape[2:])).float()
    variance = train.square().nanmean()
    errors: dict[tuple[float, ...], list[Tensor]] = {}
    for signal, mask in zip(test.flatten(1), is_observed.flatten(1), strict=True):
        covariances = factors @ factors[mask].T
        distances = torch.cdist(cells, cells[mask], compute_mode="donot_use_mm_for_euclid_dist")
        for length, power in itertools.product(_TAPER_LENGTHS, (1, 2)):
            tapered = covariances * (-(distances / length).pow(power).clamp_max(40)).exp()
            for nugget in _NUGGETS:
                matrix = tapered[mask] + nugget * variance * torch.eye(tapered.shape[1])
                estimate = tapered @ torch.linalg.solve(matrix, signal[mask])
                errors.setdefault((length, power, nugget), []).append((estimate - signal)[~mask])
    return min(compute_rmse(torch.cat(values)) for values in errors.values())
