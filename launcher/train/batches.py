"""From the rows of a global batch to this rank's micro-batches, prepared ahead of the step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.data.rows import IGNORE, Rows
from launcher.parallel.context import ContextSplit, Layout
from launcher.parallel.mesh import Mesh

_TOKENS_PER_MICRO_BATCH = {"cpu": 2048, "cuda": 8192}
_STEPS_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # (rows, this rank's columns)
    layout: Layout
    labelled: Tensor  # the indices, in the flattened tokens, of those that have a label
    labels: Tensor  # and their labels

    def to(self, device: torch.device) -> "MicroBatch":
        tokens, positions, labelled, labels = (
            tensor.to(device, non_blocking=True)
            for tensor in (self.tokens, self.layout.positions, self.labelled, self.labels)
        )
        return MicroBatch(tokens, Layout(positions, self.layout.starts, self.layout.split), labelled, labels)


@dataclass(frozen=True)
class Batch:
    """This rank's micro-batches, on the host, and facts of the global batch."""

    micro_batches: list[MicroBatch]
    tokens: int  # padding left out
    labelled: int
    scores: int  # pairs of a token and one that it attends to, itself among them
    id: str


@dataclass(frozen=True)
class Slicing:
    """Every rank gets as many micro-batches, all of one shape: rows and columns of padding make it so."""

    count: int
    rows: int
    length: int  # of a whole row, which the ranks of a CP group share

    @classmethod
    def choose(cls, config: Config, shape: MeshShape, device_type: str) -> "Slicing":
        train, chunks = config.train, ContextSplit(config.mesh.cp_method, ranks=shape.cp).chunks
        length = _round_up(train.seq_len, chunks * shape.tp)
        most = -(-train.global_batch // (shape.replicate * shape.shard))
        limit = train.micro_batch or _TOKENS_PER_MICRO_BATCH[device_type] // (length // shape.cp)
        count = max(-(-most // max(1, limit)), shape.pp)
        if config.mesh.pp_schedule == "interleaved":
            count = _round_up(count, shape.pp)
        return cls(count, -(-most // count), length)


class Slicer:
    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.mesh, self.seq_len = mesh, config.train.seq_len
        self.split = ContextSplit.of(mesh, config.mesh.cp_method)
        slicing = Slicing.choose(config, mesh.shape, mesh.device.type)
        self.count, self.micro_rows, self.length = slicing.count, slicing.rows, slicing.length
        self.columns = self.split.columns(self.length)

        self.global_batch = config.train.global_batch
        rank, ranks = mesh.batch.get_local_rank(), mesh.batch.size()
        self.rows = range(self.global_batch * rank // ranks, self.global_batch * (rank + 1) // ranks)

    def cut(self, rows: Rows, group: dist.ProcessGroup | None) -> Batch:
        """`rows` are this rank's `self.rows`, or the first few of them. Collective over `group`."""
        padding = ((0, self.count * self.micro_rows - len(rows.tokens)), (0, self.length - self.seq_len))
        starts = np.pad(rows.positions == 0, padding)
        starts[:, 0] = True
        tokens, positions = (np.pad(x, padding)[:, self.columns] for x in (rows.tokens, rows.positions))
        real = np.pad(rows.is_text, padding)[:, self.columns]
        labels = np.pad(rows.labels, padding, constant_values=IGNORE)[:, self.columns]

        # Hash what the model will be fed, with each token's place in the global batch. A sum has no order.
        places = (self.rows.start + np.arange(len(tokens)))[:, None] * self.seq_len + self.columns
        digest = _hash(places[real], tokens[real], labels[real], positions[real])
        halves = [digest >> 32, digest & 0xFFFFFFFF]
        counts = [real.sum(), (labels != IGNORE).sum(), (positions[real] + 1).sum()]
        facts = torch.tensor([*map(int, counts), *halves])
        facts = facts.numpy() * self.mesh.contributes_to_loss
        if group is not None:
            dist.all_reduce(torch.from_numpy(facts), group=group)
        count, labelled, scores, high, low = facts.tolist()

        parts = zip(
            *(np.split(array, self.count) for array in (tokens, positions, starts, labels)), strict=True
        )
        micro_batches = [self._micro_batch(*part) for part in parts]
        return Batch(micro_batches, count, labelled, scores, f"{((high << 32) + low) % 2**64:016x}")

    def _micro_batch(
        self, tokens: NDArray, positions: NDArray, starts: NDArray, labels: NDArray
    ) -> MicroBatch:
        def staged(array: NDArray) -> Tensor:
            tensor = torch.from_numpy(np.ascontiguousarray(array, dtype=np.int64))
            return tensor.pin_memory() if self.mesh.device.type == "cuda" else tensor

        labelled = np.flatnonzero(labels != IGNORE)
        layout = Layout(staged(positions), torch.from_numpy(starts), self.split)
        return MicroBatch(staged(tokens), layout, staged(labelled), staged(labels.ravel()[labelled]))


class Loader:
    """Reads and cuts batches on a thread. Every rank must ask for the same steps, in order."""

    def __init__(self, read: Callable[[int, range], Rows], slicer: Slicer, last_step: int) -> None:
        """Collective."""
        self.read, self.slicer, self.last_step = read, slicer, last_step
        self.group = slicer.mesh.world.new_host_group()
        self.pending: dict[int, Future[Batch]] = {}
        self.thread = ThreadPoolExecutor(1, "loader", slicer.mesh.world.use_device)

    def batch(self, step: int) -> Batch:
        for coming in range(step, min(step + _STEPS_AHEAD, self.last_step) + 1):
            if coming not in self.pending:
                self.pending[coming] = self.thread.submit(self._prepare, coming)
        return self.pending.pop(step).result()

    def close(self) -> None:
        """Finishes what was begun, since other ranks may be in the middle of the same collective."""
        self.thread.shutdown()

    def _prepare(self, step: int) -> Batch:
        return self.slicer.cut(self.read(step, self.slicer.rows), self.group)


def batch_id(rows: Rows) -> str:
    """What `Batch.id` must come to for this global batch, however it was shared out."""
    real, places = rows.is_text, np.arange(rows.tokens.size).reshape(rows.tokens.shape)
    return f"{_hash(places[real], rows.tokens[real], rows.labels[real], rows.positions[real]):016x}"


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _hash(*fields: NDArray[np.int64]) -> int:
    mixed = np.zeros(len(fields[0]), dtype=np.uint64)
    for values in fields:
        mixed = (mixed + values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return int(mixed.sum(dtype=np.uint64))
