"""Classification of the exceptions that storage clients raise.

The clients are optional dependencies, so their exceptions are recognized by name and attribute.
"""

import errno
import json
from collections.abc import Iterator
from enum import Enum, auto
from http import HTTPStatus

from tnf_core.errors import TnfError


class Failure(Enum):
    PROGRAMMING = auto()
    """A bug in the caller or the client."""
    PERMANENT = auto()
    """A retry would get the same response."""
    CREDENTIALS = auto()
    """Credentials could not be loaded or refreshed."""
    TRANSIENT = auto()
    """Any other error, such as a timeout, a 5xx response or a full disk."""


_PROGRAMMING_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    TypeError,
)
_PERMANENT_ERRORS = (
    FileNotFoundError,
    IsADirectoryError,
    MemoryError,
    NotADirectoryError,
    PermissionError,
    TnfError,
    ValueError,
)
_PERMANENT_ERRNOS = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)
# Substrings of class names in botocore, google-auth and azure-core.
_CREDENTIAL_ERROR_NAMES = (
    "Credential",
    "MetadataRetrievalError",
    "TokenRetrievalError",
    "RefreshError",
    "ClientAuthenticationError",
)
_S3_EXPIRED_TOKEN_CODES = ("ExpiredToken", "TokenRefreshRequired")


def classify_failure(error: BaseException) -> Failure:
    """The category of `error`, which determines whether its request is retried."""
    if isinstance(error, TnfError) or not isinstance(error, Exception):
        return Failure.PERMANENT
    causes = list(_iterate_causes(error))
    if any(_get_http_status(cause) == HTTPStatus.FORBIDDEN for cause in causes):
        return Failure.PERMANENT
    if any(map(_is_credential_error, causes)):
        return Failure.CREDENTIALS
    if isinstance(error, _PROGRAMMING_ERRORS):
        return Failure.PROGRAMMING
    if isinstance(error, json.JSONDecodeError):  # a ValueError, but from a truncated response
        return Failure.TRANSIENT
    if (
        isinstance(error, _PERMANENT_ERRORS)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or type(error).__name__ == "ParamValidationError"  # botocore, for an invalid bucket name
    ):
        return Failure.PERMANENT
    return Failure.TRANSIENT


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        yield error
        error = error.__cause__


def _get_http_status(error: BaseException) -> int | None:
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return HTTPStatus.FORBIDDEN
    candidates = (
        getattr(getattr(error, "response", None), "status_code", None),  # Azure, Hugging Face
        getattr(error, "status", None),  # aiohttp
        vars(error).get("code"),  # gcsfs
    )
    return next((status for status in candidates if isinstance(status, int)), None)


def _is_credential_error(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("Error", {}).get("Code") in _S3_EXPIRED_TOKEN_CODES
    return _get_http_status(error) == HTTPStatus.UNAUTHORIZED or any(
        name in type(error).__name__ for name in _CREDENTIAL_ERROR_NAMES
    )
