"""Random access to the rows of a store."""

import json
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tnf_core.artifacts.metadata import DecoderMetadata
from tnf_core.errors import CorruptError
from tnf_core.formats.fields.source import import_extra
from tnf_core.io.storage import Storage
from tnf_core.io.urls import Location
from tnf_core.kinds import Field
from tnf_core.store import tables
from tnf_core.store.failures import read_failures
from tnf_core.store.fields.restore import StoredSources
from tnf_core.store.manifest import MODEL_DIRECTORY, Manifest
from tnf_core.store.row_fetcher import RowFetcher
from tnf_core.store.rows import Row, RowBuilder

if TYPE_CHECKING:
    import pyarrow.dataset

    from tnf_core.tokenizer import Tokenizer


class TokenStore(Dataset[Row]):
    """A map-style dataset of the rows that a store had when `TokenStore.open` opened it.

    `store[i]` is a dictionary of the (N, d) `tokens`, the sample's `key` in its input shard, and
    its `label`: an index into `classes`, a numeric label, or -1 if it has none. In a
    variable-length store, `shape` is the encoded signal's, without channels.

    Every read verifies its checksum, and raises as `read` does. No file of the store and no
    connection stays open, so DataLoader workers may fork or spawn at any time.
    """

    def __init__(
        self,
        storage: Storage,
        manifest: Manifest,
        columns: Sequence[str] = (),
        dtype: torch.dtype | None = torch.float32,
    ) -> None:
        self.storage, self.manifest, self.layout = storage, manifest, manifest.layout
        self._columns, self._dtype = [columns] if isinstance(columns, str) else [*columns], dtype
        self.fetcher = RowFetcher(storage, manifest)
        self.row_builder = RowBuilder(manifest, self._columns, dtype)
        self._has_plain_rows = {"scale", "shape"}.isdisjoint(manifest.builtin_columns)

    @classmethod
    def open(
        cls,
        url: Location,
        *,
        allow_incomplete: bool = False,
        columns: Sequence[str] | None = None,
        dtype: torch.dtype | None = torch.float32,
    ) -> TokenStore:
        """Open a store for reading.

        Args:
            url: The local path or URL of the store's directory.
            allow_incomplete: Include the rows that an unfinished run has committed so far.
            columns: Further index columns to add to each row. So that they collate, a null string
                is "", a null integer -1 (0 if uint64), a null float NaN and a null boolean False.
            dtype: The floating-point type of the returned tokens. None keeps the stored type, and
                the rows of an int8 store then have a (d,) `scale` to multiply their tokens by.

        Returns:
            The store as of its last finished run, or with `allow_incomplete` its last commit.

        Raises:
            TnfError: `url` has no store, an incomplete one, or one of a newer format version.
            ValueError: The index lacks one of `columns`, or `dtype` is invalid.
        """
        storage = Storage(url)
        manifest = Manifest.read(storage)
        if not allow_incomplete:
            manifest = manifest.validate_complete(storage)
        return cls(storage, manifest, columns or (), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.storage, self.manifest, self._columns, self._dtype)

    def __repr__(self) -> str:
        shape = self.manifest.config.format_tokens()
        return f"<TokenStore {self.storage.url}: {len(self)} rows of {shape} tokens>"

    def __len__(self) -> int:
        return self.manifest.rows

    def __getitem__(self, row: SupportsIndex) -> Row:
        builder = self.row_builder
        if self._has_plain_rows and type(row) in (int, np.int64) and 0 <= int(row) < len(self):
            stored = self.fetcher.fetch_dense_row(int(row), builder.names)
            if stored is not None:
                return builder.build_row(*stored)
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Iterable[SupportsIndex]) -> list[Row]:
        stored = self.fetcher.fetch_rows(self._normalize_indices(rows), self.row_builder.names)
        return self.row_builder.build_rows(stored)

    def read(self, rows: Iterable[SupportsIndex]) -> Tensor:
        """Read the tokens of several rows.

        Args:
            rows: Row indices, in any order. Negative indices count from the end.

        Returns:
            (len(rows), N, d) tokens.

        Raises:
            IndexError: An index is out of range.
            TypeError: `rows` is a boolean mask.
            ValueError: The rows have different token counts.
            CorruptError: A token object or index file is missing, truncated or corrupt.
        """
        row_indices = self._normalize_indices(rows)
        if not row_indices:
            dtype = self._dtype or getattr(torch, self.layout.dtype)
            return torch.empty(0, *self.manifest.config.tokens, dtype=dtype)
        stored = self.fetcher.fetch_rows(row_indices)
        token_counts = stored.columns.get("token_count", [])
        for row, token_count in zip(row_indices, token_counts, strict=False):
            if token_count != token_counts[0]:
                raise ValueError(
                    f"read returns one tensor, but row {row_indices[0]} has {token_counts[0]} "
                    f"tokens and row {row} has {token_count}; pass rows of one shape, or use "
                    "store[row] or decode_rows"
                )
        if self._dtype is None:
            return torch.from_numpy(np.asarray(stored.values))
        return self.row_builder.build_tokens(stored)

    @staticmethod
    def parse_frame(row: Row) -> dict[str, Any]:
        """Return the metadata in the `frame` column of `row`, with the row's shape as `size`.

        That is the `shape` to pass to `tokenizer.decode`. Without it, the shape is `signal.size`.
        """
        frame = json.loads(row.get("frame") or "{}")
        return frame | {"size": shape} if (shape := row.get("shape")) else frame

    @torch.no_grad()
    def decode_rows(
        self, rows: Iterable[SupportsIndex], *, perceptual: bool = False
    ) -> list[Tensor]:
        """Read and decode several rows, with `tokenizer` and on its device. Raises as `read` does.

        Args:
            rows: Row indices, in any order. They may have different shapes.
            perceptual: For images, add texture with the perceptual decoder.

        Returns:
            A (C, *shape) tensor for each row, in the units of the input data. An image has the
            shape that was encoded, and a series its original length. A scene is (V, 3, H, W).
            A field has NaN where its source had no value.
        """
        signal_type = self.manifest.config.signal
        is_field = isinstance(signal_type, Field)
        builder = RowBuilder(self.manifest, ["mask" if is_field else "frame"], torch.float32)
        stored = self.fetcher.fetch_rows(self._normalize_indices(rows), builder.names)
        groups, decoded_rows = defaultdict(list), builder.build_rows(stored)
        for position, row in enumerate(decoded_rows):
            shape = self.parse_frame(row).get("size")
            groups[shape and tuple(shape)].append(position)
        signals: dict[int, Tensor] = {}
        for shape, positions in groups.items():
            tokens = torch.stack([decoded_rows[position]["tokens"] for position in positions])
            batch = self.tokenizer.decode(tokens, shape=shape, perceptual=perceptual)
            signals.update(zip(positions, batch, strict=True))
        for position, row in enumerate(decoded_rows):
            if isinstance(signal_type, Field) and (row["mask"] or signal_type.mask):
                mask = torch.tensor(signal_type.get_row_mask(row["mask"]), device=batch.device)
                signals[position] = signals[position].masked_fill(mask, torch.nan)
        return [signals[position] for position in range(len(decoded_rows))]

    def to_xarray(self, source: Location | None = None) -> Any:
        """Return a store of fields as an `xarray.Dataset` that decodes values when they are used.

        Tiles are stitched, and several files are joined along time.

        Args:
            source: The path of one input file, or the end of that path. By default, all of them.

        Returns:
            The variables with their coordinates and attributes, and with NaN where masked.

        Raises:
            TnfError: The store has no fields, its files have several grids, or xarray is missing.
        """
        sources = StoredSources(self.manifest.config.signal, self.index, self.decode_rows)
        field = sources.open_field(sources.find_urls(os.fspath(source)) if source else sources.urls)
        return import_extra("tnf_core.formats.fields.lazy_dataset", "netcdf").open_lazy_dataset(
            field
        )

    @property
    def classes(self) -> list[str]:
        """The class name of each label. Empty if the labels are numeric or absent."""
        return self.manifest.classes

    @property
    def token_mean(self) -> Tensor:
        """The (d,) mean of each channel, over all tokens of all rows."""
        return torch.tensor(self.manifest.token_mean)

    @property
    def token_std(self) -> Tensor:
        """The (d,) standard deviation of each channel, over all tokens of all rows."""
        return torch.tensor(self.manifest.token_std)

    @property
    def mean_row_bytes(self) -> int:
        """The mean size of a row's stored tokens, rounded up."""
        if not self.manifest.token_count:
            return self.layout.chunk_bytes
        return -(-self.manifest.token_count * self.layout.item_bytes // len(self))

    @cached_property
    def index(self) -> pa.Table:
        """The table of per-row metadata, such as key, label and PSNR. Row i describes `self[i]`."""
        read_file = partial(tables.read_index_file, self.storage, self.manifest)
        with ThreadPoolExecutor(8) as executor:
            files = list(executor.map(read_file, range(len(self.manifest.index_starts))))
        return pa.concat_tables(files or [self.manifest.index_schema.empty_table()])

    @cached_property
    def index_dataset(self) -> pyarrow.dataset.Dataset:
        """The rows of `index` as a lazy dataset, for a store whose index does not fit in memory."""
        from tnf_core.store.index_dataset import open_index_dataset

        return open_index_dataset(self.storage, self.manifest)

    @cached_property
    def failures(self) -> pa.Table:
        """The table of samples that have no row, with the columns `shard`, `key` and `error`."""
        return read_failures(self.storage, self.manifest)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that produced these tokens, on the CPU."""
        from tnf_core.tokenizer import Tokenizer

        return Tokenizer.load(self.get_model_directory().url)

    def get_model_directory(self) -> Storage:
        """Return the decoder's directory. Raises `CorruptError` if its fingerprint differs."""
        directory = self.storage / MODEL_DIRECTORY
        actual, expected = DecoderMetadata.read(directory).fingerprint, self.manifest.fingerprint
        if actual != expected:
            raise CorruptError(
                f"{self.storage.url}/{MODEL_DIRECTORY} is not the decoder of these tokens: its "
                f"fingerprint is {actual[:16]}, expected {expected[:16]}; {tables.RECOVERY_HINT}"
            )
        return directory

    def _normalize_indices(self, rows: Iterable[SupportsIndex]) -> list[int]:
        """Validate `rows`, and return them as non-negative integers."""
        row_count = self.manifest.rows
        rows = rows.tolist() if isinstance(rows, (Tensor, np.ndarray)) else list(rows)
        if bool in map(type, rows):
            raise TypeError("rows must be integer indices, not a mask; use np.flatnonzero(mask)")
        row_indices = list(map(operator.index, rows))
        if not row_indices or 0 <= min(row_indices) <= max(row_indices) < row_count:
            return row_indices
        for row in row_indices:
            if not -row_count <= row < row_count:
                raise IndexError(f"row {row} is out of range for a store of {row_count} rows")
        return [row % row_count for row in row_indices]
