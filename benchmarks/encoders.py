"""Accuracy of an encoder on test signals against simple estimators, or of posterior samples."""

import argparse
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import scenes
from benchmarks.common import list_image_files, load_images, print_result
from benchmarks.series import generate_functions
from tnf_core import Encoder, Prior
from tnf_core.evaluation import visualization
from tnf_core.evaluation.encoder_scores import project_images
from tnf_core.evaluation.metrics import compute_coverage
from tnf_core.forward import Observed
from tnf_core.ops.devices import configure_process, select_device
from tnf_core.ops.metrics import compute_psnr
from tnf_core.synthetic import gaussian_process, phantoms

_RIDGE_PENALTIES = (0.03, 0.3, 3)


def compute_clamped_psnr(estimates: Tensor, truth: Tensor) -> float:
    """Return the mean PSNR of a batch of `estimates`, clamped to [0, 1], against `truth`."""
    return float(compute_psnr(estimates.cpu().clamp(0, 1), truth).mean())


def generate_phantoms(seed: int, phantom_count: int, size: int) -> Tensor:
    """Return (phantom_count, 1, size, size) synthetic CT slices."""
    rngs = (np.random.default_rng([seed, index]) for index in range(phantom_count))
    images = np.stack([phantoms.sample_phantom(rng, size) for rng in rngs])
    return torch.from_numpy(images)[:, None]


def predict_with_ridge(train: Tensor, observed: Observed) -> Tensor:
    """Reconstruct images from the projections `observed` by ridge regression on `train` images.

    The penalty is selected on the first 10% of `train`.
    """
    projections = project_images(train, observed.shape[1]).values.flatten(1)
    mean_projection, mean_image = projections.mean(0), train.mean(0)
    validation_count = len(train) // 10

    def predict_images(inputs: Tensor, train_start: int, penalty: float) -> Tensor:
        centered = projections[train_start:] - mean_projection
        gram = centered.T @ centered + penalty * torch.eye(len(mean_projection))
        weights = torch.linalg.solve(gram, (inputs - mean_projection).T).T @ centered.T
        return mean_image + torch.tensordot(weights, train[train_start:], 1)

    def compute_validation_psnr(penalty: float) -> float:
        estimates = predict_images(projections[:validation_count], validation_count, penalty)
        return compute_clamped_psnr(estimates, train[:validation_count])

    best_penalty = max(_RIDGE_PENALTIES, key=compute_validation_psnr)
    return predict_images(observed.values.flatten(1), 0, best_penalty)


def evaluate_ct(encoder: Encoder, arguments: Namespace) -> None:
    """Print the PSNR and the coverage on phantoms, given 1, 2, 4 and 8 projections."""
    size = encoder.tokenizer.signal_type.size[0]
    truth = generate_phantoms(arguments.seed, arguments.count, size)
    train = generate_phantoms(0, 2048, size) if arguments.baselines else None
    for view_count in (1, 2, 4, 8):
        observed, metrics = project_images(truth, view_count), {}
        _, mean, std = encoder.infer(observed)
        if arguments.refine:
            refined = encoder.infer(observed, arguments.refine).mean
            metrics["refined"] = compute_clamped_psnr(refined, truth)
        if train is not None:
            metrics["ridge"] = compute_clamped_psnr(predict_with_ridge(train, observed), truth)
        print_result(
            views=view_count,
            psnr=compute_clamped_psnr(mean, truth),
            covered=compute_coverage(mean, std, truth, truth > 0),
            **metrics,
        )


def predict_with_gaussian(train: Tensor, images: Tensor, is_missing: Tensor) -> Tensor:
    """Replace `images[is_missing]` by the conditional mean of a Gaussian fitted to `train`."""
    train, estimates = train.flatten(1), images.flatten(1).clone()
    mean, covariance = train.mean(0), train.T.cov()
    for estimate, is_observed in zip(estimates, ~is_missing.flatten(1), strict=True):
        jitter = 1e-5 * torch.eye(int(is_observed.sum()))
        observed_covariance = covariance[is_observed][:, is_observed] + jitter
        weights = torch.linalg.solve(observed_covariance, (estimate - mean)[is_observed])
        estimate[~is_observed] = (mean + covariance[:, is_observed] @ weights)[~is_observed]
    return estimates.view_as(images)


def evaluate_images(encoder: Encoder, arguments: Namespace) -> None:
    """Print the PSNR and the coverage given 10 to 30% of the pixels, and the PSNR given all."""
    tokenizer = encoder.tokenizer
    truth = load_images(list_image_files(arguments.test, arguments.count), tokenizer.signal_type)
    is_missing = torch.rand_like(truth[:, :1]) > 0.1 + 0.2 * torch.rand(len(truth), 1, 1, 1)
    observed, is_missing = truth.masked_fill(is_missing, torch.nan), is_missing.expand_as(truth)
    _, mean, std = encoder.infer(observed)
    metrics = {
        "psnr": compute_clamped_psnr(mean, truth),
        "covered": compute_coverage(mean, std, truth, is_missing),
    }
    if arguments.refine:
        refined = encoder.infer(observed, arguments.refine).mean
        metrics["refined"] = compute_clamped_psnr(refined, truth)
    if arguments.baselines:
        train = load_images(list_image_files(arguments.baselines), tokenizer.signal_type)
        estimates = predict_with_gaussian(train, truth, is_missing)
        metrics["gaussian"] = compute_clamped_psnr(estimates, truth)
    print_result(pixels="10 to 30%", **metrics)
    solver_reconstruction = tokenizer.decode(tokenizer.encode(truth))
    print_result(
        pixels="all",
        psnr=compute_clamped_psnr(encoder.infer(truth).mean, truth),
        solver=compute_clamped_psnr(solver_reconstruction, truth),
    )


def evaluate_scenes(encoder: Encoder, arguments: Namespace) -> None:
    """Print the PSNR and the coverage on test views of generated cars, given 1 and 2 views."""
    signal_type = encoder.tokenizer.signal_type
    input_views, test_views = (
        scenes.generate_scenes(signal_type, arguments.seed, arguments.count, use_test_views)
        for use_test_views in (False, True)
    )
    truth = test_views.fill_missing().unflatten(2, (*signal_type.size, 3)).movedim(-1, 2)
    is_foreground = (truth < 1).any(dim=2, keepdim=True).expand_as(truth)
    baseline_psnr = scenes.compute_mean_scene_psnr(signal_type, test_views)
    print_result(name="the mean scene", psnr=baseline_psnr)
    cameras = test_views.sensors[0]
    for view_count in (1, 2):
        observed = input_views.gather_measurements(torch.arange(view_count)[None])
        _, mean, std = encoder.infer(observed, 0, cameras)
        metrics = {
            "psnr": scenes.compute_view_psnr(mean, test_views),
            "covered": compute_coverage(mean, std, truth, is_foreground),
        }
        if arguments.refine:
            refined = encoder.infer(observed, arguments.refine, cameras).mean
            metrics["refined"] = scenes.compute_view_psnr(refined, test_views)
        print_result(views=view_count, **metrics)


def compute_exact_posterior(kernel: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (L,) posterior mean and standard deviation of the Gaussian process `kernel`.

    `values` is (L,), with NaN at the unobserved positions.
    """
    positions, is_observed = (np.arange(len(values)) + 0.5) / len(values), values.isfinite()
    covariance = torch.from_numpy(gaussian_process.compute_covariance(kernel, positions, positions))
    cross_covariance = covariance[is_observed]
    jitter = 1e-8 * torch.eye(int(is_observed.sum()))
    gain = torch.linalg.solve(cross_covariance[:, is_observed] + jitter, cross_covariance).T
    variances = (covariance - gain @ cross_covariance).diagonal()
    return (gain @ values[is_observed].double()).float(), variances.clamp_min(0).sqrt().float()


def mask_random_points(truth: Tensor, observed_counts: Tensor) -> Tensor:
    """Return (B, 1, L) `truth` with NaN at all but `observed_counts` points, (B,) or scalar."""
    is_missing = torch.rand_like(truth).argsort(dim=2) >= observed_counts.view(-1, 1, 1)
    return truth.masked_fill(is_missing, torch.nan)


def evaluate_series(encoder: Encoder, arguments: Namespace) -> None:
    """Print the RMSE of the encoder and of the exact posterior mean, by observed point count."""
    kernel = arguments.test
    truth = generate_functions(kernel, arguments.seed, arguments.count)
    for min_count, max_count in ((3, 50), (3, 10), (10, 25), (25, 50)):
        observed = mask_random_points(truth, torch.randint(min_count, max_count + 1, (len(truth),)))
        exact_means = [compute_exact_posterior(kernel, series[0])[0] for series in observed]
        _, mean, std = encoder.infer(observed)
        encoder_rmse, exact_rmse = (
            float((estimates.cpu() - truth).square().mean().sqrt())
            for estimates in (mean, torch.stack(exact_means)[:, None])
        )
        print_result(
            points=f"{min_count} to {max_count}",
            rmse=encoder_rmse,
            exact=exact_rmse,
            ratio=encoder_rmse / exact_rmse,
            covered=compute_coverage(mean, std, truth, observed.isnan()),
        )


def evaluate_series_posterior(prior: Prior, arguments: Namespace) -> None:
    """Print the errors of the posterior samples' moments against the exact posterior."""
    kernel, observed_counts = arguments.test, torch.tensor([3, 8, 20])
    masked = mask_random_points(generate_functions(kernel, arguments.seed, 3), observed_counts)
    for observed_count, observed in zip(observed_counts.tolist(), masked, strict=True):
        tokens = prior.sample(arguments.samples, given=observed[None])
        samples = prior.tokenizer.decode(tokens)[:, 0].cpu()
        mean, std = compute_exact_posterior(kernel, observed[0])
        print_result(
            points=observed_count,
            mean_error=float((samples.mean(0) - mean).norm() / std.norm()),
            by_chance=arguments.samples**-0.5,
            std_error=float((samples.std(0) - std).norm() / std.norm()),
            misfit=float((samples - observed).abs().nan_to_num().max()),
        )


def evaluate_image_posterior(prior: Prior, arguments: Namespace) -> None:
    """Sample given 2 CT projections or an image's top half, and plot the truth and the samples."""
    tokenizer, signal_type = prior.tokenizer, prior.tokenizer.signal_type
    is_ct = signal_type.kind == "ct"
    if is_ct:
        images = generate_phantoms(arguments.seed, 3, signal_type.size[0])
    else:
        images = load_images(list_image_files(arguments.test, 5), signal_type)
    grid_rows = []
    for truth in images.split(1):
        height = truth.shape[2]
        top_half = truth.clone().index_fill_(2, torch.arange(height // 2, height), torch.nan)
        observed = tokenizer.to_observed(project_images(truth, 2) if is_ct else top_half)
        tokens = prior.sample(arguments.samples, given=observed)
        observed_psnr = tokenizer.decoder.compute_observed_psnr(tokens, observed)
        print_result(
            psnr_of_observations=float(observed_psnr.mean()),
            spread_of_samples=float(tokenizer.decode(tokens).std(0).mean()),
        )
        references = [truth] if is_ct else [truth, top_half]
        previews = [visualization.render_preview(signal_type, image[0]) for image in references]
        grid_rows.append([*previews, *visualization.render_token_previews(tokenizer, tokens)])
    Path(arguments.plot).write_bytes(visualization.make_image_grid(grid_rows))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run_directory", help="the output of `tnf learn` on phantoms, cars, functions or images"
    )
    parser.add_argument("test", nargs="?", help="a directory of test images, or rbf, or matern")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="the generator seed; training used 0")
    parser.add_argument("--refine", type=int, default=0, metavar="STEPS")
    parser.add_argument("--baselines", nargs="?", const=".", metavar="TRAINING_IMAGES")
    parser.add_argument("--samples", type=int, help="evaluate this many posterior samples instead")
    parser.add_argument("--plot", default="posterior.png")
    arguments = parser.parse_args()
    configure_process(1)
    torch.manual_seed(0)
    if arguments.samples:
        prior = Prior.load(arguments.run_directory, select_device())
        if prior.tokenizer.signal_type.kind == "series":
            evaluate_series_posterior(prior, arguments)
        else:
            evaluate_image_posterior(prior, arguments)
    else:
        encoder = Encoder.load(arguments.run_directory, select_device())
        evaluators = {"ct": evaluate_ct, "image": evaluate_images, "series": evaluate_series}
        evaluators.get(encoder.tokenizer.signal_type.kind, evaluate_scenes)(encoder, arguments)


if __name__ == "__main__":
    main()
