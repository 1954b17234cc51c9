"""Checks a few samples of the input, so that a wrong argument or a bug fails a job early."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from pipeline.inputs.fields.tiled_source import TiledSource
from pipeline.inputs.label_table import has_label_row, validate_sample_keys
from pipeline.inputs.metadata.table import load_metadata_table
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_errors import UnexpectedSampleError
from pipeline.inputs.sample_index import describe_missing_signal, list_samples
from pipeline.inputs.sample_refs import SampleRef
from pipeline.inputs.samples import Sample, read_samples
from pipeline.inputs.sampling import MAX_SAMPLED_SHARDS, iter_sampled_sidecars, select_evenly_spaced
from pipeline.inputs.shard import Shard, ShardFormat
from tnf_core.config import Config
from tnf_core.errors import SampleError, ShardError, TnfError
from tnf_core.kinds import Field

log = logging.getLogger("tnf")

UNEXPECTED_ERROR_THRESHOLD = 32
"""The count of `UnexpectedSampleError`, before any success, at which a job probes its input."""

_MAX_CHECKED_SHARDS = 8
_MAX_LISTED_SAMPLES = 100_000
_MAX_PROBED_SAMPLES_PER_SHARD = 32
# Listing a larger tar is too slow for the driver, so it is left to the workers.
_MAX_TAR_BYTES = 64 << 20


def validate_input(shards: Sequence[Shard], config: Config) -> None:
    """Raise `TnfError` if a sample of `shards` shows that `config` does not suit them."""
    if isinstance(config.signal, Field):
        _validate_first_sources(shards, config.signal)
    else:
        _validate_first_samples(shards, config)
    small_shards = [shard for shard in shards if not _is_large_tar(shard)]
    if table_url := config.input.label_table:
        # Each worker compares only the keys of one shard.
        validate_sample_keys(table_url, (ref.key for ref in _iter_refs(small_shards, config)))
    _validate_metadata_rows([shard for shard in shards if shard.metadata_files], config)
    if len(small_shards) == len(shards):
        _validate_selected_sources(shards, config)


def _is_large_tar(shard: Shard) -> bool:
    return shard.format is ShardFormat.TAR and shard.size > _MAX_TAR_BYTES


def _iter_refs(shards: Sequence[Shard], config: Config) -> Iterator[SampleRef]:
    """Yield the samples that have a signal, of a bounded number of `shards`."""
    ref_count = 0
    for shard in select_evenly_spaced(shards, MAX_SAMPLED_SHARDS):
        with suppress(ShardError):
            refs = list_samples(open_shard(shard), config)
            yield from (ref for ref in refs if ref.signal_field)
            if (ref_count := ref_count + len(refs)) > _MAX_LISTED_SAMPLES:
                return


def _validate_metadata_rows(shards: Sequence[Shard], config: Config) -> None:
    """Raise `TnfError` if the metadata files of `shards` have rows, but match no sample."""
    tables = (load_metadata_table(file) for shard in shards for file in shard.metadata_files)
    if (table := next((table for table in tables if table.rows_by_path), None)) is None:
        return
    refs = list(_iter_refs(shards, config))
    if not (keys := [ref.key for ref in refs if ref.table_row is None]):
        return
    if len(keys) == len(refs):
        raise TnfError(
            f"{table.url} matches no sample: it names files such as "
            f"{next(iter(table.rows_by_path))!r}, but the input has files such as {keys[0]!r}; "
            "make its paths relative to its directory, or rename it if it is unrelated"
        )
    log.warning(
        "%d of %d checked samples, such as %r, have no row in a metadata file",
        *(len(keys), len(refs), keys[0]),
    )


def _validate_selected_sources(shards: Sequence[Shard], config: Config) -> None:
    """Raise `TnfError` if the source that `input.label` or `input.caption` names is absent."""
    settings = config.input
    getters = {"caption": Sample.get_caption}
    if not settings.label_table:
        getters["label"] = Sample.get_label
    for name, get_value in getters.items():
        if (source := getattr(settings, name)) in ("auto", "none"):
            continue
        column_names: dict[str, None] | None = None
        for sample in iter_sampled_sidecars(shards, config):
            with suppress(SampleError):
                if get_value(sample, settings) is not None:
                    break
                column_names = (column_names or {}) | dict.fromkeys(sample.list_column_names())
        else:
            if column_names is not None:
                raise TnfError(
                    f"input.{name} is {source}, but no checked sample has such a {name} (columns "
                    f"and JSON fields: {', '.join(list(column_names)[:24]) or 'none'}); select "
                    f"another source, or pass --set input.{name}=auto"
                )


def _validate_first_sources(shards: Sequence[Shard], signal_type: Field) -> None:
    """Raise `TnfError` unless the first readable source suits `signal_type`."""
    errors = []
    for shard in shards[:_MAX_CHECKED_SHARDS]:
        try:
            TiledSource(shard.url, signal_type)
            return
        except ShardError as error:
            errors.append(error)
    if len(errors) == len(shards):
        raise TnfError(f"the input has no usable sample: {errors[0]}")


def _validate_first_samples(shards: Sequence[Shard], config: Config) -> None:
    """Check the first few `shards`, until one sample decodes under `config` or a tar is too large.

    Raises:
        TnfError: If a sample has several signal fields, `input.label_table` matches no sample of a
            shard, or all shards were checked and none has a usable sample.
    """
    error_messages = []
    unexpected_count = 0
    for shard in shards[:_MAX_CHECKED_SHARDS]:
        if _is_large_tar(shard):
            return
        reader = open_shard(shard)
        try:
            refs = list_samples(reader, config)
        except ShardError as error:
            error_messages.append(str(error))
            continue
        signal_refs = [ref for ref in refs if ref.signal_field]
        if not signal_refs:
            error_messages.append(f"{shard.url} has {describe_missing_signal(refs, config)}")
        elif (table_url := config.input.label_table) and not any(
            has_label_row(table_url, ref.key) for ref in signal_refs
        ):
            raise TnfError(
                f"the label table {table_url} matches no sample of {shard.url}; "
                f"its first column must contain keys such as {signal_refs[0].key!r}"
            )
        for ref in signal_refs:
            try:
                sample = next(read_samples(reader, [ref]))
                sample.decode_signal(config, preprocess=False, is_driver=True)
                sample.get_index_columns(config.input)
                return
            except ShardError as error:
                error_messages.append(str(error))
                break
            except SampleError as error:
                error_messages.append(f"{shard.url}: {ref.key!r}: {error}")
                unexpected_count += isinstance(error, UnexpectedSampleError)
                if unexpected_count >= UNEXPECTED_ERROR_THRESHOLD:
                    return  # The workers decide, with `probe_samples`.
    if len(shards) <= _MAX_CHECKED_SHARDS:
        raise TnfError(f"the input has no usable sample: {error_messages[0]}")


def probe_samples(
    shards: Sequence[Shard], config: Config, process_sample: Callable[[Sample], object]
) -> bool:
    """Return whether `process_sample` raises no `SampleError` for any one of a few samples.

    The samples are evenly spaced over all `shards`, which distinguishes a run of consecutive
    invalid files from a bug that fails every sample.
    """
    for shard in select_evenly_spaced(shards, _MAX_CHECKED_SHARDS):
        with suppress(ShardError):
            reader = open_shard(shard)
            refs = [ref for ref in list_samples(reader, config) if ref.signal_field]
            for ref in select_evenly_spaced(refs, _MAX_PROBED_SAMPLES_PER_SHARD):
                with suppress(SampleError):
                    process_sample(next(read_samples(reader, [ref])))
                    return True
    return False


def make_probe_error(first_failure: str) -> TnfError:
    """Return the error that stops a job after `probe_samples` has returned False."""
    return TnfError(
        "stopped early, because every sample so far failed, and so did samples from across the "
        f"input; the first unexpected error is {first_failure}"
    )
