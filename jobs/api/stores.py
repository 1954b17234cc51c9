"""The functions that read a store: `decode`, `explain`, `report`, `inspect` and `verify`."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tnf_core
from jobs.api.arguments import (
    Size,
    StoreArgument,
    Url,
    get_optional_url,
    get_store_url,
    parse_size,
    resolve_run_options,
    validate_integers,
)
from jobs.api.calls import api_function
from pipeline.executors.base import Executor, run_in_threads
from pipeline.executors.factory import run_job
from pipeline.executors.inline import setup_current_process
from pipeline.output_record import reserve_files
from pipeline.progress import report_activity
from tnf_core.config import Config
from tnf_core.errors import ConflictError, CorruptError, TnfError
from tnf_core.io.storage import Storage, split_path
from tnf_core.kinds import Field
from tnf_core.store.inspection import summarize_store
from tnf_core.store.verification import verify_store

log = logging.getLogger("tnf")

STORE_NAME, _REPORT_NAME = "tokens.zarr", "report.html"


@api_function
def decode(
    store: StoreArgument,
    output: Url,
    *,
    size: Size | None = None,
    limit: int | None = None,
    views: int | None = None,
    poses: Url | None = None,
    perceptual: bool = False,
    allow_kind: str | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> list[str]:
    """Decode the rows of a store to files. For tensors, use `TokenStore.decode_rows`.

    Args:
        store: A complete store.
        output: The directory that receives one file for each row. For fields, it gets one for
            each input file; or pass a file name such as `result.nc`, which gets all rows.
        size: The output resolution. The default is that of the tokenized signals.
        limit: Decode only the first rows.
        views: The number of turntable views of a scene; 8 by default.
        poses: A scene whose cameras replace the turntable.
        perceptual: For images, add texture with the perceptual decoder. It invents detail.
        allow_kind: The custom signal type, `module.Class`, that the model may import.
        overwrite: Allow replacing files that tnf did not write for this request.
        settings: `run.*` settings.

    Returns:
        The path or URL of each file that was written.

    Raises:
        ConflictError: If another file would be replaced without `overwrite`.
    """
    from pipeline.stages.decode import decode_store
    from pipeline.stages.decode_fields import decode_fields
    from pipeline.writers import FileWriter

    validate_integers(1, limit=limit, views=views)
    opened_store = tnf_core.TokenStore.open(get_store_url(store))
    device = setup_current_process(resolve_run_options(settings=settings))
    if isinstance(opened_store.manifest.config.signal, Field):
        if size or views or poses or perceptual:
            raise TnfError(
                "fields are decoded on their own grid; omit --size, --views, --poses and "
                "--perceptual"
            )
        opened_store.tokenizer.to(device)
        return decode_fields(opened_store, os.fspath(output), limit, overwrite)
    tokenizer = tnf_core.Tokenizer.load(opened_store.get_model_directory().url, device, allow_kind)
    output_directory = Storage(os.fspath(output))
    writer = FileWriter(
        tokenizer, output_directory, parse_size(size), views, get_optional_url(poses), perceptual
    )
    return decode_store(opened_store, writer, limit, overwrite)


@api_function
def explain(
    store: StoreArgument, output: Url, *, rows: Sequence[int] = (0, -1), overwrite: bool = False
) -> list[str]:
    """Write the token maps of two rows of a store, and the interpolation between them.

    Args:
        store: A complete store.
        output: The directory to write the two images to.
        rows: The indices of the two rows.
        overwrite: Allow replacing files that tnf did not write for this request.

    Returns:
        The path or URL of each image.
    """
    from tnf_core.evaluation.visualization import render_interpolation, render_token_maps
    from tnf_core.store.token_crops import read_common_shape

    opened_store = tnf_core.TokenStore.open(get_store_url(store))
    output_directory, row_count = Storage(os.fspath(output)), len(opened_store)
    if len(rows) != 2:
        raise TnfError(f"rows cannot be {rows!r}; expected two indices")
    for row in rows:
        if not -row_count <= row < row_count:
            raise TnfError(f"--rows {row} is out of range for a store of {row_count} rows")
    tokenizer, tokens = read_common_shape(opened_store, rows)
    images = {
        "token-maps.png": render_token_maps(tokenizer, tokens),
        "interpolation.png": render_interpolation(tokenizer, *tokens),
    }
    request = {
        "command": "explain",
        "store": opened_store.storage.url,
        "decoder": opened_store.manifest.fingerprint,
        "rows": rows,
    }
    with reserve_files(output_directory, request, lambda name: name in images, overwrite=overwrite):
        for filename, content in images.items():
            output_directory.write(filename, content)
    log.info("wrote token-maps.png and interpolation.png to %s", output_directory.url)
    return [f"{output_directory.url}/{filename}" for filename in images]


@api_function
def report(store: StoreArgument, output: Url | None = None, *, learned: Url | None = None) -> str:
    """Write an HTML report on a store, and on the prior and the encoder trained on it.

    Args:
        store: A complete store.
        output: The file to write. By default it is next to the store.
        learned: The output of `learn`. The default is the store's parent directory.

    Returns:
        The path or URL of the report.
    """
    from pipeline.report.page import write_report

    opened_store = tnf_core.TokenStore.open(get_store_url(store))
    parent_directory, store_name = split_path(get_store_url(store))
    if output:
        directory, filename = split_path(os.fspath(output))
    elif store_name == STORE_NAME:
        directory, filename = parent_directory, _REPORT_NAME
    else:
        directory, filename = parent_directory, f"{store_name.removesuffix('.zarr')}.html"
    run_directory = Storage(os.fspath(learned)) if learned else parent_directory
    write_report(opened_store, directory, filename, run_directory)
    return f"{directory.url}/{filename}"


def write_run_report(
    store: Storage, output_directory: Storage, config: Config | None = None
) -> None:
    """Write `report.html` of `output_directory`, or log a warning if it is another file."""
    from pipeline.report.page import write_report

    try:
        opened_store = tnf_core.TokenStore.open(store.url)
        with report_activity("report", "rendering"):
            write_report(opened_store, output_directory, _REPORT_NAME, output_directory, config)
    except ConflictError as error:
        log.warning("%s", error)


def inspect(store: StoreArgument) -> dict[str, Any]:
    """Return the summary of a store that `tnf inspect --json` prints. It may be incomplete."""
    return summarize_store(Storage(get_store_url(store)))


@api_function
def verify(store: StoreArgument, *, settings: Mapping[str, Any] | None = None) -> int:
    """Check every byte of a store against its checksums.

    Args:
        store: A complete store.
        settings: `run.*` settings. The check runs in this process, unless `run.executor` is `ray`.

    Returns:
        The number of rows.

    Raises:
        CorruptError: If there was any problem. Each one has been logged.
    """
    directory = Storage(get_store_url(store))
    run_settings = resolve_run_options(settings=settings)
    job = partial(_log_problems, directory)
    if problem_count := run_job(job, run_settings) if run_settings.executor == "ray" else job(None):
        raise CorruptError(
            f"{directory.url} failed verification ({problem_count} problems); restore it from a "
            "copy, or tokenize into a new store"
        )
    return summarize_store(directory)["rows"]


def _log_problems(store: Storage, executor: Executor | None) -> int:
    """Log each problem of `store`, and return their number."""
    problem_count = 0
    for problem in verify_store(store, executor.run_storage_calls if executor else run_in_threads):
        problem_count += 1
        log.warning("%s", problem)
    return problem_count
