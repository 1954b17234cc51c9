"""`pack`, which converts signals to WebDataset shards."""

import os
from collections.abc import Sequence
from typing import Literal

from more_itertools import always_iterable

from jobs.api.arguments import Url, validate_integers
from jobs.api.calls import api_function
from jobs.api.inputs import Inputs, is_url
from pipeline.inputs.csv.header import TableOptions
from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage

_DEFAULT_GENERATOR_COUNT = 1000


@api_function
def pack(
    source: Inputs,
    output: Url,
    *,
    shard_size: int = 1000,
    limit: int | None = None,
    label_column: str | None = None,
    id_column: Sequence[str] | None = None,
    series: Literal["rows", "columns"] | None = None,
    header: bool | None = None,
    size: int | None = None,
    seed: int = 0,
) -> list[str]:
    """Write signals as shards for `fit`, `tokenize` and `run`: tars, or Parquet from memory.

    Args:
        source: A directory, a table, an `.npy` file, scenes, or `"generate:NAME"`. Or an array
            or a dataset, which is written as Parquet files.
        output: The directory to write shards to.
        shard_size: The number of samples in a shard.
        limit: The number of samples: by default all, or 1000 generated ones.
        label_column: A table's label column: its name, its index from 0, or `"none"`.
        id_column: The columns of a table that name each series.
        series: The axis of a table or a 2D array that indexes the series.
        header: Whether a table has a header row. By default this is detected.
        size: The size of generated signals.
        seed: The generator's seed.

    Returns:
        The path or URL of each shard.

    Raises:
        ConflictError: If `output` was packed from other data or with other options.
    """
    from pipeline.stages.pack.driver import pack_shards, write_shards
    from pipeline.stages.pack.sources import GENERATOR_PREFIX, open_generator, open_source

    validate_integers(1, shard_size=shard_size, limit=limit, size=size)
    validate_integers(0, seed=seed)
    output_directory = Storage(os.fspath(output))
    if not is_url(source):
        from pipeline.inputs.memory.staging import iter_parquet_shards

        if label_column or id_column or series or header is not None or size or seed:
            raise TnfError(
                "with a source in memory, only limit and shard_size apply; omit the others"
            )
        request = {"source": "memory", "shard size": shard_size, "limit": limit}
        contents = iter_parquet_shards(source, limit, shard_size)
        return write_shards(contents, "parquet", output_directory, request)
    source = os.fspath(source)
    if source.startswith(GENERATOR_PREFIX):
        name = source.removeprefix(GENERATOR_PREFIX)
        pack_source = open_generator(name, limit or _DEFAULT_GENERATOR_COUNT, seed, size)
    else:
        id_columns = list(always_iterable(id_column)) or None
        table_options = TableOptions(
            label_column=label_column, id_column=id_columns, series=series, header=header
        )
        pack_source = open_source(source, table_options)
    return pack_shards(pack_source, output_directory, shard_size, limit)
