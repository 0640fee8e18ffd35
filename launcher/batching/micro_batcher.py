"""Splitting a global batch into this rank's micro-batches."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from launcher.batching.batch import Batch, BatchCounts, MicroBatch, round_up
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.data.sequences import IGNORE, Sequences
from launcher.modeling.spec import ModelSpec
from launcher.parallel import world
from launcher.parallel.context import ContextSplit, Layout
from launcher.parallel.mesh import Mesh

_TOKENS_PER_MICRO_BATCH = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class MicroBatchShape:
    """The number and the shape of a rank's micro-batches. Padding makes them the same on every rank."""

    count: int
    rows: int  # sequences in each
    length: int  # of a full sequence, which the ranks of a CP group share

    @classmethod
    def choose(
        cls, config: Config, shape: MeshShape, device_type: str, batch: int | None = None
    ) -> "MicroBatchShape":
        """Return the shape for a global `batch` of that many sequences, or else for the run's largest."""
        train, chunks = config.train, ContextSplit(config.mesh.cp_method, ranks=shape.cp).chunks
        length = round_up(train.seq_len, chunks * shape.tp)
        most = -(-(batch or train.largest_batch) // (shape.replicate * shape.shard))
        limit = train.micro_batch or _TOKENS_PER_MICRO_BATCH[device_type] // (length // shape.cp)
        if batch:  # no step takes more memory than one of the largest batch
            limit = cls.choose(config, shape, device_type).rows
        count = max(-(-most // max(1, limit)), shape.pp)
        if config.mesh.pp_schedule == "interleaved":
            count = round_up(count, shape.pp)
        return cls(count, -(-most // count), length)


class MicroBatcher:
    """Makes this rank's micro-batches from its sequences and columns of a global batch."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        spec: ModelSpec,
        batch: int | None = None,
        micro_rows: int | None = None,
    ) -> None:
        """`batch` is the number of sequences in the global batch. It defaults to the run's largest.

        `micro_rows` fixes the sequences in a micro-batch, so that batches of any size compile to one shape.
        """
        self.spec = spec
        self.config, self.mesh, self.seq_len = config, mesh, config.train.seq_len
        self.shares_prompts = shares_prompts(config, spec)
        self.split = ContextSplit.of(mesh, config.mesh.cp_method)
        micro_shape = MicroBatchShape.choose(config, mesh.shape, mesh.device.type, batch)
        self.count, self.micro_rows, self.length = micro_shape.count, micro_shape.rows, micro_shape.length
        self.columns = self.split.columns(self.length)

        self.global_batch = batch or config.train.largest_batch
        rank, ranks = mesh.batch.get_local_rank(), mesh.batch.size()
        if micro_rows:
            self.count, self.micro_rows = -(-self.global_batch // (ranks * micro_rows)), micro_rows
        self.rows = range(self.global_batch * rank // ranks, self.global_batch * (rank + 1) // ranks)

    def of_step(self, step: int) -> "MicroBatcher":
        """Return the one for that step's batch size, which `train.batch_ramp` may change."""
        if (batch := self.config.train.batch_at(step)) == self.global_batch:
            return self
        return MicroBatcher(self.config, self.mesh, self.spec, batch)

    def cut(self, rows: Sequences, group: dist.ProcessGroup | None) -> Batch:
        """Return this rank's micro-batches, with the global batch's counts. Collective over `group`.

        `rows` are the sequences at the indices `self.rows`, or the first few of them.
        """
        padding = ((0, self.count * self.micro_rows - len(rows.tokens)), (0, self.length - self.seq_len))

        def own(array: NDArray, filler: int = 0) -> NDArray:
            return np.pad(array, padding, constant_values=filler)[:, self.columns]

        starts: NDArray = np.pad(rows.starts, padding)
        starts[:, 0] = True
        if self.shares_prompts:
            starts = starts * (1 + np.pad(rows.positions, padding).astype(np.int32))
        tokens, positions, is_text = own(rows.tokens), own(rows.positions), own(rows.is_text)
        labels = own(rows.labels, IGNORE)
        blank = np.zeros(rows.tokens.shape, np.float32)  # a rank with no sequence has no columns either
        columns = dict.fromkeys(self.config.objective.columns, blank) | dict(rows.columns)
        named = {name: own(values) for name, values in columns.items()}
        offsets = (self.rows.start + np.arange(len(tokens)))[:, None] * self.seq_len
        documents = offsets + own(rows.documents)

        # Hash what the model will be fed, with each token's place in the global batch. A sum has no order.
        digest = _hash(*(array[is_text] for array in (offsets + self.columns, tokens, labels, positions)))
        masks = is_text, labels != IGNORE, own(_first_labels(rows))
        pairs = self.spec.attention_pairs(positions[is_text])
        numbers = torch.tensor(
            [*(int(array.sum()) for array in masks), pairs, digest >> 32, digest & 0xFFFFFFFF]
        )
        if not self.mesh.contributes_to_loss:
            numbers.zero_()
        if group is not None:
            numbers = world.all_reduce(numbers, group, torch.add)
        *sums, high, low = numbers.tolist()
        counts = BatchCounts(*sums)

        micro_batches = []
        for first in range(0, len(tokens), self.micro_rows):
            part = slice(first, first + self.micro_rows)
            labelled = np.flatnonzero(labels[part] != IGNORE)
            micro_batches.append(
                MicroBatch(
                    tokens=self._pinned(tokens[part]),
                    is_text=self._pinned(is_text[part]),
                    labelled=self._pinned(labelled),
                    labels=self._pinned(labels[part].flat[labelled]),
                    documents=self._pinned(documents[part].flat[labelled]),
                    layout=Layout(self._pinned(positions[part]), torch.from_numpy(starts[part]), self.split),
                    counts=counts,
                    columns={name: self._pinned(array[part].flat[labelled]) for name, array in named.items()},
                    padding=int((~is_text[part]).sum(1).min()),
                )
            )
        return Batch(micro_batches, counts, f"{((high << 32) + low) % 2**64:016x}")

    def _pinned(self, array: NDArray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory() if self.mesh.device.type == "cuda" else tensor


def shares_prompts(config: Config, spec: ModelSpec) -> bool:
    """Return True if a group's completions follow one copy of their prompt. A user's model gets copies."""
    return config.objective.samples_per_prompt > 1 and spec.can_share_prompts and not config.model.target


def batch_id(rows: Sequences) -> str:
    """Return the hash of a whole global batch, which `Batch.id` equals on any mesh."""
    real, places = rows.is_text, np.arange(rows.tokens.size).reshape(rows.tokens.shape)
    return f"{_hash(places[real], rows.tokens[real], rows.labels[real], rows.positions[real]):016x}"


def _first_labels(rows: Sequences) -> NDArray[np.bool_]:
    """Return a mask of the first labelled token of each document."""
    row, column = np.nonzero(rows.labels != IGNORE)
    is_first = np.diff(row * rows.labels.shape[1] + rows.documents[row, column], prepend=-1) != 0
    marks = np.zeros(rows.labels.shape, dtype=bool)
    marks[row[is_first], column[is_first]] = True
    return marks


def _hash(*fields: NDArray[np.int64]) -> int:
    mixed = np.zeros(len(fields[0]), dtype=np.uint64)
    for values in fields:
        mixed = (mixed + values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return int(mixed.sum(dtype=np.uint64))
