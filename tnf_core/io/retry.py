"""The retry policy of storage requests."""

import logging
import os
import time
from collections.abc import Callable

import tenacity

from tnf_core.errors import StorageError, TnfError
from tnf_core.io.failures import Failure, classify_failure
from tnf_core.io.urls import get_protocol, has_protocol, resolve_url

log = logging.getLogger("tnf")

authenticated_protocols: set[str] = set()
"""The protocols whose credentials have worked in this process, or in one that sent it a Storage."""


def retry_request[T](url: str, request: Callable[[], T]) -> T:
    """Call `request`, and retry for TNF_STORAGE_PATIENCE seconds after its first failure.

    Transient errors are retried. Credential errors are retried only if the protocol of `url` is in
    `authenticated_protocols`, so that a job without credentials fails immediately.

    Raises:
        StorageError: On a permanent error or after the timeout. FileNotFoundError, TnfError and
            programming errors propagate unchanged.
    """
    protocol = get_protocol(url)
    timeout = float(os.environ.get("TNF_STORAGE_PATIENCE", "90"))
    deadline: float | None = None
    failure: Failure | None = None

    def send_request() -> T:
        if failure is Failure.CREDENTIALS:
            _reload_credentials(url)
        return request()

    def is_retryable(error: BaseException) -> bool:
        nonlocal failure
        failure = classify_failure(error)
        if failure is Failure.CREDENTIALS:
            return protocol in authenticated_protocols
        return failure is Failure.TRANSIENT

    def is_past_deadline(_: tenacity.RetryCallState) -> bool:
        nonlocal deadline
        if deadline is None:
            deadline = time.monotonic() + timeout
        return time.monotonic() >= deadline

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=is_past_deadline,
        wait=tenacity.wait_random_exponential(0.25, max=10),
        before_sleep=lambda state: log.warning(
            "retrying %s: %s", url, state.outcome and state.outcome.exception()
        ),
        reraise=True,
    )
    try:
        result = retrying(send_request)
    except FileNotFoundError:
        authenticated_protocols.add(protocol)
        raise
    except Exception as error:
        if isinstance(error, TnfError) or failure is Failure.PROGRAMMING:
            raise
        raise StorageError(f"storage failed at {url}: {error}") from error
    if result is not False:  # fsspec's `exists` also returns False for a failed request
        authenticated_protocols.add(protocol)
    return result


def _reload_credentials(url: str) -> None:
    fs, _ = resolve_url(url)
    if has_protocol(fs, "s3"):
        # A botocore client that found no credentials when it was created never searches again.
        fs.connect(refresh=True)
