"""Reads arrays, torch, Hugging Face and Ray datasets, and other iterables, as Arrow tables."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from more_itertools import constrained_batches

from pipeline.inputs.memory import is_instance
from pipeline.inputs.memory.rows import Row, convert_item
from tnf_core.errors import TnfError
from tnf_core.formats.contents import to_numpy

_MAX_TABLE_ROWS, _MAX_TABLE_BYTES = 256, 16 << 20


def iter_tables(dataset: Any, limit: int | None) -> Iterator[pa.Table]:
    """Yield the first `limit` samples of `dataset`, in order, in the layout of Parquet input.

    Raises `TnfError` if `dataset` or one of its items has an unsupported type.
    """
    if isinstance(dataset, Mapping):
        names = ", ".join(map(repr, islice(dataset, 4)))
        raise TnfError(
            f"the input is a mapping of {names}; pass one of its values, such as a split, or a "
            "tuple (signals, labels)"
        )
    if is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] != "custom":
        yield from _iter_arrow_tables(dataset, limit)
        return
    features = {
        name: {"_type": "ClassLabel", "names": names}
        for name, names in _find_class_names(dataset).items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = map(convert_item, islice(_iter_items(dataset), limit))
    for batch in constrained_batches(
        rows, _MAX_TABLE_BYTES, _MAX_TABLE_ROWS, _count_file_bytes, strict=False
    ):
        columns = dict.fromkeys(name for row in batch for name in row)
        yield pa.table({name: _make_column(name, batch) for name in columns}, metadata=metadata)


def is_labeled_array(dataset: Any) -> bool:
    """Return whether `dataset` is `(signals, labels)`, as Keras and scikit-learn load data."""
    if not (isinstance(dataset, tuple) and len(dataset) == 2):
        return False
    signals, labels = dataset
    if not hasattr(signals, "__array__") or len(shape := np.shape(signals)) < 2:
        return False
    label_shape = (len(labels),) if isinstance(labels, list) else tuple(np.shape(labels))
    # Two arrays of shape (L, 1) are two series.
    return len(label_shape) == 1 or label_shape[1:] == (1,) != tuple(shape[1:])


def _iter_arrow_tables(dataset: Any, limit: int | None) -> Iterator[pa.Table]:
    """Yield the rows of a Hugging Face dataset with their files as stored, without decoding."""
    from datasets.table import embed_table_storage

    dataset = dataset.take(min(limit, len(dataset))) if limit else dataset
    for table in dataset.with_format("arrow").iter(_MAX_TABLE_ROWS // 4):
        yield embed_table_storage(
            table.replace_schema_metadata(dataset.features.arrow_schema.metadata)
        )


def _iter_items(dataset: Any) -> Iterable[Any]:
    if is_labeled_array(dataset):
        return _pair_with_labels(*dataset)
    if is_instance(dataset, "ray.data", "Dataset"):
        dataset = type(dataset).copy(dataset, _deep_copy=True)
        # Row indices, and resuming, need the same order on every call.
        dataset.context.execution_options.preserve_order = True
        return dataset.iter_rows()
    if is_instance(dataset, "pandas", "DataFrame") or is_instance(
        dataset, "torch.utils.data", "DataLoader"
    ):
        raise TnfError(
            f"the input is a {type(dataset).__name__}, whose items are not samples; pass an array "
            "or a dataset"
        )
    if hasattr(dataset, "__array__") and len(shape := tuple(np.shape(dataset))) < 2:
        raise TnfError(
            f"the input has shape {shape}; expected a list, or at least 2 axes with the first axis "
            "indexing the signals"
        )
    if isinstance(dataset, Iterable):
        return dataset
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
        return (dataset[index] for index in range(len(dataset)))
    raise TnfError(
        f"the input has type {type(dataset).__name__}; expected paths, an array, an xarray object, "
        "a torch, Hugging Face or Ray dataset, or an iterable of signals"
    )


def _pair_with_labels(signals: Any, labels: Any) -> Iterator[tuple[Any, Any]]:
    """Return the (signal, label) tuples of a dataset for which `is_labeled_array` holds."""
    labels = to_numpy(labels).ravel()
    if len(signals) != len(labels):
        raise TnfError(
            f"the input has {len(signals)} signals and {len(labels)} labels; expected one label "
            "for each signal"
        )
    if labels.dtype.kind == "f" and not (labels % 1).any():
        labels = labels.astype(np.int64)  # As `np.loadtxt` reads a label column.
    if set(labels.tolist()) == {-1, 1}:
        raise TnfError(
            "the labels are -1 and 1, but -1 means unlabeled; for two classes pass `labels > 0`"
        )
    return zip(_iter_items(signals), labels, strict=True)


def _find_class_names(dataset: Any) -> dict[str, list[str]]:
    """Return the class names that `dataset` declares, by column name."""
    if is_instance(dataset, "torch.utils.data", "Subset"):
        return _find_class_names(dataset.dataset)
    if is_instance(dataset, "datasets", "Dataset", "IterableDataset"):
        features = (dataset.features or {}).items()
        return {name: feature.names for name, feature in features if hasattr(feature, "names")}
    names = getattr(dataset, "classes", None)  # As in torchvision.
    return {"label": list(map(str, names))} if isinstance(names, list | tuple) else {}


def _count_file_bytes(row: Row) -> int:
    files = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in row.values())
    return sum(len(file) for file in files if isinstance(file, bytes))


def _make_column(name: str, rows: Sequence[Row]) -> pa.Array:
    try:
        return pa.array([row.get(name) for row in rows])
    except (pa.ArrowException, OverflowError) as error:
        raise TnfError(
            f"the input's column {name!r} cannot be stored: {str(error)[:200]}; give all items the "
            "same types, or remove the column"
        ) from error
