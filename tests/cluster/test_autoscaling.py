"""Ray's real autoscaler on its fake node provider, with the node types and commands of `infra/`."""

import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import s3fs
import torch
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider

from benchmarks.processes import (
    find_processes,
    list_process_tree,
    start_command,
    wait_for_exit,
    wait_until,
)
from tests import data
from tests.cluster.servers import BUCKET, RayCluster, upload_directory
from tests.test_infra import ROOT, load_infra_file
from tnf_core import Encoder, Prior, TokenStore
from tnf_core.artifacts.filenames import CHECKPOINT_FILE

HEAD_TYPE, HEAD_ID = node_provider.FAKE_HEAD_NODE_TYPE, node_provider.FAKE_HEAD_NODE_ID


def read_kuberay_node_types(name):
    cluster = load_infra_file(name)["spec"]["rayClusterSpec"]
    head_cpus = int(cluster["headGroupSpec"]["rayStartParams"]["num-cpus"])
    node_types = {HEAD_TYPE: {"resources": {"CPU": head_cpus}}}
    for group in cluster["workerGroupSpecs"][:1]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        node_types[group["groupName"]] = {
            "resources": {"CPU": int(limits["cpu"]), "GPU": int(limits["nvidia.com/gpu"])},
            "min_workers": group["minReplicas"],
            "max_workers": group["maxReplicas"],
        }
    return node_types


def read_aws_node_types():
    cluster = load_infra_file("aws-cluster.yaml")
    node_types = cluster["available_node_types"]
    return {HEAD_TYPE: node_types.pop(cluster["head_node_type"]), **node_types}


def replace_gpus_by_one_cpu(node_types):
    return {
        name: node_type | {"resources": {"CPU": 1}} if name != HEAD_TYPE else node_type
        for name, node_type in node_types.items()
    }


@contextmanager
def start_autoscaling_cluster(node_types, env, version=2):
    command_keys = ["initialization", "setup", "head_setup", "worker_setup"]
    config = {
        **{f"{key}_commands": [] for key in [*command_keys, "head_start_ray", "worker_start_ray"]},
        "cluster_name": "test",
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "max_workers": sum(node_type.get("max_workers", 0) for node_type in node_types.values()),
        "head_node_type": HEAD_TYPE,
        "available_node_types": {
            name: {"max_workers": 0, "node_config": {}, **node_type}
            | {"resources": node_type["resources"] | {"object_store_memory": 100_000_000}}
            for name, node_type in node_types.items()
        },
        "provider": {
            "type": "external",
            "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": HEAD_ID,
        },
    }
    head_env = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        # Otherwise each node starts a Python process for each of its pretended CPUs.
        "RAY_enable_worker_prestart": "0",
    }
    with RayCluster(head_env | env) as cluster:
        (path := cluster.directory / "cluster.yaml").write_text(yaml.safe_dump(config))
        options = ["--head", "--dashboard-host=127.0.0.1", f"--autoscaling-config={path}"]
        head_cpus = node_types[HEAD_TYPE]["resources"]["CPU"]
        cluster.head = cluster.start_node(["ray"], "127.0.0.1", *options, cpus=head_cpus)
        cluster.env = cluster.node_env | {"RAY_ADDRESS": "127.0.0.1:6379"}
        yield cluster


def submit_rayjob(cluster, name, *overrides):
    """Submit the entrypoint of a RayJob. Later options replace its earlier ones."""
    entrypoint = [*shlex.split(load_infra_file(name)["spec"]["entrypoint"]), *map(str, overrides)]
    submit = ["ray", "job", "submit", "--runtime-env", ROOT / "infra/runtime-env.yaml", "--"]
    return subprocess.Popen(
        [*submit, *entrypoint],
        env=cluster.node_env | {"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def preempt_training_node(cluster):
    rank, *_ = find_processes(cluster.head, "ray::RankActor")
    raylet = next(parent for parent in rank.parents() if parent.name() == "raylet")
    for process in [*raylet.children(recursive=True), raylet]:
        process.kill()


@pytest.fixture
def fit_command(tmp_path):
    shards = data.write_shards(tmp_path / "shards", 20)
    return ["fit", shards, tmp_path / "model", *data.to_set_flags(*data.SMALL)]


@pytest.fixture
def empty_bucket(minio):
    yield
    s3fs.S3FileSystem().rm(["my-bucket/shards", "my-bucket/run"], recursive=True)


@pytest.mark.usefixtures("empty_bucket")
def test_rayjobs_grow_an_empty_cluster_and_regrow_after_preemption(minio, tmp_path, fit_command):
    upload_directory(data.write_shards(tmp_path / "input", 30, 40), "shards")
    node_types = replace_gpus_by_one_cpu(read_kuberay_node_types("rayjob.yaml"))
    with start_autoscaling_cluster(node_types, minio.env) as cluster:
        assert "cannot provide" in wait_for_exit(
            start_command(*fit_command, "--workers", 9, env=cluster.env), 1
        )

        small = data.to_set_flags(*data.SMALL[:-1])
        job = submit_rayjob(cluster, "rayjob.yaml", "--workers", 2, "--minutes", 1, *small)
        wait_until(lambda: time.sleep(0.2) or BUCKET.get_revision(f"run/model/{CHECKPOINT_FILE}"))
        preempt_training_node(cluster)
        log = wait_for_exit(job)
        world_sizes = re.findall(r"training on (\d) x 1 CPU", log)
        assert len(world_sizes) > 1, log
        assert world_sizes[0] == world_sizes[-1] == "2", log
        data.assert_store_contains(TokenStore.open(f"{BUCKET.url}/run/tokens.zarr"), range(70))

        batches = data.to_set_flags("prior.batch=4", "encoder.batch=1")
        wait_for_exit(
            submit_rayjob(cluster, "rayjob-learn.yaml", "--workers", 2, "--steps", 2, *batches)
        )
    for network in (Prior, Encoder):
        assert network.load(f"{BUCKET.url}/run").metadata.history[-1]["step"] == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")
@pytest.mark.usefixtures("isolated_network")
def test_jobs_wait_for_gpu_nodes_and_never_fall_back_to_cpus(fit_command, model, tmp_path):
    node_types = read_aws_node_types()
    node_types[HEAD_TYPE]["resources"] = {"CPU": 2}
    with pytest.raises(RuntimeError) as driver_error:
        torch.cuda.init()
    reason = str(driver_error.value)[:30]
    with start_autoscaling_cluster(node_types, {}) as cluster:
        log = wait_for_exit(start_command(*fit_command, env=cluster.env), 1)
        assert "training on 1 x 16 CPU and 1 GPU" in log
        assert reason in log

        fractions = ["--workers", 8, "--set", "run.gpus=0.25"]
        assert "on 2 x 16 CPU and 1 GPU" in wait_for_exit(
            start_command(*fit_command, *fractions, env=cluster.env), 1
        )
        tokenize = ["tokenize", fit_command[1], tmp_path / "store", "--model", model]
        assert reason in wait_for_exit(
            start_command(*tokenize, "--workers", 1, "--set", "run.cpus=2", env=cluster.env), 1
        )


@pytest.mark.usefixtures("isolated_network")
def test_autoscaler_version_1_grows_the_cluster(fit_command):
    node_types = replace_gpus_by_one_cpu(read_aws_node_types())
    with start_autoscaling_cluster(node_types, {}, version=1) as cluster:
        log = wait_for_exit(start_command(*fit_command, "--set", "run.gpus=0", env=cluster.env))
    assert "training on 1 x 1 CPU" in log


@pytest.mark.usefixtures("isolated_network")
def test_waiting_for_nodes_is_logged_and_times_out(fit_command):
    with start_autoscaling_cluster(read_aws_node_types(), {}) as cluster:
        (autoscaler,) = (
            process
            for process in list_process_tree(cluster.head)
            if any(word.endswith("autoscaler/v2/monitor.py") for word in process.cmdline())
        )
        autoscaler.suspend()
        log = wait_for_exit(
            start_command(*fit_command, "--set", "run.resource_timeout=7", env=cluster.env), 1
        )
    assert re.search(r"waiting for the cluster .* of 7 s \(run.resource_timeout\)", log)
    assert "no worker of 1 x 1 CPU and 1 GPU within run.resource_timeout=7" in log


STARVED_POOL_SCRIPT = """
import time
from pipeline.executors import staged_pool
from pipeline.executors.base import WorkerTask
from pipeline.executors.cluster import connect_to_cluster
from pipeline.executors.lazy_ray import ray
from pipeline.executors.placement import Placement
from tnf_core.config import RunSettings

class Worker:
    def __init__(self, submit):
        self.submit = submit

    def get_node_resources(self):
        self.submit(0.1)()
        node_id = ray.get_runtime_context().get_node_id()
        return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)

staged_pool._WARM_UP_SECONDS, settings, results = 0, RunSettings(workers=1), []
with (
    connect_to_cluster(settings),
    staged_pool.StagedPool(Worker, lambda _: time.sleep, Placement(1, 1, 0), settings) as pool,
):
    while not any("decode" in resources for resources in results):
        pool.record_load(1.5, 1)
        pool.run_tasks(WorkerTask("", "get_node_resources", (), results.append) for _ in range(4))
    print("GPUs:", ray.cluster_resources().get("GPU", 0))
"""


@pytest.mark.usefixtures("isolated_network")
def test_slow_decoding_adds_cpu_nodes_and_no_gpu_node():
    node_types = read_aws_node_types()
    node_types[HEAD_TYPE]["resources"] = {"CPU": 1}
    node_types["spot-cpu"]["resources"] = {"CPU": 1, "decode": 1}
    with start_autoscaling_cluster(node_types, {}) as cluster:
        command = [sys.executable, "-c", STARVED_POOL_SCRIPT]
        output = subprocess.check_output(command, env=cluster.node_env | cluster.env, timeout=240)
    assert b"GPUs: 0" in output
