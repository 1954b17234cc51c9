"""Muon: momentum, orthogonalized by Newton-Schulz iterations (Jordan et al., 2024).

`torch.optim.Muon` accepts only 2D parameters, and always computes in bfloat16, which most CPUs
emulate.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from tnf_core.ops.devices import select_compute_dtype

_MOMENTUM = 0.85
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return the (..., m, n) `matrices` with singular values close to 1, in the compute dtype."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    X = matrices.mT if is_tall else matrices
    X = X / torch.linalg.matrix_norm(X, keepdim=True).clamp_min(1e-12)
    X = X.reshape(-1, *X.shape[-2:]).to(select_compute_dtype(X.device))
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(5):
        gram = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), X, beta=a)
    return (X.mT if is_tall else X).reshape(matrices.shape)


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and learning rate `lr`, for (..., m, n) `matrices`."""

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if not (state := self.state[matrix]):
                    state["momentum"] = torch.zeros_like(matrix)
                momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                # Matches the RMS of an Adam update, so that both can use one learning rate.
                update_scale = 0.2 * max(matrix.shape[-2:]) ** 0.5
                update = orthogonalize_matrices(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.sub_(update, alpha=group["lr"] * update_scale)


def build_optimizers(
    model: nn.Module, matrices: Sequence[Tensor], learning_rate: float
) -> list[torch.optim.Optimizer]:
    """Return Muon for `matrices`, if there are any, and Adam for the rest of `model`."""
    adam_parameters = [
        parameter
        for parameter in model.parameters()
        if all(parameter is not matrix for matrix in matrices)
    ]
    adam = torch.optim.Adam(adam_parameters, learning_rate, (0.9, 0.99), fused=True)
    return [Muon(matrices, learning_rate), adam] if matrices else [adam]
