"""The trainable tokens of one rank's samples, with separate Adam state for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnf_core.decoders.base import INITIAL_TOKEN_STD

_BETAS, _EPSILON = (0.9, 0.99), 1e-12


class TokenTable:
    """A row of randomly initialized (N, d) tokens for each sample id in `ids`.

    `values` is (len(ids), N, d). Each row has its own Adam moments and step count: one optimizer
    for the whole table would also move the rows outside a batch, through their stale moments.
    """

    def __init__(
        self, ids: Sequence[str], token_shape: tuple[int, int], device: torch.device
    ) -> None:
        self.ids = list(ids)
        # Axis 1 holds the tokens, their first moment and their second moment.
        self._rows = torch.zeros(len(ids), 3, *token_shape, device=device)
        self._step_counts = torch.zeros(len(ids), device=device)
        self.values = self._rows[:, 0].normal_(std=INITIAL_TOKEN_STD)

    def step(self, row_indices: Tensor, gradient: Tensor, learning_rate: float) -> None:
        """Apply one Adam step to the B distinct `row_indices`, given their (B, N, d) `gradient`."""
        rows = self._rows[row_indices]
        values, first_moment, second_moment = rows.unbind(1)
        self._step_counts[row_indices] += 1
        step_counts = self._step_counts[row_indices, None, None]
        first_moment.lerp_(gradient, 1 - _BETAS[0])
        second_moment.lerp_(gradient.square(), 1 - _BETAS[1])
        denominator = (second_moment / (1 - _BETAS[1] ** step_counts)).sqrt() + _EPSILON
        values -= learning_rate * first_moment / (1 - _BETAS[0] ** step_counts) / denominator
        self._rows[row_indices] = rows

    def get_state(self) -> dict[str, Tensor]:
        """Return each row's tokens, moments and step count as one vector on the CPU.

        The keys are sample ids, so that any rank can load a row.
        """
        vectors = torch.cat([self._rows.flatten(1), self._step_counts[:, None]], dim=1).cpu()
        return {
            sample_id: vector.clone() for sample_id, vector in zip(self.ids, vectors, strict=True)
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the rows whose sample id is in `state`, which has the format of `get_state`."""
        for row_index, sample_id in enumerate(self.ids):
            if (vector := state.get(sample_id)) is not None:
                self._rows[row_index] = vector[:-1].view_as(self._rows[row_index])
                self._step_counts[row_index] = vector[-1]
