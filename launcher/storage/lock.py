"""Keeping a second live run or sweep out of a folder."""

import fcntl
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.storage.files import UNSUPPORTED, Location
from launcher.storage.lease import Held, Lease
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import RunDirectory

_GRACE = 3.0  # seconds for a killed run's processes to be gone


class _SystemLock:
    """The system frees it when its holder dies."""

    def __init__(self, file: Path) -> None:
        self.leaving, self.lock = file.with_name(".leaving"), FileLock(file)

    def acquire(self, patience: float) -> None:
        try:
            try:
                self.lock.acquire(timeout=_GRACE)
            except Timeout:
                if not self.leaving.exists():
                    patience = 0
                with progress.working():
                    self.lock.acquire(timeout=patience)
        except Timeout:
            raise Held from None
        self.leaving.unlink(missing_ok=True)

    def announce_release(self) -> None:
        with suppress(OSError):
            self.leaving.touch()

    def release(self) -> None:
        self.leaving.unlink(missing_ok=True)
        self.lock.release()


class FolderLock:
    """By flock where there is one, and otherwise by a lease. Until it is acquired, it does nothing."""

    def __init__(self, path: Location, prefix: str, refusal: str) -> None:
        self.path, self.prefix, self.refusal = path, prefix, refusal
        self.held: _SystemLock | Lease | None = None

    def acquire(self, patience: float = 0) -> int:
        """`patience` is the seconds to wait for a holder that has announced its release.

        Returns the number of the lease, for `follow`, or 0 if none is needed.
        """
        lock: _SystemLock | Lease = self._lease()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if isinstance(self.path, Path) and _has_flock(self.path):
                lock = _SystemLock(self.path / f"{self.prefix}.lock")
            lock.acquire(patience)
        except Held:
            raise UsageError(self.refusal) from None
        except OSError as error:
            cure = "Set another run.dir."
            if isinstance(self.path, RemotePath):
                cure = "Check that the bucket exists, and the keys and the endpoint in the environment."
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. {cure}") from None
        self.held = lock
        return getattr(lock, "number", 0)

    def follow(self, number: int) -> None:
        """In the holder's other ranks, which must stop writing too when its lease is lost."""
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


def _has_flock(folder: Path) -> bool:
    """filelock would raise, or fall back to a file that a kill on another machine leaves locked for good."""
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
