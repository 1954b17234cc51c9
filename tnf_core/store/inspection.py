"""The summary of a store, for `tnf inspect`."""

from typing import Any

from tnf_core.io.storage import Storage
from tnf_core.store.commit_log import CommitLog
from tnf_core.store.manifest import Manifest
from tnf_core.store.parts import list_parts


def summarize_store(store: Storage) -> dict[str, Any]:
    """Return a JSON-compatible summary of `store`. Raises `TnfError` if it is not a token store.

    For an incomplete store, `rows` and `failures` include the samples in uncommitted parts.
    """
    # List the parts first: if a commit completes in between, the manifest counts the rows of the
    # parts that the commit removed.
    parts = set(list_parts(store))
    manifest = Manifest.read(store)
    if parts:
        parts.difference_update(CommitLog.read(store, manifest).select_committed_parts(parts))
    pending_parts = () if manifest.complete else parts
    return {
        "url": store.url,
        "complete": manifest.complete,
        "unfinished_append": manifest.last_complete is not None,
        "rows": manifest.rows + sum(part.row_count for part in pending_parts),
        "failures": manifest.failures + sum(part.failure_count for part in pending_parts),
        "uncommitted_rows": sum(part.row_count for part in parts),
        "tokens": list(manifest.config.tokens),
        "cell_size": manifest.config.cell_size,
        "variable_length": manifest.layout.is_variable_length,
        "dtype": manifest.config.store.dtype,
        "kind": manifest.config.signal.kind,
        "size": list(manifest.config.signal.size),
        "decoder": manifest.config.decoder.kind,
        "fingerprint": manifest.fingerprint,
        "classes": manifest.classes,
        "mean_psnr": manifest.mean_psnr,
        "cropped_fraction": manifest.cropped_fraction,
        "format_version": manifest.format_version,
    }
