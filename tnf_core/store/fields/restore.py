"""Opens the rows of a store as fields."""

import json
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from more_itertools import map_reduce
from torch import Tensor

from tnf_core.errors import TnfError
from tnf_core.kinds import Field, Kind
from tnf_core.store.fields.mosaic import MOSAIC_COLUMNS, build_mosaic, concatenate_mosaics
from tnf_core.store.fields.stored_field import StoredField


class StoredSources:
    """The sources that the rows in `index` came from.

    Args:
        signal_type: The store's. Raises `TnfError` if it is not a `Field`.
        index: The store's index, or its first rows.
        decode_rows: Returns the (C, *size) values of each row, with NaN where masked.
    """

    def __init__(
        self,
        signal_type: Kind,
        index: pa.Table,
        decode_rows: Callable[[Sequence[int]], list[Tensor]],
    ) -> None:
        if not isinstance(signal_type, Field):
            raise TnfError(
                f"only stores of fields have coordinates to restore, but signal.kind is "
                f"{signal_type.kind}; use decode_rows, or decode to a directory"
            )
        self._signal_type, self._signal_hashes = signal_type, index["signal_hash"].to_numpy()
        self._make_field = partial(
            StoredField, tile_shape=signal_type.size, decode_rows=decode_rows
        )
        self._index = index.select(MOSAIC_COLUMNS).append_column("row", [np.arange(len(index))])
        urls = index["shard"].dictionary_encode().combine_chunks()
        rows_by_id = map_reduce(range(len(index)), urls.indices.to_pylist().__getitem__)
        self._rows_by_url = {urls.dictionary[i].as_py(): rows for i, rows in rows_by_id.items()}
        self.urls = list(self._rows_by_url)
        """The URL of each source, in row order."""

    def get_format(self, url: str) -> str:
        """Return the name of the file format of the source at `url`."""
        patch = self._index["description"][self._rows_by_url[url][-1]].as_py()
        return json.loads(patch or "{}").get("format", self._signal_type.get_grid().format)

    def find_urls(self, source: str) -> list[str]:
        """Return the `urls` that equal or end with the path `source`. Raises `TnfError` if none."""
        if urls := [url for url in self.urls if f"/{url}".endswith(f"/{source.rstrip('/')}")]:
            return urls
        raise TnfError(f"the store has no source {source!r}; it has {', '.join(self.urls[:8])}")

    def open_field(self, urls: Sequence[str]) -> StoredField:
        """Return the sources at `urls` as one field. Raises as `concatenate_mosaics` does."""
        mosaics = {
            url: build_mosaic(self._signal_type, self._index.take(self._rows_by_url[url]))
            for url in urls
        }
        return self._make_field(concatenate_mosaics(mosaics, self._signal_hashes))
