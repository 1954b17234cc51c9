"""`Tokenizer` behaves as a part of a larger torch model."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
import xarray
from torch import nn

from tests import data
from tests.fake_cuda import enable_fake_cuda
from tests.tnf_core.decoders.test_variable_shape import build_random_tokenizer
from tnf_core import Tokenizer
from tnf_core.config import Config
from tnf_core.decoders import build_decoder
from tnf_core.kinds import Kind
from tnf_core.ops import devices

IMAGES = data.make_images(range(3))


@pytest.fixture
def tokenizer(model):
    return Tokenizer.load(model)


def build_parent(tokenizer):
    torch.manual_seed(0)
    return nn.Sequential(tokenizer, nn.Linear(8, 2))


def test_parent_state_dict_restores_the_weights(tokenizer):
    parent = build_parent(tokenizer)
    untrained = build_parent(Tokenizer(build_decoder(tokenizer.config)))
    assert not torch.allclose(untrained(IMAGES), parent(IMAGES))
    untrained.load_state_dict(parent.state_dict())
    assert torch.equal(untrained(IMAGES), parent(IMAGES))
    assert [name for name, p in parent.named_parameters() if p.requires_grad] == [
        "1.weight",
        "1.bias",
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_cast_rounds_only_the_results(tokenizer, dtype):
    images = IMAGES.to(dtype)
    expected_tokens = tokenizer.encode(images).to(dtype)
    expected_images = tokenizer.decode(expected_tokens).to(dtype)
    parent = build_parent(tokenizer).to("cpu", dtype)
    assert parent(images).dtype == tokenizer.dtype == dtype
    tokens = tokenizer.encode(images)
    torch.testing.assert_close(tokens, expected_tokens, rtol=0, atol=0)
    torch.testing.assert_close(tokenizer.decode(tokens), expected_images, rtol=0, atol=0)
    assert tokenizer.query(tokens, torch.rand(1, 5, 2)).dtype == dtype
    assert tokenizer.features(tokens).dtype == tokenizer.token_maps(tokens, [0]).dtype == dtype
    assert tokenizer.float().encode(images).dtype == torch.float32


def test_cast_keeps_the_precision_of_physical_units():
    signal = Kind(kind="pressure", size=(8,), range=((100_000, 102_000),))
    tokenizer = Tokenizer(build_decoder(Config(signal=signal, tokens="1x8"))).half()
    pressures = torch.linspace(100_500, 101_500, 8)[None, None]
    assert (tokenizer.decode(tokenizer(pressures)) - pressures).abs().max() < 2


def test_move_and_cast_to_a_gpu(tokenizer):
    with enable_fake_cuda():
        tokenizer.to("cuda", torch.bfloat16)
        decoded = tokenizer.decode(tokenizer(IMAGES))
        assert (decoded.device.type, decoded.dtype) == ("cuda", torch.bfloat16)
        assert tokenizer.device.type == "cuda"


def test_autocast_changes_no_result(tokenizer):
    def compute_results():
        tokens = tokenizer(IMAGES)
        coords = torch.full((1, 1, 2), 0.3)
        decoded = tokenizer.decode(tokens, size=12)
        return tokens, decoded, tokenizer.query(tokens, coords), tokenizer.features(tokens)

    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_results()
    torch.testing.assert_close(actual, compute_results(), rtol=0, atol=0)


def test_copies_give_the_same_tokens(tokenizer):
    for duplicate in (copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        assert torch.equal(duplicate(IMAGES), tokenizer(IMAGES))


@pytest.mark.parametrize("shape", [(21,), (10, 13), (5, 6, 7)])
def test_encoding_gradient_matches_finite_differences(shape, monkeypatch):
    monkeypatch.setattr(devices, "_is_bfloat16_enabled", False)
    tokenizer = build_random_tokenizer("f4c4", len(shape))
    signals, direction = torch.rand(2, 2, 2, *shape)
    weights = torch.randn_like(tokenizer(signals))
    (tokenizer(signals.requires_grad_()) * weights).sum().backward()
    with torch.no_grad():
        difference = tokenizer(signals + 1e-3 * direction) - tokenizer(signals - 1e-3 * direction)
    expected = float((difference * weights).sum() / 2e-3)
    assert float((signals.grad * direction).sum()) == pytest.approx(expected, rel=0.03)
    assert not tokenizer(signals.detach()).requires_grad


@pytest.mark.slow
def test_shared_grid_encoding_gradient_matches_finite_differences(tnf, tmp_path):
    values = np.random.default_rng(0).normal(280, 2, (12, 8, 10)).astype(np.float32)
    xarray.Dataset({"tas": (("time", "y", "x"), values)}).to_netcdf(tmp_path / "train.nc")
    tnf("fit", tmp_path / "train.nc", tmp_path / "model", "--preset", "field", "--steps", 2)
    tokenizer, signals = Tokenizer.load(tmp_path / "model"), torch.tensor(values[:1, None])
    direction = torch.tensor(values[1:2, None] - 280)
    expected = (tokenizer(signals + direction) - tokenizer(signals - direction)).sum() / 2
    tokenizer(signals.requires_grad_()).sum().backward()
    torch.testing.assert_close((signals.grad * direction).sum(), expected, rtol=0.01, atol=1e-3)


def test_backward_through_the_solver_raises():
    tokenizer = build_random_tokenizer("f4c4", 2, polish=2)
    signals = torch.rand(1, 2, 8, 8)
    expected = tokenizer(signals)
    tokens = tokenizer(signals.requires_grad_())
    assert torch.equal(tokens, expected)
    with pytest.raises(RuntimeError, match="iterative solver"):
        tokens.sum().backward()


class Autoencoder(nn.Module):
    """Has trainable layers before, between and after the tokenizer's methods."""

    def __init__(self, tokenizer):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Conv2d(3, 3, 1), nn.Linear(8, 8), nn.Conv2d(3, 3, 1)
        self.tokenizer = tokenizer

    def forward(self, images):
        tokens = self.middle(self.tokenizer(self.first(images).sigmoid()))
        return self.last(self.tokenizer.decode(tokens)).square().mean()


def compute_gradients(module, images):
    module.zero_grad()
    module(images).backward()
    return [parameter.grad for parameter in module.parameters() if parameter.requires_grad]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
def test_compiled_parent_has_the_same_gradients(tokenizer):
    parent = Autoencoder(tokenizer)
    expected = compute_gradients(parent, IMAGES)
    actual = compute_gradients(torch.compile(parent, backend="aot_eager"), IMAGES)
    torch.testing.assert_close(actual, expected)


def train_rank(rank, model, rendezvous_file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{rendezvous_file}", rank=rank, world_size=2
    )
    parent = Autoencoder(Tokenizer.load(model))
    first, second = (compute_gradients(parent, image[None]) for image in IMAGES[:2])
    expected = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    parallel = nn.parallel.DistributedDataParallel(parent)
    for _ in range(2):  # An unused parameter would fail the second step.
        torch.testing.assert_close(compute_gradients(parallel, IMAGES[rank, None]), expected)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_averages_the_parent_gradients(model, tmp_path):
    arguments = (model, tmp_path / "rendezvous")
    torch.multiprocessing.start_processes(train_rank, arguments, 2, start_method="forkserver")
