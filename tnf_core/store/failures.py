"""The samples that have no row.

Each commit lists its own failures beside its plan. The last commit of a run merges those lists
into `failures.parquet`, so that file is written once in each run.
"""

import pyarrow as pa
import pyarrow.compute as pc

from tnf_core.io.storage import Storage
from tnf_core.store.commit_log import CommitLog, CommitPlan
from tnf_core.store.layout import Layout
from tnf_core.store.manifest import Manifest
from tnf_core.store.parts import read_part_table
from tnf_core.store.tables import FAILURES_FILE, FAILURES_SCHEMA, read_table, to_parquet

_SUFFIX = ".failures.parquet"


def write_commit_failures(
    store: Storage, layout: Layout, commit_index: int, plan: CommitPlan
) -> None:
    """List the failures in the parts of `plan`, if any. Raises `CorruptPartError`."""
    tables = [read_part_table(store, layout, part) for part in plan.parts if part.failure_count]
    if tables:
        failures = pa.concat_tables(
            table.filter(table["error"].is_valid()).select(FAILURES_SCHEMA.names)
            for table in tables
        )
        content = to_parquet(failures.replace_schema_metadata())
        store.create(f"commits/{commit_index:06d}{_SUFFIX}", content)


def merge_failures(store: Storage, commit_log: CommitLog, merged_commit: int) -> pa.Table:
    """Return the failures as of `commit_log`, without those that were retried since.

    `merged_commit` is the commit that wrote `failures.parquet`, or 0.
    """
    filenames = {merged_commit: FAILURES_FILE} if merged_commit else {}
    for name in store.list_names("commits"):
        if name.endswith(_SUFFIX):
            commit_index = int(name.removesuffix(_SUFFIX))
            if merged_commit < commit_index <= commit_log.commit_count:
                filenames[commit_index] = f"commits/{name}"
    tables = [FAILURES_SCHEMA.empty_table()]
    for commit_index, filename in sorted(filenames.items()):
        failures = read_table(store, filename)
        current_urls = [
            url
            for url in failures["shard"].unique().to_pylist()
            if (state := commit_log.shards.get(url))
            and state.first_commit <= commit_index
            and not state.is_moved
        ]
        is_current = pc.is_in(failures["shard"], pa.array(current_urls, pa.string()))
        tables.append(failures.filter(is_current))
    return pa.concat_tables(tables)


def read_failures(store: Storage, manifest: Manifest) -> pa.Table:
    """Return the table of failed samples, also if the run of `manifest` is unfinished."""
    if manifest.is_finished:
        return read_table(store, FAILURES_FILE)
    commit_log = CommitLog.read(store, manifest)
    return merge_failures(store, commit_log, commit_log.last_final_commit)
