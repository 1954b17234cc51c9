"""Rejects symbolic links that would copy an unrelated local file into a store's index."""

import os
import re

# Hugging Face's cache, git-annex and DVC name each file after a hash of its content.
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")


def describe_external_link(path: str, input_directory: str, signal_path: str | None) -> str | None:
    """Return an error message if `path` is a link to a file that is not part of the dataset.

    Args:
        path: A local sidecar file or metadata file.
        input_directory: The directory of INPUT that contains it.
        signal_path: The signal file of its sample, or None for a metadata file.
    """
    if not os.path.islink(path):
        return None
    target = os.path.realpath(path)
    directories = [os.path.realpath(input_directory), os.path.realpath(os.path.dirname(path))]

    def is_in_input(real_path: str) -> bool:
        return any(real_path.startswith(os.path.join(root, "")) for root in directories)

    if is_in_input(target) or _CONTENT_HASH.search(os.path.basename(target)):
        return None
    # In a directory of links to another dataset, the targets of one sample have the same stem.
    signal_target = os.path.realpath(signal_path) if signal_path else None
    if _get_stem(target) == _get_stem(signal_target or path) and not (
        signal_target and is_in_input(signal_target)
    ):
        return None
    return (
        f"{os.path.basename(path)} is a link to {target}, which is outside the input; "
        "if that file belongs to the dataset, replace the link with a copy of it"
    )


def _get_stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]
