"""Collects the report's statistics and images, and renders them with `report.html`."""

import base64
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import torch

from pipeline.progress import format_duration, format_score
from pipeline.report import charts
from pipeline.report.field_originals import FieldOriginalsReader
from pipeline.report.originals import OriginalsReader
from pipeline.report.paths import shorten_path, strip_directories
from pipeline.undertraining import describe_undertraining
from pipeline.utilization import Utilization
from tnf_core import TnfError, TokenStore
from tnf_core.artifacts.filenames import PREVIEW_FILE
from tnf_core.artifacts.metadata import DecoderMetadata, EncoderMetadata, PriorMetadata
from tnf_core.config import Config
from tnf_core.errors import ConflictError
from tnf_core.evaluation import visualization
from tnf_core.evaluation.nearest_neighbors import get_search_limit
from tnf_core.io.storage import Storage
from tnf_core.kinds import Field
from tnf_core.store import tables
from tnf_core.store.schema import get_error_columns
from tnf_core.store.token_crops import read_common_shape

log = logging.getLogger("tnf")

# Identifies an existing file as a report, which may be overwritten.
_GENERATOR_TAG = b'<meta name="generator" content="tnf">'
_ROWS_PER_SECTION, _FIELD_ROWS_PER_SECTION = 5, 2
_MAX_INDEX_FILES = 32


@torch.no_grad()
def write_report(
    store: TokenStore,
    output_directory: Storage,
    filename: str,
    run_directory: Storage,
    config: Config | None = None,
) -> None:
    """Write an HTML report on `store` to `filename` in `output_directory`.

    Args:
        store: The token store to describe.
        output_directory: The directory of the report.
        filename: The name of the report file. An existing report is overwritten.
        run_directory: The directory that may contain `prior/` and `encoder/`. Each is included if
            it was trained for the store's decoder.
        config: The store's config with its custom signal type imported, if the user allowed that.
            Defaults to the config in the store's manifest.

    Raises:
        ConflictError: If the file exists and is not a tnf report.
    """
    existing_content = output_directory.read_if_present(filename)
    if existing_content is not None and _GENERATOR_TAG not in existing_content[:1000]:
        raise ConflictError(
            f"{output_directory.url}/{filename} exists and is not a tnf report, so it was not "
            "overwritten; move it, or run `tnf report` with another --output"
        )
    manifest = store.manifest
    rows, psnr = _sample_index(store)
    rows_by_psnr = rows[psnr.argsort()]
    originals: OriginalsReader | FieldOriginalsReader
    if isinstance(signal_type := manifest.config.signal, Field):
        originals, row_count = FieldOriginalsReader(store, signal_type), _FIELD_ROWS_PER_SECTION
    else:
        originals, row_count = OriginalsReader(store, config or manifest.config), _ROWS_PER_SECTION
    quantiles = np.linspace(0.25, 0.75, row_count)
    typical_ranks = np.unique(quantiles * len(rows_by_psnr) // 1).astype(int)
    typical_rows = rows_by_psnr[typical_ranks].tolist()
    tokenizer, token_pair = read_common_shape(store, [typical_rows[0], typical_rows[-1]])
    decoder_metadata = DecoderMetadata.read(store.get_model_directory())
    page = _load_template().render(
        url=store.storage.url,
        manifest=manifest,
        utilization=Utilization.from_seconds(manifest.seconds),
        typical_rows=originals.compare_rows(typical_rows),
        worst_rows=originals.compare_rows(rows_by_psnr[:row_count].tolist()),
        variable_errors=_summarize_variable_errors(store),
        sampled_row_count=len(rows),
        psnr_histogram=charts.plot_histogram(psnr),
        decoder_metadata=decoder_metadata,
        training_curve=charts.plot_curve(decoder_metadata.history),
        failure_groups=_group_failures(store),
        token_maps=visualization.render_token_maps(tokenizer, token_pair),
        interpolation=visualization.render_interpolation(tokenizer, *token_pair),
        searched_row_count=get_search_limit(store),
        trained_models=_summarize_trained_models(run_directory, manifest.fingerprint),
    )
    output_directory.write(filename, page.encode())
    log.info("report: %s/%s", output_directory.url, filename)


def _iter_index_files(store: TokenStore, columns: list[str]) -> Iterator[tuple[int, pa.Table]]:
    """Yield the first row and `columns` of up to `_MAX_INDEX_FILES` evenly spaced index files."""
    starts = store.manifest.index_starts
    for index in range(0, len(starts), -(-len(starts) // _MAX_INDEX_FILES)):
        yield starts[index], tables.read_index_file(store.storage, store.manifest, index, columns)


def _summarize_variable_errors(store: TokenStore) -> list[tuple[str, str, float, float]]:
    """Return the name, units, RMSE over rows and maximum error of each variable of a field."""
    if not isinstance(signal_type := store.manifest.config.signal, Field):
        return []
    variables, summaries = signal_type.get_grid().variables, []
    columns = [column for name in variables for column in get_error_columns(name)]
    index = pa.concat_tables(table for _, table in _iter_index_files(store, columns))
    for name, variable in variables.items():
        rmse, maxima = (
            index[x].drop_null().to_numpy().astype(float) for x in get_error_columns(name)
        )
        if len(rmse):
            units = str(variable.attrs.get("units", ""))
            summaries.append((name, units, np.mean(rmse**2) ** 0.5, maxima.max()))
    return summaries


def _sample_index(store: TokenStore) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and PSNRs of `_iter_index_files`."""
    rows, psnr = [], []
    for start, table in _iter_index_files(store, ["psnr"]):
        rows.append(start + np.arange(len(table)))
        psnr.append(np.from_dlpack(table["psnr"].combine_chunks()))
    return np.concatenate(rows), np.concatenate(psnr)


def _load_template() -> jinja2.Template:
    loader = jinja2.PackageLoader("pipeline.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters |= {
        "to_data_url": _to_data_url,
        "describe_undertraining": describe_undertraining,
        "format_duration": format_duration,
        "format_score": format_score,
        "shorten_path": shorten_path,
        "strip_directories": strip_directories,
    }
    return environment.get_template("report.html")


def _to_data_url(image: bytes) -> str:
    media_subtype = "png" if image.startswith(b"\x89PNG") else "svg+xml"
    return f"data:image/{media_subtype};base64,{base64.b64encode(image).decode()}"


def _group_failures(store: TokenStore) -> list[tuple[int, dict[str, str]]]:
    """Return the count and the first failure of each of the 20 most frequent error messages.

    Messages that differ only in their numbers are one group.
    """
    counts = Counter[str]()
    first_failures: dict[str, dict[str, str]] = {}
    for batch in store.failures.to_batches(4096):
        for failure in batch.to_pylist():
            pattern = re.sub(r"-?\d[\d.]*", "#", failure["error"])
            counts[pattern] += 1
            first_failures.setdefault(pattern, failure)
    return [(count, first_failures[pattern]) for pattern, count in counts.most_common(20)]


def _summarize_trained_models(run_directory: Storage, decoder_fingerprint: str) -> dict[str, Any]:
    """Return the template variables of the prior and the encoder, keyed by those names.

    A model is omitted if it is missing, unreadable or trained for another decoder.
    """
    summaries = {}
    for cls in (PriorMetadata, EncoderMetadata):
        with suppress(TnfError):
            model_directory = run_directory / cls.name
            metadata = cls.read(model_directory)
            if metadata.decoder_fingerprint == decoder_fingerprint:
                summaries[cls.name] = {
                    "metadata": metadata,
                    "preview": model_directory.read_if_present(PREVIEW_FILE),
                    "training_curve": charts.plot_curve(metadata.history),
                }
    return summaries
