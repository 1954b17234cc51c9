"""Novel-view PSNR of a fitted model, on generated test cars or on a given scene."""

import argparse
import time
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import print_result
from tnf_core import Tokenizer
from tnf_core.forward import Observed
from tnf_core.kinds import Kind
from tnf_core.ops.devices import configure_process, select_device
from tnf_core.ops.metrics import compute_psnr
from tnf_core.synthetic import cars

_TEST_VIEW_COUNT = 8
_BASELINE_SCENE_COUNT = 128


def generate_scenes(
    signal_type: Kind, seed: int, scene_count: int, use_test_views: bool
) -> Observed:
    """Return the first `scene_count` cars of `tnf pack generate:cars --seed SEED` as one batch.

    With `use_test_views`, all cars are rendered from the same test poses instead of their own.
    """

    def generate_files() -> Iterable[bytes]:
        poses = cars.sample_poses(np.random.default_rng(12345), _TEST_VIEW_COUNT)
        size = signal_type.size[0]
        for index in range(scene_count):
            rng = np.random.default_rng([seed, index])
            if use_test_views:
                yield cars.render_scene_file(list(cars.sample_car(rng)), poses, size)
            else:
                yield cars.generate_file(rng, size)

    scenes = [signal_type.read(file, "npz").signal for file in generate_files()]
    return Observed.concat_batches(scenes, torch.device("cpu"))  # type: ignore[arg-type]


def compute_view_psnr(views: Tensor, truth: Observed) -> float:
    """Return the mean PSNR per view of (B, V, 3, H, W) `views` against `truth`. B may be 1."""
    values = views.cpu().movedim(2, -1).flatten(2).expand(truth.shape)
    return float(compute_psnr(values.flatten(0, 1), truth.fill_missing().flatten(0, 1)).mean())


def compute_mean_scene_psnr(signal_type: Kind, truth: Observed) -> float:
    """Return the PSNR against the test views `truth` of a baseline: the mean of training cars."""
    training_scenes = generate_scenes(signal_type, 0, _BASELINE_SCENE_COUNT, True)
    mean = training_scenes.fill_missing().mean(dim=0, keepdim=True)
    return compute_view_psnr(mean.unflatten(2, (*signal_type.size, 3)).movedim(-1, 2), truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--scene", nargs=2, metavar=("INPUT", "TEST"), help="views of a scene, to replace the cars"
    )
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--seed", type=int, default=1, help="the generator seed; training used 0")
    arguments = parser.parse_args()
    configure_process(1)
    tokenizer = Tokenizer.load(arguments.model, select_device())
    if arguments.scene:
        input_views, test_views = map(tokenizer.read, arguments.scene)
    else:
        input_views, test_views = (
            generate_scenes(tokenizer.signal_type, arguments.seed, arguments.count, use_test_views)
            for use_test_views in (False, True)
        )
    assert isinstance(test_views, Observed)
    test_views = Observed.concat_batches([test_views], torch.device("cpu"))
    start_time = time.perf_counter()
    tokens = tokenizer.encode(input_views).half().cpu()
    seconds = time.perf_counter() - start_time
    rendered_views = tokenizer.decode(tokens, cameras=test_views.sensors[0])
    metrics = {
        "psnr": compute_view_psnr(rendered_views, test_views),
        "seconds_a_scene": seconds / len(tokens),
    }
    if not arguments.scene:
        metrics["mean_image"] = compute_mean_scene_psnr(tokenizer.signal_type, test_views)
    print_result(**metrics)


if __name__ == "__main__":
    main()
