"""Recognizes the `.npz` caches that other tools write beside images.

Fine-tuning tools store the latents of `a.png` in a file such as `a_0512x0512_flux.npz`. Such a file
is listed as a sample, because only its content distinguishes it from a sample of scattered points.
"""

import io
import re
import zipfile
from collections.abc import Collection

from pipeline.inputs.pack_keys import strip_pack_prefix
from tnf_core.kinds.observations import POINT_ARRAY_NAMES


def has_companion_name(filename: str, signal_stems: Collection[str]) -> bool:
    """Return whether `filename` is an `.npz` named after one of `signal_stems`, plus a suffix."""
    return filename.lower().endswith(".npz") and any(
        name[: separator.start()] in signal_stems
        for name in (filename, strip_pack_prefix(filename))
        for separator in re.finditer("[-_.]", name)
    )


def is_foreign_archive(content: bytes) -> bool:
    """Return whether `content` is an `.npz` that has arrays, but none of `POINT_ARRAY_NAMES`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
    except zipfile.BadZipFile, ValueError, NotImplementedError:
        return False
    return bool(names) and names.isdisjoint(POINT_ARRAY_NAMES)
