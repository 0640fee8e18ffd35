"""Keeping a second live run out of a run directory."""

from contextlib import suppress

from filelock import FileLock, Timeout

from launcher.errors import UsageError
from launcher.storage.rundir import RunDirectory

_GRACE = 2.0  # seconds for a killed run's processes to be gone


class RunLock:
    """The system frees it when its holder dies. In a process that never acquired it, it does nothing."""

    def __init__(self, directory: RunDirectory) -> None:
        self.path = directory.path
        self.leaving = self.path / ".leaving"
        self.lock = FileLock(self.path / ".lock")

    def acquire(self, patience: float) -> None:
        """`patience` is the seconds to wait for a holder that has announced its release."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(timeout=_GRACE)
            except Timeout:
                if not self.leaving.exists():
                    patience = 0
                self.lock.acquire(timeout=patience)
            self.leaving.unlink(missing_ok=True)
        except Timeout:
            raise UsageError(
                f"{self.path} is in use by another live run; stop that one, or set another run.dir."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Set another run.dir.") from None

    def announce_release(self) -> None:
        """Tell a successor that this run is saving and about to leave, so that it waits."""
        if self.lock.is_locked:
            with suppress(OSError):
                self.leaving.touch()

    def release(self) -> None:
        if self.lock.is_locked:
            self.leaving.unlink(missing_ok=True)
            self.lock.release()
