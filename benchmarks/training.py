"""Training throughput of the decoder and the prior on one and two ranks, one core each.

Two ranks are timed with bucketed all-reduce, and with a single all-reduce after the backward pass.
"""

import argparse
import os
import sys
import tempfile
import time
from datetime import timedelta
from statistics import median

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.common import print_result
from pipeline.inputs.discovery import find_shards
from pipeline.stages.fit.dataset import ShardDataset
from tnf_core import TokenStore
from tnf_core.config import BudgetSettings
from tnf_core.decoders import build_decoder
from tnf_core.learn_config import PriorSettings
from tnf_core.ops.devices import configure_process
from tnf_core.prior.denoiser import Denoiser
from tnf_core.prior.training import PriorTraining, resolve_prior_settings
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.training import distributed, gradients
from tnf_core.training.module import TrainingModule
from tnf_core.training.trainer import Trainer

_CPU = torch.device("cpu")
# The decoder fills its pool of signals during its first 32 steps.
_WARMUP_STEPS = {"decoder": 36, "prior": 2}


def build_training(network: str, arguments: argparse.Namespace) -> TrainingModule:
    """Return the training module of an untrained `network`, "decoder" or "prior", on the CPU."""
    store = TokenStore.open(arguments.store)
    config = store.manifest.config
    if network == "decoder":
        shards = find_shards([arguments.images], config.signal.list_extensions())
        return build_decoder(config).recipe(
            ShardDataset(shards, config, distributed.get_rank(), distributed.get_world_size())
        )
    settings = resolve_prior_settings(PriorSettings(), config.tokens[0], _CPU)
    return PriorTraining(
        Denoiser(settings, config.tokens, 0), settings, TokenDataset(store, 8, 0), []
    )


def measure_rank(
    rank: int, world_size: int, rendezvous_path: str, arguments: argparse.Namespace
) -> None:
    """Time training steps as one rank. Rank 0 prints the examples per second of each mode."""
    configure_process(1)
    store = dist.FileStore(rendezvous_path, world_size)
    distributed.init_process_group(store, rank, world_size, _CPU, timedelta(minutes=10))
    bucket_sizes = {"bucketed": gradients._MIN_BUCKET_ELEMENTS, "single": sys.maxsize}
    for network in arguments.networks:
        module, trainers = build_training(network, arguments), {}
        for mode, gradients._MIN_BUCKET_ELEMENTS in bucket_sizes.items():
            trainers[mode] = Trainer(module, BudgetSettings(steps=10**6, minutes=None), None)
        for _ in range(_WARMUP_STEPS[network]):
            trainers["single"].step()
        # The modes alternate, so that changes of the machine's speed affect both.
        seconds: dict[str, list[float]] = {mode: [] for mode in trainers}
        for mode in [*trainers] * arguments.steps:
            start_time = time.perf_counter()
            trainers[mode].step()
            seconds[mode].append(time.perf_counter() - start_time)
        if not rank:
            examples_per_second = {
                mode: world_size * module.batch_size / median(seconds[mode]) for mode in seconds
            }
            print_result(network=network, ranks=world_size, **examples_per_second)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="the images that the store was created from")
    parser.add_argument("store")
    parser.add_argument("--networks", nargs="+", choices=_WARMUP_STEPS, default=[*_WARMUP_STEPS])
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each mode")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for world_size in (1, 2):
        with tempfile.TemporaryDirectory() as directory:
            rank_arguments = (world_size, f"{directory}/rendezvous", arguments)
            torch.multiprocessing.spawn(measure_rank, rank_arguments, world_size)


if __name__ == "__main__":
    main()
