"""Gradient-based token optimization against a frozen decoder (TNF 3.4)."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimize_with_adam(
    compute_losses: Callable[[Tensor], Tensor],
    initial_values: Tensor,
    step_count: int,
    learning_rate: float,
) -> Tensor:
    """Minimize one independent loss per signal with Adam. Also works in inference mode.

    Args:
        compute_losses: Maps (B, ...) values to their (B,) losses.
        initial_values: The (B, ...) starting point, which is not modified.
        step_count: The number of Adam steps.
        learning_rate: Constant for the first half of the steps, then decayed linearly to zero.

    Returns:
        The (B, ...) optimized values, detached.
    """
    with torch.inference_mode(False), torch.enable_grad():
        values = initial_values.detach().clone().requires_grad_()
        optimizer = torch.optim.Adam([values], betas=(0.9, 0.99), eps=1e-12, fused=True)
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - step / step_count))
            values.grad = None
            # A sum, so that no signal's gradient depends on the batch size.
            compute_losses(values).sum().backward(inputs=[values])
            optimizer.step()
    return values.detach()
