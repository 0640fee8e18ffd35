"""Outlasting a server's outage: which failures pass, and how long to wait for that."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import tenacity

from launcher.common import progress
from launcher.common.errors import LauncherError, Unavailable, first_line
from launcher.storage.retries import PATIENCE, http_status, patience_seconds, pause

log = logging.getLogger(__name__)

T = TypeVar("T")

# Once a thread's event is set, that thread waits no longer.
giving_up: ContextVar[threading.Event] = ContextVar("giving_up")

_LONGEST_WAIT = 30  # seconds
# By name, since each comes from an optional client: httpx, botocore and aiohttp.
_OF_THE_CONNECTION = {
    *("ConnectionError", "TimeoutError", "NetworkError", "TimeoutException", "RemoteProtocolError"),
    *("HTTPClientError", "IncompleteReadError", "ClientConnectionError", "ClientPayloadError"),
}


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
