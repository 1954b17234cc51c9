"""Accuracy of a small classifier on tokens, pixels and patch PCA, each on the cell grid."""

import argparse
import time
from statistics import fmean, stdev

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import list_image_files, load_images, print_result
from tnf_core import Tokenizer
from tnf_core.decoders.local.decoder import LocalDecoder
from tnf_core.ops.devices import configure_process
from tnf_core.ops.layers import enable_autocast

_WIDTH, _BATCH_SIZE = 48, 32


def build_classifier(channel_count: int, class_count: int) -> nn.Module:
    """Return a CNN from (B, channel_count, H, W) inputs to (B, class_count) logits."""
    convolutions = [nn.Conv2d(channel_count, _WIDTH, 1)]
    convolutions += [nn.Conv2d(_WIDTH, _WIDTH, 3, 2, 1) for _ in range(3)]
    layers = (layer for conv in convolutions for layer in (conv, nn.BatchNorm2d(_WIDTH), nn.ReLU()))
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTH, class_count)
    )


def evaluate_fold(
    cells: Tensor, labels: Tensor, test_indices: Tensor, epoch_count: int
) -> tuple[float, float]:
    """Train a classifier on the rows of (B, H, W, C) `cells` that are not in `test_indices`.

    Returns the accuracy on `test_indices`, and the seconds per epoch.
    """
    is_training_row = torch.ones(len(cells), dtype=torch.bool).index_fill_(0, test_indices, False)
    train_indices = is_training_row.nonzero()[:, 0]
    mean, std = cells[train_indices].mean((0, 1, 2)), cells[train_indices].std()
    inputs = ((cells - mean) / std).movedim(3, 1)
    model = build_classifier(inputs.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    step_count = epoch_count * -(-len(train_indices) // _BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, step_count)
    start_time = time.perf_counter()
    for _ in range(epoch_count):
        for indices in train_indices[torch.randperm(len(train_indices))].split(_BATCH_SIZE):
            with enable_autocast(inputs.device):
                loss = F.cross_entropy(model(inputs[indices]), labels[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    seconds_per_epoch = (time.perf_counter() - start_time) / epoch_count
    predictions = model.eval()(inputs[test_indices]).argmax(1)
    return float((predictions == labels[test_indices]).float().mean()), seconds_per_epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory; each image's parent directory is its class")
    parser.add_argument("model", help="a fitted model with the `local` decoder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=1, help="reshuffled cross-validation runs")
    arguments = parser.parse_args()
    configure_process(1)
    tokenizer, files = Tokenizer.load(arguments.model), list_image_files(arguments.images)
    assert isinstance(tokenizer.decoder, LocalDecoder)
    grid, images = tokenizer.decoder.grid, load_images(files, tokenizer.signal_type)
    class_names = sorted({file.parent.name for file in files})
    labels = torch.tensor([class_names.index(file.parent.name) for file in files])
    pixels = torch.cat([grid.to_cells(batch) for batch in images.split(64)])
    components = torch.linalg.eigh(pixels.flatten(0, 2)[::7].T.cov())[1][:, -grid.code_dim :]
    tokens = tokenizer.encode(images).half().float()
    representations = {
        "tokens as stored": grid.unpack_tokens(tokens),
        "tokenizer.features": tokenizer.features(tokens).movedim(1, 3),
        "pixels": pixels,
        "patch PCA": pixels @ components,
    }
    for name, cells in representations.items():
        torch.manual_seed(0)
        permutations = [torch.randperm(len(files)) for _ in range(arguments.repeats)]
        folds = [fold for indices in permutations for fold in indices.chunk(arguments.folds)]
        results = [evaluate_fold(cells, labels, fold, arguments.epochs) for fold in folds]
        accuracies, epoch_durations = zip(*results, strict=True)
        print_result(
            name=name,
            accuracy=fmean(accuracies),
            standard_error=stdev(accuracies) / len(folds) ** 0.5,
            seconds_an_epoch=fmean(epoch_durations),
        )


if __name__ == "__main__":
    main()
