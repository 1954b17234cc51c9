"""`Tokenizer.decode` below the fitted size, compared with Pillow's antialiased bicubic resize."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests import data
from tests.tnf_core.encoders.test_encoders import build_encoder_and_decoder
from tnf_core import Encoder, Tokenizer
from tnf_core.decoders import build_decoder
from tnf_core.ops.fields import make_grid_coords

IMAGE = ("signal.size=48",)
SLICE = ("signal.kind=ct", "signal.size=48", "signal.range=[[-1000,3000]]")
SERIES = (
    "signal.kind=series",
    "signal.size=200",
    "signal.channels=2",
    "signal.range=[[0,1],[2,5]]",
)


def make_tokenizer_and_tokens(assignments):
    torch.manual_seed(0)
    decoder = build_decoder(data.make_config(*assignments))
    for parameter in decoder.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return Tokenizer(decoder), torch.randn(2, *decoder.config.tokens)


def query_grid(tokenizer, tokens, size):
    return tokenizer.query(tokens, make_grid_coords(size)[None]).mT.unflatten(2, size)


def resize_with_pillow(signals, size):
    images = signals.reshape(-1, *(1, *signals.shape[-len(size) :])[-2:]).numpy()
    height, width = (1, *size)[-2:]
    resized = [Image.fromarray(image).resize((width, height), Image.BICUBIC) for image in images]
    return torch.tensor(np.stack(resized)).view(*signals.shape[: -len(size)], *size)


@pytest.mark.parametrize(
    ("assignments", "size"),
    [(IMAGE, (9, 9)), (IMAGE, (47, 1)), (IMAGE, (10, 70)), (SLICE, (16, 11)), (SERIES, (37,))],
)
def test_decode_below_fitted_size_matches_pillow(assignments, size):
    tokenizer, tokens = make_tokenizer_and_tokens(assignments)
    full = tokenizer.decode(tokens, np.maximum(size, tokenizer.signal_type.size))
    expected = resize_with_pillow(full, size)
    expected = expected.clip(0, 1) if assignments is IMAGE else expected
    tolerance = 1e-5 * float(full.abs().max())
    actual = tokenizer.decode(tokens.requires_grad_(), size)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    assert (query_grid(tokenizer, tokens, size) - expected).abs().max() > 10 * tolerance
    assert torch.autograd.grad(actual.sum(), tokens)[0].abs().sum() > 0


@pytest.mark.parametrize(("name", "length"), [("size", 333), ("shape", 333), ("shape", 37)])
def test_unfiltered_decode_matches_point_queries(name, length):
    tokenizer, tokens = make_tokenizer_and_tokens(SERIES)
    actual = tokenizer.decode(tokens, **{name: length})
    expected = query_grid(tokenizer, tokens, [length])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_short_series_is_filtered_from_its_own_length():
    tokenizer, tokens = make_tokenizer_and_tokens(SERIES)
    expected = resize_with_pillow(query_grid(tokenizer, tokens, [37]), [9])
    torch.testing.assert_close(tokenizer.decode(tokens, 9, shape=37), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("config_name", ["image", "series", "lightfield"])
def test_inferred_mean_and_std_below_fitted_size_match_pillow(config_name):
    network, decoder = build_encoder_and_decoder(config_name, None)
    encoder = Encoder(network, None, Tokenizer(decoder))
    field = decoder.to_field(torch.randn(2, *decoder.config.tokens))
    context, _ = network.task.simulate_observations(field, 2)
    size = [5] * len(decoder.config.signal.size)
    full, reduced = encoder.infer(context), encoder.infer(context, size=size)
    expected_mean = resize_with_pillow(full.mean, size)
    expected_mean = expected_mean if config_name == "series" else expected_mean.clip(0, 1)
    torch.testing.assert_close(reduced.mean, expected_mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(reduced.std, resize_with_pillow(full.std, size), atol=0, rtol=0.01)


@pytest.mark.parametrize("config_name", ["radiance", "lightfield"])
def test_empty_scene_batch_has_the_shape_of_a_nonempty_one(config_name):
    tokenizer = Tokenizer(build_encoder_and_decoder(config_name, None)[1])
    tokens = torch.zeros(0, *tokenizer.config.tokens)
    assert tokenizer.decode(tokens, (4, 5)).shape == (0, 8, 3, 4, 5)
    cameras = tokenizer.signal_type.make_turntable(2)
    assert tokenizer.decode(tokens, 4, cameras).shape == (0, 2, 3, 4, 4)
