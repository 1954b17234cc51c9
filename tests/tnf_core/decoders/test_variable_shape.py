"""Models with `fNcM` tokens: signals of any shape, windows, and the token grid."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.metrics import peak_signal_noise_ratio

from tests import data
from tests.tnf_core.decoders.test_local import fit_tokenizer
from tnf_core import Tokenizer
from tnf_core.config import Config
from tnf_core.decoders import build_decoder
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.decoders.local import variable_shape
from tnf_core.decoders.local.windows import plan_windows
from tnf_core.kinds import Kind
from tnf_core.ops import devices
from tnf_core.ops.fields import make_grid_coords


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr(devices, "_is_bfloat16_enabled", False)


@pytest.fixture(scope="module")
def tokenizer():
    return fit_tokenizer("tokens=f4c8", "train.steps=100")


def crop_photo(height, width):
    """Return a (1, 3, height, width) uint8 crop of the test photograph."""
    pixels = data.PHOTO[60 : 60 + height, 150 : 150 + width]
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None]


def build_random_tokenizer(tokens, axis_count, **decoder_settings):
    """Return a tokenizer of 2 channels in which every weight affects the result."""
    torch.manual_seed(0)
    signal = Kind(kind="grid", size=(8,) * axis_count, channels=2, range=((0, 1), (0, 1)))
    settings = {"kind": "local", "width": 8, "blocks": 1, **decoder_settings}
    decoder = build_decoder(Config(signal=signal, tokens=tokens, decoder=settings))
    for parameter in decoder.network.parameters():
        torch.nn.init.normal_(parameter, std=0.3 / axis_count)
    return Tokenizer(decoder)


def enable_smallest_windows(monkeypatch):
    monkeypatch.setattr(variable_shape, "_MAX_WINDOW_ELEMENTS", 1)


def compute_reference_psnr(images, decoded):
    return peak_signal_noise_ratio(images.numpy() / 255, decoded.double().numpy(), data_range=1)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (1, 50), (24, 24), (37, 61), (130, 7)])
def test_any_shape_round_trips(tokenizer, shape):
    image = crop_photo(*shape)
    tokens = tokenizer.encode(image)
    assert tokens.shape == (1, math.ceil(shape[0] / 4) * math.ceil(shape[1] / 4), 8)
    assert compute_reference_psnr(image, tokenizer.decode(tokens, shape=shape)) > 27


def test_grid_tokens_equal_fixed_size_tokens_with_same_weights(tokenizer):
    fixed_size = Tokenizer(build_decoder(data.make_config("signal.size=20x36", "tokens=45x8")))
    fixed_size.decoder.load_state_dict(tokenizer.decoder.state_dict())
    tokens = tokenizer.encode(crop_photo(20, 36))
    assert tokens.equal(fixed_size.encode(crop_photo(20, 36)))
    for size in (None, (50, 41), (7, 9)):
        decoded = tokenizer.decode(tokens, size, shape=(20, 36))
        torch.testing.assert_close(decoded, fixed_size.decode(tokens, size))


def test_partial_cells_repeat_edge_pixels(tokenizer):
    image = crop_photo(9, 14)
    padded = np.pad(image, [(0, 0), (0, 0), (0, 3), (0, 2)], mode="edge")
    tokens = tokenizer.encode(image)
    assert tokens.equal(tokenizer.encode(padded))
    expected = tokenizer.decode(tokens, shape=(12, 16))[..., :9, :14]
    assert tokenizer.decode(tokens, shape=(9, 14)).equal(expected)


@pytest.mark.parametrize("size", [(9, 14), (20, 33)])
def test_query_matches_decoded_pixels(tokenizer, size):
    tokens = tokenizer.encode(crop_photo(9, 14))
    values = tokenizer.query(tokens, make_grid_coords(size)[None], shape=(9, 14))
    decoded = tokenizer.decode(tokens, shape=(9, 14), size=size)
    torch.testing.assert_close(values.mT.unflatten(2, size), decoded, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", ["f8c8", "f16c32", "f13c6"])
def test_token_grid_is_row_major(tokens):
    tokenizer, factor = build_random_tokenizer(tokens, 2), int(tokens[1:].partition("c")[0])
    tokenizer.decoder.network.head.zero_()
    shape = (3 * factor - 1, 4 * factor + 1)
    signals = torch.full((1, 2, *shape), 0.5)
    signals[..., factor : 2 * factor, 3 * factor : 4 * factor] = 1
    encoded = tokenizer.encode(signals)
    grid = tokenizer.to_grid(encoded, shape=shape)
    assert grid.shape == (1, encoded.shape[2], 3, 5)
    assert grid[0].any(dim=0).nonzero().tolist() == [[1, 3]]
    assert encoded[0].any(dim=1).nonzero().tolist() == [[1 * 5 + 3]]
    assert tokenizer.from_grid(grid).equal(encoded)


def test_features_token_maps_and_interpolation_take_shape(tokenizer):
    shape = torch.tensor([9, 30])
    tokens = tokenizer.encode(crop_photo(9, 30))
    assert tokenizer.features(tokens, shape=shape).shape == (1, 8, 3, 8)
    (token_map,) = tokenizer.token_maps(tokens, [8 + 5], shape=shape)[0]
    assert F.avg_pool2d(token_map[None], 4, ceil_mode=True).argmax() == 8 + 5
    assert tokenizer.interpolate(tokens[0], -tokens[0], 3, shape=shape).shape == (3, 3, 9, 30)


def test_more_channels_than_pixel_values_are_lossless():
    tokenizer, image = fit_tokenizer("tokens=f2c16", "train.steps=2"), crop_photo(7, 10)
    decoded = tokenizer.decode(tokenizer.encode(image), shape=(7, 10))
    torch.testing.assert_close(decoded, image / 255, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("tokens", "shape", "settings"),
    [
        ("f4c4", (301,), {"blocks": 2}),
        ("f4c8", (147, 161), {"steps": 2}),
        ("f4c8", (147, 161), {"exact_steps": 1}),
        ("f16c16", (200, 259), {"blocks": 2}),
        ("f2c4", (35, 33, 49), {}),
    ],
)
def test_windows_match_single_pass(monkeypatch, tokens, shape, settings):
    tokenizer = build_random_tokenizer(tokens, len(shape), **settings)
    signals, size = torch.rand(2, 2, *shape), [length + 3 for length in shape]

    def compute_results():
        encoded = tokenizer.encode(signals).requires_grad_()
        decoded = tokenizer.decode(encoded, shape=shape)
        (gradient,) = torch.autograd.grad(decoded, encoded, signals)
        return [encoded, decoded, gradient, tokenizer.decode(encoded, size, shape=shape)]

    expected, token_counts = compute_results(), []
    enable_smallest_windows(monkeypatch)
    decode_codes = tokenizer.decoder.decode_codes_grid
    tokenizer.decoder.decode_codes_grid = lambda codes, *options: (
        token_counts.append(codes[0].numel()) or decode_codes(codes, *options)
    )
    for actual, single_pass in zip(compute_results(), expected, strict=True):
        tolerance = 1e-5 * float(single_pass.detach().abs().max())
        torch.testing.assert_close(actual, single_pass, atol=tolerance, rtol=0)
    assert max(token_counts) < expected[0][0].numel() / 2


@pytest.mark.parametrize("size", [None, (20, 31), (95, 50)])
def test_windowed_image_is_clipped_and_differentiable(tokenizer, monkeypatch, size):
    tokens = (3 * tokenizer.encode(crop_photo(90, 101))).requires_grad_()

    def decode_with_gradient():
        decoded = tokenizer.decode(tokens, size, shape=(90, 101))
        return decoded, *torch.autograd.grad(decoded.sum(), tokens)

    expected = decode_with_gradient()
    assert expected[0].max() == 1
    enable_smallest_windows(monkeypatch)
    torch.testing.assert_close(decode_with_gradient(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("grid_shape", [(1250, 1250), (1, 200_000), (375, 500), (200, 200)])
def test_windows_partition_grid_within_token_limit(grid_shape):
    coverage = np.zeros(grid_shape, int)
    windows = plan_windows(grid_shape, (10, 10), 40_000)
    for window in windows:
        assert coverage[window.extent].size <= 40_000
        coverage[window.extent][window.local_core] += 1
    assert (coverage == 1).all()
    assert sum(coverage[window.extent].size for window in windows) < 1.3 * coverage.size


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(("uses_windows", "batch_size"), [(False, 2), (False, 10_000), (True, 2)])
def test_batch_encoder_keeps_order_of_mixed_shapes(
    tokenizer, monkeypatch, dtype, uses_windows, batch_size
):
    shapes = [(24, 24), (90, 101), (3, 5), (24, 24), (17, 9), (3, 5)]
    signals = [crop_photo(*shape)[0].numpy() for shape in shapes]
    signals[3] = signals[3][..., ::-1]
    images = [torch.from_numpy(signal.copy())[None] for signal in signals]
    expected_tokens = [tokenizer.encode(image)[0] for image in images]
    if uses_windows:
        enable_smallest_windows(monkeypatch)
    encoded = BatchEncoder(tokenizer.decoder, dtype, batch_size)(signals)
    for row, (image, expected) in enumerate(zip(images, expected_tokens, strict=True)):
        tokens = torch.from_numpy(encoded.tokens[row] * encoded.scales[row])
        torch.testing.assert_close(tokens, expected, atol=float(expected.abs().max()) / 250, rtol=0)
        psnr = compute_reference_psnr(image, tokenizer.decode(tokens[None], shape=shapes[row]))
        assert encoded.psnr[row] == pytest.approx(psnr, abs=0.01)
        np.testing.assert_allclose(encoded.moments[row, 0], tokens.mean(0), atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "axis_count"), [("f4c4", 1), ("f4c8", 2), ("f16c16", 2), ("f2c4", 3)]
)
def test_padded_batches_match_separate_signals(tokens, axis_count):
    tokenizer = build_random_tokenizer(tokens, axis_count, blocks=2, steps=2, exact_steps=1)
    rng, factor = np.random.default_rng(0), tokenizer.config.cell_size
    shapes = rng.integers(1, 6 * factor, (20, axis_count)).tolist()
    signals = [rng.random((2, *shape), np.float32) for shape in shapes]
    expected_tokens = [tokenizer.encode(signal[None])[0] for signal in signals]
    batch_sizes, refine_codes = [], tokenizer.decoder.refine_codes
    tokenizer.decoder.refine_codes = lambda network, codes, error, **options: (
        batch_sizes.append(len(codes)) or refine_codes(network, codes, error, **options)
    )
    encoded = BatchEncoder(tokenizer.decoder, "float32", batch_size=100_000)(signals)
    assert len(batch_sizes) < 8
    for row, expected in enumerate(expected_tokens):
        tolerance = 1e-4 * float(expected.abs().max())
        np.testing.assert_allclose(encoded.tokens[row], expected, atol=tolerance)
        np.testing.assert_allclose(encoded.moments[row, 0], expected.mean(0), atol=tolerance)
        errors = tokenizer.decode(expected[None], shape=shapes[row]).numpy() - signals[row]
        assert encoded.psnr[row] == pytest.approx(-10 * np.log10(np.mean(errors**2)), abs=0.01)


@pytest.mark.parametrize("uses_windows", [False, True])
def test_masked_image_of_another_shape_is_completed(tokenizer, monkeypatch, uses_windows):
    image, shape = crop_photo(70, 27), (70, 27)
    is_missing = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5
    masked = (image / 255).masked_fill(is_missing, torch.nan)
    if uses_windows:
        enable_smallest_windows(monkeypatch)
    tokens = tokenizer.encode(masked)
    decoded = tokenizer.decode(tokens, shape=shape)
    assert compute_reference_psnr(image[..., is_missing], decoded[..., is_missing]) > 25
    encoded = BatchEncoder(tokenizer.decoder, "float32")([masked[0].numpy()])
    np.testing.assert_allclose(encoded.tokens[0], tokens[0], atol=1e-3)
    expected_psnr = compute_reference_psnr(image[..., ~is_missing], decoded[..., ~is_missing])
    assert encoded.psnr[0] == pytest.approx(expected_psnr, abs=0.01)


def test_shape_errors_name_cause_and_fix(tokenizer):
    tokens = tokenizer.encode(crop_photo(9, 14))
    with pytest.raises(ValueError, match=r"\(B, 36, 8\), not \(1, 12, 8\).*as `shape`"):
        tokenizer.decode(tokens)
    with pytest.raises(ValueError, match="shape must be a positive integer or a sequence of 2"):
        tokenizer.decode(tokens, shape=(3, 9, 14))
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\), not \(1, 9, 14, 3\)"):
        tokenizer.encode(crop_photo(9, 14).permute(0, 2, 3, 1))
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\), not \(1, 3, 0, 14\)"):
        tokenizer.encode(crop_photo(0, 14))
    with pytest.raises(ValueError, match=r"\(B, 8, h, w\), not \(1, 12, 8\)"):
        tokenizer.from_grid(tokens)
    fixed_size = Tokenizer(build_decoder(data.make_config()))
    with pytest.raises(ValueError, match=r"\(B, 3, 24, 24\), not \(1, 3, 9, 14\).*--tokens f8c16"):
        fixed_size.encode(crop_photo(9, 14))
    with pytest.raises(ValueError, match="pass size to resize the output"):
        fixed_size.decode(torch.zeros(1, 16, 8), shape=48)
    with pytest.raises(ValueError, match="tokens=16x8 has no token grid"):
        fixed_size.to_grid(torch.zeros(1, 16, 8))
