"""Outlasting a server's outage: which failures pass, and how long to wait for that."""

import errno
import logging
import math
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

T = TypeVar("T")

PATIENCE = "MESHLAUNCH_RETRY_SECONDS"
_LONGEST_PAUSE = 10  # seconds
_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_REFUSALS = (errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_MISTAKES = (TypeError, ValueError, AttributeError, NotImplementedError, MemoryError, LauncherError)
# By name, since each comes from an optional client: botocore, google-auth and azure-core.
_NO_CURE_IN_TIME = {
    *("NoCredentialsError", "PartialCredentialsError", "ParamValidationError"),
    *("DefaultCredentialsError", "ClientAuthenticationError"),
}

_gave_up = -math.inf

log = logging.getLogger(__name__)

# Once a thread's event is set, that thread waits no longer.
giving_up: ContextVar[threading.Event] = ContextVar("giving_up")

_LONGEST_WAIT = 30  # seconds
# By name, since each comes from an optional client: httpx, botocore and aiohttp.
_OF_THE_CONNECTION = {
    *("ConnectionError", "TimeoutError", "NetworkError", "TimeoutException", "RemoteProtocolError"),
    *("HTTPClientError", "IncompleteReadError", "ClientConnectionError", "ClientPayloadError"),
}


def retried(call: Callable[[], T], where: object) -> T:
    """Raises OSError for what the server or its client refuses, and Unavailable after a long outage."""
    global _gave_up
    patience = patience_seconds()

    def is_hopeless(state: tenacity.RetryCallState) -> bool:
        # Once one call has given up, those on the way out of the run must not each wait as long again.
        return time.monotonic() - state.start_time >= patience or time.monotonic() - _gave_up < patience

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(0.1, _LONGEST_PAUSE),
        stop=is_hopeless,
        sleep=pause,
    )
    try:
        with progress.working():
            value = retrying(call)
    except tenacity.RetryError as error:
        _gave_up = time.monotonic()
        cause = first_line(error.last_attempt.exception() or error)
        raise Unavailable(
            redact(
                f"The server of {where} has failed for {patience:g} s ({cause}). "
                "The same command goes on from the last checkpoint once it is back."
            )
        ) from None
    except (OSError, LauncherError):
        raise
    except Exception as error:
        raise OSError(errno.EINVAL, first_line(error)) from error
    _gave_up = -math.inf
    return value


def pause(seconds: float, stop: threading.Event | None = None) -> None:
    """Sleep, or wait that long for `stop`, and not look stuck."""
    end, stop = time.monotonic() + seconds, stop or threading.Event()
    while (left := end - time.monotonic()) > 0 and not stop.wait(min(left, 0.5)):
        progress.tick()


def patience_seconds() -> float:
    try:
        return float(os.environ.get(PATIENCE, 300))
    except ValueError:
        raise UsageError(f"{PATIENCE} takes a number of seconds, such as 300.") from None


def http_status(error: BaseException) -> int:
    """Return the HTTP status that a client library's error stands for, or 0 if it has none."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs keeps only this text
        return 403
    found = [getattr(response, "status_code", None)]
    found += [getattr(error, name, None) for name in ("status_code", "status", "code")]
    return next((status for status in found if isinstance(status, int)), 0)


def _may_pass(error: BaseException) -> bool:
    """Return True if the same request may work later.

    Each backend has errors of its own for the network, so it is the final errors that are listed.
    """
    cause = error.__cause__ or error  # s3fs and adlfs wrap their client's error
    if getattr(cause, "operation_name", None) == "AbortMultipartUpload" and cause.__context__:
        return _may_pass(cause.__context__)  # s3fs aborts a failed upload, and that error hides the first
    status, response = http_status(cause), getattr(cause, "response", None)
    if status in (401, 403):
        return False
    if isinstance(response, dict):  # botocore's; s3fs gives some of these the errno of a refusal
        timed_out = status == 408 or response.get("Error", {}).get("Code") == "RequestTimeout"
        if status >= 500 or status == 429 or timed_out:
            return status != 501
    if not isinstance(error, Exception) or isinstance(error, _ANSWERS + _MISTAKES):
        return False
    kinds = {kind.__name__ for kind in (*type(error).__mro__, *type(cause).__mro__)}
    return getattr(error, "errno", None) not in _REFUSALS and not kinds & _NO_CURE_IN_TIME


def retrying(what: str, call: Callable[[], T], waited: float = 0) -> T:
    """Raises Unavailable after minutes of outage, of which `waited` seconds may have passed already."""
    stop = giving_up.get(None) or threading.Event()
    since = None

    def is_over(state: tenacity.RetryCallState) -> bool:
        nonlocal since
        since = since or time.monotonic() - waited
        return stop.is_set() or time.monotonic() - since >= patience_seconds()

    def announce(state: tenacity.RetryCallState) -> None:
        log.warning(
            "Cannot reach %s (%s); trying again in %.0f s", what, _reason(state), state.upcoming_sleep
        )

    def give_up(state: tenacity.RetryCallState) -> None:
        raise Unavailable(
            f"Cannot reach {what} ({_reason(state)}). Run the same command once the server answers; "
            f"{PATIENCE} says how long to keep trying ({patience_seconds():g})."
        )

    def attempt() -> T:
        with progress.working():
            return call()

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_random_exponential(max=_LONGEST_WAIT),  # at random, or all nodes return at once
        stop=is_over,
        sleep=partial(pause, stop=stop),
        before_sleep=announce,
        retry_error_callback=give_up,
    )(attempt)


def is_outage(error: BaseException) -> bool:
    """Whether the same request may work later. Libraries wrap the failure that tells."""
    causes = [(cause, {kind.__name__ for kind in type(cause).__mro__}) for cause in _causes(error)]
    if isinstance(error, LauncherError) or any("OfflineModeIsEnabled" in kinds for _, kinds in causes):
        return False
    for cause, kinds in causes:
        if kinds & _OF_THE_CONNECTION:
            return True
        if (status := http_status(cause)) >= 400:
            return status >= 500 or status in (408, 429)
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _reason(state: tenacity.RetryCallState) -> str:
    assert state.outcome
    causes = list(_causes(state.outcome.exception()))
    if status := next((status for status in map(http_status, causes) if status > 400), None):
        return f"HTTP status {status}"  # its text would hold the address, which may be signed
    return first_line(causes[-1])[:200]


def _count_as_progress(record: logging.LogRecord) -> bool:
    progress.tick()
    return True


# The hub's client has a short back-off of its own, and its log is the only sign of that.
logging.getLogger("huggingface_hub.utils._http").addFilter(_count_as_progress)
