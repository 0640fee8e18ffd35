"""Traces of a few steps, and snapshots of their memory, written to the run's profile/ folder."""

import logging
from typing import Self

import torch

from launcher.common import compat
from launcher.config.schema import ProfileConfig
from launcher.parallel.world import World
from launcher.storage.files import on_disk
from launcher.storage.rundir import RunDirectory

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, config: ProfileConfig, directory: RunDirectory, world: World, step: int) -> None:
        """`step` is the last that was taken."""
        self.config, self.folder, self.rank = config, directory.path / "profile", world.rank
        self.snapshot = config.memory and world.device.type == "cuda"
        self.trace: torch.profiler.profile | None = None
        self.after(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    def after(self, step: int) -> None:
        if step + 1 == self.config.start:
            self.trace = torch.profiler.profile(record_shapes=True, profile_memory=self.config.memory)
            self.trace.start()
            if self.snapshot:
                compat.record_cuda_allocations(True)
        elif self.config.start and step + 1 == self.config.start + self.config.steps:
            self._finish()

    def _finish(self) -> None:
        trace, self.trace = self.trace, None
        if trace is None:
            return
        trace.stop()
        self.folder.mkdir(exist_ok=True)
        with on_disk(self.folder) as folder:
            stem = folder / f"step{self.config.start}_rank{self.rank}"
            trace.export_chrome_trace(f"{stem}.trace.json")
            if self.snapshot:
                compat.dump_cuda_allocations(f"{stem}.memory.pickle")
                compat.record_cuda_allocations(False)
        log.info("Wrote the profile to %s", self.folder)
