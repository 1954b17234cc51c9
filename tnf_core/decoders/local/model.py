"""The `local` decoder's model: the network runs once per cell, and a query only interpolates.

    f(x) = sum_k lanczos_k(x) * c_k,    c = z U + network(z)

Tokens are a fixed, invertible linear transform of the cells' codes z. U holds the principal
components of the training cells, and the network predicts the residual of that linear basis, in
bfloat16 where the device supports it.

In this package, codes have shape (B, *grid.shape, grid.code_dim), and cells and their residuals
have shape (B, *grid.shape, grid.cell_element_count).
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnf_core.config import Config, LocalSettings
from tnf_core.decoders.base import Decoder
from tnf_core.decoders.local.cells import CellGrid
from tnf_core.decoders.local.gated_network import GatedFilter, GatedNetwork, add_product
from tnf_core.ops.devices import select_compute_dtype
from tnf_core.ops.fields import ContinuousField
from tnf_core.ops.metrics import compute_residual_psnr

_MIN_RESIDUAL_SCALE = 1e-4
_COSINE_BASIS_SCALE = 0.1
# With these, four untrained exact steps reach most of the gain of 24 Adam steps.
_EXACT_STEP_SIZE, _EXACT_STEP_MOMENTUM = 0.3, 0.5
# In the PCA of series, each shifted copy of the data has at most the weight of this many series.
_SHIFTED_COPY_WEIGHT = 2
# Rounding pixels to bfloat16 is noise at 63 dB. Below this PSNR it moves a score by under 0.02 dB.
_MAX_BFLOAT16_PSNR = 40


class LocalModel(Decoder):
    """The weights and the rendering of the `local` decoder.

    It also has the differentiable operations on codes that training and token optimization share:
    `project_signals`, `refine_codes` and `compute_residuals`. This class is abstract;
    `LocalDecoder` adds token optimization and selects the training module.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.decoder, LocalSettings)
        self.settings = settings = config.decoder
        self.grid = grid = self._build_grid()
        # The `mask` of `GatedFilter`, if this decoder is for a padded batch.
        self.cell_mask: Tensor | None = None
        axis_count, code_dim, cell_dim = len(grid.shape), grid.code_dim, grid.cell_element_count
        # U. It is fixed, because training it gains too little validation PSNR for its cost.
        self.components = nn.Buffer(torch.eye(code_dim, cell_dim))
        # The typical magnitude of each code channel, which normalizes the network's input.
        self.unit = nn.Buffer(torch.ones(code_dim))
        # The RMS residual of the linear basis, which scales the network's output.
        self.scale = nn.Buffer(torch.ones(()))
        # The matrix from codes to token values, and its inverse.
        self.to_tokens = nn.Buffer(torch.eye(code_dim))
        self.to_codes = nn.Buffer(torch.eye(code_dim))
        # The mean of each cell. Only fixed-length series have one, since they are often aligned.
        has_mean = axis_count == 1 and not config.cell_size
        self.centre = nn.Buffer(torch.zeros(grid.cell_count, cell_dim)) if has_mean else None
        # On validation images, depth (`blocks`) helps more than `width`.
        self.network = GatedNetwork(axis_count, code_dim, settings.width, settings.blocks, cell_dim)
        # The step size of each learned gradient step: a matrix, initially a scaled identity.
        self.rates = nn.Parameter(
            torch.eye(code_dim).repeat(settings.steps, 1, 1) / settings.steps**0.5
        )
        # The offsets from `_EXACT_STEP_SIZE` of the steps that also differentiate the gates.
        exact_rates = nn.Parameter(torch.zeros(settings.exact_steps, code_dim, code_dim))
        self.exact_rates = exact_rates if settings.exact_steps else None
        if not config.signal.has_dense_samples:
            # No sample observes the field directly, so there are no cells for a PCA.
            self.components.copy_(_COSINE_BASIS_SCALE * grid.make_cosine_basis())
            self.scale.fill_(_COSINE_BASIS_SCALE)
            self.add_initial_tokens()

    def _build_grid(self) -> CellGrid:
        config, max_cell_pixels = self.config, self.settings.cell
        size, channels = config.signal.domain, config.signal.channels
        if config.cell_size:
            return CellGrid.from_cell_size(
                size, channels, config.cell_size, config.tokens[1], max_cell_pixels
            )
        return CellGrid.from_token_shape(size, channels, config.tokens, max_cell_pixels)

    @torch.no_grad()
    def fit_linear_basis(self, cells: Tensor) -> None:
        """Set U, the scales and the token transform from a PCA of (B, count, elements) `cells`.

        If the model has a `centre`, `cells` must hold all cells of each of the B signals, in order.
        """
        if self.centre is not None:
            self.centre.copy_(cells.mean(dim=0))
            # Shifted copies with a small weight add the shapes that a small dataset lacks.
            series = cells.view(len(cells), -1, self.grid.channels)
            indices = torch.arange(series.shape[1])
            weight = min(_SHIFTED_COPY_WEIGHT / len(cells), 1) ** 0.5
            shifted_copies = (
                series[:, (indices + shift).clamp(0, len(indices) - 1)] for shift in (-2, -1, 1, 2)
            )
            weighted = [weight * (copy.view_as(cells) - self.centre) for copy in shifted_copies]
            cells = torch.cat([cells - self.centre, *weighted]) * 5**0.5
        cells = cells.flatten(0, 1)
        code_dim, cell_dim = self.components.shape
        # Rows of low-amplitude noise give a full-rank basis even for a few constant images.
        noise = 1e-6 * torch.randn(code_dim + 32, cell_dim, device=cells.device)
        _, singular_values, right_vectors = torch.svd_lowrank(
            torch.cat([cells, noise]), min(code_dim + 32, cell_dim), niter=6
        )
        # If a code is longer than a cell, as with f2c16 on RGB, the excess components are zero.
        excess_count = max(code_dim - cell_dim, 0)
        singular_values = F.pad(singular_values, (0, excess_count))
        basis = torch.linalg.qr(right_vectors[:, :code_dim]).Q.T
        U = self.components.copy_(F.pad(basis, (0, 0, 0, excess_count)))
        squared_error = (cells - cells @ U.T @ U).square().sum(1).mean()
        residual_variance = squared_error / max(cell_dim - code_dim, 1)
        self.scale.copy_(residual_variance.sqrt().clamp_min(_MIN_RESIDUAL_SCALE))
        code_std = (singular_values[:code_dim] / len(cells) ** 0.5).clamp_min(self.scale)
        self.unit.copy_((code_std * code_std.median()).sqrt())
        # Dividing each component by the square root of its standard deviation minimizes the error
        # that token noise causes. The Hartley transform then gives every token channel a standard
        # deviation of about 1.
        indices = torch.arange(code_dim, device=cells.device)
        angles = 2 * math.pi / code_dim * (indices[:, None] * indices % code_dim)
        hartley = (angles.cos() + angles.sin()) / code_dim**0.5
        component_scales = (code_std * code_std.mean()).sqrt()
        self.to_tokens.copy_(hartley / component_scales[:, None])
        self.to_codes.copy_(hartley * component_scales)

    def project_signals(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """Project the cells c of (B, C, *size) `signals` onto the linear basis.

        Returns the codes z in float32, and the projection error z U - c in the compute dtype.
        """
        # float16 has the mantissa of TF32, whose rounding is far below that of 8-bit pixels.
        signal_type = self.config.signal
        is_rgb = signal_type.is_bounded and signal_type.channels == 3
        is_half = is_rgb and signals.is_cuda and not signals.requires_grad
        cells = self.grid.to_cells(signals, torch.float16 if is_half else self._resampling_dtype)
        if self.centre is not None:
            cells = cells - self.centre
        U = self.components.to(cells.dtype)
        codes = F.linear(cells, U)
        error = cells.flatten(0, -2).addmm_(codes.flatten(0, -2), U, beta=-1).view(cells.shape)
        return codes.float(), error.to(select_compute_dtype(cells.device))

    def refine_codes(
        self,
        network: GatedFilter,
        codes: Tensor,
        error: Tensor,
        weights: Tensor | None = None,
        skips_exact_steps: bool = False,
        filter_residual: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Run the learned gradient steps through `network`; return the update to add to `codes`.

        `codes` and `error` are the results of `project_signals`. The exact steps apply any
        `filter_residual` to their residual. The other arguments are those of `compute_residuals`.
        """
        U = self.components.to(error.dtype)

        def compute_gradient(update: Tensor | None, is_exact: bool) -> Tensor:
            if update is None:
                residual, activations = network(codes, error, is_exact)
            else:
                linear_error = add_product(error, update.to(U.dtype), U)
                residual, activations = network(codes + update, linear_error, is_exact)
            residual = residual if weights is None else residual * weights
            residual = filter_residual(residual) if is_exact and filter_residual else residual
            return network.apply_transpose(residual, activations) + F.linear(residual, U)

        update = torch.zeros_like(codes)
        for step, step_size in enumerate(self.rates):
            gradient = compute_gradient(update if step else None, is_exact=False)
            update = update - gradient @ step_size.to(U.dtype)
        if self.exact_rates is None or skips_exact_steps:
            return update
        velocity = torch.zeros_like(codes)
        for offset in self.exact_rates:
            gradient = compute_gradient(update, is_exact=True)
            change = add_product(_EXACT_STEP_SIZE * gradient, gradient, offset.to(U.dtype))
            velocity = _EXACT_STEP_MOMENTUM * velocity - change
            update = update + velocity
        return update

    def compute_residuals(
        self,
        codes: Tensor,
        error: Tensor,
        add_noise: Callable[[Tensor], Tensor] | None,
        weights: Tensor | None = None,
        skips_exact_steps: bool = False,
    ) -> Tensor:
        """Return the decoded cells minus the target cells, after the learned gradient steps.

        Args:
            codes: The codes from `project_signals`, or crops of them.
            error: The corresponding projection error, whose shape the result has.
            add_noise: If given, perturbs the refined codes in token space before decoding.
            weights: If given, the shape of `error`: 0 for missing values, and otherwise 1.
            skips_exact_steps: Omit `decoder.exact_steps`.
        """
        network = self._build_filter(None)
        update = self.refine_codes(network, codes, error, weights, skips_exact_steps)
        if add_noise:
            update = add_noise((codes + update) @ self.to_tokens) @ self.to_codes - codes
        linear_error = add_product(error, update.to(error.dtype), self.components.to(error.dtype))
        residuals = network(codes + update, linear_error)[0]
        return residuals if weights is None else residuals * weights

    def to_codes_grid(self, tokens: Tensor) -> Tensor:
        """Convert (B, N, d) `tokens` to (B, *grid.shape, code_dim) codes."""
        return self.grid.unpack_tokens(tokens) @ self.to_codes

    def _convert_codes_to_tokens(self, codes: Tensor) -> Tensor:
        return self.grid.pack_tokens(codes @ self.to_tokens, self.config.tokens)

    def decode_cells(self, tokens: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decode (B, N, d) `tokens` to (B, *grid.shape, cell_element_count) cells of `dtype`."""
        return self.decode_codes_grid(self.to_codes_grid(tokens), self.cell_mask, dtype)

    def decode_codes_grid(self, codes: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Decode `codes` to cells of `dtype`, with the `mask` of `GatedFilter`."""
        return self._decode_codes(self._build_filter(mask), codes, dtype)

    def _decode_codes(
        self, network: GatedFilter, codes: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        cells = network(codes, codes.to(dtype) @ self.components.to(dtype))[0]
        return cells if self.centre is None else cells + self.centre

    def query(self, tokens: Tensor, coords: Tensor) -> Tensor:
        coefficients = self.render_grid(tokens, self.grid.field_shape)
        return ContinuousField.from_grid(coefficients).at(coords)

    def render_grid(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        return self.grid.to_pixels(self.decode_cells(tokens), size)

    def compute_psnr(self, tokens: Tensor, signals: Tensor) -> Tensor:
        dtype = self._resampling_dtype
        pixels = self.grid.to_pixels(self.decode_cells(tokens, dtype), signals.shape[2:])
        if self.config.signal.is_bounded:
            pixels.clamp_(0, 1)
        psnr = compute_residual_psnr(pixels.sub_(signals))
        if dtype != torch.float32 and (needs_float32 := psnr > _MAX_BFLOAT16_PSNR).any():
            psnr[needs_float32] = super().compute_psnr(
                tokens[needs_float32], signals[needs_float32]
            )
        return psnr

    @property
    def _resampling_dtype(self) -> torch.dtype:
        """The dtype for resampling and projection during encoding. Rendering uses float32."""
        is_2d_on_cpu = self.device.type == "cpu" and len(self.grid.shape) == 2
        allows_bfloat16 = is_2d_on_cpu and self.scale > 10 ** (-_MAX_BFLOAT16_PSNR / 20)
        return select_compute_dtype(self.device) if allows_bfloat16 else torch.float32

    def _build_filter(self, mask: Tensor | None) -> GatedFilter:
        return GatedFilter(self.network, self.unit, self.scale, mask)

    def list_weight_matrices(self) -> list[nn.Parameter]:
        return [self.network.stem, self.network.weights, self.network.head]

    def compile_kernels(self) -> None:
        # The results of `with_shape` share these methods, which must not use `grid` or `cell_mask`.
        for method_name in ("compute_residuals", "refine_codes", "decode_codes_grid"):
            setattr(self, method_name, torch.compile(getattr(self, method_name)))

    @property
    def elements_per_signal(self) -> int:
        block_count, _, width, _ = self.network.weights.shape
        elements_per_cell = 4 * self.grid.cell_element_count + (block_count + 2) * width
        return self.grid.cell_count * elements_per_cell
