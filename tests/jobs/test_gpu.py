"""Both jobs on CUDA: on the real GPU if the machine has one, and otherwise on a fake device."""

import numpy as np
import pytest
import torch

from benchmarks.device import MAX_PSNR_DIFFERENCE_DB, check_preset
from jobs.config_loader import list_presets
from tests import data
from tests.fake_cuda import enable_fake_cuda
from tests.jobs.test_kinds import RADIANCE, TINY_SCENES, save_arrays, write_scene

pytestmark = pytest.mark.slow

SHORT_TRAINING = ["train.gpu_batch=2", "train.steps=2", "decoder.solve_steps=2"]
TINY = [
    f"{network}.{size}"
    for network in ("prior", "encoder")
    for size in ("width=8", "depth=1", "batch=2")
]
IMAGES = ["signal.size=12", "tokens=4x8"]
POINTS = {"coords": np.array([[0.1, 0.2], [0.7, 0.4]]), "values": np.full((2, 3), 0.5)}
MASKED = np.where(np.eye(12)[..., None], np.nan, data.make_pixels(0, 12) / 255)
INCOMPLETE_SERIES = [
    np.where(np.arange(40) % 3, np.nan, 1),
    {"coords": [0.1, 0.6], "values": [1, 2]},
]
SINOGRAM = {"sinogram": np.full((3, 16), 0.1), "angles": np.arange(3)}
CASES = {
    "image-best": (
        None,
        [*IMAGES, "decoder.polish=2", "train.token_noise=0.1"],
        [],
        [MASKED, POINTS],
    ),
    "image": (None, ["signal.size=40", "tokens=4x8", "store.flips=true"], [], [POINTS]),
    "image-attention": (None, IMAGES, ["encoder.kind=attn-lnp", "prior.objective=ddpm"], [MASKED]),
    "series": ("gp-rbf", [], [], INCOMPLETE_SERIES),
    "series-attention": (
        "gp-rbf",
        [],
        ["encoder.kind=lnp", "encoder.objective=npvi"],
        INCOMPLETE_SERIES,
    ),
    "ct": ("phantoms", ["signal.size=16", "tokens=4x8"], [], [SINOGRAM]),
    "radiance": ("cars", RADIANCE, [], None),
    "lightfield": ("cars", TINY_SCENES, [], None),
}


def count_gpu_operations(tnf, command):
    if torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.reset_accumulated_memory_stats()
        tnf(*command)
        return torch.cuda.memory_stats()["allocation.all.allocated"]
    with enable_fake_cuda() as gpu:
        tnf(*command)
    return gpu.gpu_call_count


@pytest.mark.parametrize("preset", CASES)
def test_every_command_keeps_its_tensors_on_one_device(tnf, tmp_path, monkeypatch, preset):
    guidance = 2 if preset.startswith("image") else 1  # Only the images have labels.
    generator, fit_settings, learn_settings, observed = CASES[preset]
    shards, store = tmp_path / "shards", tmp_path / "tokens.zarr"
    if generator:
        tnf("pack", f"generate:{generator}", shards, "--count=10", "--size=16")
    else:
        data.write_shards(shards, 10)
    observations_directory = (
        save_arrays(tmp_path / "in", observed)
        if observed
        else write_scene(tmp_path / "in", "srn", 2)
    )
    monkeypatch.setattr("tnf_core.prior.inference.SOLVER_STEPS", 2)
    monkeypatch.setattr("tnf_core.prior.inference.DDPM_STEPS", 2)
    monkeypatch.setattr("tnf_core.prior.guidance._ITERATIONS", 2)
    for command in [
        (
            "run",
            shards,
            tmp_path,
            "--preset",
            preset,
            *data.to_set_flags(*fit_settings, *SHORT_TRAINING),
        ),
        ("learn", store, tmp_path, "--steps=2", *data.to_set_flags(*TINY, *learn_settings)),
        ("sample", tmp_path, tmp_path / "samples", "--count=2", f"--guidance={guidance}"),
        (
            "infer",
            tmp_path,
            observations_directory,
            tmp_path / "inferred",
            "--refine=2",
            "--samples=1",
        ),
        ("decode", store, tmp_path / "decoded", "--limit=1"),
    ]:
        assert count_gpu_operations(tnf, command) > 20, command[0]


def test_fake_cuda_rejects_mixed_devices():
    with enable_fake_cuda():
        on_cpu, on_gpu = torch.ones(2), torch.ones(2).to("cuda") * 2
        assert on_gpu.is_cuda and not on_gpu.cpu().is_cuda and not on_cpu.is_cuda
        for invalid_operation in (
            lambda: on_cpu + on_gpu,
            on_gpu.numpy,
            lambda: on_cpu[on_gpu.long() - 1],
        ):
            with pytest.raises(AssertionError):
                invalid_operation()


@pytest.mark.parametrize("preset", list_presets())
def test_preset_agrees_with_the_cpu(tmp_path, preset):
    if preset != "series" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    results = check_preset(preset, tmp_path, 2, {"run.executor": "inline"})
    assert results["deviation"] <= MAX_PSNR_DIFFERENCE_DB
