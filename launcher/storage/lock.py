"""Locks between processes: on the folder of a run or a sweep, and on shared work such as a cache entry.

A lock is a flock where the file system has one. At a URL, or on a disk without flock, it is a `Lease`.
"""

import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from launcher.common import progress
from launcher.common.errors import LauncherError, UsageError
from launcher.storage.files import UNSUPPORTED, Location
from launcher.storage.remote import LeaseLost, RemotePath, lease_checks
from launcher.storage.retries import pause
from launcher.storage.rundir import RunDirectory

log = logging.getLogger(__name__)

LEASE_VERSION = 1
SECONDS = 30.0  # for which a lease must go unrenewed before it expires
_RENEWALS = 10  # in that time
_SIGNS_OF_LIFE = 3  # a killed holder's last write may still land, and a leaving one takes a renewal to say so
_GRACE = 3.0  # seconds for a killed run's processes to be gone
_LOOK_EVERY = 0.5  # seconds
_SAY_AFTER = 10  # looks


class Held(Exception):
    """A live process holds the lock."""


class Lease:
    """A lock made of plain files, which expires unless its holder renews it.

    The holder is whoever made the highest-numbered file in the lease's folder, and it rewrites that file
    every few seconds. A successor makes the next number once the file has stood still for `SECONDS`. Each
    side measures on its own clock, so the machines' clocks need not agree.
    """

    def __init__(self, guarded: Location, name: str = ".lease") -> None:
        self.guarded, self.folder = guarded, guarded / name
        self.number = 0
        self.state: dict[str, Any] = {}
        self.good_until, self.lost = 0.0, False
        self.renewing, self.released = threading.Lock(), threading.Event()

    def acquire(self, patience: float, on_wait: Callable[[], None] | None = None) -> None:
        """Take the lease, or raise Held. `patience` is the seconds to wait for a holder that is leaving.

        With `on_wait`, wait for as long as the holder lives, and call that at each look.
        """
        self.state = {"format_version": LEASE_VERSION, "id": uuid.uuid4().hex, **_this_process()}
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            last, theirs = self._wait_until_free(patience, on_wait)
            if self._claim(last + 1):
                break
        self.number = last + 1
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()
        if self._read(last) != theirs:  # it woke at the last moment, and may write until its time is up
            pause(SECONDS)
        lease_checks[str(self.guarded)] = self.check
        for number in self._numbers():
            if number < self.number:
                self._file(number).unlink(missing_ok=True)

    def follow(self, number: int) -> None:
        """Let this process write under the lease `number`, which another rank of its run holds."""
        self.number = number
        lease_checks[str(self.guarded)] = self._check_newest

    def check(self) -> None:
        if self.lost or time.monotonic() > self.good_until:
            self._renew()

    def is_anothers(self) -> bool:
        """Return True if a process of another run holds the lease and may be alive."""
        if str(self.guarded) in lease_checks or not self.folder.exists():
            return False
        number = max(self._numbers(), default=0)
        return not _is_free(number, self._read(number))

    def is_renewed(self) -> bool:
        """Return True if a live process holds the lease. For one on another machine, it waits for a
        renewal."""
        deadline, seen = time.monotonic() + 3 * SECONDS / _RENEWALS, None
        while self.folder.exists() and time.monotonic() < deadline:
            number = max(self._numbers(), default=0)
            state = self._read(number)
            if _is_free(number, state):
                return False
            is_here = state.get("machine") and state["machine"] == _this_process()["machine"]
            if is_here or seen not in (None, (number, state)):
                return True
            seen = number, state
            time.sleep(_LOOK_EVERY)
        return False

    def announce_release(self) -> None:
        """Mark the holder as about to leave. It only sets a flag, so a signal handler may call it."""
        self.state["leaving"] = True

    def release(self) -> None:
        self.released.set()
        lease_checks.pop(str(self.guarded), None)
        if "id" in self.state and self.number:  # and not a follower
            self.state["released"] = True
            with suppress(OSError, LauncherError):  # then it runs out
                self._renew()

    def _wait_until_free(
        self, patience: float, on_wait: Callable[[], None] | None = None
    ) -> tuple[int, dict[str, Any]]:
        began = still_since = looked = time.monotonic()
        seen: tuple[int, dict[str, Any]] | None = None
        changes = -1
        while True:
            asked = time.monotonic()
            number = max(self._numbers(), default=0)
            state = self._read(number)
            if not state and seen and seen[0] == number:  # on a disk, the file is empty while it is rewritten
                state = seen[1]
            if _is_free(number, state):
                return number, state
            now = time.monotonic()
            if (number, state) != seen:
                seen, changes, still_since = (number, state), changes + 1, now
            elif now - looked > SECONDS / 3:  # an outage, in which the holder could not renew either
                still_since = now
            if asked - still_since > SECONDS:
                return number, state
            looked = now
            if on_wait:
                time.sleep(_LOOK_EVERY)
                on_wait()
            elif changes >= _SIGNS_OF_LIFE and not (state.get("leaving") and now - began < patience):
                raise Held
            else:
                pause(SECONDS / _RENEWALS / 6)

    def _claim(self, number: int) -> bool:
        file, content = self._file(number), json.dumps(self.state).encode()
        if isinstance(file, RemotePath):
            file.create(content)
        else:
            with suppress(FileExistsError), file.open("xb") as opened:
                opened.write(content)
        return self._read(number).get("id") == self.state["id"] and max(self._numbers()) == number

    def _keep_renewing(self) -> None:
        progress.ignore_this_thread()
        while not (self.released.wait(SECONDS / _RENEWALS) or self.lost):
            with suppress(OSError, LauncherError):  # the next write meets it too
                self._renew()

    def _renew(self) -> None:
        """Rewrite the lease's file, and raise LeaseLost if there is a successor.

        It writes and then looks, and a successor claims and then looks, so one sees the other.
        """
        with self.renewing:
            began, file = time.monotonic(), self._file(self.number)
            if not self.lost:
                self.state["renewals"] = self.state.get("renewals", 0) + 1
                content = json.dumps(self.state).encode()
                if isinstance(file, RemotePath):
                    file.write_bytes(content, fenced=False)
                else:
                    file.write_bytes(content)
            self._check_newest()
            self.good_until = began + SECONDS / 2  # the other half is for a write that is under way

    def _check_newest(self) -> None:
        self.lost = self.lost or max(self._numbers(), default=0) > self.number
        if self.lost:
            raise LeaseLost(
                f"Another run has taken over {self.guarded}, since this one was silent for {SECONDS:g} s. "
                "This one stops without saving; let the other continue."
            )

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self.folder.iterdir() if path.name.isdecimal()]

    def _file(self, number: int) -> Location:
        return self.folder / f"{number:08d}"

    def _read(self, number: int) -> dict[str, Any]:
        try:
            return dict(json.loads(self._file(number).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _this_process() -> dict[str, Any]:
    """Return this process's id, and a `machine` that is equal only where process ids are shared."""
    machine = None
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return {"machine": machine, "pid": os.getpid()}


def _is_free(number: int, state: dict[str, Any]) -> bool:
    return not number or "released" in state or _has_died(state)


def _has_died(state: dict[str, Any]) -> bool:
    """Return True if the holder ran on this machine and has exited, which spares the wait."""
    if not state.get("machine") or state["machine"] != _this_process()["machine"]:
        return False
    try:
        return psutil.Process(state["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


class _SystemLock:
    """A flock, which the system releases when its holder dies."""

    def __init__(self, file: Path) -> None:
        self.leaving, self.lock = file.with_name(".leaving"), FileLock(file)

    def acquire(self, patience: float, on_wait: Callable[[], None] | None = None) -> None:
        """Take the lock. The arguments are those of `Lease.acquire`."""
        if on_wait:
            while not self._try(_LOOK_EVERY):
                on_wait()
        elif not self._try(_GRACE):
            with progress.working():
                if not self._try(patience if self.leaving.exists() else 0):
                    raise Held
        self.leaving.unlink(missing_ok=True)

    def announce_release(self) -> None:
        with suppress(OSError):
            self.leaving.touch()

    def release(self) -> None:
        self.leaving.unlink(missing_ok=True)
        self.lock.release()

    def _try(self, seconds: float) -> bool:
        try:
            self.lock.acquire(timeout=seconds)
        except Timeout:
            return False
        return True


class FolderLock:
    """A lock that keeps a second live run or sweep out of a folder."""

    def __init__(self, path: Location, prefix: str, refusal: str) -> None:
        self.path, self.prefix, self.refusal = path, prefix, refusal
        self.held: _SystemLock | Lease | None = None

    def acquire(self, patience: float = 0) -> int:
        """Take the lock, and return the number of its lease for `follow`, or 0 for a flock.

        `patience` is the seconds to wait for a holder that has announced its release.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = _choose_lock(self.path / f"{self.prefix}.lock", self._lease())
            lock.acquire(patience)
        except Held:
            raise UsageError(self.refusal) from None
        except OSError as error:
            fix = "Set another run.dir."
            if isinstance(self.path, RemotePath):
                fix = "Check that the bucket exists, and the keys and the endpoint in the environment."
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. {fix}") from None
        self.held = lock
        return getattr(lock, "number", 0)

    def follow(self, number: int) -> None:
        """Make another rank of the holder stop writing too, once the lease `number` is lost."""
        if number and not self.held:
            self.held = self._lease()
            self.held.follow(number)

    def announce_release(self) -> None:
        """Tell a successor that this run is saving and about to leave, so that it waits."""
        if self.held:
            self.held.announce_release()

    def release(self) -> None:
        held, self.held = self.held, None
        if held:
            held.release()

    def _lease(self) -> Lease:
        return Lease(self.path, f"{self.prefix}.lease")


class RunLock(FolderLock):
    def __init__(self, directory: RunDirectory) -> None:
        path = directory.path
        super().__init__(
            path, "", f"{path} is in use by another live run; stop that one, or set another run.dir."
        )


def is_in_use(run: Location) -> bool:
    """Return True if a live process holds a run's directory. It writes nothing there."""
    if isinstance(run, Path):
        try:
            with (run / ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # it has no such file, or its disk has no flock
            pass
    return Lease(run).is_renewed()


@contextmanager
def locked(file: Path, task: str, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock `file` for the block, after waiting for any other holder. Without `wait`, raise Held.

    `task` says what the holder does, for the log of those that wait.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    report = file.with_suffix(".progress")
    lock = _choose_lock(file, Lease(file.with_suffix(".leases")))
    lock.acquire(0, _progress_watcher(report, task) if wait else None)
    try:
        with _reporting(report):
            yield
    finally:
        lock.release()


def _choose_lock(file: Location, fallback: Lease) -> _SystemLock | Lease:
    """Return a flock on `file` if its file system has flock, and otherwise the lease."""
    if isinstance(file, Path) and _has_flock(file.parent):
        return _SystemLock(file)
    return fallback


def _has_flock(folder: Path) -> bool:
    """Return True if flock works in the folder.

    Without it, filelock raises, waits for ever, or falls back to a file that a kill on another machine leaves
    locked for good.
    """
    probe = folder / ".flock"
    try:
        with probe.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in UNSUPPORTED
    finally:
        with suppress(OSError):
            probe.unlink()
    return True


def _progress_watcher(report: Path, task: str) -> Callable[[], None]:
    """Return a function for a waiter to call at each look, which shows the watchdog the holder's progress."""
    seen, looks = None, 0

    def look() -> None:
        nonlocal seen, looks
        looks += 1
        if looks == _SAY_AFTER:
            log.info("Waiting for another process, which is %s", task)
        content = None
        with suppress(OSError):
            content = report.read_bytes()
        if content is None or content != seen:  # of a holder that reports nothing, we know only that it lives
            progress.tick()
        seen = content

    return look


@contextmanager
def _reporting(file: Path) -> Iterator[None]:
    """Rewrite `file` while this process makes progress, so that waiters can tell if it is stuck."""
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
