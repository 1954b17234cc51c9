"""Ray nodes and MinIO as processes that a test starts and stops."""

import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.processes import ENVIRONMENT, list_process_tree, wait_until
from tnf_core.io.storage import Storage

BUCKET = Storage("s3://my-bucket")
HEAD_ADDRESS, WORKER_ADDRESS = "127.0.0.2", "127.0.0.3"
# A worker node must have multi-node mode on while it imports Ray, and off for its children.
JOIN_SCRIPT = (
    "import os; name = 'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER'; os.environ[name] = '1';"
    "from ray.scripts.scripts import main; os.environ[name] = '0'; main()"
)


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def spawn_process(command, env, log_path):
    with open(log_path, "a") as file:
        return subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)


def kill_process_tree(process):
    if process.returncode is not None:
        return
    for member in list_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()


def upload_directory(directory, prefix):
    for file in directory.iterdir():
        (BUCKET / prefix).write(file.name, file.read_bytes())
    return (BUCKET / prefix).url


class Minio:
    def __init__(self, directory):
        self.directory, self.secret = directory, secrets.token_hex(12)
        self.env = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        env = ENVIRONMENT | {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": "tester",
            "MINIO_ROOT_PASSWORD": self.secret,
        }
        command = [
            "minio",
            "server",
            "--quiet",
            "--address=127.0.0.1:9000",
            self.directory / "data",
        ]
        self.process = spawn_process(command, env, self.directory / "log")
        wait_until(lambda: is_listening("127.0.0.1", 9000))


class RayCluster:
    """Nodes that share a token and a temporary directory, and are killed when the context exits."""

    def __init__(self, env):
        # Under /tmp, because Unix socket paths have a length limit.
        self._temp_directory = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        self.directory, self.nodes = Path(self._temp_directory.name), []
        # With this file in its home directory, Ray does not probe the cloud metadata addresses.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.node_env = ENVIRONMENT | {
            "HOME": str(self.directory),
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": str(self.directory),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            **env,
        }
        self.node_env.pop("GLOO_SOCKET_IFNAME", None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            kill_process_tree(node)
        self._temp_directory.cleanup()

    def start_node(self, program, address, *options, cpus=1):
        log_path = self.directory / f"node{len(self.nodes)}.log"
        first_port = 11000 + 1000 * len(self.nodes)
        command = [
            *program,
            "start",
            "--block",
            f"--node-ip-address={address}",
            f"--num-cpus={cpus}",
            "--num-gpus=0",
            "--object-store-memory=100000000",
            f"--min-worker-port={first_port}",
            f"--max-worker-port={first_port + 999}",
            *options,
        ]
        self.nodes.append(node := spawn_process(command, self.node_env, log_path))
        wait_until(lambda: node.poll() is not None or "runtime started" in log_path.read_text())
        assert node.poll() is None, log_path.read_text()
        return node


class StaticCluster(RayCluster):
    """A head and one optional worker node, each with one CPU, so two workers span both."""

    def start_head(self):
        self.env = self.node_env | {"RAY_ADDRESS": f"{HEAD_ADDRESS}:6379"}
        self.head = self.start_node(["ray"], HEAD_ADDRESS, "--head", "--dashboard-host=127.0.0.1")
        self.worker = None

    def add_worker(self):
        options = [f"--address={HEAD_ADDRESS}:6379", "--dashboard-agent-listen-port=0"]
        self.worker = self.start_node([sys.executable, "-c", JOIN_SCRIPT], WORKER_ADDRESS, *options)

    def kill_worker(self):
        kill_process_tree(self.worker)
        self.worker = None
