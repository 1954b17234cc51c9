"""Writes the samples of a `PackSource` as WebDataset shards."""

import io
import logging
import tarfile
from collections.abc import Iterable, Iterator
from itertools import islice

from more_itertools import peekable

from pipeline.inputs.discovery import PACK_COMPLETE_FILE, PACK_REQUEST_FILE
from pipeline.inputs.pack_keys import make_pack_key
from pipeline.progress import Progress
from pipeline.stages.pack.sources import PackSource, SampleFiles
from tnf_core.artifacts.requests import Request, reserve_output
from tnf_core.errors import ConflictError
from tnf_core.io.storage import Storage

log = logging.getLogger("tnf")

_MAX_SHARD_BYTES = 256 << 20


def pack_shards(
    source: PackSource, output_directory: Storage, shard_size: int, limit: int | None = None
) -> list[str]:
    """Write the first `limit` samples of `source` as tars of at most `shard_size` samples.

    Returns their URLs. A rerun keeps the existing shards. Raises `ConflictError` if
    `output_directory` was packed from other data or with other settings.
    """
    request = {**source.identity, "shard size": shard_size, "limit": limit}
    contents = _build_shards(islice(source.samples, limit), shard_size)
    return write_shards(contents, "tar", output_directory, request)


def write_shards(
    contents: Iterable[bytes], extension: str, output_directory: Storage, request: Request
) -> list[str]:
    """Write `contents` as numbered files, as `pack_shards` describes, and return their URLs."""
    with reserve_output(output_directory, PACK_REQUEST_FILE, request, [f"shard-*.{extension}"]):
        urls: list[str] = []
        for content in contents:
            filename = f"shard-{len(urls):06d}.{extension}"
            urls.append(f"{output_directory.url}/{filename}")
            # Never overwrite a shard: a store treats a new modification time as changed input.
            is_created = output_directory.create(filename, content)
            if not is_created and output_directory.read(filename) != content:
                raise ConflictError(
                    f"the source has changed since {output_directory.url} was packed ({filename} "
                    "differs); choose another output"
                )
        if f"shard-{len(urls):06d}.{extension}" in output_directory.list_names():
            raise ConflictError(
                f"the source has fewer samples than when {output_directory.url} was packed; "
                "choose another output"
            )
    output_directory.create(PACK_COMPLETE_FILE, b"Every shard has been written.\n")
    log.info("packed %d shards in %s", len(urls), output_directory.url)
    return urls


def _build_shards(samples: Iterable[tuple[str, SampleFiles]], shard_size: int) -> Iterator[bytes]:
    """Yield tars, each ended after `shard_size` samples or once it exceeds `_MAX_SHARD_BYTES`."""
    indexed_samples, progress = peekable(enumerate(samples)), Progress()
    while indexed_samples:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for sample_index, (name, files) in islice(indexed_samples, shard_size):
                key = make_pack_key(name, sample_index)
                for field, content in files.items():
                    header = tarfile.TarInfo(f"{key}.{field}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
                samples_per_second = sample_index / progress.elapsed_seconds
                progress.log_if_due(f"pack: {sample_index + 1} samples, {samples_per_second:.0f}/s")
                if buffer.tell() > _MAX_SHARD_BYTES:
                    break
        yield buffer.getvalue()
        if not indexed_samples:
            log.info("read %d samples", sample_index + 1)
