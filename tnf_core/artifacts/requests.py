"""Request files, which record an output directory's settings so that only reruns reuse it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from tnf_core.io.storage import Storage
from tnf_core.io.versioned_json import validate_same_settings
from tnf_core.settings import Settings

type Request = dict[str, Any]


@contextmanager
def reserve_output(
    output_directory: Storage,
    filename: str,
    request: Request,
    temporary_files: Sequence[str],
    progress_files: Sequence[str] = (),
    extract_settings: Callable[[Request], Request] = dict,
    advice: str | None = None,
) -> Iterator[Request]:
    """Reserve `output_directory` for `request`, and yield the request that is stored there.

    Args:
        output_directory: A new or empty directory, or the output of an earlier run.
        filename: Name of the request file, which is also the directory's marker file.
        request: Stored as JSON on the first run, and compared with the stored request on a rerun.
        temporary_files: Glob patterns of the files to remove if the first run is rejected.
        progress_files: Glob patterns of the files that prevent that removal; see
            `Storage.reserve_directory`.
        extract_settings: Returns the part of a request that must match on a rerun.
        advice: What the error for other settings tells the user to do.

    Raises:
        ConflictError: If the directory contains other files, or was created with other settings.
    """
    content = json.dumps(request).encode()
    with output_directory.reserve_directory(filename, content, temporary_files, progress_files):
        stored = json.loads(output_directory.read(filename))
        validate_same_settings(
            output_directory.url, extract_settings(stored), extract_settings(request), advice
        )
        yield stored


def parse_stored_settings(cls: type[Settings], stored: Request) -> Request:
    """Return `stored` with the default of each setting that was added since it was written.

    Keys that are not fields of `cls` are kept, and sections that `stored` omits stay omitted.
    Settings that `cls` rejects are returned unchanged, so that the comparison names them.
    """
    sections = {name: value for name, value in stored.items() if name in cls.model_fields}
    try:
        return stored | cls.model_validate(sections).model_dump(mode="json", include={*sections})
    except ValidationError:
        return stored
