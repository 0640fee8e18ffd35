"""Reports of progress, which slow work makes and the watchdog reads to tell it from a hang."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_ticks = 0
_calls = 0
_thread = threading.local()


def tick() -> None:
    """Report that a piece of work is done. Any thread may call it, and it costs next to nothing."""
    global _ticks
    _ticks += _is_counted()


@contextmanager
def working() -> Iterator[None]:
    """Mark a long call that cannot tick, such as a download.

    Meanwhile it counts as progress that this process or its children compute, read or write.
    """
    global _calls
    with _lock:
        _calls += _is_counted()
    try:
        yield
    finally:
        with _lock:
            _calls -= _is_counted()
        tick()


def ignore_this_thread() -> None:
    """Stop counting this thread's reports, since it keeps running while the run is stuck."""
    _thread.is_ignored = True


def _is_counted() -> bool:
    return not getattr(_thread, "is_ignored", False)


def ticks() -> int:
    return _ticks


def is_working() -> bool:
    return _calls > 0
