"""A lock between processes, whose waiters show the watchdog the progress of its holder."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from launcher.common import progress
from launcher.data.cache.private import refuse_link
from launcher.storage.files import UNSUPPORTED

log = logging.getLogger(__name__)

_LEASE = 30.0  # seconds after which a holder that has stopped renewing it counts as dead
_LOOK_EVERY = 0.5  # seconds
_SAY_AFTER = 10  # looks


@contextmanager
def locked(path: Path, task: str, *, wait: bool = True) -> Iterator[None]:
    """`task` is what the holder does, for the log. Without `wait`, a lock that is held raises Timeout."""
    path.parent.mkdir(parents=True, exist_ok=True)
    refuse_link(path)
    with ExitStack() as stack:
        try:
            lock = _acquire(FileLock(path, fallback_to_soft=False), path, task, wait)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            lock = _acquire(
                SoftFileLease(path.with_suffix(".lease"), lease_duration=_LEASE), path, task, wait
            )
        stack.callback(lock.release)
        stack.enter_context(_reporting(path.with_suffix(".progress")))
        yield


def _acquire(lock: BaseFileLock, path: Path, task: str, wait: bool) -> BaseFileLock:
    if not wait:
        lock.acquire(blocking=False)
        return lock
    seen, looks = None, 0
    while True:
        with suppress(Timeout):
            lock.acquire(timeout=_LOOK_EVERY)
            return lock
        if (looks := looks + 1) == _SAY_AFTER:
            log.info("Waiting for another process, which is %s", task)
        report = None
        with suppress(OSError):
            report = path.with_suffix(".progress").read_bytes()
        if report is None or report != seen:  # of a holder that reports nothing, we know only that it lives
            progress.tick()
        seen = report


@contextmanager
def _reporting(file: Path) -> Iterator[None]:
    """The file changes while this process gets somewhere, so that waiting for a stuck one is no progress."""
    done = threading.Event()
    file.unlink(missing_ok=True)  # it might be a link, which a write would follow

    def report() -> None:
        while not done.wait(_LOOK_EVERY):
            computed = int(time.process_time()) * progress.is_working()
            with suppress(OSError):
                file.write_text(f"{progress.ticks()} {computed}")

    thread = threading.Thread(target=report, name="lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            file.unlink()
