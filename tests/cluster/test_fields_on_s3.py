"""Fields on MinIO, as input and as decoded output."""

import uuid

import nibabel
import numpy as np
import pytest
import s3fs
import xarray as xr

from tests.fields.helpers import assert_similar, make_climate, make_waves, read_signals, tokenize
from tests.fields.test_other_round_trips import write_geotiff, write_series, write_video

WRITERS = {
    "classic.nc": lambda path: make_climate().to_netcdf(path, format="NETCDF3_CLASSIC"),
    "a.nc": lambda path: make_climate().to_netcdf(path),
    "a.zarr": lambda path: make_climate().to_zarr(path, zarr_format=2),
    "a.npy": lambda path: np.save(path, make_waves(9, 8, 8)),
    "a.tif": lambda path: write_geotiff(path, make_waves(2, 8, 8)),
    "a.nii.gz": lambda path: nibabel.save(nibabel.Nifti1Image(make_waves(4, 5, 6), None), path),
    "a.mp4": lambda path: write_video(path, 9),
    "scan": lambda path: write_series(path, np.arange(48).reshape(3, 4, 4)),
}


def upload_tree(directory):
    s3fs.S3FileSystem().put(
        str(directory), url := f"s3://my-bucket/{uuid.uuid4().hex}", recursive=True
    )
    return url


@pytest.mark.parametrize("name", WRITERS)
def test_remote_source_gives_the_samples_of_a_local_one(minio, tmp_path, name):
    WRITERS[name](tmp_path / name)
    url = upload_tree(tmp_path)
    np.testing.assert_array_equal(read_signals(url)[1], read_signals(tmp_path / name)[1])


def test_remote_zarr_round_trip(tnf, minio, tmp_path):
    (expected := make_climate()).to_zarr(tmp_path / "a.zarr", consolidated=False)
    url = upload_tree(tmp_path)
    tokenize(f"{url}/a.zarr", f"{url}/run", tokens="24x8")
    for name in ("result.zarr", "result.zarr", "result.nc"):
        tnf("decode", f"{url}/run/tokens.zarr", f"{url}/{name}")
        engine = "h5netcdf" if name.endswith(".nc") else "zarr"
        assert_similar(xr.load_dataset(f"{url}/{name}", engine=engine)["tos"], expected["tos"])
