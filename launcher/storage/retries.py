"""Calls to a storage server: tried again with back-off, until the outage has lasted too long."""

import errno
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from launcher import progress
from launcher.errors import LauncherError, Unavailable, UsageError, first_line
from launcher.redaction import redact

T = TypeVar("T")

PATIENCE = "MESHLAUNCH_RETRY_SECONDS"
_LONGEST_PAUSE = 10  # seconds
_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_REFUSALS = (errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_MISTAKES = (TypeError, ValueError, AttributeError, NotImplementedError, MemoryError, LauncherError)
_NO_CURE_IN_TIME = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")

_gave_up = -math.inf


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


def _may_pass(error: BaseException) -> bool:
    """Each backend has errors of its own for the network, so it is the others that are listed."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):  # botocore's; s3fs gives some of these the errno of a refusal
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if status >= 500 or status in (408, 429) or response.get("Error", {}).get("Code") == "RequestTimeout":
            return status != 501
    if not isinstance(error, Exception) or isinstance(error, _ANSWERS + _MISTAKES):
        return False
    return getattr(error, "errno", None) not in _REFUSALS and type(error).__name__ not in _NO_CURE_IN_TIME
