"""A store's batches as arguments of its tokenizer."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests import data
from tests.tnf_core.store import test_variable_length_reading as reading
from tnf_core import Tokenizer, TokenStore

store_path = reading.store_path


def test_collated_shape_decodes_a_batch_of_one_shape(store_path):
    store = TokenStore.open(store_path)
    uniform, transposed = DataLoader(store, batch_sampler=[[0, 4], [0, 1]])
    images = store.tokenizer.decode(uniform["tokens"], shape=uniform["shape"])
    assert torch.equal(images, torch.stack(store.decode_rows([0, 4])))
    with pytest.raises(ValueError, match="shape must be"):
        store.tokenizer.decode(transposed["tokens"], shape=transposed["shape"])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (torch.ones(1, 64, 8, dtype=torch.int8), "`scale`"),
        (torch.ones(64, 8), "batch axis"),
        (torch.ones(1, 8, 8, 8), "from_grid"),
    ],
)
def test_decode_names_the_missing_conversion(grid_model, tokens, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer.load(grid_model).decode(tokens)


def test_observation_of_another_size_is_not_distorted(grid_model):
    with pytest.raises(ValueError, match=r"size \(32, 32\), not \(24, 24\)"):
        Tokenizer.load(grid_model).to_observed(data.make_images([0]))
