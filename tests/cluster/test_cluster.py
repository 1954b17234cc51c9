"""Jobs on two Ray nodes and MinIO, with and without injected faults."""

import re
import signal
import subprocess
import time

import pytest
import s3fs
import torch
from torch.utils.data import DataLoader

from benchmarks.processes import find_processes, start_command, wait_for_exit, wait_until
from tests import data, docs
from tests.cluster.servers import BUCKET, StaticCluster, kill_process_tree, upload_directory
from tnf_core import Encoder, Prior, TokenStore
from tnf_core.artifacts.filenames import CHECKPOINT_FILE

SHARD_SIZES = [5, 1200, 300]


@pytest.fixture(scope="module")
def running_cluster(minio):
    with StaticCluster(minio.env) as cluster:
        cluster.start_head()
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    if not running_cluster.worker:
        running_cluster.add_worker()
    return running_cluster


@pytest.fixture(scope="module")
def shards(minio, tmp_path_factory):
    return upload_directory(
        data.write_shards(tmp_path_factory.mktemp("shards"), *SHARD_SIZES), "many"
    )


@pytest.fixture
def store(request):
    return BUCKET / request.node.originalname


@pytest.fixture
def tokenize(cluster, shards, store, model):
    """Starts a job. The model is on the driver's disk alone; workers take it from the store."""
    return lambda *extra_arguments: start_command(
        "tokenize", shards, store.url, "--model", model, *extra_arguments, env=cluster.env
    )


def wait_for_new_parts(store, count=3):
    before = len(store.list_names("parts"))
    wait_until(lambda: time.sleep(0.1) or len(store.list_names("parts")) >= before + count)


def assert_store_complete(store):
    data.assert_store_contains(TokenStore.open(store.url), range(sum(SHARD_SIZES)))


def test_documented_commands_run_as_written(cluster, minio, tmp_path):
    upload_directory(data.write_shards(tmp_path / "a", 30, 40), "shards")
    (BUCKET / "new-shards").write("a.tar", data.make_tar(data.generate_members(range(70, 80))))
    env = cluster.node_env | {"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265"}

    def run_shell(script, **overrides):
        command = ["bash", "-ec", script]
        return subprocess.run(
            command, env=env | overrides, cwd=docs.ROOT, capture_output=True, text=True
        )

    assert run_shell("ray job list", RAY_AUTH_TOKEN="wrong").returncode
    result = run_shell(docs.extract_code_blocks("docs/clusters.md", "sh")[0])
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("training on 2 x 1 CPU") == 2
    prior = Prior.load(f"{BUCKET.url}/run")
    assert (
        prior.metadata.history[-1]["step"]
        == Encoder.load(f"{BUCKET.url}/run").metadata.history[-1]["step"]
        == 2
    )
    assert b'id="encoder"' in BUCKET.read("run/report.html")

    docs.run_script(
        *docs.extract_code_blocks("docs/clusters.md", "python"), tmp_path, "len(tokens) == 16"
    )
    store = TokenStore.open(f"{BUCKET.url}/run/tokens.zarr")
    assert store.index["key"].to_pylist() == [f"{n:05d}" for n in range(80)]
    assert min(store.index["psnr"].to_pylist()) > 30
    assert prior.tokenizer.fingerprint == store.manifest.fingerprint
    all_tokens = store.read(range(80))
    for method in ("fork", "spawn"):
        loader = DataLoader(store, 16, num_workers=1, multiprocessing_context=method)
        assert torch.equal(torch.cat([batch["tokens"] for batch in loader]), all_tokens)

    written = s3fs.S3FileSystem().cat("my-bucket/run", recursive=True, on_error="omit")
    assert len(written) > 10
    for secret in (minio.secret, env["RAY_AUTH_TOKEN"]):
        assert not any(
            secret.encode() in content for content in [*written.values(), result.stdout.encode()]
        )


def test_s3_conditional_writes_keep_the_first_writer(minio, store):
    store.create("a", b"first")
    store.create("a", b"second")
    first = store.get_revision("a")
    assert store.read("a") == b"first"
    store.replace("a", b"third", first)
    store.replace("a", b"late", first)
    assert store.read("a") == b"third"


def test_request_beyond_a_static_cluster_is_rejected_immediately(tokenize):
    assert "can give at most 2" in wait_for_exit(tokenize("--workers", 3), 1)


def test_duplicate_concurrent_jobs_store_each_sample_once(tokenize, store):
    for job in [tokenize("--workers", 1, "--set", "run.cpus=1") for _ in range(2)]:
        wait_for_exit(job)
    assert_store_complete(store)
    assert not store.list_names("parts")


def test_job_survives_a_storage_outage_and_a_stalled_worker(cluster, minio, tokenize, store):
    job = tokenize("--set", "run.timeout=8")
    wait_for_new_parts(store)
    minio.process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    kill_process_tree(minio.process)
    time.sleep(2)
    minio.start()
    wait_for_new_parts(store)
    (actor,) = wait_until(lambda: find_processes(cluster.worker, "ray::PoolActor.call"))
    actor.suspend()
    assert "ran past run.timeout" in wait_for_exit(job)
    assert_store_complete(store)


def test_job_resumes_after_losing_an_actor_the_driver_and_a_node(cluster, tokenize, store):
    job = tokenize()
    wait_for_new_parts(store)
    wait_until(lambda: find_processes(cluster.head, "ray::PoolActor"))[0].kill()
    wait_for_new_parts(store)
    job.kill()
    job.communicate()

    job = tokenize("--workers", 2)
    wait_for_new_parts(store)
    cluster.kill_worker()
    wait_until(lambda: store.list_names("commits"))
    job.kill()
    job.communicate()
    wait_for_exit(tokenize("--workers", 1))
    assert_store_complete(store)


def read_output_until(job, pattern):
    for line in job.stdout:
        print(line, end="")
        if match := re.search(pattern, line):
            return match
    pytest.fail(f"the job ended without printing {pattern!r}")


def test_training_shrinks_after_losing_a_node_and_regrows_when_one_joins(cluster, shards, store):
    small = data.to_set_flags("decoder.solve_steps=2", "decoder.table_size=60")
    options = ["--preset", "image-attention", "--minutes", 4, "--workers", 2, *small]
    job = start_command("fit", shards, store.url, *options, env=cluster.env)
    wait_until(lambda: time.sleep(0.2) or store.get_revision(CHECKPOINT_FILE))
    cluster.kill_worker()
    read_output_until(job, "training on 1 x")
    step_after_loss = int(read_output_until(job, r"resuming from step (\d+)")[1])
    cluster.add_worker()
    read_output_until(job, "training on 2 x")
    assert int(read_output_until(job, r"resuming from step (\d+)")[1]) > step_after_loss
    read_output_until(job, r"fit: \d+ steps")
    job.terminate()
    wait_for_exit(job, 128 + signal.SIGTERM)
