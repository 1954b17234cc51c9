"""Static checks of the cluster configurations and the Dockerfile in `infra/`."""

import json
import os
import re
import shlex
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.docker import docker_start_cmds
from ray.autoscaler._private.kuberay.autoscaling_config import _get_custom_resources
from ray.autoscaler._private.util import prepare_config

from jobs.cli.parser import build_parser
from pipeline.executors.placement import DECODE_RESOURCE

ROOT = Path(__file__).parent.parent
RAYJOB_FILES = ["rayjob.yaml", "rayjob-learn.yaml"]


def load_infra_file(filename):
    return yaml.safe_load((ROOT / "infra" / filename).read_text())


def make_strict_schema(schema):
    """Return a copy of the CRD `schema` that rejects unknown keys, as the API server does."""
    if not isinstance(schema, dict):
        return schema
    strict = (
        {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else {}
    )
    return strict | {name: make_strict_schema(value) for name, value in schema.items()}


@pytest.mark.skipif(
    "KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to the path of ray.io_rayjobs.yaml"
)
@pytest.mark.parametrize("filename", RAYJOB_FILES)
def test_rayjob_matches_kuberay_schema(filename):
    crd = yaml.load(Path(os.environ["KUBERAY_CRD"]).read_text(), yaml.CSafeLoader)
    (schema,) = (
        make_strict_schema(version["schema"]["openAPIV3Schema"])
        for version in crd["spec"]["versions"]
        if version["name"] == "v1"
    )
    validator, job = jsonschema.Draft4Validator(schema), load_infra_file(filename)
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["authOption"] = {}
    assert not validator.is_valid(job)


@pytest.mark.parametrize("filename", RAYJOB_FILES)
def test_rayjob_has_valid_entrypoint_token_auth_and_pinned_ray_version(filename):
    job = load_infra_file(filename)["spec"]
    cluster = job["rayClusterSpec"]
    program, *arguments = shlex.split(job["entrypoint"])
    worker_count = int(vars(build_parser().parse_args(arguments))["workers"])
    assert program == "tnf"
    assert worker_count <= cluster["workerGroupSpecs"][0]["maxReplicas"]
    assert (cluster["authOptions"]["mode"], cluster["headGroupSpec"]["serviceType"]) == (
        "token",
        "ClusterIP",
    )
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert yaml.safe_load(job["runtimeEnvYAML"]) == load_infra_file("runtime-env.yaml")


def test_aws_cluster_matches_ray_schema_with_token_auth_and_loopback_dashboard():
    cluster = load_infra_file("aws-cluster.yaml")
    jsonschema.validate(
        cluster, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    head_command, worker_command = (
        cluster[f"{node}_start_ray_commands"][-1] for node in ("head", "worker")
    )
    assert head_command.startswith("RAY_AUTH_MODE=token")
    assert worker_command.startswith("RAY_AUTH_MODE=token")
    assert "--dashboard-host=127.0.0.1" in head_command


def test_only_workers_run_on_spot_instances():
    node_types = load_infra_file("aws-cluster.yaml")["available_node_types"]
    markets = {
        name: node["node_config"].get("InstanceMarketOptions") for name, node in node_types.items()
    }
    assert markets == {"head": None} | {
        name: {"MarketType": "spot"} for name in ("spot-gpu", "spot-cpu")
    }
    for name in RAYJOB_FILES:
        cluster = load_infra_file(name)["spec"]["rayClusterSpec"]
        groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
        selectors = [group["template"]["spec"]["nodeSelector"] for group in groups]
        assert [selector["karpenter.sh/capacity-type"] for selector in selectors] == [
            "on-demand",
            *["spot"] * (len(groups) - 1),
        ]


def test_cpu_groups_offer_one_decode_resource_for_each_cpu():
    resources = load_infra_file("aws-cluster.yaml")["available_node_types"]["spot-cpu"]["resources"]
    assert resources[DECODE_RESOURCE] == resources["CPU"]
    group = load_infra_file("rayjob.yaml")["spec"]["rayClusterSpec"]["workerGroupSpecs"][1]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert _get_custom_resources({}, group["rayStartParams"], "") == {
        DECODE_RESOURCE: int(limits["cpu"])
    }


def test_ray_up_starts_gpu_container_with_auth_token_in_home_directory():
    cluster = prepare_config(load_infra_file("aws-cluster.yaml"))
    dockerfile = (ROOT / "infra/Dockerfile").read_text()
    command = docker_start_cmds(
        "ubuntu",
        cluster["docker"]["image"],
        {AUTH_TOKEN_REMOTE_PATH: "token"},
        cluster["docker"]["container_name"],
        cluster["docker"]["run_options"],
        cluster["cluster_name"],
        re.search(r"^ENV HOME=(\S+)", dockerfile, re.M)[1],
        "docker",
    )
    assert ":/home/ray/.ray/auth_token" in command
    assert "NVIDIA_VISIBLE_DEVICES=all" in command
    assert not cluster["head_setup_commands"] + cluster["worker_setup_commands"]
    for node_type in cluster["available_node_types"].values():
        assert "nvidia-driver-gpu-ubuntu-24.04" in node_type["node_config"]["ImageId"]


def test_dockerfile_copies_existing_paths_and_runs_as_non_root():
    dockerfile = (ROOT / "infra/Dockerfile").read_text()
    copied_paths = [
        name for line in re.findall(r"^COPY (.*) /src", dockerfile, re.M) for name in line.split()
    ]
    assert {"tnf_core", "pipeline", "jobs"} < set(copied_paths)
    assert all((ROOT / name).exists() for name in copied_paths)
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-" in dockerfile
    assert re.findall(r"^USER (.*)", dockerfile, re.M) == ["1000"]
