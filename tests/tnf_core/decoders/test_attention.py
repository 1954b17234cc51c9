"""The cross-attention decoder, auto-decoder training and the token table."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests import data
from tnf_core.decoders import build_decoder
from tnf_core.decoders.training.token_table import TokenTable
from tnf_core.training.trainer import Trainer

CPU = torch.device("cpu")


def build_attention_decoder(*assignments):
    torch.manual_seed(0)
    base = ["signal.size=12", "tokens=6x8", "decoder.solve_steps=40", "decoder.float32=true"]
    return build_decoder(data.make_config(*assignments, preset="image-attention", base=base))


def test_query_matches_paper_equations():
    decoder = build_attention_decoder()
    T, x, weights = torch.randn(6, 8), torch.rand(2), decoder.state_dict()

    def apply_linear(name, value):
        return value @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    angles = torch.tensor([[n / 10_000 ** (2 * i / 16) for i in range(8)] for n in range(6)])
    embedded = apply_linear("embed_tokens", torch.cat([T, angles.sin(), angles.cos()], 1)).sin()
    K, V = apply_linear("keys_values", F.layer_norm(embedded, [64])).chunk(2, 1)
    Q = apply_linear("embed_coords", 20 * (2 * x - 1)).sin()
    heads = [slice(start, start + 32) for start in (0, 32)]
    AV = torch.cat([(K[:, h] @ Q[h] / math.sqrt(32)).softmax(0) @ V[:, h] for h in heads])
    Z = F.layer_norm(AV + Q, [64])
    expected = apply_linear(
        "mlp.2", apply_linear("mlp.1", apply_linear("mlp.0", Z).sin()).sin()
    ).sigmoid()
    torch.testing.assert_close(decoder.query(T[None], x[None, None])[0, 0], expected)


def test_tokens_are_independent_of_other_signals_in_batch():
    decoder, images = build_attention_decoder("decoder.points=100"), data.make_images(range(3), 12)
    torch.testing.assert_close(
        decoder.solve_dense(images)[1:2], decoder.solve_dense(images[1:2]), atol=2e-3, rtol=0
    )


def test_auto_decoding_improves_held_out_psnr():
    decoder = build_attention_decoder("train.steps=150", "decoder.table_size=48")
    training = decoder.recipe(data.InMemorySignals(range(100), 12))
    initial_psnr = training.evaluate()
    Trainer(training, decoder.config.train, None).run()
    assert len(training.table.ids) == 48
    assert training.evaluate() > initial_psnr + 2


def test_auto_decoding_adds_token_noise_relative_to_token_std():
    decoder, noisy_tokens = (
        build_attention_decoder("train.token_noise=0.5", "tokens=512x8", "train.batch=1"),
        [],
    )
    training, to_field = decoder.recipe(data.InMemorySignals([0], 12)), decoder.to_field
    decoder.to_field = lambda tokens: noisy_tokens.append(tokens) or to_field(tokens)
    for _ in range(200):
        training.compute_losses()
    clean_tokens = decoder.start + training.table.values
    levels = (torch.cat(noisy_tokens) - clean_tokens).std(dim=(1, 2)) / clean_tokens.std()
    assert levels.square().mean().sqrt().item() == pytest.approx(0.5, rel=0.12)
    assert levels.min() < 0.1 and levels.max() > 0.8


def test_token_table_step_matches_separate_adam_per_row():
    table = TokenTable(["a", "b", "c"], (2, 3), CPU)
    rows = [table.values[row].clone().requires_grad_() for row in range(3)]
    optimizers = [torch.optim.Adam([row], 0.01, (0.9, 0.99), 1e-12) for row in rows]
    for batch in ([0, 1], [1], [2, 1], [0]):
        gradient = torch.randn(len(batch), 2, 3)
        table.step(torch.tensor(batch), gradient, 0.01)
        for row, row_gradient in zip(batch, gradient, strict=True):
            rows[row].grad = row_gradient
            optimizers[row].step()
        torch.testing.assert_close(table.values, torch.stack(rows).detach())


def test_token_table_state_is_restored_by_sample_id_after_repartitioning():
    saved_tables = [TokenTable(ids, (2, 3), CPU) for ids in (["a", "c"], ["b"])]
    saved_tables[0].step(torch.tensor([1]), torch.ones(1, 2, 3), 0.01)
    restored_table = TokenTable(["a", "b", "c"], (2, 3), CPU)
    restored_table.load_state(saved_tables[0].get_state() | saved_tables[1].get_state())
    for table, row in ((saved_tables[0], 1), (restored_table, 2)):
        table.step(torch.tensor([row]), -torch.ones(1, 2, 3), 0.01)
    assert torch.equal(
        restored_table.values,
        torch.stack(
            [saved_tables[0].values[0], saved_tables[1].values[0], saved_tables[0].values[1]]
        ),
    )


def test_paper_preset_sets_mlp_widths_and_learning_rate_decay():
    decoder = build_decoder(data.make_config(preset="image-paper", base=["signal.size=12"]))
    assert [layer.out_features for layer in decoder.mlp] == [512, 512, 512, 512, 3]
    assert not decoder.start.requires_grad
    training = decoder.recipe(data.InMemorySignals(range(8), 12))
    assert training.get_lr_multiplier(step=12, progress=0.5) == pytest.approx(0.999**3)
