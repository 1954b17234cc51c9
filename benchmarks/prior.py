"""Sample quality of a prior: covariance error (Gaussian process) or Frechet distance (images)."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import list_image_files, load_images, print_result
from tnf_core import Prior, TokenStore
from tnf_core.evaluation import visualization
from tnf_core.evaluation.metrics import compute_frechet_distance
from tnf_core.evaluation.nearest_neighbors import find_nearest_rows
from tnf_core.evaluation.perceptual import load_feature_network
from tnf_core.ops.devices import configure_process, select_device
from tnf_core.synthetic.gaussian_process import compute_covariance

_FEATURE_NETWORK, _FEATURE_IMAGE_SIZE = "microsoft/resnet-18", 96


def compute_covariance_error(prior: Prior, tokens: Tensor, kernel: str) -> float:
    """Return the relative Frobenius error of the decoded `tokens`' covariance against `kernel`."""
    functions = prior.tokenizer.decode(tokens)[:, 0].cpu().numpy()
    positions = (np.arange(functions.shape[1]) + 0.5) / functions.shape[1]
    exact = compute_covariance(kernel, positions, positions)
    return float(np.linalg.norm(np.cov(functions.T) - exact) / np.linalg.norm(exact))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", help="the output directory of `tnf learn`")
    parser.add_argument("store", help="the token store that the prior was trained on")
    parser.add_argument("test", help="a directory of test images, or rbf, or matern")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--samplers", nargs="+", default=["solver:32"], metavar="NAME:STEPS")
    parser.add_argument("--plot", help="a PNG to write, of samples above their nearest store rows")
    arguments = parser.parse_args()
    configure_process(1)
    prior = Prior.load(arguments.run_directory, select_device())
    store = TokenStore.open(arguments.store)
    tokenizer, sample_count = prior.tokenizer, arguments.count
    is_gaussian_process = arguments.test in ("rbf", "matern")

    def extract_features(tokens: Tensor) -> Tensor:
        batches = map(tokenizer.decode, tokens.split(32))
        return torch.cat([*map(network.extract_features, batches)]).cpu()

    if not is_gaussian_process:
        network = load_feature_network(_FEATURE_NETWORK, select_device(), _FEATURE_IMAGE_SIZE)
        test_files = list_image_files(arguments.test, sample_count)
        test_tokens = tokenizer.encode(load_images(test_files, tokenizer.signal_type))
        test_features = extract_features(test_tokens)
        rows = store.read(range(len(store))).flatten(1)
        noise = torch.randn(sample_count, len(rows), generator=torch.Generator().manual_seed(0))
        baselines = {
            "training rows": rows[:: len(rows) // sample_count or 1][:sample_count],
            "Gaussian": rows.mean(0) + noise @ (rows - rows.mean(0)) / (len(rows) - 1) ** 0.5,
        }
        for name, baseline_rows in baselines.items():
            features = extract_features(baseline_rows.view(-1, *test_tokens.shape[1:]))
            print_result(name=name, frechet=compute_frechet_distance(test_features, features))
        _, distances = find_nearest_rows(store, test_tokens)
        print_result(name="unseen", to_nearest_row=float(distances.median()))
    for sampler, steps in (choice.split(":") for choice in arguments.samplers):
        start_time = time.perf_counter()
        tokens = prior.sample(sample_count, sampler=sampler, steps=int(steps))
        samples_per_second = sample_count / (time.perf_counter() - start_time)
        nearest_indices, distances = find_nearest_rows(store, tokens)
        if is_gaussian_process:
            score = {"covariance_error": compute_covariance_error(prior, tokens, arguments.test)}
        else:
            score = {"frechet": compute_frechet_distance(test_features, extract_features(tokens))}
        print_result(
            name=f"{sampler}:{steps}",
            **score,
            to_nearest_row=float(distances.median()),
            per_second=samples_per_second,
        )
    if arguments.plot:
        grid_rows = [
            visualization.render_token_previews(tokenizer, batch)
            for columns in (slice(0, 10), slice(10, 20))
            for batch in (tokens[columns], store.read(nearest_indices[columns]))
        ]
        Path(arguments.plot).write_bytes(visualization.make_image_grid(grid_rows))


if __name__ == "__main__":
    main()
