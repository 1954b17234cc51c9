"""A store's index as a lazy `pyarrow.dataset`. Importing this module imports pandas, if present."""

import pyarrow.dataset as ds
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

from tnf_core.io.storage import Storage
from tnf_core.io.urls import resolve_url
from tnf_core.store import tables
from tnf_core.store.manifest import Manifest


def open_index_dataset(store: Storage, manifest: Manifest) -> ds.Dataset:
    """Return the index rows of `manifest`, in order.

    The last file is read at once, because a later commit may replace it with a longer one.
    """
    schema, starts = manifest.index_schema, manifest.index_starts
    if not starts:
        return ds.dataset(schema.empty_table())
    filesystem = LocalFileSystem()
    if not store.is_local:
        filesystem = PyFileSystem(FSSpecHandler(resolve_url(store.url)[0]))
    options = ds.ParquetFragmentScanOptions(page_checksum_verification=True)
    immutable_files = ds.FileSystemDataset.from_paths(
        [f"{store.root}/{tables.get_index_path(start)}" for start in starts[:-1]],
        schema,
        ds.ParquetFileFormat(default_fragment_scan_options=options),
        filesystem,
    )
    last_file = ds.dataset(tables.read_index_file(store, manifest, len(starts) - 1))
    return ds.UnionDataset(schema, [immutable_files, last_file])
