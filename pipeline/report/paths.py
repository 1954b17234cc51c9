"""Removes absolute paths from the report's text, since they reveal user and bucket names."""

import re

# The directories of an absolute path or URL, up to the last slash. Their names may contain spaces.
_DIRECTORIES_PATTERN = re.compile(r"""(?<![\w./)\]])(?:[\w+]+:/)?/(?!\s)(?:[^'"\n:]*/)?""")


def shorten_path(path: str) -> str:
    """Return the last two components of an absolute path or URL. A relative `path` is unchanged."""
    _, separator, location = path.rpartition("://")
    if not separator and not path.startswith("/"):
        return path
    return "/".join(location.strip("/").split("/")[-2:])


def strip_directories(message: str) -> str:
    """Return `message` with each absolute path or URL reduced to its file name."""
    return _DIRECTORIES_PATTERN.sub("", message)
