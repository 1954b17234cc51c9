"""The manifest: the attributes of a store's Zarr group. Replacing it publishes new rows."""

import json
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic import BaseModel, model_validator

from tnf_core.config import Config
from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage
from tnf_core.io.versioned_json import parse_versioned_json
from tnf_core.store.layout import Layout
from tnf_core.store.schema import FORMAT_1_COLUMNS, build_index_schema

FORMAT_VERSION = 2
MANIFEST_FILE = "zarr.json"
MODEL_DIRECTORY = "model"


class Totals(BaseModel):
    """The totals and statistics of a store's rows."""

    rows: int = 0
    token_count: int = 0
    """The length of a variable-length array, or 0."""
    failures: int = 0
    token_mean: list[float] = []
    token_std: list[float] = []
    mean_psnr: float | None = None
    cropped_fraction: float = 0.0
    """The mean fraction of a source image that is outside its crop box."""
    label_counts: dict[int, int] | None = None
    """The row count of each label, or None if it is not recorded."""


class Manifest(Totals):
    """The state of a store as of its last commit. docs/store.md describes each field."""

    format: Literal["tnf token store"] = "tnf token store"
    format_version: int = FORMAT_VERSION
    complete: bool = False
    """Whether a run has finished."""
    last_complete: Totals | None = None
    """While an append is unfinished, the totals from before it."""
    commits: int = 0
    config: Config
    preprocessing: str
    fingerprint: str
    rows_per_object: int
    """The chunks in each token object. In a dense array, a chunk is a row."""
    tokens_per_chunk: int | None = None
    """The length of a chunk of a variable-length array. None if the array is dense."""
    builtin_columns: list[str] = list(FORMAT_1_COLUMNS)
    kept_schema: str = ""
    """The index columns of `--keep-columns`, from `serialize_schema`."""
    index_starts: list[int] = []
    """The first row of each file in index.parquet."""
    last_index_bytes: int = 0
    """The approximate size in memory of the last index file."""
    classes: list[str] = []
    seconds: dict[str, float] = {}
    """Worker time for `read`, `compute` and `write`, summed over the runs that committed."""

    @model_validator(mode="after")
    def _migrate_format_1(self) -> Self:
        if self.format_version == 1:
            self.config = self.config.with_preprocessing_version(1)
        return self

    @property
    def layout(self) -> Layout:
        """The byte layout of the token array."""
        token_count, channel_count = self.config.tokens
        return Layout(
            (self.tokens_per_chunk or token_count, channel_count),
            self.config.store.dtype,
            self.rows_per_object,
            is_variable_length=self.tokens_per_chunk is not None,
        )

    @property
    def index_schema(self) -> pa.Schema:
        """The columns of the index."""
        return build_index_schema(self.builtin_columns, self.kept_schema)

    @property
    def item_count(self) -> int:
        """The length of the token array's first axis."""
        return self.token_count or self.rows

    @property
    def is_finished(self) -> bool:
        """Whether the last commit finished its run."""
        return self.complete and self.last_complete is None

    @classmethod
    def read(cls, store: Storage) -> Manifest:
        """Read the manifest of `store`. Raises `TnfError` if it is missing or unreadable."""
        content = store.read_if_present(MANIFEST_FILE)
        if content is None:
            raise TnfError(
                f"no token store at {store.url}: {MANIFEST_FILE} is missing; "
                "check the path, or create the store with `tnf tokenize`"
            )
        url = f"{store.url}/{MANIFEST_FILE}"
        return parse_versioned_json(cls, content, url, parent_key="attributes")

    def validate_complete(self, store: Storage) -> Manifest:
        """Return the manifest of the rows that `store` had when a run last finished.

        Raises `TnfError` if no run has finished.
        """
        if not self.complete:
            raise TnfError(
                f"{store.url} is incomplete, with {self.rows} rows committed; wait for the command "
                "that is writing it, or rerun that command"
            )
        if (totals := self.last_complete) is None:
            return self
        index_starts = [start for start in self.index_starts if start < totals.rows]
        updates = {**dict(totals), "index_starts": index_starts, "last_complete": None}
        return self.model_copy(update=updates)

    def to_zarr_group(self) -> bytes:
        """Serialize the manifest as the content of the group's `zarr.json`."""
        group: dict[str, Any] = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": self.model_dump(mode="json"),
        }
        if self.rows:
            # Gives zarr and xarray the array's shape in the same write as the attributes.
            group["consolidated_metadata"] = {
                "kind": "inline",
                "must_understand": False,
                "metadata": {"tokens": self.layout.to_zarr_metadata(self.item_count)},
            }
        return json.dumps(group).encode()

    def get_content_settings(self) -> dict[str, Any]:
        """Return the settings that, together with the input shards, determine the rows."""
        config = self.config.model_dump(mode="json")
        # The limit is part of each shard's revision, so an append may increase it.
        del config["input"]["limit"]
        return {
            "decoder fingerprint": self.fingerprint[:16],
            **{name: config[name] for name in ("signal", "tokens", "decoder", "input")},
            "store": {name: config["store"][name] for name in ("dtype", "flips")},
        }


def is_token_store(directory: Storage) -> bool:
    """Return whether `directory` is a token store, as opposed to another Zarr group."""
    content = directory.read_if_present(MANIFEST_FILE) or b""
    return json.dumps(Manifest.model_fields["format"].default).encode() in content
