"""Splitting a global batch into this rank's micro-batches.

Where the model allows it, a micro-batch is one long sequence of whole documents, with next to no padding. A
few neighbouring ranks form a pool. Each of them reads all the pool's sequences, and works out the same fair
division of them.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from launcher.batching.assignment import Assignment, deal_documents, deal_sequences, fewest_micro_batches
from launcher.batching.batch import Batch, BatchCounts, MicroBatch, round_up
from launcher.batching.pieces import Mask, Pieces, hash_documents, hash_tokens, repeated_prompts
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.data.sequences import IGNORE, Sequences
from launcher.modeling.spec import ModelSpec
from launcher.parallel import world
from launcher.parallel.context import ContextSplit, Layout
from launcher.parallel.mesh import Mesh

_TOKENS_PER_MICRO_BATCH = {"cpu": 2048, "cuda": 8192}
_POOL = 8  # the most ranks that share out their work
_WIDTHS, COMPILED_WIDTHS = 64, 4  # how many a run's micro-batches may have
_ALIGNMENT = 16  # tokens, which fp8 needs and a GPU's matmuls prefer
_PADDING_DOCUMENT = 256  # tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class MicroBatchShape:
    """The number and the shape of a rank's micro-batches, if its sequences are full. No step needs more."""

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
    """Makes this rank's micro-batches from its pool's sequences of a global batch."""

    def __init__(self, config: Config, mesh: Mesh, spec: ModelSpec, batch: int | None = None) -> None:
        """`batch` is the number of sequences in the global batch. It defaults to the run's largest."""
        self.spec = spec
        self.config, self.mesh, self.seq_len = config, mesh, config.train.seq_len
        self.split = ContextSplit.of(mesh, config.mesh.cp_method)
        self.flops, self.head_flops = spec.flops(), spec.head_flops()
        self.has_pairs = config.objective.kind.examples == "pairs"
        self.shares_prompts = shares_prompts(config, spec)
        self.is_compiled = False  # then the ranks agree on one of a few widths
        self.is_fixed = mesh.shape.pp > 1  # its stages agree on one shape beforehand
        self.longest_sequence, self._batch = math.inf, batch
        self.suit(spec, config)

    def suit(self, spec: ModelSpec, config: Config) -> None:
        """Keep to the shapes that this model can take, as well as any earlier one."""
        self.is_fixed |= bool(config.model.target)  # a user's model may rely on one shape
        self.longest_sequence = min(self.longest_sequence, spec.longest_sequence)
        if spec.no_packing_reason or (spec.moe and spec.moe.balance == "loss"):  # a mean over each sequence
            self.longest_sequence = 0
        self.set_batch_size(self._batch)

    def set_batch_size(self, batch: int | None, micro_rows: int | None = None) -> None:
        mesh, self.global_batch = self.mesh, batch or self.config.train.largest_batch
        shape = MicroBatchShape.choose(self.config, mesh.shape, mesh.device.type, batch)
        self.count, self.micro_rows, self.length = shape.count, shape.rows, shape.length
        rank, ranks = mesh.batch.get_local_rank(), mesh.batch.size()
        if micro_rows:
            self.count, self.micro_rows = -(-self.global_batch // (ranks * micro_rows)), micro_rows
        self.pool = 1 if self.is_fixed else max(size for size in range(1, _POOL + 1) if ranks % size == 0)
        self.place = rank % self.pool
        first, last, start, stop = (
            self.global_batch * bound // ranks
            for bound in (rank - self.place, rank - self.place + self.pool, rank, rank + 1)
        )
        self.rows = range(first, last)  # the sequences that `cut` takes
        self.counted = slice(start - first, stop - first)  # those of them that this rank counts

    @property
    def is_flat(self) -> bool:
        """Whether a micro-batch is one long sequence. Otherwise it is a stack of the batch's own."""
        return not self.is_fixed and self.micro_rows * self.length <= self.longest_sequence

    def resized(self, batch: int, *, keeps_shape: bool = False) -> "MicroBatcher":
        """Return the one for another number of sequences. `keeps_shape` spares a compiler new shapes."""
        other = copy.copy(self)
        other.set_batch_size(batch, self.micro_rows if keeps_shape and self.is_compiled else None)
        return other

    def of_step(self, step: int) -> "MicroBatcher":
        """Return the one for that step's batch size, which `train.batch_ramp` may change."""
        batch = self.config.train.batch_at(step)
        return self if batch == self.global_batch else self.resized(batch)

    def cut(self, rows: Sequences, group: dist.ProcessGroup | None) -> Batch:
        """Return this rank's micro-batches, with the global batch's counts. Collective over `group`.

        `rows` are the sequences at the indices `self.rows`, or the first few of them.
        """
        is_computed = rows.is_text
        if self.has_pairs and self.shares_prompts:
            is_computed &= ~repeated_prompts(rows)
        counts, digest = self._count(rows, is_computed, group)
        blank = np.zeros(rows.tokens.shape, np.float32)  # a rank with no sequence has no columns either
        columns = dict.fromkeys(self.config.objective.columns, blank) | dict(rows.columns)
        documents = (self.rows.start + np.arange(len(rows.tokens)))[:, None] * self.seq_len + rows.documents
        hashes = hash_documents(rows) if self.has_pairs else None
        micro_batches = [
            self._gather(rows, indices, columns, documents, hashes, counts)
            for indices in self._lay_out(rows, is_computed, group)
        ]
        return Batch(micro_batches, counts, digest)

    def _count(
        self, rows: Sequences, is_computed: Mask, group: dist.ProcessGroup | None
    ) -> tuple[BatchCounts, str]:
        """Return the global batch's counts and its id. Collective over `group`."""
        is_own = np.zeros(rows.tokens.shape, bool)
        is_own[self.counted] = self.mesh.contributes_to_loss and self.split.rank == 0
        is_text, is_computed = rows.is_text & is_own, is_computed & is_own
        places = self.rows.start * self.seq_len + np.flatnonzero(is_text)
        digest = _hash(places, rows.tokens[is_text], rows.labels[is_text], rows.positions[is_text])
        sums = [int(mask[is_own].sum()) for mask in (is_text, rows.labels != IGNORE, _first_labels(rows))]
        sums += [self.spec.attention_pairs(rows.positions[is_computed]), int(is_computed.sum())]
        numbers = torch.tensor([*sums, digest >> 32, digest & 0xFFFFFFFF])
        if group is not None:
            numbers = world.all_reduce(numbers, group, torch.add)
        *sums, high, low = numbers.tolist()
        return BatchCounts(*sums), f"{((high << 32) + low) % 2**64:016x}"

    def _lay_out(self, rows: Sequences, is_computed: Mask, group: dist.ProcessGroup | None) -> list[Indices]:
        """Return the tokens of each micro-batch, as indices into the flattened `rows`. Padding is -1."""
        pieces, assignment = self._assign(rows, is_computed, group)
        lengths, layouts = pieces.lengths, []
        width_of = sum if self.is_flat else partial(max, default=0)
        least = 0
        if self.is_fixed:
            least = self.length
        elif self.is_compiled:  # ranks that compile at different times would wait for each other in turn
            widest = max(width_of(lengths[share]) for shares in assignment for share in shares)
            least = self._most(int(widest), group)
        for shares in assignment:
            own = shares[self.place]
            sequences = [pieces.joined(own)] if self.is_flat else [pieces.joined([piece]) for piece in own]
            height = 1 if self.is_flat else self.micro_rows if self.is_fixed or self.is_compiled else len(own)
            indices = np.full((max(1, height), self._width(max([least, *map(len, sequences)]))), -1)
            for row, tokens in enumerate(sequences):
                indices[row, : len(tokens)] = tokens
            layouts.append(indices)
        return layouts

    def _assign(
        self, rows: Sequences, is_computed: Mask, group: dist.ProcessGroup | None
    ) -> tuple[Pieces, Assignment]:
        """Divide the pool's work: by documents where there is padding to save, and otherwise by sequences."""
        is_first = np.zeros(rows.tokens.shape, bool)
        is_first[:, :1] = True
        pieces = Pieces.of(is_computed, is_first)
        if self.is_fixed:
            numbers, each = list(range(len(pieces.lengths))), self.micro_rows
            return pieces, [[numbers[first : first + each]] for first in range(0, self.count * each, each)]
        costs = self._costs(rows)
        assignment = deal_sequences(pieces.sums(costs), self.pool, self.count, self.micro_rows)
        if not self.is_flat:
            return pieces, assignment[: self._most(sum(map(any, assignment)) or 1, group)]

        is_first = rows.positions == 0
        if self.has_pairs:
            is_first &= rows.documents % 2 == 0
        documents, capacity = Pieces.of(is_computed, is_first), self.micro_rows * self.length
        deal = partial(deal_documents, documents.sums(costs), documents.lengths, self.pool, capacity=capacity)
        fewest = self._most(fewest_micro_batches(len(documents.tokens), self.pool, capacity), group)
        for count in range(min(fewest, self.count), min(fewest + 1, self.count) + 1):
            if found := deal(count):
                pieces, assignment = documents, found
                break
        missing = self._most(len(assignment), group) - len(assignment)
        return pieces, assignment + [[[]] * self.pool] * missing

    def _costs(self, rows: Sequences) -> NDArray[np.float64]:
        """Return the FLOPs of each token. Only those with a label go through the head."""
        attention = float(self.flops.per_pair) * self.spec.keys_seen(rows.positions)
        return self.flops.per_token + attention - self.head_flops * (rows.labels == IGNORE)

    def _most(self, number: int, group: dist.ProcessGroup | None) -> int:
        """Return the highest of the pools' numbers. Collective over `group` if there are several pools."""
        if group is None or self.pool == self.mesh.batch.size():
            return number
        return int(world.all_reduce(torch.tensor([number]), group, torch.maximum))

    def _width(self, tokens: int) -> int:
        """Round a micro-batch's width up to one of a few, since each has kernels or a graph of its own."""
        widest = self.micro_rows * self.length if self.is_flat else self.length
        is_aligned = self.mesh.device.type != "cpu" or self.config.precision.fp8
        multiple = self.split.chunks * self.mesh.shape.tp * (_ALIGNMENT if is_aligned else 1)
        step = round_up(
            max(8, math.ceil(widest / (COMPILED_WIDTHS if self.is_compiled else _WIDTHS))), multiple
        )
        return min(widest, round_up(max(1, tokens), step))

    def _gather(
        self,
        rows: Sequences,
        indices: Indices,
        columns: Mapping[str, NDArray],
        documents: Indices,
        hashes: NDArray[np.uint64] | None,
        counts: BatchCounts,
    ) -> MicroBatch:
        """Return this rank's columns of the micro-batch that holds the tokens at those `indices`."""
        is_text, own = indices >= 0, self.split.columns(indices.shape[1])

        def take(array: NDArray, filler: Any) -> NDArray:
            taken = np.full(indices.shape, filler, array.dtype)
            taken[is_text] = array.flat[indices[is_text]]
            return taken

        # Padding is documents of its own, which are short if nothing depends on their length.
        period = min(self.seq_len, _PADDING_DOCUMENT) if self.is_flat else self.seq_len
        positions = take(rows.positions, ((~is_text).cumsum(1) - 1) % period)
        starts: NDArray = np.diff(positions, axis=1, prepend=0) != 1
        is_opening = starts & is_text
        slots = is_opening.cumsum().reshape(indices.shape) - 1
        if self.shares_prompts:
            starts = starts * (1 + positions.astype(np.int32))
        labels = take(rows.labels, IGNORE)[:, own]
        labelled = np.flatnonzero(labels != IGNORE)
        of_labels = indices[:, own].flat[labelled]
        return MicroBatch(
            tokens=self._pinned(take(rows.tokens, 0)[:, own]),
            is_text=self._pinned(is_text[:, own]),
            labelled=self._pinned(labelled),
            labels=self._pinned(labels.flat[labelled]),
            documents=self._pinned(documents.flat[of_labels]),
            slots=self._pinned(slots[:, own].flat[labelled]),
            slot_count=int(is_opening.sum()),
            layout=Layout(self._pinned(positions[:, own]), torch.from_numpy(starts), self.split),
            counts=counts,
            columns={name: self._pinned(values.flat[of_labels]) for name, values in columns.items()},
            hashes=None if hashes is None else hashes.flat[indices[is_opening]],
        )

    def _pinned(self, array: NDArray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory() if self.mesh.device.type == "cuda" else tensor


def shares_prompts(config: Config, spec: ModelSpec) -> bool:
    """Return True if the answers to a prompt follow one copy of it. A user's model gets copies."""
    objective = config.objective
    if config.model.target or not spec.can_share_prompts:
        return False
    if objective.kind.examples == "pairs":  # the balancing of experts counts each copy's tokens
        return spec.moe is None or spec.moe.balance == "none"
    return objective.samples_per_prompt > 1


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
    return int(hash_tokens(*fields).sum(dtype=np.uint64))
