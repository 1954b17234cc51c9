"""The actor pool and distributed training, on a real Ray cluster."""

import os
import shlex
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.processes import wait_until
from jobs.cli.commands import execute_command
from jobs.cli.parser import build_parser
from pipeline.executors.base import WorkerTask
from pipeline.executors.placement import Placement
from pipeline.executors.ray_executor import RayExecutor
from pipeline.executors.reservation import Reservation
from pipeline.stages.fit.driver import fit_decoder
from pipeline.stages.tokenize.driver import tokenize_shards
from tests import data, docs
from tnf_core import Prior, TnfError, TokenStore
from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.config import BudgetSettings, RunSettings
from tnf_core.decoders import build_decoder
from tnf_core.io.storage import Storage
from tnf_core.ops.metrics import compute_mean_square
from tnf_core.training import distributed
from tnf_core.training.module import TrainingModule
from tnf_core.training.trainer import Trainer

TWO_WORKERS = RunSettings(workers=2, cpus=1, gpus=0)
EXECUTOR = RayExecutor(TWO_WORKERS)


def train_on_fixed_batch(device=None):
    """The gradient and the weights after two steps on 3 + 5 crops, or on all 8 at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tnf_core.ops.devices._CPU_HAS_BFLOAT16", False)
        torch.manual_seed(distributed.get_rank())
        decoder = build_decoder(data.make_config())
        module = decoder.recipe(data.InMemorySignals(range(40)))
        trainer = Trainer(module, decoder.config.train, None)
        images = data.make_images(range(8))
        local_images = (
            images.split([3, 5])[distributed.get_rank()]
            if distributed.get_world_size() == 2
            else images
        )
        module.compute_losses = lambda: compute_mean_square(
            decoder.compute_residuals(*decoder.project_signals(local_images), None)
        ).log()
        trainer.step()
        trainer.step()
    return {name: (p.detach(), p.grad) for name, p in decoder.named_parameters()}


def test_two_ranks_match_one_rank_on_the_combined_batch(ray):
    first, second = EXECUTOR.run_training(train_on_fixed_batch)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    single_rank = train_on_fixed_batch()
    assert single_rank["network.stem"][1].abs().max() > 1e-5
    for name, (weights, gradient) in single_rank.items():
        torch.testing.assert_close(
            first[name][1], gradient, atol=2e-3 * gradient.abs().max(), rtol=0
        )
        torch.testing.assert_close(first[name][0], weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("counts", "config"),
    [
        ([3, 500], data.make_config()),
        ([1], data.make_config()),
        (
            [40],
            data.make_config(
                "train.steps=9",
                "decoder.solve_steps=3",
                preset="image-attention",
                base=data.SMALL[:2],
            ),
        ),
    ],
    ids=["uneven", "one sample", "attention"],
)
def test_two_workers_fit_and_tokenize_every_sample(ray, tmp_path, counts, config):
    shards = data.find_shards([str(data.write_shards(tmp_path / "shards", *counts))])
    model, store = Storage(tmp_path / "model"), Storage(tmp_path / "store")
    fit_decoder(shards, model, config, EXECUTOR)
    tokenize_shards(shards, store, model, config, EXECUTOR)
    data.assert_store_contains(TokenStore.open(store.url), range(sum(counts)))


class FaultyWorker:
    def __init__(self, device):
        pass

    def run_task(self, behavior, marker):
        if behavior == "raises":
            raise TnfError("permanent error")
        if not marker.exists():
            marker.touch()
            if behavior == "hangs":
                time.sleep(999)
            elif behavior == "dies":
                os._exit(1)
        time.sleep(0.2)
        return os.getpid()


def test_pool_replaces_dead_and_stalled_actors_and_distributes_follow_up_tasks(ray, tmp_path):
    pids = []

    def make_task(behavior, on_result=pids.append):
        return WorkerTask(behavior, "run_task", (behavior, tmp_path / behavior), on_result)

    with RayExecutor(TWO_WORKERS.model_copy(update={"timeout": 3})).open_pool(FaultyWorker) as pool:
        pool.run_tasks([make_task("dies"), make_task("hangs"), make_task("succeeds")])
        assert len(pids) == 3
        pids.clear()
        pool.run_tasks(
            [make_task("succeeds", lambda _: [make_task("succeeds") for _ in range(150)])]
        )
        assert len(pids) == 150
        assert len(set(pids)) == 2
        with pytest.raises(TnfError, match="permanent error"):
            pool.run_tasks([make_task("raises")])


def test_task_does_not_use_up_its_attempts_on_actors_that_died_while_idle(
    ray, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipeline.executors.actor_pool._MAX_ATTEMPTS", 2)
    pids = []
    make_task = partial(
        WorkerTask, "task", "run_task", ("succeeds", tmp_path / "marker"), pids.append
    )
    with EXECUTOR.open_pool(FaultyWorker) as pool:
        while len(set(pids)) < 2:
            pool.run_tasks([make_task(), make_task()])
        killed_pids = set(pids)
        for pid in killed_pids:
            os.kill(pid, signal.SIGKILL)
        pool.run_tasks([make_task()])
    assert pids[-1] not in killed_pids


class DeepRegression(TrainingModule):
    """A model of several gradient buckets, of which one parameter has no gradient."""

    def __init__(self, inputs):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(800, 800) for _ in range(4)))
        self.model[1].unused = torch.nn.Parameter(torch.ones(3))
        self.optimizers = [torch.optim.SGD(self.model.parameters(), 1)]
        self.inputs, self.batch_size = inputs, 64

    def setup_training(self, step):
        pass

    def compute_losses(self):
        return self.model(self.inputs).square().sum(dim=1)

    def evaluate(self):
        return 0.0


def make_regression_inputs():
    return torch.randn(8, 800, generator=torch.Generator().manual_seed(0))


def compute_bucketed_gradient(split, device):
    module = DeepRegression(make_regression_inputs().split(split)[distributed.get_rank()])

    def raise_out_of_memory(_):
        if distributed.get_rank() and module.batch_size > 16:
            raise torch.OutOfMemoryError

    # In the first layer, so that the buckets of the later layers have already been sent.
    module.model[0].weight.register_hook(raise_out_of_memory)
    trainer = Trainer(module, BudgetSettings(steps=9), None)
    trainer.step()
    assert len(trainer._reducer._buckets) > 2
    return [parameter.grad for parameter in module.model.parameters()]


@pytest.mark.parametrize("split", [[3, 5], [8, 0]], ids=["out of memory", "empty batch"])
def test_bucketed_all_reduce_gives_the_clipped_mean_gradient(ray, split):
    reference = DeepRegression(make_regression_inputs())
    reference.compute_losses().mean().backward()
    torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 1)
    expected = [torch.zeros(3) if p.grad is None else p.grad for p in reference.model.parameters()]
    for actual in EXECUTOR.run_training(partial(compute_bucketed_gradient, split)):
        torch.testing.assert_close(actual, expected)


def inspect_rank(device):
    # An uneven pass over the data, which outlasts run.timeout.
    time.sleep(12 * distributed.get_rank())
    return (
        distributed.all_gather_object(distributed.get_rank()),
        device.type,
        os.environ["CUDA_VISIBLE_DEVICES"],
    )


def test_cpu_ranks_see_no_gpu_and_wait_for_a_slow_rank(ray):
    executor = RayExecutor(TWO_WORKERS.model_copy(update={"timeout": 8}))
    assert executor.run_training(inspect_rank) == [([0, 1], "cpu", "")] * 2


def raise_multiline_error(device):
    raise RuntimeError("NCCL error: unhandled system error\nLast error:\nNo space left in /dev/shm")


def test_training_error_is_reported_with_all_of_its_lines(ray, monkeypatch):
    monkeypatch.setattr("pipeline.executors.worker_group._MAX_ATTEMPTS", 1)
    with pytest.raises(TnfError, match="system error Last error: No space left in /dev/shm"):
        EXECUTOR.run_training(raise_multiline_error)


@pytest.mark.parametrize("stage", ["training", "pool"])
def test_waiting_for_resources_that_another_job_holds_times_out(ray, stage):
    executor = RayExecutor(TWO_WORKERS.model_copy(update={"resource_timeout": 1}))
    with Reservation(Placement(os.cpu_count(), 1, 0)) as other_job:
        wait_until(other_job.is_complete)
        with pytest.raises(TnfError, match=r"within run\.resource_timeout=1 s"):
            if stage == "training":
                executor.run_training(inspect_rank)
            else:
                with executor.open_pool(FaultyWorker) as pool:
                    pool.wait_for_worker()


def test_custom_signal_type_runs_through_both_jobs_and_distributed_sampling(
    ray, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(data.ROOT)
    monkeypatch.chdir(tmp_path)
    data.write_spectra(tmp_path / "spectra")
    for line in docs.extract_code_blocks("docs/extending.md", "sh")[0].splitlines():
        _, command, *arguments = shlex.split(line)
        budget = ["--steps", "16"] if command in ("run", "learn") else []
        execute_command(**vars(build_parser().parse_args([command, *arguments, *budget])))
    wavelengths, values = np.loadtxt("decoded/000007_07.spec", unpack=True)
    np.testing.assert_allclose(values, data.compute_spectrum(7, wavelengths), atol=0.02)
    prior = Prior.load("out")
    expected = prior.tokenizer.decode(prior.sample(16))[:, 0]
    actual = [np.loadtxt(file)[:, 1] for file in sorted((tmp_path / "samples").glob("[!.]*"))]
    np.testing.assert_allclose(actual, expected, atol=0.05)


def exit_outside_process(process_id, value):
    if os.getpid() != process_id:
        os._exit(1)
    return value


def test_storage_calls_run_on_the_cluster_and_survive_a_dying_task(ray):
    calls = [*[os.getpid] * 20, partial(exit_outside_process, os.getpid(), "repeated")]
    *process_ids, last_result = EXECUTOR.run_storage_calls(calls)
    assert os.getpid() not in process_ids
    assert (len(process_ids), last_result) == (20, "repeated")


def test_commits_and_verification_as_ray_tasks(
    ray, tnf, model, tmp_path, frequent_commits, monkeypatch
):
    monkeypatch.setattr("pipeline.executors.ray_executor._MAX_DRIVER_CALLS", 0)
    shards, store = data.find_shards([str(data.write_shards(tmp_path, 20, 30))]), tmp_path / "store"
    config = DecoderMetadata.read(Storage(model)).config
    manifest = tokenize_shards(shards, Storage(store), Storage(model), config, EXECUTOR)
    assert manifest.commits > 1
    data.assert_store_contains(TokenStore.open(store), range(50))
    (store / "tokens/c/3/0/0").unlink()
    assert "rows 12 to 15" in tnf("verify", store, "--set", "run.executor=ray", code=1).log
