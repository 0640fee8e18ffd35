"""Where the training loop gets each step's batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from launcher.batching.batch import Batch
from launcher.batching.micro_batcher import MicroBatcher
from launcher.checkpoint.state import NamedState
from launcher.data.sequences import TrainData

_STEPS_AHEAD = 2


class BatchSource(ABC):
    """Supplies the batch of each step. An objective chooses one in `Objective.batch_source`."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """Return this rank's part of that step's global batch. Collective.

        Every rank asks for the same steps in order, on the main thread and after the previous step's update.
        So a source may run the model, as one that samples rollouts does.
        """

    def states(self) -> dict[str, NamedState]:
        """Return what checkpoints must hold for this source, by name."""
        return {}

    def close(self, close_data: Callable[[], None], *, wait: bool) -> None:
        """Stop any background work, and call `close_data` once nothing reads the data any more.

        `wait` is False after a failure, when that work may be in a collective that other ranks never join.
        """
        close_data()


class Prefetcher(BatchSource):
    """The default source, which reads the data and splits it into micro-batches on a background thread."""

    def __init__(self, data: TrainData, batcher: MicroBatcher, last_step: int) -> None:
        """Collective."""
        self.data, self.batcher, self.last_step = data, batcher, last_step
        self.group = batcher.mesh.world.new_host_group()
        self.pending: dict[int, Future[Batch]] = {}
        self.thread = ThreadPoolExecutor(1, "loader", batcher.mesh.world.use_device)

    def batch(self, step: int) -> Batch:
        for coming in range(step, min(step + _STEPS_AHEAD, self.last_step) + 1):
            if coming not in self.pending:
                self.pending[coming] = self.thread.submit(self._prepare, coming)
        return self.pending.pop(step).result()

    def close(self, close_data: Callable[[], None], *, wait: bool) -> None:
        # No pending batch is cancelled, since other ranks may have begun its collective.
        closing = self.thread.submit(close_data)
        self.thread.shutdown(wait=wait)
        if wait:
            closing.result()

    def _prepare(self, step: int) -> Batch:
        batcher = self.batcher.of_step(step)
        return batcher.cut(self.data.batch(step, batcher.rows), self.group)
