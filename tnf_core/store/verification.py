"""The integrity check of a store, for `tnf verify`."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import google_crc32c
import numpy as np

from tnf_core.artifacts.filenames import METADATA_FILE, PERCEPTUAL_DIRECTORY
from tnf_core.artifacts.metadata import DecoderMetadata, PerceptualMetadata
from tnf_core.errors import CorruptError
from tnf_core.io.storage import Storage
from tnf_core.store import tables
from tnf_core.store.commit import CallRunner
from tnf_core.store.commit_log import iter_committed_plans, read_plan
from tnf_core.store.layout import Layout
from tnf_core.store.manifest import MODEL_DIRECTORY, Manifest

_OBJECTS_PER_CHECK = 8


def verify_store(store: Storage, run_calls: CallRunner) -> Iterator[str]:
    """Read every byte of `store` with `run_calls`, and yield a message for each problem.

    Raises `TnfError` if it is not a token store.
    """
    manifest = Manifest.read(store)
    if not manifest.complete:
        yield f"{store.url} is incomplete; rerun the command that was writing it"
        return
    checks = [partial(_run_check, check, store, manifest) for check in (_check_model, _check_log)]
    items_per_check = _OBJECTS_PER_CHECK * manifest.layout.items_per_object
    rows_per_check = max(items_per_check * manifest.rows // manifest.item_count, 1)
    starts = manifest.index_starts
    for file_index, (file_start, file_end) in enumerate(pairwise([*starts, manifest.rows])):
        # Without the long lists, so that a check is cheap to send to a worker.
        file_starts = starts[file_index : file_index + 2]
        updates = {"index_starts": file_starts, "classes": [], "label_counts": None}
        check_rows = partial(_run_check, _check_rows, store, manifest.model_copy(update=updates))
        checks += (
            partial(check_rows, offset, rows_per_check)
            for offset in range(0, file_end - file_start, rows_per_check)
        )
    reported: set[str] = set()
    for problems in run_calls(checks):
        yield from (problem for problem in problems if problem not in reported)
        reported.update(problems)


def _run_check(check: Callable[..., Iterator[str]], *arguments: object) -> list[str]:
    try:
        return list(check(*arguments))
    except CorruptError as error:
        return [str(error)]


def _check_model(store: Storage, manifest: Manifest) -> Iterator[str]:
    metadata = DecoderMetadata.read(store / MODEL_DIRECTORY)
    metadata.read_weights(store / MODEL_DIRECTORY)
    if METADATA_FILE in (directory := store / MODEL_DIRECTORY / PERCEPTUAL_DIRECTORY).list_names():
        PerceptualMetadata.read(directory).read_weights(directory)
    if metadata.fingerprint != manifest.fingerprint:
        yield (
            f"{store.url}/{MODEL_DIRECTORY} is not the decoder of these tokens: its fingerprint is "
            f"{metadata.fingerprint[:16]}, expected {manifest.fingerprint[:16]}"
        )


def _check_log(store: Storage, manifest: Manifest) -> Iterator[str]:
    """Compare `manifest` with the commit plans, the failures and the array metadata."""
    index_starts: list[int] = []
    updates: dict[str, object] = {}
    for plan in iter_committed_plans(store, manifest):
        index_starts += plan.index_starts
        updates |= plan.updates
    expected = Manifest.model_validate(dict(manifest) | updates | {"index_starts": index_starts})
    if dict(expected) != dict(manifest):
        yield f"{store.url}/zarr.json differs from the manifest of commit {manifest.commits}"
    # A commit that was interrupted just before it replaced the manifest may already have written
    # the failures and the array metadata.
    pending_plan = read_plan(store, manifest.commits + 1)
    states = [manifest, pending_plan.update_manifest(manifest)] if pending_plan else [manifest]
    failure_count = len(tables.read_table(store, tables.FAILURES_FILE))
    expected_counts = [(state.last_complete or state).failures for state in states]
    if failure_count not in expected_counts:
        yield (
            f"{store.url}/{tables.FAILURES_FILE} lists {failure_count} samples, "
            f"expected {expected_counts[0]}"
        )
    valid_array_metadata = [
        json.dumps(state.layout.to_zarr_metadata(state.item_count)).encode() for state in states
    ]
    if store.read_if_present("tokens/zarr.json") not in valid_array_metadata:
        yield f"{store.url}/tokens/zarr.json is missing or corrupt"


def _check_rows(store: Storage, manifest: Manifest, offset: int, row_count: int) -> Iterator[str]:
    """Check up to `row_count` rows, from `offset` in the first index file of `manifest`."""
    layout = manifest.layout
    columns = ["crc32c", *(["token_offset", "token_count"] if layout.is_variable_length else [])]
    # The first check of a file verifies the page checksums of all of its columns.
    table = tables.read_index_file(store, manifest, 0, columns if offset else None)
    index = table.select(columns).slice(offset, row_count).to_pydict()
    rows = manifest.index_starts[0] + offset + np.arange(len(index["crc32c"]))
    item_starts = np.array(index.get("token_offset", rows))
    item_ends = item_starts + index.get("token_count", 1)
    # A row may span objects, so its checksum is accumulated. None marks an unreadable row.
    checksums: list[int | None] = [0] * len(rows)
    for start, end in layout.split_by_object(int(item_starts[0]), int(item_ends[-1])):
        name = layout.get_object_name(start // layout.items_per_object)
        positions = np.flatnonzero((item_starts < end) & (item_ends > start)).tolist()
        items = _extract_object_items(layout, content := store.read_if_present(name), start, end)
        corrupt_rows = []
        for position in positions:
            if items is None or (checksum := checksums[position]) is None:
                checksums[position] = None
                corrupt_rows += [rows[position]] * (items is None)
                continue
            first_byte = max(item_starts[position] - start, 0) * layout.item_bytes
            row_bytes = items[first_byte : (item_ends[position] - start) * layout.item_bytes]
            checksums[position] = checksum = google_crc32c.extend(checksum, row_bytes)
            if item_ends[position] <= end and checksum != index["crc32c"][position]:
                corrupt_rows.append(rows[position])
        if corrupt_rows:
            problem = "missing" if content is None else "truncated or corrupt"
            yield (
                f"{store.url}/{name} is {problem}, which affects rows {corrupt_rows[0]} to "
                f"{corrupt_rows[-1]}"
            )


def _extract_object_items(
    layout: Layout, content: bytes | None, start: int, end: int
) -> bytes | None:
    """Return the items [start, end) of an object's `content`, or None if it is not intact."""
    if content is None:
        return None
    chunk_count = max(len(content) - layout.header_bytes, 0) // layout.record_bytes
    if chunk_count > layout.chunks_per_object or not content.startswith(
        layout.build_header(chunk_count)
    ):
        return None
    _, first_byte, end_byte = layout.get_byte_range(*layout.get_chunk_range(start, end))
    return layout.extract_items(content[first_byte:end_byte], start, end)
