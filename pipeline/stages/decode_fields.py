"""Decodes a store of fields into files of the sources' formats, with their metadata."""

import logging
import os
import tempfile
from collections.abc import Callable
from functools import partial

from pipeline.output_record import reserve_files
from pipeline.progress import Progress
from tnf_core.errors import ConflictError
from tnf_core.formats.fields.registry import (
    ZARR_METADATA_FILES,
    get_output_extension,
    get_writer,
    split_extension,
)
from tnf_core.io.retry import retry_request
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import resolve_url
from tnf_core.store.fields.restore import StoredSources
from tnf_core.store.manifest import is_token_store
from tnf_core.store.reader import TokenStore

log = logging.getLogger("tnf")


def decode_fields(
    store: TokenStore, output_url: str, limit: int | None, overwrite: bool = False
) -> list[str]:
    """Decode the first `limit` rows of `store` (None: all), and return the URLs of the files.

    If `output_url` has the extension of a field format, all rows go into that one file. Otherwise
    it is a directory, which gets one file for each source.

    Raises:
        ConflictError: If a file of another request would be replaced, unless `overwrite`.
        TnfError: If the format cannot hold the field, or the sources do not form one field.
    """
    sources = StoredSources(store.manifest.config.signal, store.index[:limit], store.decode_rows)
    directory, filename = split_path(output_url)
    if split_extension(filename)[1]:
        urls_by_name = {filename: sources.urls}
    else:
        directory = Storage(output_url)
        urls_by_name = {name: [url] for name, url in _make_output_names(sources).items()}
    writers = {name: get_writer(name) for name in urls_by_name}
    zarr_names = [name for name in urls_by_name if split_extension(name)[1] == "zarr"]
    for name in zarr_names:
        _validate_zarr_output(directory / name)
    request = {
        "command": "decode",
        "store": store.storage.url,
        "decoder": store.manifest.fingerprint,
        "output": filename,
    }
    progress = Progress()
    with reserve_files(
        directory,
        request,
        lambda path: path.partition("/")[0] in urls_by_name,
        overwrite=overwrite,
        subdirectories=zarr_names,
    ):
        for count, (name, urls) in enumerate(urls_by_name.items(), 1):
            _write_atomically(directory, name, partial(writers[name], sources.open_field(urls)))
            progress.log_rate("decode", count, "files", count / len(urls_by_name))
    output_urls = [f"{directory.url}/{name}" for name in urls_by_name]
    log.info("wrote %s", output_urls[0] if len(output_urls) == 1 else f"{len(output_urls)} files")
    return output_urls


def _make_output_names(sources: StoredSources) -> dict[str, str]:
    """Return each source's URL by the name of its output, which includes directories if needed."""

    def make_name(url: str, depth: int) -> str:
        stem = split_extension("_".join(url.split("/")[-depth:]))[0].lstrip(".")
        return f"{stem}.{get_output_extension(sources.get_format(url))}"

    for depth in range(1, max(url.count("/") for url in sources.urls) + 1):
        if len(urls := {make_name(url, depth): url for url in sources.urls}) == len(sources.urls):
            return urls
    return {f"{index}_{make_name(url, 1)}": url for index, url in enumerate(sources.urls)}


def _validate_zarr_output(output: Storage) -> None:
    """Raise `ConflictError` unless `output`, which is replaced whole, is absent or a plain Zarr."""
    output.validate_directory()
    is_zarr = any(output.read_if_present(name) for name in ZARR_METADATA_FILES)
    if output.list_names() and (not is_zarr or is_token_store(output)):
        raise ConflictError(
            f"{output.url} is a token store, or a directory of other files; choose another output"
        )


def _write_atomically(directory: Storage, name: str, write: Callable[[str], None]) -> None:
    """Call `write` with a temporary local path, and move the result to `name` in `directory`."""
    fs, path = resolve_url(f"{directory.url}/{name}")
    parent = directory.root if directory.is_local else None
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=parent) as temporary_directory:
        write(temporary_path := f"{temporary_directory}/{name}")
        if (is_directory := os.path.isdir(temporary_path)) and fs.exists(path):
            retry_request(directory.url, lambda: fs.rm(path, recursive=True))
        if directory.is_local:
            os.replace(temporary_path, path)
        else:
            retry_request(directory.url, lambda: fs.put(temporary_path, path, is_directory))
