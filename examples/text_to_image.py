"""Train a small caption-conditioned flow model on a store of images of several shapes.

tnf run photos/ out --tokens f8c16 --size 256 --resize bucket
python examples/text_to_image.py out/tokens.zarr "a red flower" flower.png
"""

import sys
import zlib
from itertools import chain, islice, repeat

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from tnf_core import TokenStore, TokenStream

VOCABULARY_SIZE = 16381  # words are hashed, so a few share an embedding


class FlowModel(nn.Module):
    """Predicts clean (B, d, h, w) latents from noisy ones, their time and a bag of words."""

    def __init__(self, token_dim, width=64):
        super().__init__()
        self.word_embedding = nn.EmbeddingBag(VOCABULARY_SIZE, width)
        self.input_layer = nn.Conv2d(token_dim + 1, width, 3, padding=1)
        self.output_layers = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, token_dim, 1),
        )

    def forward(self, latents, times, captions):
        word_ids = [
            [zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in text.lower().split() or [""]]
            for text in captions
        ]
        condition = torch.cat([self.word_embedding(torch.tensor([ids])) for ids in word_ids])
        inputs = torch.cat([latents * times, times.expand_as(latents[:, :1])], dim=1)
        return self.output_layers(self.input_layer(inputs) + condition[:, :, None, None])


def train_model(store, step_count=2000, batch_size=8):
    """Return a model trained on `store`, which must be opened with `columns=["caption"]`."""
    model = FlowModel(len(store.token_mean))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = DataLoader(TokenStream(store, batch_size), batch_size)  # one shape in each batch
    for batch in islice(chain.from_iterable(repeat(loader)), step_count):
        tokens = (batch["tokens"] - store.token_mean) / store.token_std
        latents = store.tokenizer.to_grid(tokens, shape=batch["shape"])
        # Early, noisy times are oversampled, because the caption matters most there.
        noise, times = torch.randn_like(latents), torch.rand(len(latents), 1, 1, 1) ** 2
        prediction = model(noise.lerp(latents, times), times, batch["caption"])
        optimizer.zero_grad()
        nn.functional.mse_loss(prediction, latents).backward()
        optimizer.step()
    return model


@torch.no_grad()
def generate_images(model, store, captions, shape, step_count=20):
    """Return a (3, *shape) image for each of `captions`, by Euler steps from noise."""
    grid_shape = store.tokenizer.config.get_token_grid(shape)
    latents = torch.randn(len(captions), len(store.token_mean), *grid_shape)
    for step in range(step_count):
        prediction = model(latents, torch.tensor(step / step_count), captions)
        latents = latents.lerp(prediction, 1 / (step_count - step))
    tokens = store.tokenizer.from_grid(latents) * store.token_std + store.token_mean
    return store.tokenizer.decode(tokens, shape=shape)


def main(url, caption, output_path):
    store = TokenStore.open(url, columns=["caption"])
    (image,) = generate_images(train_model(store), store, [caption], store[0]["shape"])
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
