"""`Tokenizer`, the torch module that converts between signals and tokens."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Self, override

import torch
from torch import Tensor, nn

from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.decoders import Decoder
from tnf_core.decoders.batch_encoder import compute_batch_size
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.forward import Observed, observe_masked_grid
from tnf_core.forward.batching import to_unit_range
from tnf_core.io.storage import Storage
from tnf_core.io.urls import Location
from tnf_core.ops.masks import has_missing_values
from tnf_core.tokenizer.arguments import (
    AXIS_NAMES,
    Size,
    prepare_coords,
    prepare_signals,
    prepare_tokens,
    resolve_lengths,
    select_decoder,
)
from tnf_core.tokenizer.batches import compute_token_maps, decode_batches, encode_batches
from tnf_core.tokenizer.model_directory import load_decoder, save_decoder
from tnf_core.tokenizer.perceptual import LazyPerceptualDecoder, decode_perceptually
from tnf_core.tokenizer.preprocessing import Source, preprocess_sources


def _run_eagerly[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Exclude `method` from `torch.compile`'s tracing, without importing the compiler otherwise.

    The methods branch on values, and tracing would rebuild cached resampling matrices in each call.
    """

    @wraps(method)
    def call_method(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return call_method


class Tokenizer(nn.Module):
    """Converts between signals and tokens with a frozen decoder.

    Results are on the tokenizer's device. In shapes, B is the batch size, C the signal's channel
    count, N the token count and d the token dimension. Signals are in the units of the input
    data; images are in [0, 1].

    A model with `fNcM` tokens encodes signals of any shape. The methods that take tokens then need
    the encoded signal's `shape`, without channels; it defaults to `signal.size`.

    Calling the module is `encode`. `to(device, dtype)` moves the weights and sets the `dtype` of
    the results. The weights stay float32, and autocast has no effect, so that tokens always decode
    as they do in a store.

    Args:
        decoder: A trained decoder, which is frozen in place.
        metadata: The contents of its `model.json`, if it has one.
        directory: Its model directory, which may hold a perceptual decoder.
    """

    def __init__(
        self,
        decoder: Decoder,
        metadata: DecoderMetadata | None = None,
        directory: Storage | None = None,
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.config, self.signal_type = decoder.config, decoder.config.signal
        self.metadata = metadata or DecoderMetadata(config=decoder.config)
        self._dtype = torch.float32
        # Not a submodule, so that `state_dict` does not depend on whether it has been loaded.
        self._perceptual_decoder = LazyPerceptualDecoder(directory, self.metadata)
        self.eval().requires_grad_(False)

    @classmethod
    def load(
        cls, url: Location, device: str | torch.device = "cpu", allow_kind: str | None = None
    ) -> Self:
        """Load a tokenizer.

        Args:
            url: Path or fsspec URL, such as `hf://owner/name`, of a model directory, a store, or
                the output of `tnf run` or `tnf learn`. Or `pretrained:image-f8c16`.
            device: Device to load the decoder onto.
            allow_kind: Import path (`module.Class`) of the model's custom signal type. Importing
                runs code, so a custom type is imported only if it is named here.

        Raises:
            TnfError: If `url` has no finished model, or `allow_kind` cannot be imported.
            CorruptError: If the metadata is corrupt, or the weights are missing or corrupt.
        """
        directory = DecoderMetadata.resolve_directory(url)
        metadata = DecoderMetadata.read(directory)
        config = metadata.config.import_signal_type(allow_kind)
        return cls(load_decoder(directory, metadata, config).to(device), metadata, directory)

    def save(self, url: Location) -> None:
        """Write a model directory with a README and any perceptual decoder, for `load`.

        Args:
            url: Path or fsspec URL of a directory that holds no other model.

        Raises:
            ConflictError: If `url` is a file, or holds another model.
        """
        fingerprint = save_decoder(self.decoder, self.metadata, Storage(url))
        self._perceptual_decoder.save_files(Storage(url), fingerprint)

    @property
    def has_perceptual_decoder(self) -> bool:
        """Whether `decode` accepts `perceptual=True`."""
        return self._perceptual_decoder.is_available()

    @property
    def perceptual_fingerprint(self) -> str:
        """The SHA-256 of the perceptual decoder's weights. Raises `TnfError` if there is none."""
        return self._perceptual_decoder.files[0].fingerprint

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the weights file that this tokenizer was loaded from."""
        return self.metadata.fingerprint

    @property
    def device(self) -> torch.device:
        """The device of the weights and the results."""
        return self.decoder.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of tokens, features and images. Signals in other units have 32 bits or more."""
        return self._dtype

    @override
    def extra_repr(self) -> str:
        return f"{self.signal_type.kind}, tokens={self.config.format_tokens()}, dtype={self.dtype}"

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply a conversion such as `to`, also a parent's, without casting the weights."""

        def convert_keeping_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(convert_keeping_dtype, recurse)

    def _cast_values(self, values: Tensor) -> Tensor:
        """Cast decoded `values` to `dtype`, unless 16 bits would lose their units' precision."""
        if self.signal_type.is_bounded:
            return values.to(self.dtype)
        return values.to(torch.promote_types(values.dtype, self.dtype))

    def preprocess(
        self, sources: Source | Sequence[Source], extension: str | None = None
    ) -> Tensor | Observed:
        """Convert files, arrays or Pillow images to the batch that `tnf tokenize` would encode.

        Args:
            sources: A Pillow image, an array with channels first or last, the bytes of a file, or
                the path or URL of a file or a scene directory; or a sequence of those. An array
                with more axes than one signal has, channels included, is a sequence.
            extension: The format of bytes, such as `nc`. Images, audio, .npy and .npz need none.

        Returns:
            A batch for `encode`, of size 1 for a single source: a (B, C, *size) tensor with NaN
            for missing values, or the measurements of scenes, sinograms or scattered points.

        Raises:
            SampleError: If a source cannot be read, or is invalid for the model's signal type.
            TypeError: If a source has another type.
            ValueError: If `sources` is empty, or the signals differ in shape.
        """
        return preprocess_sources(self.signal_type, sources, extension, self.device)

    def read(self, url: Location) -> Tensor | Observed:
        """Like `preprocess` for one path or URL, but return a masked grid as measurements."""
        batch = self.preprocess(url)
        if isinstance(batch, Tensor) and has_missing_values(batch):
            return observe_masked_grid(prepare_signals(self.decoder, batch))
        return batch

    @override
    def forward(self, signals: Tensor | Observed) -> Tensor:
        """Return `encode(signals)`."""
        return self.encode(signals)

    @_run_eagerly
    def encode(self, signals: Tensor | Observed) -> Tensor:
        """Compute the tokens of a batch of signals.

        The result is differentiable in `signals` if they require a gradient, have no missing
        values, and the decoder is `local` without `decoder.polish`. Otherwise a backward pass
        through the tokens raises `RuntimeError`.

        Args:
            signals: A (B, C, *size) tensor with NaN for missing values, or B sets of measurements.
                Images are uint8, or float in [0, 1]. With `fNcM` tokens, `size` is arbitrary.
                Measurements, as from `to_observed`, take the much slower iterative solver.

        Returns:
            (B, N, d) tokens. With `fNcM`, they are a row-major grid of ceil(length / factor)
            tokens along each axis.

        Raises:
            ValueError: If `signals` has the wrong shape or values out of range, or a signal has
                only NaNs.
        """
        if not isinstance(signals, Observed):
            signals = prepare_signals(self.decoder, signals)
        return encode_batches(self.decoder, signals).to(self.dtype)

    def to_observed(self, signals: Tensor | Observed) -> Observed:
        """Convert an input of `encode` to normalized measurements for a prior or an encoder.

        Raises:
            ValueError: If `signals` has the wrong shape or values out of range. Except for series,
                the shape must be `signal.size`, also with `fNcM` tokens.
        """
        if isinstance(signals, Observed):
            return signals.to(self.decoder.device)
        signals, size = prepare_signals(self.decoder, signals), self.signal_type.size
        if self.config.cell_size and len(size) > 1 and signals.shape[2:] != size:
            raise ValueError(
                f"the prior and the encoder were trained on signals of size {size}, not "
                f"{tuple(signals.shape[2:])}; crop or resize the signals, as tokenizer.read does"
            )
        return observe_masked_grid(to_unit_range(signals))

    @property
    def batch_size(self) -> int:
        """The number of signals of `signal.size` that `encode` and `decode` process at a time."""
        return compute_batch_size(self.decoder)

    @_run_eagerly
    def decode(
        self,
        tokens: Tensor,
        size: Size = None,
        cameras: Any = None,
        *,
        shape: Size = None,
        perceptual: bool = False,
    ) -> Tensor:
        """Reconstruct signals from tokens, at any resolution. Differentiable in `tokens`.

        Args:
            tokens: (B, N, d) tokens.
            size: Output length of each axis, or one length for all. Defaults to `shape`.
            cameras: For scenes, (V, 16) cameras. Defaults to a turntable around the scene.
            shape: The encoded signal's length along each axis, such as a series' original length.
                It may be the (B, axis count) `shape` of a batch of one shape.
                Defaults to `signal.size`. A smaller `size` is antialiased with a bicubic filter.
            perceptual: For images, add texture with the model's perceptual decoder, which is read
                on first use. The result looks sharper, but the added detail is invented.

        Returns:
            (B, C, *size) signals, or (B, V, 3, H, W) views of scenes.

        Raises:
            ValueError: If `tokens` is int8 or does not match `shape`, or `size` or `shape` is
                invalid.
            TnfError: If `perceptual` is true, and the model has no perceptual decoder.
        """
        decoder, tokens = prepare_tokens(self.decoder, tokens, shape)
        shape = resolve_lengths("shape", shape, self.signal_type.size)
        size = resolve_lengths("size", size, shape)
        if perceptual:
            network = self._perceptual_decoder.load_network(self.device)
            return self._cast_values(decode_perceptually(decoder, network, tokens, size))
        return self._cast_values(decode_batches(decoder, tokens, size, shape, cameras))

    @_run_eagerly
    def query(self, tokens: Tensor, coords: Tensor, *, shape: Size = None) -> Tensor:
        """Evaluate the fields that `tokens` represent at arbitrary coordinates.

        Args:
            tokens: (B, N, d) tokens.
            coords: (B, K, D) or shared (1, K, D) points in [0, 1]^D, or rays for a light field.
                The center of pixel i of S is at (i + 0.5) / S.
            shape: The encoded signal's shape, as in `decode`.

        Returns:
            (B, K, C) values.

        Raises:
            ValueError: If `tokens` or `coords` has the wrong shape, or a point is out of range.
        """
        decoder, tokens = prepare_tokens(self.decoder, tokens, shape)
        coords = prepare_coords(decoder, coords, len(tokens))
        with torch.autocast(tokens.device.type, enabled=False):
            values = decoder.query(tokens, coords)
        return self._cast_values(self.signal_type.denormalize_query(values))

    @torch.no_grad()
    def token_maps(
        self,
        tokens: Tensor,
        which: Sequence[int] | None = None,
        size: Size = None,
        cameras: Any = None,
        *,
        shape: Size = None,
    ) -> Tensor:
        """Compute each token's influence on each position of the signal (TNF Figures 4 and 9).

        For a cross-attention decoder, this is the token's attention weight. For other decoders,
        such as `local`, it is the norm of the change in the signal when the token is set to zero.

        Args:
            tokens: (B, N, d) tokens.
            which: Indices of the tokens to compute maps for. Defaults to all N.
            size: Output size, as in `decode`.
            cameras: Cameras for scenes, as in `decode`.
            shape: The encoded signal's shape, as in `decode`.

        Returns:
            A tensor shaped like the result of `decode`, with one channel per selected token.

        Raises:
            ValueError: If `tokens` has the wrong shape, or `size` is invalid.
        """
        decoder, tokens = prepare_tokens(self.decoder, tokens, shape)
        size = resolve_lengths("size", size, decoder.config.signal.size)
        shape = resolve_lengths("shape", shape, self.signal_type.size)
        token_indices = list(range(tokens.shape[1]) if which is None else which)
        maps = compute_token_maps(decoder, tokens, token_indices, size, shape, cameras)
        return self._cast_values(maps)

    @_run_eagerly
    def features(self, tokens: Tensor, *, shape: Size = None) -> Tensor:
        """Convert a `local` decoder's tokens to a feature grid for downstream models.

        Tokens amplify low-variance components of the signal, which makes them robust to noise but
        hurts classifiers. This linear map restores the components' original relative scale.

        Args:
            tokens: (B, N, d) tokens.
            shape: The encoded signal's shape, as in `decode`.

        Returns:
            (B, F, *grid_shape) features: F per cell of the decoder's grid.

        Raises:
            ValueError: If the decoder is not `local`, or `tokens` has the wrong shape.
        """
        decoder, tokens = prepare_tokens(self.decoder, tokens, shape)
        if not isinstance(decoder, LocalDecoder):
            raise ValueError(
                "features requires decoder.kind=local without a shared grid; this model's tokens "
                "are not on a grid, so use them directly"
            )
        with torch.autocast(tokens.device.type, enabled=False):
            return decoder.to_codes_grid(tokens).movedim(-1, 1).to(self.dtype)

    def to_grid(self, tokens: Tensor, shape: Size = None) -> Tensor:
        """Arrange `fNcM` tokens in the layout of a VAE's latents, keeping their dtype and device.

        Args:
            tokens: (B, N, d) tokens.
            shape: The encoded signal's shape, as in `decode`.

        Returns:
            A (B, d, *grid_shape) view, with ceil(length / factor) tokens along each axis.

        Raises:
            ValueError: If the model has `NxD` tokens, or `tokens` does not match `shape`.
        """
        tokens = torch.as_tensor(tokens)
        size = select_decoder(self.decoder, tokens.shape, shape).config.signal.size
        return tokens.mT.unflatten(2, self.config.get_token_grid(size))

    def from_grid(self, grid: Tensor) -> Tensor:
        """Invert `to_grid`.

        Args:
            grid: (B, d, *grid_shape) tokens.

        Returns:
            (B, N, d) tokens.

        Raises:
            ValueError: If the model has `NxD` tokens, or `grid` has the wrong shape.
        """
        grid, token_dim = torch.as_tensor(grid), self.config.tokens[1]
        axis_count = len(self.config.get_token_grid(self.signal_type.size))
        if grid.ndim != axis_count + 2 or grid.shape[1] != token_dim:
            raise ValueError(
                f"grid must have shape (B, {token_dim}, {AXIS_NAMES[axis_count].lower()}), "
                f"not {tuple(grid.shape)}"
            )
        return grid.flatten(2).mT

    def interpolate(
        self, first: Tensor, last: Tensor, steps: int = 10, **decode_options: Any
    ) -> Tensor:
        """Decode a linear interpolation between the tokens of two signals (TNF Figure 7).

        Args:
            first: (N, d) tokens at the start.
            last: (N, d) tokens at the end.
            steps: Number of evenly spaced points, including both endpoints.
            **decode_options: `size`, `cameras`, `shape` and `perceptual`, as in `decode`.

        Returns:
            The result of `decode`, with a batch size of `steps`.

        Raises:
            ValueError: If the tokens are not (N, d), or `size` is invalid.
        """
        weights = torch.linspace(0, 1, steps, device=first.device)[:, None, None]
        return self.decode(first.float().lerp(last.float(), weights), **decode_options)
