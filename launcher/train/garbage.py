"""Python's garbage collection, moved to the end of a step and made the same on every rank."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from launcher.parallel import host
from launcher.parallel.world import World

FULL_EVERY = 1000  # steps
MAX_GROWTH = 2**28  # bytes by which a rank's memory may grow before the next full collection
_NEVER = 2**31 - 1


class GarbageCollector:
    """A full collection walks every object, and while one rank does that, all the others wait for it.

    So ranks take their full collections together. Collecting the young generations is quick, and stays on.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.lowest = self._allocated()  # since the last full collection

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Keep Python from starting a full collection by itself inside this block."""
        thresholds = gc.get_threshold()
        gc.set_threshold(*thresholds[:2], _NEVER)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)

    def after_step(self, step: int) -> None:
        """Free this step's reference cycles, and all older ones if that is due on any rank. Collective.

        Python goes by the number of objects and not by their size, so it would let large tensors pile up.
        """
        gc.collect(1)
        allocated = self._allocated()
        self.lowest = min(self.lowest, allocated)
        if self.world.highest(int(step % FULL_EVERY == 0 or allocated > self.lowest + MAX_GROWTH)):
            gc.collect()
            self.lowest = self._allocated()

    def _allocated(self) -> int:
        if self.world.device.type == "cuda":
            return torch.cuda.memory_allocated(self.world.device)
        return host.allocated_bytes()
