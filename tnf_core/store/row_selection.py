"""Which rows of a store pass a filter, and which of them have the same shape."""

import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tnf_core.io.storage import Storage
from tnf_core.store import tables
from tnf_core.store.index_cache import map_requests
from tnf_core.store.manifest import Manifest
from tnf_core.store.shared_file import SharedFile

type Labels = int | str | Iterable[int | str]


@dataclass(frozen=True)
class RowFilter:
    """The conditions that a row must meet. None is no condition."""

    labels: tuple[int, ...] | None = None
    min_psnr: float | None = None
    split: str | None = None

    @classmethod
    def from_arguments(
        cls, manifest: Manifest, labels: Labels | None, min_psnr: float | None, split: str | None
    ) -> RowFilter:
        """Resolve the class names in `labels`. Raises `ValueError` if the store lacks one."""
        if split is not None and "split" not in manifest.builtin_columns:
            raise ValueError(
                f"split={split!r} needs the index column `split`, which a store of format 1 "
                "lacks; omit split, or tokenize into a new store"
            )
        if labels is None:
            return cls(None, min_psnr, split)
        ids, class_ids = set(), {name: index for index, name in enumerate(manifest.classes)}
        for label in [labels] if isinstance(labels, int | np.integer | str) else labels:
            if isinstance(label, str) and label not in class_ids:
                raise ValueError(
                    f"labels has {label!r}, which is not one of the store's {len(class_ids)} "
                    f"classes, such as {manifest.classes[:5]}; pass class names or integer labels"
                )
            ids.add(class_ids[label] if isinstance(label, str) else int(label))
        return cls(tuple(sorted(ids)), min_psnr, split)

    def list_columns(self) -> list[str]:
        """Return the index columns that the conditions read."""
        conditions = {"label": self.labels, "psnr": self.min_psnr, "split": self.split}
        return [name for name, condition in conditions.items() if condition is not None]

    def compute_mask(self, table: pa.Table) -> np.ndarray:
        """Return whether each row of `table` meets the conditions."""
        mask = np.ones(len(table), bool)
        if self.labels is not None:
            mask &= np.isin(_to_numpy(table["label"]), self.labels)
        if self.min_psnr is not None:
            mask &= _to_numpy(table["psnr"]).astype(float) >= self.min_psnr
        if self.split is not None:
            is_equal = pc.equal(table["split"], self.split).fill_null(False)
            mask &= _to_numpy(is_equal.cast(pa.uint8())).view(bool)
        return mask


def _to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    return np.from_dlpack(column.combine_chunks())


class RowSelection:
    """The group of each row of a store, from one scan of the index. A batch has one group.

    The groups are in a temporary file, at one byte for each row, or four if there are over 255.

    Args:
        storage: The store's directory.
        manifest: The version of the store.
        row_filter: The rows that do not pass it are in group 0.
        by_shape: Whether each shape is a group. Otherwise, the rows that pass are in group 1.

    Attributes:
        row_count: The number of rows that pass `row_filter`.
        group_count: The number of groups, including group 0.

    Raises:
        ValueError: The store has rows, but none passes `row_filter`.
    """

    def __init__(
        self, storage: Storage, manifest: Manifest, row_filter: RowFilter, by_shape: bool
    ) -> None:
        self._storage, self._manifest, self._filter = storage, manifest, row_filter
        self._columns = row_filter.list_columns() + (["shape"] if by_shape else [])
        self.row_count, self.group_count = manifest.rows, 2
        self._file = SharedFile() if self._columns and manifest.rows else None
        self._dtype: type[np.integer] = np.uint8
        self._groups: np.ndarray | None = None
        self._map_groups()
        if manifest.rows and not self.row_count:
            raise ValueError(
                f"none of the {manifest.rows} rows of {storage.url} passes {row_filter}; "
                "see store.index for the values of its columns"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map_groups()

    def get_groups(self, rows: np.ndarray) -> np.ndarray:
        """Return the group of each of `rows`."""
        return np.ones(len(rows), np.uint8) if self._groups is None else self._groups[rows]

    def _map_groups(self) -> None:
        """Scan the index if the file is empty, and map the file into memory."""
        if self._file is None:
            return
        if not self._file.get_size() and not self._write_groups(self._file):
            self._dtype = np.uint32
            self._write_groups(self._file)
        mapping = mmap.mmap(self._file.descriptor, 0, access=mmap.ACCESS_READ)
        self._groups = np.frombuffer(mapping, self._dtype)

    def _write_groups(self, file: SharedFile) -> bool:
        """Write each row's group to `file`. Returns False if the groups overflow `_dtype`."""
        offset = self.row_count = 0
        for groups in self._scan_groups():
            self.group_count = max(self.group_count, int(groups.max()) + 1)
            if self.group_count - 1 > np.iinfo(self._dtype).max:
                return False
            file.write(offset, content := groups.astype(self._dtype).tobytes())
            offset += len(content)
            self.row_count += int(np.count_nonzero(groups))
        return True

    def _scan_groups(self) -> Iterator[np.ndarray]:
        """Yield the groups of the rows of each index file."""
        storage, manifest = self._storage, self._manifest
        read_file = partial(tables.read_index_file, storage, manifest, columns=self._columns)
        shape_groups: dict[bytes, int] = {}
        for table in map_requests(storage, read_file, range(len(manifest.index_starts))):
            mask = self._filter.compute_mask(table)
            groups = mask.astype(np.int64)
            if "shape" in self._columns and mask.any():
                lengths = table["shape"].combine_chunks().flatten()
                shapes = np.from_dlpack(lengths).reshape(len(table), -1)[mask]
                # Hashing each shape as one binary value is much faster than sorting them.
                binary_type, buffers = pa.binary(shapes[0].nbytes), [None, pa.py_buffer(shapes)]
                encoded = pa.Array.from_buffers(
                    binary_type, len(shapes), buffers
                ).dictionary_encode()
                file_groups = [
                    shape_groups.setdefault(shape, len(shape_groups) + 1)
                    for shape in encoded.dictionary.to_pylist()
                ]
                groups[mask] = np.array(file_groups)[np.from_dlpack(encoded.indices)]
            yield groups
