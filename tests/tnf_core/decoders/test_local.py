"""The local decoder: its basis, cell grid, token optimization, training and `Tokenizer` API."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from tests import data
from tnf_core import Tokenizer
from tnf_core.decoders import build_decoder
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.decoders.local import gated_network
from tnf_core.decoders.local.cells import CellGrid
from tnf_core.forward import observe_masked_grid
from tnf_core.ops import lanczos
from tnf_core.ops.fields import make_grid_coords
from tnf_core.training.muon import Muon
from tnf_core.training.trainer import Trainer


def fit_tokenizer(*assignments, size=24):
    torch.manual_seed(0)
    decoder = build_decoder(data.make_config(f"signal.size={size}", *assignments))
    training = decoder.recipe(data.InMemorySignals(range(200), size))
    Trainer(training, decoder.config.train, None).run()
    return Tokenizer(decoder)


@pytest.fixture(scope="module")
def tokenizer():
    return fit_tokenizer("train.steps=300", "decoder.width=32", "tokens=32x8", size=30)


def compute_mean_psnr(images, estimates):
    pairs = zip(images.numpy(), estimates.numpy(), strict=True)
    return np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs])


def test_point_sampling_matches_lanczos_4_kernel():
    coefficients, position = np.random.default_rng(0).random(20), 9.3
    kernel = np.array(
        [np.sinc(t) * np.sinc(t / 4) * (abs(t) < 4) for t in position - np.arange(20)]
    )
    value = lanczos.sample_points(
        torch.tensor(coefficients)[None, None], torch.tensor([[[(position + 0.5) / 20]]])
    )
    assert float(value) == pytest.approx(kernel @ coefficients / kernel.sum(), abs=1e-5)


@pytest.mark.parametrize("size", [(24, 24), (30, 17), (5, 41), (1, 1), (40,), (7, 9, 12)])
@pytest.mark.parametrize("token_shape", [(1, 4), (7, 8), (16, 8), (509, 32)])
def test_cell_grid_round_trips_codes_and_pixels_for_any_shape(size, token_shape):
    grid, images = CellGrid.from_token_shape(size, 3, token_shape, 150), torch.rand(2, 3, *size)
    codes = torch.rand(2, *grid.shape, grid.code_dim) + 1
    packed = grid.pack_tokens(codes, token_shape)
    assert packed.shape[1:] == token_shape
    assert packed.count_nonzero() > 0.8 * packed.numel()
    assert grid.unpack_tokens(packed).equal(codes)
    torch.testing.assert_close(
        grid.to_pixels(grid.to_cells(images), size),
        images,
        atol=1e-4 if len(size) > 1 else 0.1,
        rtol=0,
    )


@pytest.mark.parametrize("grid_shape", [(7,), (3, 5), (3, 2, 4)])
def test_transpose_matches_autograd_with_detached_gates(monkeypatch, grid_shape):
    monkeypatch.setattr(gated_network, "select_compute_dtype", lambda device: torch.float32)
    hardtanh = F.hardtanh
    monkeypatch.setattr(F, "hardtanh_", lambda gates: hardtanh(gates).detach())
    network = gated_network.GatedNetwork(len(grid_shape), 4, 16, 3, 10)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    gated_filter = gated_network.GatedFilter(network, torch.rand(4) + 0.5, torch.tensor(0.3))
    codes = torch.randn(2, *grid_shape, 4, requires_grad=True)
    residual = torch.randn(2, *grid_shape, 10)
    output, gates = gated_filter(codes, torch.zeros_like(residual))
    (expected,) = torch.autograd.grad(output, codes, residual)
    torch.testing.assert_close(
        gated_filter.apply_transpose(residual, gates), expected, atol=1e-4, rtol=1e-4
    )


def test_solve_dense_matches_gradient_descent_with_detached_gates(monkeypatch):
    monkeypatch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)
    hardtanh = F.hardtanh
    monkeypatch.setattr(F, "hardtanh_", lambda gates: hardtanh(gates).detach())
    torch.manual_seed(0)
    decoder, images = build_decoder(data.make_config("decoder.steps=2")), data.make_images(range(2))
    for parameter in (decoder.network.head, decoder.rates):
        torch.nn.init.normal_(parameter, std=0.1)
    cells = decoder.grid.to_cells(images)
    codes = (cells @ decoder.components.T).requires_grad_()
    for step_matrix in decoder.rates:
        decoded = decoder.decode_cells(decoder.grid.pack_tokens(codes, (16, 8)))
        error = (decoded - cells).square().sum() / 2
        codes = codes - torch.autograd.grad(error, codes)[0] @ step_matrix
    torch.testing.assert_close(
        decoder.to_codes_grid(decoder.solve_dense(images)), codes, atol=1e-4, rtol=1e-4
    )


def test_optimize_tokens_on_linear_decoder_matches_ridge_with_estimated_noise():
    torch.manual_seed(0)
    # The untrained network outputs zero, so the decoder is linear.
    decoder = build_decoder(data.make_config("signal.size=12", "tokens=4x8"))
    decoder.fit_linear_basis(decoder.grid.to_cells(data.make_images(range(50), 12)).flatten(1, 2))
    image, mask = data.make_images([77], 12), torch.rand(1, 3, 12, 12) < 0.15
    initial_tokens = torch.randn(1, 4, 8)
    with torch.no_grad():
        initial_image = decoder.render_grid(initial_tokens, (12, 12))
        basis_tokens = initial_tokens + torch.eye(32).view(32, 4, 8)
        A = (decoder.render_grid(basis_tokens, (12, 12)) - initial_image)[:, mask[0]].T
    y, expected_delta = (image - initial_image)[mask], torch.zeros(32)
    for _ in range(50):
        noise_variance = (A @ expected_delta - y).square().mean() + decoder.noise_floor
        expected_delta = torch.linalg.solve(
            A.T @ A + noise_variance / 0.4**2 * torch.eye(32), A.T @ y
        )
    optimized = decoder.optimize_tokens(
        observe_masked_grid(image.where(mask, torch.nan)), initial_tokens, steps=300
    )
    torch.testing.assert_close(
        (optimized - initial_tokens).flatten(), expected_delta, atol=0.02, rtol=0
    )


def test_muon_on_stacked_matrices_matches_torch_muon_per_matrix():
    torch.manual_seed(0)
    stack, matrices = torch.zeros(3, 40, 16), [torch.zeros(40, 16) for _ in range(3)]
    optimizer = Muon([stack], 0.1)
    reference_optimizer = torch.optim.Muon(matrices, 0.1, 0, 0.85, adjust_lr_fn="match_rms_adamw")
    for stack.grad in torch.randn(4, 3, 40, 16):
        for matrix, gradient in zip(matrices, stack.grad, strict=True):
            matrix.grad = gradient.clone()
        optimizer.step()
        reference_optimizer.step()
    assert (stack - torch.stack(matrices)).norm() < 0.05 * stack.norm()


def test_psnr_on_test_images_exceeds_patch_pca_of_equal_size(tokenizer):
    def extract_patches(images):
        return F.unfold(images, 6, stride=6).mT

    train_patches = extract_patches(data.make_images(range(200), 30)).flatten(0, 1)
    test_images = data.make_images(range(500, 532), 30)
    mean = train_patches.mean(0)
    V = torch.linalg.svd(train_patches - mean, full_matrices=False).Vh[: 32 * 8 // 25]
    pca_patches = (extract_patches(test_images) - mean) @ V.T @ V + mean
    pca_images = F.fold(pca_patches.mT, 30, 6, stride=6).clamp(0, 1)
    decoded = tokenizer.decode(tokenizer.encode(test_images))
    pca_psnr = compute_mean_psnr(test_images, pca_images)
    assert compute_mean_psnr(test_images, decoded) > pca_psnr + 0.5


def test_encode_with_half_of_pixels_missing_loses_under_3_db(tokenizer):
    torch.manual_seed(0)
    images = data.make_images(range(500, 504), 30)
    masked = images.masked_fill(torch.rand(4, 1, 30, 30) < 0.5, torch.nan)
    tokens = tokenizer.encode(torch.cat([images, masked]))
    from_dense, from_masked = tokenizer.decode(tokens).chunk(2)
    assert compute_mean_psnr(images, from_masked) > compute_mean_psnr(images, from_dense) - 3


def test_query_at_grid_points_matches_decode_at_any_size(tokenizer):
    tokens = tokenizer.encode(data.make_images(range(2), 30))
    for size in [(30, 30), (61, 47)]:
        pixel_indices = torch.randperm(size[0] * size[1])[:300]
        values = tokenizer.query(tokens, make_grid_coords(size)[pixel_indices].expand(2, -1, -1))
        expected = tokenizer.decode(tokens, size).flatten(2).mT[:, pixel_indices]
        torch.testing.assert_close(values, expected, atol=1e-4, rtol=0)


def test_decode_at_double_size_matches_bicubic_psnr(tokenizer):
    large_images = data.make_images(range(600, 616), 60)

    def resize_images(images, size):
        channels = [
            Image.fromarray(channel).resize((size, size))
            for channel in images.flatten(0, 1).numpy()
        ]
        return torch.tensor(np.stack(channels)).view(-1, 3, size, size).clamp(0, 1)

    tokens = tokenizer.encode(resize_images(large_images, 30))
    bicubic_psnr = compute_mean_psnr(large_images, resize_images(tokenizer.decode(tokens), 60))
    assert compute_mean_psnr(large_images, tokenizer.decode(tokens, 60)) > bicubic_psnr - 0.1


def test_decode_is_differentiable_after_inference_mode_call(tokenizer):
    with torch.inference_mode():
        tokenizer.decode(torch.zeros(1, 32, 8), 33)
    image = data.make_images([1], 33)
    tokens = torch.zeros(1, 32, 8, requires_grad=True)
    error = F.mse_loss(tokenizer.decode(tokens, 33), image)
    error.backward()
    step = 0.05 * tokens.grad / tokens.grad.norm()
    error_decrease = error - F.mse_loss(tokenizer.decode(tokens - step, 33), image)
    assert error_decrease.item() == pytest.approx((step * tokens.grad).sum().item(), rel=0.2)


@pytest.mark.parametrize("contrast", [1, 0.02])
def test_batch_encoder_psnr_is_computed_from_float16_tokens(tokenizer, contrast):
    images = 0.6 + contrast * (data.make_images(range(4), 30) - 0.6)
    encoded = BatchEncoder(tokenizer.decoder, "float16")(list(images.numpy()))
    decoded = tokenizer.decode(torch.from_numpy(np.stack(encoded.tokens)))
    expected = [compute_mean_psnr(images[[row]], decoded[[row]]) for row in range(4)]
    np.testing.assert_allclose(encoded.psnr, expected, atol=0.05)


def test_pixel_space_refinement_improves_psnr(tokenizer, monkeypatch):
    images = data.make_images(range(500, 508), 30)
    unrefined_psnr = compute_mean_psnr(images, tokenizer.decode(tokenizer.encode(images)))
    monkeypatch.setattr(
        tokenizer.decoder, "settings", tokenizer.decoder.settings.model_copy(update={"polish": 30})
    )
    refined_psnr = compute_mean_psnr(images, tokenizer.decode(tokenizer.encode(images)))
    assert refined_psnr > unrefined_psnr + 0.05


def test_batch_encoder_halves_batch_size_on_out_of_memory(tokenizer, monkeypatch):
    solve, images = tokenizer.decoder.solve_dense, data.make_images(range(11), 30)

    def solve_with_memory_limit(batch):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return solve(batch)

    monkeypatch.setattr(tokenizer.decoder, "solve_dense", solve_with_memory_limit)
    encoder = BatchEncoder(tokenizer.decoder, "float32", batch_size=8)
    expected = torch.cat([solve(batch) for batch in images.split(2)])
    np.testing.assert_allclose(encoder(list(images.numpy())).tokens, expected, atol=1e-5)
    assert encoder.batch_size == 2


def test_training_with_token_noise_improves_psnr_of_noisy_tokens():
    images = data.make_images(range(500, 532))

    def compute_noisy_psnr(token_noise):
        tokenizer = fit_tokenizer("train.steps=200", f"train.token_noise={token_noise}")
        tokens = tokenizer.encode(images)
        return compute_mean_psnr(
            images, tokenizer.decode(tokens + 0.5 * tokens.std() * torch.randn_like(tokens))
        )

    assert compute_noisy_psnr(0.5) > compute_noisy_psnr(0) + 0.5


def test_exact_steps_are_trained_last_and_gain_as_much_as_adam():
    torch.manual_seed(0)
    assignments = "decoder.width=32", "decoder.blocks=2", "train.steps=400", "tokens=32x8"
    decoder = build_decoder(data.make_config("decoder.exact_steps=4", *assignments))
    trainer = Trainer(decoder.recipe(data.InMemorySignals(range(200))), decoder.config.train, None)
    is_trained = []
    trainer.run(lambda _: is_trained.append(bool(decoder.exact_rates.any())))
    assert is_trained.index(True) == 340

    images, psnr = data.make_images(range(500, 532)), []
    for override in ("decoder.exact_steps=4", "decoder.polish=48", "decoder.polish=0"):
        other = build_decoder(data.make_config(override, *assignments))
        other.load_state_dict(decoder.state_dict(), strict=False)
        psnr.append(compute_mean_psnr(images, Tokenizer(other).decode(Tokenizer(other)(images))))
    exact_gain, adam_gain = np.subtract(psnr[:2], psnr[2])
    assert exact_gain > 0.5 * adam_gain > 0.01


def test_pixel_error_filter_keeps_only_the_error_of_the_clamped_image():
    torch.manual_seed(0)
    decoder = build_decoder(data.make_config("signal.size=22"))
    grid, images = decoder.grid, (2 * data.make_images(range(2), 22) - 0.3).clamp(0, 1)
    residual = 0.1 * torch.randn_like(cells := grid.to_cells(images))
    filtered = decoder._filter_pixel_error(residual, images)
    expected = grid.to_pixels(cells + residual, (22, 22)).clamp(0, 1)
    assert grid.coefficient_shape == (24, 24) and filtered.norm() < 0.9 * residual.norm()
    torch.testing.assert_close(
        grid.to_pixels(cells + filtered, (22, 22)), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("grid_shape", [(9,), (5, 6), (3, 4, 3)])
def test_exact_gradient_equals_that_of_autograd(grid_shape, monkeypatch):
    monkeypatch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)
    torch.manual_seed(0)
    parameters = gated_network.GatedNetwork(len(grid_shape), 4, 16, 3, 10).requires_grad_(False)
    for parameter in parameters.parameters():
        parameter.normal_(std=0.3)
    mask = torch.rand(2, *grid_shape, 1) < 0.8
    network = gated_network.GatedFilter(parameters, torch.rand(4) + 1, torch.tensor(0.5), mask)
    codes, residual = torch.randn(2, *grid_shape, 4), torch.randn(2, *grid_shape, 10) * mask
    output, _ = network(codes.requires_grad_(), 0 * residual)
    (expected,) = torch.autograd.grad(output, codes, residual)
    with torch.no_grad():
        actual = network.apply_transpose(residual, network(codes, 0 * residual, True)[1])
    torch.testing.assert_close(actual * mask, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tokenizer: tokenizer.encode(torch.rand(1, 3, 31, 31)), r"\(B, 3, 30, 30\)"),
        (lambda tokenizer: tokenizer.encode(255 * torch.rand(1, 3, 30, 30)), r"in \[0, 1\]"),
        (lambda tokenizer: tokenizer.encode(torch.full((1, 3, 30, 30), torch.nan)), "only NaNs"),
        (lambda tokenizer: tokenizer.decode(torch.zeros(32, 8)), r"\(B, 32, 8\)"),
        (
            lambda tokenizer: tokenizer.query(torch.zeros(1, 32, 8), torch.full((1, 1, 2), 17.0)),
            r"in \[0, 1\]",
        ),
    ],
)
def test_invalid_tokenizer_argument_raises_descriptive_error(tokenizer, call, message):
    with pytest.raises(ValueError, match=message):
        call(tokenizer)


def test_features_preserve_image_distances_better_than_tokens(tokenizer):
    images = data.make_images(range(700, 712), 30)
    tokens, image_distances = tokenizer.encode(images), torch.pdist(images.flatten(1))
    ratios = [
        torch.pdist(embedding.flatten(1)) / image_distances
        for embedding in (tokenizer.features(tokens), tokens)
    ]
    feature_variation, token_variation = (ratio.std() / ratio.mean() for ratio in ratios)
    assert feature_variation < token_variation / 2
