"""The keys that `tnf pack` gives to samples: `DIRECTORY/000007_NAME`."""

import os
import re


def make_pack_key(path: str, index: int) -> str:
    """Return the key of the sample at `index`, whose source is `path` without its extension."""
    # WebDataset ends a key at its first dot. The index keeps equal names distinct.
    directory, name = os.path.split(path)
    return os.path.join(directory, f"{index:06d}_{name.replace('.', '_')}")


def strip_pack_prefix(key: str, index: int | None = None) -> str:
    """Remove the index prefix of `make_pack_key` from `key`: any index, or only `index`."""
    digits = r"\d{6,}" if index is None else f"{index:06d}"
    return re.sub(rf"(^|/){digits}_(?=[^/]+$)", r"\1", key)
