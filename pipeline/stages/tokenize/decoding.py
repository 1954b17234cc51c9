"""The decode stage of `tnf tokenize`: from samples to batches of signals and index rows."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.inputs.sample_errors import SkippedSampleError, convert_sample_errors
from pipeline.inputs.samples import Sample
from pipeline.stages.tokenize.encoding import DeferredSignal
from tnf_core.config import Config
from tnf_core.errors import SampleError, TnfError
from tnf_core.store.manifest import Manifest
from tnf_core.store.schema import GEOMETRY_COLUMNS

# A batch ends when it exceeds this size, which bounds the queue between decoding and encoding.
_MAX_BATCH_BYTES = 16 << 20


@dataclass
class DecodedBatch:
    """The outcome of consecutive `samples`: a failure, a row, or two rows with `store.flips`."""

    samples: list[Sample] = field(default_factory=list)
    index_rows: list[dict[str, Any]] = field(default_factory=list)
    signals: list[Any] = field(default_factory=list)
    failures: list[tuple[str, SampleError]] = field(default_factory=list)
    """The key and the error of each failed sample. Skipped samples have no outcome."""


class SampleDecoder:
    """Decodes samples in `thread_count` threads, for the store of `manifest`."""

    def __init__(self, config: Config, manifest: Manifest, thread_count: int) -> None:
        from tnf_core.forward.batching import get_signal_shape

        self._config, self._layout = config, manifest.layout
        added_fields = list(manifest.index_schema)[len(manifest.builtin_columns) :]
        self._kept_fields = [x for x in added_fields if x.name in config.input.keep_columns]
        self._get_signal_shape = get_signal_shape
        # Signals of variable shape may be large.
        buffer_size = thread_count * (2 if config.has_variable_shape else 16)
        thread_map = partial(ThreadPoolExecutor(thread_count).map, buffersize=buffer_size)
        self._parallel_map: Any = thread_map if thread_count > 1 else map

    def iter_batches(self, samples: Sequence[Sample], may_defer: bool) -> Iterator[DecodedBatch]:
        """Yield the outcomes of `samples` in order, in batches that depend on nothing else.

        If `may_defer`, signals that the device can decode are left as a `DeferredSignal`.
        """
        batch, batch_bytes = DecodedBatch(), 0
        results = self._parallel_map(partial(self._try_decode_sample, may_defer), samples)
        for sample, result in zip(samples, results, strict=True):
            batch.samples.append(sample)
            if isinstance(result, SampleError):
                if not isinstance(result, SkippedSampleError):
                    batch.failures.append((sample.ref.key, result))
                continue
            columns, signal = result
            batch.index_rows.append(columns)
            batch.signals.append(signal)
            if self._config.store.flips:
                batch.index_rows.append(columns | {"flipped": True})
                batch.signals.append(signal[..., ::-1])
            batch_bytes += getattr(signal, "values", signal).nbytes
            if batch_bytes > _MAX_BATCH_BYTES:
                yield batch
                batch, batch_bytes = DecodedBatch(), 0
        if batch.samples:
            yield batch

    def _try_decode_sample(
        self, may_defer: bool, sample: Sample
    ) -> tuple[dict[str, Any], Any] | SampleError:
        try:
            return self.decode_sample(sample, may_defer)
        except SampleError as error:
            return error

    def decode_sample(self, sample: Sample, may_defer: bool = False) -> tuple[dict[str, Any], Any]:
        """Return the index columns and the signal of `sample`, or raise `SampleError`."""
        with convert_sample_errors(TnfError):
            deferred = may_defer and self._defer_signal(sample)
            signal, frame = deferred or sample.decode_signal(self._config)
            if self._config.store.flips and not isinstance(signal, np.ndarray):
                raise SampleError("it is partially observed, but --flips requires dense images")
            columns = sample.get_index_columns(self._config.input)
            for kept_field in self._kept_fields:
                _validate_column_value(kept_field, columns.get(kept_field.name))
            columns |= {name: frame.get(name) for name in GEOMETRY_COLUMNS}
            frame = {name: value for name, value in frame.items() if name not in GEOMETRY_COLUMNS}
            if self._layout.is_variable_length:
                columns["shape"] = self._get_signal_shape(signal, self._config.signal.size)
            return columns | {"frame": json.dumps(frame) if frame else None}, signal

    def _defer_signal(self, sample: Sample) -> tuple[Any, Any] | None:
        config, content = self._config, sample.contents.get(sample.ref.signal_field or "")
        if content is None or config.store.flips or config.has_variable_shape:
            return None
        header = config.signal.read_header(content, sample.signal_extension)
        return header and (DeferredSignal(header[0], len(content)), header[1])


def _validate_column_value(kept_field: pa.Field, value: Any) -> None:
    """Raise `SampleError` if `value` cannot be stored in the column `kept_field`."""
    try:
        pa.scalar(value, kept_field.type)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise SampleError(
            f"its {kept_field.name} is {value!r:.80}, but that column has the type "
            f"{kept_field.type}"
        ) from error
