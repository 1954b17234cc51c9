"""The unit of input that one reader reads: a tar, a Parquet file, a directory or a field."""

from enum import StrEnum, auto
from typing import NamedTuple

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_METADATA_FILENAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# Revisions are stored, so this text must not change.
_LIMIT_SEPARATOR = ", --limit leaves "


class ShardFormat(StrEnum):
    """The storage format of a shard, which selects its `ShardReader`."""

    TAR = auto()
    DIRECTORY = auto()
    PARQUET = auto()
    FIELD = auto()


class MetadataFile(NamedTuple):
    """A file such as `metadata.jsonl`, whose rows describe the files below its directory."""

    url: str
    revision: str


class Shard(NamedTuple):
    """A tar, a Parquet file, a field source, or the files directly in one directory."""

    url: str
    revision: str
    """A version string, compared between runs to detect modified input."""
    size: int
    """The total size in bytes."""
    format: ShardFormat
    relative_directory: str | None = None
    """For a directory, its path relative to INPUT, which is the prefix of its keys."""
    sample_limit: int | None = None
    """The number of its samples within `--limit`, or None for all."""
    split_path: str | None = None
    """The split that its path names, such as `train`.

    It is `train/train` for two such directories, and `*/train` below class directories.
    "" if it has none, and None if INPUT has too few names to tell.
    """
    metadata_files: tuple[MetadataFile, ...] = ()
    """For a directory, those in it and in its ancestors within INPUT, nearest first."""
    is_download_batch: bool = False
    """Whether it is one of img2dataset's numbered directories, whose names are not classes."""
    has_exact_revision: bool = True
    """False for a Zarr, whose chunks can be rewritten without a change of `revision`."""

    @property
    def source_revision(self) -> str:
        """The revision of the file or directory itself: `revision` without the `--limit` suffix."""
        return self.revision.partition(_LIMIT_SEPARATOR)[0]

    @property
    def input_directory(self) -> str:
        """For a directory, the URL that `relative_directory` is relative to."""
        return self.url.removesuffix(f"/{self.relative_directory}")

    @property
    def class_directory(self) -> str:
        """For a directory, the part of `relative_directory` that may name classes and a split."""
        directory = self.relative_directory or ""
        return directory.rpartition("/")[0] if self.is_download_batch else directory

    def with_sample_limit(self, sample_limit: int) -> Shard:
        """Return a copy that has only the first `sample_limit` samples, and its own `revision`."""
        revision = f"{self.revision}{_LIMIT_SEPARATOR}{sample_limit}"
        return self._replace(sample_limit=sample_limit, revision=revision)


def is_metadata_name(path: str) -> bool:
    """Return whether the basename of `path` is that of a `MetadataFile`, ignoring case."""
    return path.rpartition("/")[2].lower() in _METADATA_FILENAMES


def is_tar_name(name: str) -> bool:
    """Return whether `name` ends with one of `TAR_SUFFIXES`, ignoring case."""
    return name.lower().endswith(TAR_SUFFIXES)


def is_parquet_name(name: str) -> bool:
    """Return whether `name` ends with one of `PARQUET_SUFFIXES`, ignoring case."""
    return name.lower().endswith(PARQUET_SUFFIXES)
