"""The lock-free commit protocol, which copies parts into the token array and the index.

A commit starts by creating its plan, which succeeds only if no plan has that commit index. Every
job executes the stored plan, so all writers of an object write the same bytes, and any of them may
crash or be stale. Replacing the manifest completes the commit.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tnf_core.artifacts.labels import to_class_ids
from tnf_core.errors import CorruptError, StorageError
from tnf_core.io.storage import Storage
from tnf_core.store import failures, tables
from tnf_core.store.commit_log import CommitLog, CommitPlan, get_plan_filename, read_plan
from tnf_core.store.layout import Layout
from tnf_core.store.manifest import MANIFEST_FILE, Manifest
from tnf_core.store.parts import CorruptPartError, Part, read_part_items, read_part_table
from tnf_core.store.planning import CommitRequest, plan_commit

type CallRunner = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]
"""Runs picklable, idempotent functions, possibly in parallel, and yields their results in order."""

_MAX_REPLACE_ATTEMPTS = 100


@dataclass(frozen=True)
class StoreVersion:
    """A store as of one commit."""

    store: Storage
    manifest: Manifest
    commit_log: CommitLog

    @classmethod
    def read(cls, store: Storage) -> StoreVersion:
        """Return the latest published version of `store`."""
        manifest = Manifest.read(store)
        return cls(store, manifest, CommitLog.read(store, manifest))

    def complete_pending_commits(self, run_calls: CallRunner) -> StoreVersion:
        """Execute the plans that follow this version, and return the version after them.

        Raises `CorruptPartError` if one of them needs a part that must be tokenized again.
        """
        version = self
        while plan := read_plan(self.store, version.manifest.commits + 1):
            version = version._execute_plan(plan, run_calls)
        return version

    def commit_parts(self, request: CommitRequest, run_calls: CallRunner) -> StoreVersion:
        """Complete the next commit, and return the new version.

        That is the commit of `request`, unless another job has planned one first.

        Raises:
            ConflictError: The store would have both numbers and names as labels.
            CorruptPartError: A part must be tokenized again.
        """
        plan = plan_commit(self.store.url, self.manifest, self.commit_log, request)
        filename = get_plan_filename(self.manifest.commits + 1)
        if self.store.create(filename, plan.model_dump_json().encode()):
            return self._execute_plan(plan, run_calls)
        return self.complete_pending_commits(run_calls)

    def _execute_plan(self, plan: CommitPlan, run_calls: CallRunner) -> StoreVersion:
        store, manifest = self.store, plan.update_manifest(self.manifest)
        version = StoreVersion(store, manifest, self.commit_log.with_plan(plan))
        try:
            if not _is_published(store, manifest.commits):
                list(run_calls(list(_iter_writes(store, self.manifest, manifest, plan))))
                self._publish_version(version, plan)
        except CorruptPartError:
            # A duplicate job removes the parts after it has published the commit.
            if not _is_published(store, manifest.commits):
                raise
        store.remove([part.name for part in plan.parts])
        return version

    def _publish_version(self, version: StoreVersion, plan: CommitPlan) -> None:
        """Write the failures, the array metadata and, last, the manifest of the next `version`."""
        store, manifest = self.store, version.manifest
        replace_object = partial(_replace_if_unpublished, store, manifest.commits)
        failures.write_commit_failures(store, manifest.layout, manifest.commits, plan)
        if plan.is_final:
            merged_commit = self.commit_log.last_final_commit
            table = failures.merge_failures(store, version.commit_log, merged_commit)
            replace_object(tables.FAILURES_FILE, tables.to_parquet(table))
        array_metadata = manifest.layout.to_zarr_metadata(manifest.item_count)
        replace_object("tokens/zarr.json", json.dumps(array_metadata).encode())
        replace_object(MANIFEST_FILE, manifest.to_zarr_group())


class _PartSlice(NamedTuple):
    """The rows or items [start, end) of `part`, whose first item is the array's `first_item`."""

    part: Part
    first_item: int
    start: int
    end: int


def _iter_writes(
    store: Storage, previous: Manifest, manifest: Manifest, plan: CommitPlan
) -> Iterator[Callable[[], None]]:
    """Yield one function for each token object and each index file that `plan` changes."""
    parts, layout = [part for part in plan.parts if part.row_count], manifest.layout
    first_items = list(accumulate((part.item_count for part in parts), initial=previous.item_count))
    first_rows = list(accumulate((part.row_count for part in parts), initial=previous.rows))

    def slice_parts(offsets: Sequence[int], start: int, end: int) -> list[_PartSlice]:
        return [
            _PartSlice(
                parts[index],
                first_items[index],
                max(start - offsets[index], 0),
                min(end, offsets[index + 1]) - offsets[index],
            )
            for index in range(bisect_right(offsets, start) - 1, bisect_right(offsets, end - 1))
        ]

    for start, end in layout.split_by_object(previous.item_count, manifest.item_count):
        slices = slice_parts(first_items, start, end)
        yield partial(_write_token_object, store, layout, manifest.commits, start, slices)
    for file_start, end in pairwise(
        [*previous.index_starts[-1:], *plan.index_starts, manifest.rows]
    ):
        if (start := max(file_start, previous.rows)) < end:
            slices = slice_parts(first_rows, start, end)
            yield partial(_write_index_file, store, manifest, file_start, start, slices)


def _write_token_object(
    store: Storage, layout: Layout, commit_index: int, first_item: int, slices: list[_PartSlice]
) -> None:
    """Write the object that gets the items of `slices` at `first_item`, keeping earlier items."""
    object_index, existing_count = divmod(first_item, layout.items_per_object)
    name, item_buffers = layout.get_object_name(object_index), []
    if existing_count:
        object_start = first_item - existing_count
        _, start, end = layout.get_byte_range(*layout.get_chunk_range(object_start, first_item))
        records = (store.read_if_present(name) or b"")[start:end]
        if (existing_items := layout.extract_items(records, object_start, first_item)) is None:
            raise CorruptError(
                f"{store.url}/{name} is missing, truncated or corrupt; {tables.RECOVERY_HINT}"
            )
        item_buffers.append(existing_items)
    item_buffers += (
        read_part_items(store, layout, part, start, end) for part, _, start, end in slices
    )
    records = layout.build_records(b"".join(item_buffers))
    content = layout.build_header(len(records) // layout.record_bytes) + records
    if existing_count:
        _replace_if_unpublished(store, commit_index, name, content)
    else:
        store.create(name, content)


def _write_index_file(
    store: Storage, manifest: Manifest, file_start: int, first_row: int, slices: list[_PartSlice]
) -> None:
    """Write the index file that gets the rows of `slices` at `first_row`, keeping earlier rows."""
    name = tables.get_index_path(file_start)
    new_rows = _read_index_rows(store, manifest, slices)
    if first_row == file_start:
        store.create(name, tables.to_parquet(new_rows))
        return
    existing_rows = tables.read_table(store, name).slice(0, first_row - file_start)
    if len(existing_rows) != first_row - file_start:
        raise CorruptError(f"{store.url}/{name} has too few rows; {tables.RECOVERY_HINT}")
    table = pa.concat_tables([existing_rows.cast(manifest.index_schema), new_rows])
    _replace_if_unpublished(store, manifest.commits, name, tables.to_parquet(table))


def _read_index_rows(store: Storage, manifest: Manifest, slices: list[_PartSlice]) -> pa.Table:
    """Return the rows of `slices` as the index stores them, with class IDs."""
    rows = pa.concat_tables(_read_part_rows(store, manifest.layout, item) for item in slices)
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    labels = rows["label"].combine_chunks().dictionary_encode()
    ids = pa.array(to_class_ids(manifest.classes, labels.dictionary.to_pylist()), pa.int64())
    columns["label"] = ids.take(labels.indices).fill_null(tables.NO_LABEL)
    return pa.table(columns, manifest.index_schema)


def _read_part_rows(store: Storage, layout: Layout, part_slice: _PartSlice) -> pa.Table:
    """Return the rows of `part_slice`, with their offsets in a variable-length array."""
    part, first_item, start, end = part_slice
    samples = read_part_table(store, layout, part)
    rows = samples.filter(samples["error"].is_null())
    if part.token_count:
        token_ends = pc.cumulative_sum(rows["token_count"], start=first_item)
        offsets = pc.subtract(token_ends, rows["token_count"])
        rows = rows.drop_columns("token_offset").append_column("token_offset", offsets)
    return rows.slice(start, end - start)


def _is_published(store: Storage, commit_index: int) -> bool:
    return Manifest.read(store).commits >= commit_index


def _replace_if_unpublished(store: Storage, commit_index: int, name: str, content: bytes) -> None:
    """Replace the object `name` with `content`, unless the commit `commit_index` is complete.

    The revision is read before the manifest, so a write by a later commit makes this conditional
    write fail. So does a late write of the previous commit, which is why a failure is retried.
    """
    for _ in range(_MAX_REPLACE_ATTEMPTS):
        revision = store.get_revision(name)
        if _is_published(store, commit_index) or store.replace(name, content, revision):
            return
    raise StorageError(
        f"cannot replace {store.url}/{name}: its revision changed during each of "
        f"{_MAX_REPLACE_ATTEMPTS} attempts; stop other writers, and rerun the command"
    )
