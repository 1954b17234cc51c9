"""Series PSNR against PCA of equal size: `local` on a table, or `attention` for TNF's Figure 2."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import fit_tokenizer, print_result
from pipeline.inputs.csv.header import TableOptions
from pipeline.inputs.csv.series import parse_series_table
from pipeline.stages.pack import driver, sources
from tnf_core.evaluation.patch_pca import PatchPCA
from tnf_core.formats.npy import read_array, write_array
from tnf_core.io.storage import Storage
from tnf_core.ops.devices import configure_process
from tnf_core.ops.metrics import compute_psnr
from tnf_core.synthetic import gaussian_process


def load_table(path: str) -> Tensor:
    """Return the (B, 1, L) series of the table at `path`, whose first column is the label."""
    rows = parse_series_table(Path(path).read_bytes(), path, TableOptions("0"))
    return torch.tensor(np.stack([row.values for row in rows]))[:, None].float()


def generate_functions(kernel: str, seed: int, function_count: int) -> Tensor:
    """Return (function_count, 1, 400) Gaussian process samples. `kernel` is "rbf" or "matern"."""
    rngs = (np.random.default_rng([seed, index]) for index in range(function_count))
    files = (gaussian_process.generate_file(kernel, rng, 400) for rng in rngs)
    return torch.tensor(np.stack(list(map(read_array, files))))[:, None]


def compare_with_pca(
    name: str, train: Tensor, test: Tensor, preset: str, overrides: list[str]
) -> Tensor:
    """Fit a tokenizer and PCA on `train`, and print their PSNR on `test`, both (B, 1, L).

    Returns the tokenizer's reconstruction of `test`.
    """
    with tempfile.TemporaryDirectory() as shard_directory:
        samples = (("series", {"npy": write_array(series.numpy())}) for series in train)
        driver.pack_shards(sources.PackSource({}, samples), Storage(shard_directory), 1000)
        tokenizer = fit_tokenizer(shard_directory, preset, overrides)
    decoded = tokenizer.decode(tokenizer.encode(test).half())
    value_range, (token_count, token_dim) = train.max() - train.min(), tokenizer.config.tokens
    pca = PatchPCA([train], train.shape[2:])
    pca_decoded = pca.decode(pca.encode(test, token_count * token_dim), test.shape)
    print_result(
        name=name,
        tokens=f"{token_count}x{token_dim}",
        psnr=float(compute_psnr(decoded / value_range, test / value_range).mean()),
        pca=float(compute_psnr(pca_decoded / value_range, test / value_range).mean()),
    )
    return decoded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a table whose first column is the label, or rbf, or matern")
    parser.add_argument("test", nargs="?", help="a test table; default: a random 20%% of train")
    parser.add_argument("--preset", default="series")
    parser.add_argument("--tokens", nargs="+", default=["auto"])
    parser.add_argument("--set", action="append", default=[], metavar="A.B=VALUE")
    parser.add_argument("--plot", help="a PNG to write, of one test series at each token shape")
    arguments = parser.parse_args()
    configure_process(1)
    if arguments.train in ("rbf", "matern"):
        train = generate_functions(arguments.train, 0, 1000)
        test = generate_functions(arguments.train, 1, 64)
    elif arguments.test:
        train, test = load_table(arguments.train), load_table(arguments.test)
    else:
        rows = load_table(arguments.train)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        train, test = rows.tensor_split([len(rows) * 4 // 5])
    name = Path(arguments.train).stem
    reconstructions = [
        compare_with_pca(name, train, test, arguments.preset, [*arguments.set, f"tokens={shape}"])
        for shape in arguments.tokens
    ]
    if arguments.plot:
        from matplotlib.figure import Figure

        figure = Figure((2.6 * len(reconstructions), 1.8), layout="constrained")
        panels = figure.subplots(1, len(reconstructions), sharey=True, squeeze=False)[0]
        for panel, shape, decoded in zip(panels, arguments.tokens, reconstructions, strict=True):
            panel.plot(test[0, 0], "b", decoded[0, 0], "r", linewidth=1)
            panel.set(title=f"{name}, {shape}", xticks=[])
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
