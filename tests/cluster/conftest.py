import shutil

import psutil
import pytest
import s3fs

from tests.cluster.servers import Minio, kill_process_tree


@pytest.fixture(scope="package")
def isolated_network():
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        pytest.skip("needs a network namespace with only loopback: Ray listens on every interface")


@pytest.fixture(scope="package")
def minio(isolated_network, tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs MinIO on the PATH (conda-forge's minio-server)")
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("my-bucket")
        yield server
    kill_process_tree(server.process)
