"""Training across two network namespaces, whose host name resolves to a loopback address."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from benchmarks.processes import wait_until
from tests import data
from tests.cluster.servers import RayCluster
from tnf_core import TokenStore


def make_entry_prefix(holder):
    return ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@contextmanager
def create_linked_namespaces(addresses):
    """Yield the command prefix that enters each of two namespaces, linked only to each other."""
    with ExitStack() as stack:
        # Each holder keeps its namespace alive until its standard input is closed.
        holders = [
            stack.enter_context(
                subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
            )
            for _ in addresses
        ]
        own_namespace = os.readlink("/proc/self/ns/net")
        wait_until(
            lambda: own_namespace not in (os.readlink(f"/proc/{h.pid}/ns/net") for h in holders)
        )
        first, second = holders
        link = f"ip link add link0 netns {first.pid} type veth peer link0 netns {second.pid}"
        subprocess.run(link.split(), check=True)
        for holder, address in zip(holders, addresses, strict=True):
            options = "/64 nodad" if ":" in address else "/24"
            commands = (
                f"link set lo up\naddress add dev link0 {address}{options}\nlink set link0 up"
            )
            command = [*make_entry_prefix(holder), "ip", "-batch", "-"]
            subprocess.run(command, input=commands, text=True, check=True)
        yield list(map(make_entry_prefix, holders))


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
@pytest.mark.usefixtures("isolated_network")
@pytest.mark.parametrize(
    "addresses", [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")], ids=["IPv4", "IPv6"]
)
def test_two_nodes_train_without_gloo_socket_ifname(tmp_path, addresses):
    shards = data.write_shards(tmp_path / "shards", 20, 20)
    head_address, worker_address = addresses
    endpoint = f"[{head_address}]:6379" if ":" in head_address else f"{head_address}:6379"
    with (
        create_linked_namespaces(addresses) as (on_head, on_worker),
        RayCluster({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}) as cluster,
    ):
        cluster.start_node([*on_head, "ray"], head_address, "--head", "--include-dashboard=false")
        cluster.start_node([*on_worker, "ray"], worker_address, f"--address={endpoint}")
        # Without RAY_ADDRESS, so that the driver finds the cluster from the head's address file.
        command = [*on_head, "tnf", "run", shards, tmp_path, *data.to_set_flags(*data.SMALL)]
        result = subprocess.run(command, env=cluster.node_env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("training on") == result.stderr.count("training on 2 x 1 CPU") == 1
    data.assert_store_contains(TokenStore.open(tmp_path / "tokens.zarr"), range(40))
