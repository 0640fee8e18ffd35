"""Choosing a run's directory, and keeping a second live run out of it."""

import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

import torch.distributed as dist
from filelock import FileLock, Timeout

from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.parallel.world import World
from launcher.storage.rundir import RunDirectory, locate

_GRACE = 2.0  # seconds for a killed run's processes to be gone


def choose_directory(config: Config, store: dist.Store) -> RunDirectory:
    """On rank 0. The store remembers a new directory for the workers that torchrun starts again."""
    if config.run.dir is not None:
        return RunDirectory(config.run.dir)
    if config.resume not in ("auto", "never"):
        return locate(config.resume)[0]
    if not store.check(["run_dir"]):
        store.set("run_dir", str(_make_new(Path("runs") / time.strftime("%Y-%m-%d_%H-%M-%S"))))
    return RunDirectory(store.get("run_dir").decode())


def _make_new(stem: Path) -> Path:
    for attempt in count(1):
        path = stem if attempt == 1 else stem.with_name(f"{stem.name}_{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"Cannot make {path}: {error.strerror}. Set run.dir.") from None
        break
    return path


class RunLock:
    """Rank 0's lock on a directory. The system frees it when its holder dies. Entering is collective."""

    def __init__(self, directory: RunDirectory, world: World, patience: float) -> None:
        self.path, self.world, self.patience = directory.path, world, patience
        self.leaving = self.path / ".leaving"
        self.lock = FileLock(self.path / ".lock")

    def __enter__(self) -> Self:
        self.world.on_main(self._acquire)
        return self

    def __exit__(self, *_: object) -> None:
        if self.world.is_main:
            self.leaving.unlink(missing_ok=True)
            self.lock.release()

    def announce_release(self) -> None:
        """Tell a successor that this run is saving and about to leave, so that it waits."""
        if self.world.is_main:
            with suppress(OSError):
                self.leaving.touch()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(timeout=_GRACE)
            except Timeout:
                self.lock.acquire(timeout=self.patience if self.leaving.exists() else 0)
            self.leaving.unlink(missing_ok=True)
        except Timeout:
            raise UsageError(
                f"{self.path} is in use by another live run; stop that one, or set another run.dir."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Set another run.dir.") from None
