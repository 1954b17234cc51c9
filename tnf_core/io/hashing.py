"""Short hashes of names, for use in file names and revisions."""

import xxhash


def compute_short_hash(text: str) -> str:
    """Return the 64-bit XXH3 hash of `text` as 16 hexadecimal digits."""
    return xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))
