"""The CUDA paths of training and encoding: on the GPU if there is one, or else on a fake one."""

import copy
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from tests import data
from tests.fake_cuda import CUDA, enable_fake_cuda
from tnf_core import Tokenizer
from tnf_core.config import BudgetSettings
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.ops.cuda import capture_cuda_graph
from tnf_core.training.trainer import Trainer

IMAGES = [data.make_pixels(index).transpose(2, 0, 1) for index in range(8)]


@pytest.fixture
def decoder(model):
    return Tokenizer.load(model, "cpu").decoder.requires_grad_()


def use_cuda():
    return nullcontext() if torch.cuda.is_available() else enable_fake_cuda()


@contextmanager
def forbid_synchronization(fake_gpu):
    if fake_gpu:
        fake_gpu.synchronization_count = 0
        yield
        assert fake_gpu.synchronization_count == 0
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_encoding_matches_the_cpu_without_synchronizing(decoder):
    expected = BatchEncoder(copy.deepcopy(decoder), "float16")(IMAGES)
    with use_cuda() as fake_gpu:
        encoder = BatchEncoder(decoder.to(CUDA), "float16", batch_size=3)
        encoder(IMAGES)
        with forbid_synchronization(fake_gpu):
            actual = encoder(IMAGES)
    np.testing.assert_allclose(actual.psnr, expected.psnr, atol=0.05)
    np.testing.assert_allclose(actual.tokens, expected.tokens, atol=0.05)


def test_training_does_not_synchronize_and_survives_an_invalid_step(decoder):
    with use_cuda() as fake_gpu:
        module = decoder.to(CUDA).recipe(data.InMemorySignals(range(64)))
        module.batch_size = 4
        trainer = Trainer(module, BudgetSettings(steps=100), None)
        trainer.step()
        with forbid_synchronization(fake_gpu):
            trainer.step()
        compute_losses = module.compute_losses
        module.compute_losses = lambda: compute_losses() * torch.nan
        trainer.step()
        module.compute_losses, weights = compute_losses, decoder.network.head.detach().clone()
        for _ in range(3):
            trainer.step()
        assert all(parameter.isfinite().all() for parameter in decoder.parameters())
        assert not torch.equal(weights, decoder.network.head)


def test_failed_graph_capture_falls_back_to_direct_calls():
    with use_cuda():
        layer = torch.nn.Linear(2, 1, bias=False).to(CUDA)

        def compute_loss(inputs):
            return layer(inputs + 0 * torch.randn_like(inputs)).sum() * inputs.sum().item()

        capture_cuda_graph(layer, compute_loss)(torch.ones(2, device=CUDA)).backward()
        assert layer.weight.grad.tolist() == [[2, 2]]
