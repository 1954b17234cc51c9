"""The number and the size of workers, their GPUs, and their compute dtype."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from pipeline.executors.placement import (
    Placement,
    compute_decoder_count,
    compute_placement,
    merge_workers_per_gpu,
)
from pipeline.executors.rank_actor import RankLocation, list_node_gpus
from tnf_core.config import RunSettings
from tnf_core.ops import devices
from tnf_core.training import distributed

GPU_NODE = {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("settings", "gpus", "nodes", "is_autoscaling", "expected"),
    [
        ({}, 0, [{"CPU": 8}], False, (8, 1)),
        ({}, 0, [{"CPU": 8, "memory": 5 << 30}], False, (4, 2)),
        ({"workers": 2}, 0, [{"CPU": 8}], False, (2, 4)),
        ({"workers": 2}, 0, [{"CPU": 8}], True, (2, 1)),
        ({}, 1, [{"CPU": 4}, GPU_NODE, GPU_NODE], False, (8, 8)),
        ({}, 1, [{"GPU": 1}, GPU_NODE], False, (4, 8)),
        ({}, 0.5, [GPU_NODE], False, (8, 4)),
        ({}, 0, [GPU_NODE], False, (32, 1)),
        ({"workers": 12}, 1, [{}, GPU_NODE], True, (12, 8)),
    ],
)
def test_placement_fills_the_nodes(settings, gpus, nodes, is_autoscaling, expected):
    actual = compute_placement(RunSettings(**settings), gpus, nodes, is_autoscaling)
    assert actual == Placement(*expected, gpus)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": 8, "gpus": 0.25}, {"workers": 2, "gpus": 1}),
        ({"workers": 5, "gpus": 0.4, "cpus": 3}, {"workers": 3, "gpus": 1, "cpus": 6}),
        ({"workers": 2, "gpus": 0.25, "cpus": 3}, {"workers": 1, "gpus": 1, "cpus": 6}),
        ({"gpus": 0.5}, {"gpus": 1}),
        ({"workers": 8, "gpus": 0}, {"workers": 8, "gpus": 0}),
    ],
)
def test_training_uses_as_many_gpus_as_fractional_workers_would(settings, expected):
    assert merge_workers_per_gpu(RunSettings(**settings)) == RunSettings(**expected)


def test_rank_sees_the_gpus_of_all_ranks_on_its_node():
    locations = [RankLocation("a", "3"), RankLocation("b", "0"), RankLocation("a", "1")]
    assert [list_node_gpus(locations, rank) for rank in range(3)] == [["1", "3"], ["0"], ["1", "3"]]


def assert_agreed_dtype(rank, path, has_bfloat16, expected):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    devices._CPU_HAS_BFLOAT16, device = has_bfloat16[rank], torch.device("cpu")
    distributed.init_process_group(dist.FileStore(path, 2), rank, 2, device, timedelta(minutes=1))
    assert devices.select_compute_dtype(device) == expected
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("has_bfloat16", "expected"), [((True, False), torch.float32), ((True, True), torch.bfloat16)]
)
def test_ranks_use_bfloat16_only_if_all_support_it(tmp_path, has_bfloat16, expected):
    arguments = (str(tmp_path / "store"), has_bfloat16, expected)
    torch.multiprocessing.spawn(assert_agreed_dtype, arguments, nprocs=2)


@pytest.mark.parametrize(
    ("current_count", "needed_count", "expected_count"),
    [(16, 16, 20), (16, 100, 32), (16, 11, 16), (16, 4, 5), (4, 0, 1)],
)
def test_decoder_count(current_count, needed_count, expected_count):
    assert compute_decoder_count(current_count, needed_count) == expected_count
