"""The linear projection of masked grids, from which the learned gradient steps start."""

import torch.nn.functional as F
from torch import Tensor

from tnf_core.decoders.local.gated_network import add_product
from tnf_core.decoders.local.model import LocalModel
from tnf_core.ops.masks import compute_weights, fill_missing_values

# Steps of less than 2 converge, since the basis is orthonormal.
_LINEAR_STEP_SIZE = 1.5


def project_masked_signals(model: LocalModel, signals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Project (B, C, *size) `signals`, with NaN for missing values, onto the linear basis.

    Returns the codes and the error, as `project_signals` does, and weights with the error's shape
    and dtype: 1 for each observed coefficient, and 0 for the others.
    """
    codes, error = model.project_signals(fill_missing_values(signals))
    grid, is_observed = model.grid, compute_weights(signals)
    if grid.padding is None and is_observed.shape[2:] != grid.coefficient_shape:
        is_observed = F.interpolate(is_observed, grid.coefficient_shape, mode="nearest-exact")
    weights = grid.to_cells(is_observed, error.dtype).add_(0.5)
    U = model.components.to(error.dtype)
    # One gradient step of the linear basis on the observed values. The error is orthogonal to the
    # basis, so a cell without missing values is unchanged.
    update = F.linear(error * weights, U) * -_LINEAR_STEP_SIZE
    return codes + update, add_product(error, update, U), weights
