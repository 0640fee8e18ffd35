"""Retrying requests to a server, such as an object store or the hub, until an outage has lasted too long."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import tenacity

from launcher.common import progress
from launcher.common.errors import LauncherError, Unavailable, UsageError, first_line
from launcher.common.redaction import redact

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = "MESHLAUNCH_RETRY_SECONDS"
# Once a thread's event is set, that thread waits no longer.
giving_up: ContextVar[threading.Event] = ContextVar("giving_up")

_LONGEST_WAIT = 10  # seconds
# Packages and errors are matched by name, since the clients are optional.
_NETWORK_PACKAGES = {
    *("aiohttp", "http", "httpcore", "httpx", "httpx2", "requests", "socket", "ssl", "urllib3"),
    *("aiobotocore", "azure", "botocore", "gcsfs", "google", "paramiko"),
}
_SETUP_ERRORS = {
    *("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError", "ProfileNotFound"),
    *("ClientAuthenticationError", "ParamValidationError", "UnsupportedProtocol", "OfflineModeIsEnabled"),
}
# S3 asks for a retry after these, although their status is 400 or 409.
_TRANSIENT_S3_CODES = {
    *("RequestTimeout", "OperationAborted", "ConditionalRequestConflict", "XAmzContentSHA256Mismatch")
}
_TRANSIENT_ERRNOS = (errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH)


def retrying(
    what: str,
    call: Callable[[], T],
    *,
    waited: float = 0,
    quiet: bool = False,
    is_hopeless: Callable[[], bool] = lambda: False,
) -> T:
    """Return the result of `call`, and retry it with back-off while it fails by an outage.

    Raises Unavailable once the outage has lasted `patience_seconds()`, of which `waited` may have passed
    already, or once `is_hopeless` returns True. Any other error is raised as it is.
    """
    patience, stop = patience_seconds(), giving_up.get(None) or threading.Event()
    failing_since = None

    def is_over(state: tenacity.RetryCallState) -> bool:
        nonlocal failing_since
        failing_since = failing_since or time.monotonic() - waited
        return stop.is_set() or is_hopeless() or time.monotonic() - failing_since >= patience

    def announce(state: tenacity.RetryCallState) -> None:
        if not quiet and state.upcoming_sleep >= 1:
            log.warning(
                "Cannot reach %s (%s); trying again in %.0f s", what, _reason(state), state.upcoming_sleep
            )

    def give_up(state: tenacity.RetryCallState) -> None:
        raise Unavailable(
            redact(
                f"Cannot reach {what} ({_reason(state)}). Run the same command once the server answers; "
                f"{PATIENCE} says how long to keep trying ({patience:g})."
            )
        )

    def attempt() -> T:
        with progress.working():
            return call()

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        # The waits are random, or all nodes would return at once.
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=_LONGEST_WAIT),
        stop=is_over,
        sleep=partial(pause, stop=stop),
        before_sleep=announce,
        retry_error_callback=give_up,
    )(attempt)


def is_outage(error: BaseException) -> bool:
    """Return True if the same request may work later.

    Libraries wrap their client's error, so the first cause that comes from the server or the network decides.
    An error with no such cause, such as a parser's, is final.
    """
    if isinstance(error, LauncherError) or not isinstance(error, Exception):
        return False
    causes = list(_causes(error))
    if any(kind.__name__ in _SETUP_ERRORS for cause in causes for kind in type(cause).__mro__):
        return False
    for cause in causes:
        if getattr(cause, "operation_name", None) == "AbortMultipartUpload" and cause.__context__:
            continue  # s3fs aborts a failed upload, and that error hides the first
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and response.get("Error", {}).get("Code") in _TRANSIENT_S3_CODES:
            return True
        status = _http_status(cause)
        if status >= 400:
            return status in (408, 429) or (status >= 500 and status != 501)
        if _is_network_error(cause):
            return True
    return getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def pause(seconds: float, stop: threading.Event | None = None) -> None:
    """Sleep for `seconds` or until `stop` is set, and show the watchdog progress meanwhile."""
    end, stop = time.monotonic() + seconds, stop or threading.Event()
    while (left := end - time.monotonic()) > 0 and not stop.wait(min(left, 0.5)):
        progress.tick()


def patience_seconds() -> float:
    """Return how long an outage may last before a run stops."""
    try:
        return float(os.environ.get(PATIENCE, 300))
    except ValueError:
        raise UsageError(f"{PATIENCE} takes a number of seconds, such as 300.") from None


def _is_network_error(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    return bool(packages & _NETWORK_PACKAGES) and not isinstance(error, ValueError | TypeError)


def _http_status(error: BaseException) -> int:
    """Return the HTTP status that a client library's error stands for, or 0 if it has none."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs keeps only this text
        return 403
    found = [getattr(response, "status_code", None)]
    found += [getattr(error, name, None) for name in ("status_code", "status", "code")]
    return next((status for status in found if isinstance(status, int)), 0)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _reason(state: tenacity.RetryCallState) -> str:
    assert state.outcome
    causes = list(_causes(state.outcome.exception()))
    for status in map(_http_status, causes):
        if status > 400:
            return f"HTTP status {status}"  # its text would hold the address, which may be signed
    return first_line(causes[-1])[:200]


def _count_as_progress(record: logging.LogRecord) -> bool:
    progress.tick()
    return True


# The hub's client has a short back-off of its own, and its log is the only sign of that.
logging.getLogger("huggingface_hub.utils._http").addFilter(_count_as_progress)
