"""Encoding and fitting of masked grids with the learned gradient steps."""

import numpy as np
import pytest
import torch

from tests import data
from tnf_core import Tokenizer
from tnf_core.decoders import build_decoder
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.ops.masks import fill_missing_values
from tnf_core.training.trainer import Trainer


def mask_corner(image):
    masked = np.array(image, np.float32)
    masked[..., :11, :9] = np.nan
    return masked


def compute_observed_psnr(masked, decoded):
    return -10 * np.log10(np.nanmean((np.asarray(decoded) - masked) ** 2, axis=(1, 2, 3)))


@pytest.fixture(scope="module", params=["25x8", "f4c8"])
def tokenizer(request):
    """A tokenizer that was fitted on masked images only."""
    torch.manual_seed(0)
    decoder = build_decoder(data.make_config(f"tokens={request.param}"))
    dataset = data.InMemorySignals(range(40))
    dataset.signals = {key: mask_corner(x / 255) for key, x in dataset.signals.items()}
    Trainer(decoder.recipe(dataset), decoder.config.train, None).run()
    return Tokenizer(decoder)


def test_observed_pixels_are_as_accurate_as_in_the_dense_image(tokenizer):
    images = data.make_images(range(500, 508))
    masked = mask_corner(images.numpy())
    from_dense, from_masked = (
        compute_observed_psnr(masked, tokenizer.decode(tokenizer.encode(signals))).mean()
        for signals in (images, masked)
    )
    assert from_masked > from_dense - 0.1 > 20


def test_tokens_and_psnr_do_not_depend_on_the_batch(tokenizer):
    images = data.make_images(range(500, 504)).numpy()
    signals = np.concatenate([images[:2], mask_corner(images[2:])])
    encoded = BatchEncoder(tokenizer.decoder, "float32")(list(signals))
    expected_tokens = torch.cat([tokenizer.encode(signal[None]) for signal in signals])
    np.testing.assert_allclose(encoded.tokens, expected_tokens, atol=0.03)
    expected_psnr = compute_observed_psnr(signals, tokenizer.decode(expected_tokens))
    np.testing.assert_allclose(encoded.psnr, expected_psnr, atol=0.05)


def test_pixel_refinement_ignores_missing_values(tokenizer):
    decoder = build_decoder(tokenizer.config.model_copy(deep=True))
    decoder.load_state_dict(tokenizer.decoder.state_dict())
    decoder.settings = decoder.settings.model_copy(update={"polish": 20})
    masked = mask_corner(data.make_images(range(500, 504)).numpy())
    unrefined, refined = (
        compute_observed_psnr(masked, tokenizer.decode(model.encode(masked))).mean()
        for model in (tokenizer, Tokenizer(decoder))
    )
    assert refined > unrefined


@pytest.mark.parametrize("size", [(37,), (21, 30), (9, 1, 14)])
def test_filling_keeps_the_values_and_interpolates_a_ramp(size):
    ramp = torch.from_numpy(np.indices(size).sum(axis=0)).float().expand(1, 2, *size)
    masked = ramp.masked_fill(ramp % 3 == 1, torch.nan)
    masked[:, 1] = torch.nan
    filled = fill_missing_values(masked, default=7)
    assert filled[masked.isfinite()].equal(masked[masked.isfinite()])
    assert (filled - ramp)[:, 0].abs().max() < 1.5
    torch.testing.assert_close(filled[:, 1], torch.full((1, *size), 7.0))
