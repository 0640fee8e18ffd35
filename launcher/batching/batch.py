"""A rank's part of a global batch, as the model and the objective get it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from launcher.common import compat
from launcher.parallel.context import Layout


@dataclass(frozen=True)
class BatchCounts:
    """The counts of a global batch."""

    tokens: int  # padding left out
    labelled: int
    documents: int  # that have a label
    attention_pairs: int  # for counting FLOPs
    computed: int = 0  # tokens, of which a shared prompt's count once


@dataclass(frozen=True)
class MicroBatch:
    """The sequences that a rank computes in one forward pass, with their labels."""

    tokens: Tensor  # (sequences, this rank's columns)
    is_text: Tensor  # likewise; false for padding
    labelled: Tensor  # the indices, in the flattened tokens, of those that have a label
    labels: Tensor  # their labels
    documents: Tensor  # their documents: index in the global batch × seq_len + index in the sequence
    slots: Tensor  # their documents again, counted from 0 in this micro-batch
    slot_count: int  # its documents, on all the ranks of a CP group
    layout: Layout
    counts: BatchCounts
    # Named values, one for each label: the data's, and any that an objective adds.
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    hashes: NDArray[np.uint64] | None = None  # of the document in each slot, for preference pairs

    def to(self, device: torch.device) -> "MicroBatch":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        return replace(
            self,
            tokens=move(self.tokens),
            is_text=move(self.is_text),
            labelled=move(self.labelled),
            labels=move(self.labels),
            documents=move(self.documents),
            slots=move(self.slots),
            layout=Layout(move(self.layout.positions), self.layout.starts, self.layout.split),
            columns={name: move(values) for name, values in self.columns.items()},
        )

    def sum_by_slot(self, values: Tensor) -> Tensor:
        """Return each document's sum of a value of the labelled tokens, in fp64. Collective under CP."""
        return sum_by_slot(values, self.slots, self.slot_count, self.layout.split.group)

    def document_sum(self, values: Tensor) -> Tensor:
        """Return, for each labelled token, the sum of `values` over its document. Collective under CP."""
        return self.sum_by_slot(values).index_select(0, self.slots).float()


@dataclass(frozen=True)
class Batch:
    """This rank's micro-batches of one step, on the host, with the counts and the id of the global batch."""

    micro_batches: list[MicroBatch]
    counts: BatchCounts
    id: str
    metrics: Mapping[str, float] = field(default_factory=dict)  # of how it was made, for the step's record

    def with_column(self, name: str, value: float, device: torch.device) -> "Batch":
        """Return the batch with a new column, which is on the device so that a pass can write to it."""
        micro_batches = []
        for part in self.micro_batches:
            column = torch.full((len(part.labels),), value, device=device)
            micro_batches.append(replace(part, columns={**part.columns, name: column}))
        return replace(self, micro_batches=micro_batches)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def sum_by_slot(values: Tensor, slots: Tensor, count: int, group: str | None) -> Tensor:
    """Return the differentiable sum of the values in each slot. Collective over `group`, in both passes."""
    sums = values.new_zeros(count, dtype=torch.float64).index_add(0, slots, values.double())
    if group is None or not count:
        return sums
    return _AllReduce.apply(sums, compat.group_named(group))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
