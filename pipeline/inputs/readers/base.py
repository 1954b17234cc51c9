"""The interface of all shard formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from fsspec.implementations.local import LocalFileSystem

from pipeline.inputs.sample_refs import SampleContent, SampleRef
from pipeline.inputs.shard import Shard
from tnf_core.config import Config
from tnf_core.io.urls import resolve_url


class ShardReader(ABC):
    """Thread-safe access to the samples of one shard."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._fs, self._path = resolve_url(shard.url)
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.is_read_in_place = True
        """Whether reading needs no temporary copy of the shard."""

    @abstractmethod
    def list_samples(self, config: Config) -> list[SampleRef]:
        """Return all samples in order, without reading their signals.

        Raises:
            ShardError: If the shard is missing or corrupt.
            TnfError: If `config.input` must select one of several signals, captions or labels.
        """

    @abstractmethod
    def read_samples(
        self, refs: Sequence[SampleRef], include_signals: bool
    ) -> Iterator[SampleContent]:
        """Yield the content of each of `refs`, in bounded memory.

        Raises `ShardError` if the shard is corrupt, or has changed since it was listed.
        """

    def list_declared_classes(self, config: Config) -> list[str]:
        """Return the class names that the shard's schema declares, in order of their IDs."""
        return []
