"""Parts: the results of work units, kept in the store until a commit copies them in row order.

A part is one object: its tokens, as records of the store's `Layout`, then a Parquet table of all of
its samples. Its name contains its counts, so one directory listing gives the progress of a run.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tnf_core.errors import CorruptError
from tnf_core.io.storage import Storage
from tnf_core.store.layout import Layout, compute_crc32c
from tnf_core.store.manifest import Manifest
from tnf_core.store.tables import read_table, to_parquet

PARTS_DIRECTORY = "parts"


class Part(NamedTuple):
    """Identifies the result of one work unit. The field order is part of the stored format."""

    shard_hash: str
    """The hash of the shard's URL."""
    generation: int
    """The number of earlier passes over this shard that were committed."""
    revision_hash: str
    """The hash of the shard's revision, and of the selection of its samples."""
    unit_index: int
    """The index of the work unit within the shard."""
    unit_count: int
    """The number of work units in this generation of the shard."""
    row_count: int = 0
    failure_count: int = 0
    token_count: int = 0
    """The total length of its rows in a variable-length store, or 0."""

    @property
    def name(self) -> str:
        """The path of the part's object, relative to the store."""
        fields = self if self.token_count else self[:-1]
        return f"{PARTS_DIRECTORY}/{'-'.join(map(str, fields))}"

    @property
    def item_count(self) -> int:
        """The extent of its rows along the first axis of the token array."""
        return self.token_count or self.row_count


def list_parts(store: Storage) -> list[Part]:
    """Return the parts in `store`, parsed from their names."""
    split_names = (name.split("-") for name in store.list_names(PARTS_DIRECTORY))
    return [
        Part(shard_hash, int(generation), revision_hash, *map(int, counts))
        for shard_hash, generation, revision_hash, *counts in split_names
    ]


@dataclass
class PartSummary:
    """The statistics of a part's rows, from which a commit updates the manifest."""

    psnr_sum: float
    moments: np.ndarray
    """(2, d): each channel's mean and mean square within an item, summed over the items."""
    index_bytes: int
    """The size in memory of the part's table."""
    cropped_fraction_sum: float = 0.0
    """The sum of the fraction of each source image that is outside its crop box."""
    label_counts: Counter[str] = field(default_factory=Counter)

    @property
    def labels(self) -> set[str]:
        """The distinct labels of the rows."""
        return set(self.label_counts)

    @classmethod
    def from_table(cls, samples: pa.Table) -> PartSummary:
        """Return the summary of the part whose table is `samples`."""
        return cls(
            sum(samples["psnr"].drop_null().to_pylist()),
            np.array(json.loads(samples.schema.metadata[b"moments"])),
            samples.nbytes,
            _sum_cropped_fractions(samples),
            Counter(samples["label"].drop_null().to_pylist()),
        )


def _sum_cropped_fractions(samples: pa.Table) -> float:
    if "crop_box" not in samples.column_names:
        return 0.0
    sizes, boxes = (
        np.from_dlpack(samples[name].combine_chunks().flatten()).reshape(-1, length).astype(float)
        for name, length in (("source_size", 2), ("crop_box", 4))
    )
    return float((1 - (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / sizes.prod(axis=1)).sum())


class PartWriter:
    """Buffers the rows and failures of one work unit of the shard `shard_url`, in order."""

    def __init__(self, shard_url: str, manifest: Manifest) -> None:
        self._shard_url, self._layout = shard_url, manifest.layout
        schema = manifest.index_schema
        # Labels remain strings until the commit, which assigns the class IDs.
        schema = schema.set(schema.get_field_index("label"), pa.field("label", pa.string()))
        self._schema = schema.append(pa.field("error", pa.string()))
        self._samples: list[dict[str, Any]] = []
        self._rows: list[bytes] = []
        self._moments = np.zeros((2, self._layout.shape[1]))

    def add_failure(self, key: str, error: str) -> None:
        """Record that the sample `key` failed with the message `error`."""
        self._samples.append({"shard": self._shard_url, "key": key, "error": error})

    def add_rows(
        self,
        samples: Sequence[dict[str, Any]],
        tokens: Iterable[np.ndarray],
        scales: np.ndarray,
        psnr: np.ndarray,
        moments: np.ndarray,
    ) -> None:
        """Add a batch of rows. A row with non-finite `moments` or `psnr` becomes a failure.

        A `flipped` row and the row before it are one sample, so they fail together.

        `samples` has the index columns of each row, including `key`; those that the store's index
        lacks are ignored. The other arguments are the first fields of an `EncodedBatch`.
        """
        finite_mask = np.isfinite(moments).all(axis=(1, 2)) & np.isfinite(psnr)
        flipped_indices = np.flatnonzero([sample.get("flipped", 0) for sample in samples])
        finite_mask[flipped_indices - 1] &= finite_mask[flipped_indices]
        finite_mask[flipped_indices] = finite_mask[flipped_indices - 1]
        item_counts = []
        rows = zip(samples, tokens, scales, psnr.tolist(), finite_mask, strict=True)
        for sample, row, scale, score, is_finite in rows:
            if not is_finite:
                if not sample.get("flipped"):
                    self.add_failure(sample["key"], f"its tokens are not finite in {row.dtype}")
                continue
            self._rows.append(content := row.tobytes())
            item_counts.append(len(content) // self._layout.item_bytes)
            self._samples.append(
                {
                    "flipped": False,
                    **sample,
                    "shard": self._shard_url,
                    "psnr": score,
                    "crc32c": compute_crc32c(content),
                    "token_count": len(row),
                    "scale": scale,
                }
            )
        self._moments += np.tensordot(np.array(item_counts, np.float64), moments[finite_mask], 1)

    def write(self, store: Storage, part: Part) -> tuple[Part, PartSummary]:
        """Write the buffered samples to `store`. Return `part` with its counts, and its summary."""
        items, layout = b"".join(self._rows), self._layout
        part = part._replace(
            row_count=len(self._rows),
            failure_count=len(self._samples) - len(self._rows),
            token_count=len(items) // layout.item_bytes if layout.is_variable_length else 0,
        )
        schema = self._schema.with_metadata({"moments": json.dumps(self._moments.tolist())})
        table = pa.Table.from_pylist(self._samples, schema)
        # Never overwrite: a commit may already be reading the part when a stale worker writes it.
        store.create(part.name, layout.build_records(items) + to_parquet(table))
        return part, PartSummary.from_table(table)


class CorruptPartError(CorruptError):
    """A part is missing or corrupt, so its work unit must be tokenized again."""


def _discard_part(store: Storage, part: Part) -> CorruptPartError:
    """Delete `part`, so that a rerun recreates it, and return the error to raise."""
    store.remove([part.name])
    return CorruptPartError(
        f"{store.url}/{part.name} is missing or corrupt; rerun the command with the same input to "
        "recreate it. If this error repeats, tokenize into a new store"
    )


def read_part_table(store: Storage, layout: Layout, part: Part) -> pa.Table:
    """Return the table of all samples in `part`; failed samples have a non-null `error`.

    If the table is unreadable, deletes the part and raises `CorruptPartError`.
    """
    _, chunk_count = layout.get_chunk_range(0, part.item_count)
    try:
        return read_table(store, part.name, start=chunk_count * layout.record_bytes or None)
    except CorruptError as error:
        raise _discard_part(store, part) from error


def read_part_items(store: Storage, layout: Layout, part: Part, start: int, end: int) -> bytes:
    """Return the verified items [start, end) of `part`.

    If a record is missing or corrupt, deletes the part and raises `CorruptPartError`.
    """
    first_chunk, chunk_count = layout.get_chunk_range(start, end)
    start_byte = first_chunk * layout.record_bytes
    try:
        records = store.read(part.name, start_byte, start_byte + chunk_count * layout.record_bytes)
    except FileNotFoundError as error:
        raise _discard_part(store, part) from error
    if (items := layout.extract_items(records, start, end)) is None:
        raise _discard_part(store, part)
    return items
