"""Differentiable sums over the ranks that hold other parts of a row."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.parallel import compat


def sum_by_document(values: Tensor, documents: Tensor, span: int, group: str | None) -> Tensor:
    """`documents` lie within `span` of each other. The ranks of `group` hold other parts of them."""
    slots = documents % span
    sums = values.new_zeros(span, dtype=torch.float64).index_add(0, slots, values.double())
    return sum_over_group(sums, group).index_select(0, slots).float()


def sum_over_group(values: Tensor, group: str | None) -> Tensor:
    """Differentiable. Collective, in the backward pass too."""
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
