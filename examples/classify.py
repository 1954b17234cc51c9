"""Train a classifier on a store's tokens.

python examples/classify.py STORE
torchrun --nproc-per-node 2 examples/classify.py STORE
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tnf_core import TokenStore, TokenStream


class Classifier(nn.Module):
    """Maps (B, N, token_dim) tokens to (B, class_count) logits, by mean pooling over tokens."""

    def __init__(self, token_dim, class_count):
        super().__init__()
        self.token_mlp = nn.Sequential(nn.Linear(token_dim, 128), nn.ReLU())
        self.head = nn.Linear(128, class_count)

    def forward(self, tokens):
        return self.head(self.token_mlp(tokens).mean(dim=1))


def main(url, epochs=20):
    """Train on the store at `url`, and print this rank's training accuracy in the last epoch."""
    store = TokenStore.open(url)
    model = Classifier(store.layout.shape[1], max(store.index["label"].to_pylist()) + 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    stream = TokenStream(store, batch_size=16)  # splits the rows by rank
    for epoch in range(epochs):
        stream.set_epoch(epoch)
        correct_count = 0
        for batch in DataLoader(stream, batch_size=16):
            logits = model((batch["tokens"] - store.token_mean) / store.token_std)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch["label"], ignore_index=-1).backward()
            optimizer.step()
            correct_count += int((logits.argmax(dim=1) == batch["label"]).sum())
    sys.stdout.write(f"rank {stream.rank}: {correct_count} of {len(stream)} training rows right\n")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
