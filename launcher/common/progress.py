"""Signs that this process is getting somewhere. Slow work gives them, and the watchdog looks for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_ticks = 0
_calls = 0
_thread = threading.local()


def tick() -> None:
    """Say that a piece of work is done. Any thread may, and it costs next to nothing."""
    global _ticks
    _ticks += _counts()


@contextmanager
def working() -> Iterator[None]:
    """Around a long call that cannot tick, such as a download.

    Meanwhile it counts as progress that this process or its children compute, read or write.
    """
    global _calls
    with _lock:
        _calls += _counts()
    try:
        yield
    finally:
        with _lock:
            _calls -= _counts()
        tick()


def ignore_this_thread() -> None:
    """For one that keeps going while the run is stuck, as a heartbeat does."""
    _thread.is_ignored = True


def _counts() -> bool:
    return not getattr(_thread, "is_ignored", False)


def ticks() -> int:
    return _ticks


def is_working() -> bool:
    return _calls > 0
