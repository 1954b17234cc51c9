"""Parquet input and metadata files on MinIO."""

import uuid

from tests import data
from tests.cluster.servers import upload_directory
from tests.pipeline.inputs.helpers import read_columns, write_files
from tests.pipeline.inputs.test_parquet import write_dataset
from tnf_core import TokenStore


def test_run_reads_remote_parquet(tnf, minio, tmp_path):
    write_dataset(tmp_path / "in/train-00000-of-00001.parquet", range(30))
    url = upload_directory(tmp_path / "in", uuid.uuid4().hex)
    flags = [*data.to_set_flags(*data.SMALL), "--steps", 2, "--keep-columns", "text"]
    tnf("run", url, tmp_path / "out", *flags)
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    data.assert_store_contains(store, range(30))
    assert store.index["text"].to_pylist() == [f"image {index}" for index in range(30)]


def test_remote_metadata_gives_captions(minio, tmp_path):
    rows = "file_name,text\na.png,exact\nphotos/B.png,inexact\n"
    write_files(tmp_path, "a.png", "b.png", **{"metadata.csv": rows})
    url = upload_directory(tmp_path, uuid.uuid4().hex)
    assert read_columns(url, "caption") == ["exact", "inexact"]
