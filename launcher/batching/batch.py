"""A rank's part of a global batch, as the model and the objective get it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.common import compat
from launcher.parallel.context import Layout

_MOST_WIDTHS = 32  # of trimmed micro-batches, since oneDNN builds and keeps kernels for each shape


@dataclass(frozen=True)
class BatchCounts:
    """The counts of a global batch."""

    tokens: int  # padding left out
    labelled: int
    documents: int  # that have a label
    attention_pairs: int  # for counting FLOPs


@dataclass(frozen=True)
class MicroBatch:
    """The sequences that a rank computes in one forward pass, with their labels."""

    tokens: Tensor  # (sequences, this rank's columns)
    is_text: Tensor  # likewise; false for padding
    labelled: Tensor  # the indices, in the flattened tokens, of those that have a label
    labels: Tensor  # their labels
    documents: Tensor  # their documents: index in the global batch × seq_len + index in the sequence
    layout: Layout
    counts: BatchCounts
    # Named values, one for each label: the data's, and any that an objective adds.
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    padding: int = 0  # columns of padding at the end of every sequence; meaningless under CP
    trimmed: int = 0  # columns of padding that `trim` has cut off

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
            layout=Layout(move(self.layout.positions), self.layout.starts, self.layout.split),
            columns={name: move(values) for name, values in self.columns.items()},
        )

    def trim(self, multiple: int) -> "MicroBatch":
        """Cut off the padding that ends all its sequences, down to a `multiple` of tokens. Not under CP."""
        length = self.tokens.shape[1]
        longest = max(1, length - self.padding)
        width = round_up(longest, round_up(max(8, length // _MOST_WIDTHS), multiple))
        if width >= length:
            return self
        tensors = self.tokens, self.is_text, self.layout.positions, self.layout.starts
        tokens, is_text, positions, starts = (tensor[:, :width].contiguous() for tensor in tensors)
        return replace(
            self,
            tokens=tokens,
            is_text=is_text,
            labelled=self.labelled // length * width + self.labelled % length,
            layout=Layout(positions, starts, self.layout.split),
            padding=self.padding - (length - width),
            trimmed=self.trimmed + length - width,
        )

    def document_sum(self, values: Tensor) -> Tensor:
        """Return, for each labelled token, the sum of `values` over its document. Collective under CP."""
        rows, length = self.layout.starts.shape
        span = rows * (length + self.trimmed)
        return sum_by_document(values, self.documents, span, self.layout.split.group)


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


def sum_by_document(values: Tensor, documents: Tensor, span: int, group: str | None) -> Tensor:
    """Return, for each token, the sum of `values` over its document. Collective over `group`.

    The numbers in `documents` lie within `span` of each other. The ranks of `group` hold other parts of the
    same documents.
    """
    slots = documents % span
    sums = values.new_zeros(span, dtype=torch.float64).index_add(0, slots, values.double())
    return sum_over_group(sums, group).index_select(0, slots).float()


def sum_over_group(values: Tensor, group: str | None) -> Tensor:
    """Return the differentiable sum over the ranks of `group`. Collective, in the backward pass too."""
    if group is None:
        return values
    return _AllReduce.apply(values, compat.group_named(group))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
