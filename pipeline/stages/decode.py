"""Decodes the rows of a token store into files."""

import json
import logging
import re
from itertools import batched
from pathlib import PurePosixPath

from pipeline.inputs.pack_keys import strip_pack_prefix
from pipeline.output_record import find_output_extension, reserve_files
from pipeline.progress import Progress
from pipeline.writers import FileWriter
from tnf_core.store.reader import TokenStore

log = logging.getLogger("tnf")


def make_file_stem(row_index: int, key: str) -> str:
    """Return `row_index` and the sanitized sample `key` as a file name without an extension.

    The index makes the name unique. Sanitizing keeps any key inside the output directory.
    """
    suffix = PurePosixPath(key).suffix
    stem = key.removesuffix(suffix) if re.fullmatch(r"\.[a-zA-Z]\w{1,3}", suffix) else key
    stem = strip_pack_prefix(stem, row_index)
    sanitized_stem = re.sub(r"[^\w-]+", "_", stem).strip("_")
    return f"{row_index:06d}_{sanitized_stem[-50:]}"


def decode_store(
    store: TokenStore, writer: FileWriter, limit: int | None, overwrite: bool = False
) -> list[str]:
    """Write one file with `writer` for each of the first `limit` rows of `store` (None: all).

    Returns their URLs. Raises `ConflictError` if that would replace a file of another request,
    unless `overwrite`.
    """
    store = TokenStore(store.storage, store.manifest, ["frame"])
    row_count = min(limit or len(store), len(store))

    def is_output(filename: str) -> bool:
        prefix = filename.partition("_")[0]
        if not prefix.isdecimal() or (row_index := int(prefix)) >= row_count:
            return False
        row = store[row_index]
        extension = find_output_extension(writer.signal_type, json.loads(row["frame"] or "{}"))
        return filename == f"{make_file_stem(row_index, row['key'])}.{extension}"

    request = {
        "command": "decode",
        "store": store.storage.url,
        "decoder": store.manifest.fingerprint,
        **writer.rendering_options,
    }
    progress = Progress()
    with reserve_files(writer.output_directory, request, is_output, overwrite=overwrite) as urls:
        for row_indices in batched(range(row_count), writer.batch_size, strict=False):
            rows = store.__getitems__(row_indices)
            stems = list(
                map(make_file_stem, row_indices, (row["key"] for row in rows), strict=True)
            )
            frames = list(map(store.parse_frame, rows))
            writer.write_tokens([row["tokens"] for row in rows], stems, frames)
            decoded_count = row_indices[-1] + 1
            progress.log_rate("decode", decoded_count, "rows", decoded_count / row_count)
    log.info("decoded %d rows", row_count)
    return urls
