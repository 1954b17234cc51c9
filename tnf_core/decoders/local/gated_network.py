"""The network of the `local` decoder: a convolutional filter whose gates depend on its input.

With the gates fixed the network is affine, so its gradient is its transpose, which is implemented
explicitly. That takes half the computation of autograd, and training needs no second derivatives.
The exact gradient adds the terms through the gates.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.ops.devices import select_compute_dtype

_RMS_NORM_EPSILON = 1e-3


def _make_uniform_weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * shape[-1] ** -0.5)


def _convolve_grid(grid: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve a (B, *grid_shape, features) `grid` with a `kernel` of size 3, zero-padded."""
    if grid.ndim == 5 and grid.shape[1] == 1:
        # With one layer of cells, as in a short clip, two thirds of the taps read only padding.
        return _convolve_grid(grid[:, 0], kernel[:, :, 1], bias)[:, None]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[grid.ndim - 3]
    groups = grid.shape[-1] // kernel.shape[1]
    return convolve(grid.movedim(-1, 1), kernel, bias, padding=1, groups=groups).movedim(1, -1)


def _flip_kernel(kernel: Tensor) -> Tensor:
    return kernel.flip(list(range(2, kernel.ndim)))


class GatedNetwork(nn.Module):
    """The network's parameters. `GatedFilter` implements the forward pass.

    Args:
        axis_count: The number of grid axes, from 1 to 3.
        input_dim: The number of input features per cell.
        width: The number of hidden features per cell.
        block_count: The number of gated residual blocks.
        output_dim: The number of output features per cell.
    """

    def __init__(
        self, axis_count: int, input_dim: int, width: int, block_count: int, output_dim: int
    ) -> None:
        super().__init__()
        self.kernel_size, tap_count = (3,) * axis_count, 3**axis_count
        # The input convolution, flattened to a matrix for Muon.
        self.stem = _make_uniform_weights(width, tap_count * input_dim)
        self.stem_bias = nn.Parameter(torch.zeros(width))
        # Each block's depthwise kernels. Initially half of them are the identity, and the others
        # shift their feature by one cell.
        neighbor_offsets = sorted(sign * 3**axis for sign in (-1, 1) for axis in range(axis_count))
        tap_indices = tap_count // 2 + torch.tensor([0] * len(neighbor_offsets) + neighbor_offsets)
        tap_indices = tap_indices[torch.arange(width) % len(tap_indices)].repeat(block_count, 1)
        kernels = F.one_hot(tap_indices, tap_count).float()
        self.mixers = nn.Parameter(kernels.view(block_count, -1, 1, *self.kernel_size))
        # Each block's value, gate and output projections.
        self.weights = _make_uniform_weights(block_count, 3, width, width)
        self.gate_bias = nn.Parameter(torch.zeros(block_count, width))
        self.head = nn.Parameter(torch.zeros(output_dim, width))


class Activations(NamedTuple):
    """What `GatedFilter.apply_transpose` needs of a forward pass. Grids are (B, *shape, width)."""

    gates: list[Tensor]
    """The gates of each block."""
    slopes: list[Tensor]
    """For the exact gradient: each block's values where its gates are not saturated, else 0."""
    inverse_rms: Tensor
    """(B, *shape, 1): the factor that normalizes the input of the gates."""
    rms_gradient: Tensor | None
    """For the exact gradient: that of log(inverse_rms) with respect to the stem's output."""


class GatedFilter:
    """A `GatedNetwork`'s forward pass and transpose, with the weights cast once for many passes.

    Args:
        network: The parameters, which are cast to the device's compute dtype.
        input_scale: The (input_dim,) typical magnitudes by which the inputs are divided.
        output_scale: The scalar typical magnitude by which the outputs are multiplied.
        mask: If given, (B, *grid_shape, 1) booleans that are false for the padding of each grid.
            The other cells then get the results that they would get without that padding.
    """

    def __init__(
        self,
        network: GatedNetwork,
        input_scale: Tensor,
        output_scale: Tensor,
        mask: Tensor | None = None,
    ) -> None:
        self.dtype = dtype = select_compute_dtype(input_scale.device)
        self.mask = None if mask is None else mask.to(dtype)
        stem = network.stem.unflatten(1, (*network.kernel_size, -1)) / input_scale
        self.stem = stem.to(dtype).movedim(-1, 1)
        self.stem_bias = network.stem_bias.to(dtype)
        self.head = (network.head * output_scale).to(dtype)
        kernels, weights, gate_biases = (
            tensor.to(dtype) for tensor in (network.mixers, network.weights, network.gate_bias)
        )
        self.blocks = [
            (kernel, *projections, gate_bias)
            for kernel, projections, gate_bias in zip(kernels, weights, gate_biases, strict=True)
        ]

    def __call__(
        self, codes: Tensor, base: Tensor, is_exact: bool = False
    ) -> tuple[Tensor, Activations]:
        """Apply the network to (B, *grid_shape, input_dim) `codes`.

        Returns the output plus `base`, both (B, *grid_shape, output_dim), and the activations for
        `apply_transpose`. If `is_exact`, these include what the gradient of the gates needs.
        """
        inputs = self._apply_mask(codes.to(self.dtype))
        hidden = self._apply_mask(_convolve_grid(inputs, self.stem, self.stem_bias))
        # The gates' input is RMS-normalized, so low- and high-contrast edges use the same filter.
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        inverse_rms = (norm.square() / hidden.shape[-1] + _RMS_NORM_EPSILON).rsqrt()
        rms_gradient = hidden * (inverse_rms.square() / -hidden.shape[-1]) if is_exact else None
        activations = Activations([], [], inverse_rms, rms_gradient)
        for kernel, value_weight, gate_weight, output_weight, gate_bias in self.blocks:
            mixed = _convolve_grid(hidden, kernel)
            value, gate = F.linear(mixed, value_weight), F.linear(mixed, gate_weight)
            gate = F.hardtanh_(
                torch.addcmul(gate_bias, gate, inverse_rms, out=_get_output_buffer(gate))
            )
            if is_exact:
                activations.slopes.append(self._apply_mask(value * (gate.abs() < 1)))
            activations.gates.append(gate := self._apply_mask(gate))
            value = torch.mul(value, gate, out=_get_output_buffer(value))
            hidden = add_product(hidden, value, output_weight.T, overwrites_base=True)
        if base.dtype == self.dtype:
            return add_product(base, hidden, self.head.T), activations
        return base + F.linear(hidden, self.head), activations

    def apply_transpose(self, residual: Tensor, activations: Activations) -> Tensor:
        """Return the gradient of <output, residual> with respect to the codes.

        The gates count as constants, unless `activations` are those of an exact pass. `residual` is
        (B, *grid_shape, output_dim), and the result is (B, *grid_shape, input_dim).
        """
        gates, slopes, inverse_rms, rms_gradient = activations
        hidden, log_rms_gradients = residual @ self.head, []
        for index in reversed(range(len(gates))):
            kernel, value_weight, gate_weight, output_weight, gate_bias = self.blocks[index]
            product_gradient = hidden @ output_weight
            if slopes:
                gate_gradient = product_gradient * slopes[index]
                log_rms_gradients.append(
                    torch.linalg.vecdot(gate_gradient, gates[index] - gate_bias)
                )
            buffer = _get_output_buffer(product_gradient)
            mixed = torch.mul(product_gradient, gates[index], out=buffer) @ value_weight
            if slopes:
                mixed = add_product(mixed, gate_gradient * inverse_rms, gate_weight, True)
            hidden = _convolve_grid(mixed, _flip_kernel(kernel)).add_(hidden)
        if rms_gradient is not None:
            hidden = hidden.addcmul(rms_gradient, torch.stack(log_rms_gradients).sum(0)[..., None])
        return _convolve_grid(self._apply_mask(hidden), _flip_kernel(self.stem).transpose(0, 1))

    def _apply_mask(self, grid: Tensor) -> Tensor:
        return grid if self.mask is None else grid * self.mask


def _get_output_buffer(tensor: Tensor) -> Tensor | None:
    """Return `tensor` as the `out` of an operation, unless autograd may still need its values."""
    return None if torch.is_grad_enabled() else tensor


def add_product(base: Tensor, left: Tensor, right: Tensor, overwrites_base: bool = False) -> Tensor:
    """Return (..., n) `base` + (..., m) `left` @ (m, n) `right`, computed in one kernel."""
    matrix = base.flatten(0, -2)
    output = _get_output_buffer(matrix) if overwrites_base else None
    return torch.addmm(matrix, left.flatten(0, -2), right, out=output).view(base.shape)
