"""Taking each token to its experts and back, on this rank or, with expert parallelism, on others.

A stack of experts is a module whose parameters all have one entry for each expert in their first dimension.
No token is dropped, however uneven the routing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from launcher.parallel import compat

# (rows in the order of their experts, where each expert's rows end) -> what the experts make of them
Compute = Callable[[Tensor, Tensor], Tensor]


def apply_ep(stack: nn.Module, mesh: DeviceMesh) -> None:
    """Leave each rank of `mesh` with an equal share of the experts."""
    for module in stack.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            share = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(share, parameter.requires_grad))


def own_experts(parameter: Tensor) -> Tensor:
    """This rank's share of a stack's parameter, with its gradient."""
    if isinstance(parameter, DTensor):
        return parameter.to_local()
    return parameter


def mix(x: Tensor, chosen: Tensor, weights: Tensor, parameter: Tensor, compute: Compute) -> Tensor:
    """The weighted sum of what each token's experts make of it. Collective under expert parallelism.

    `x` is (tokens, dim), `chosen` and `weights` are (tokens, active), and `parameter` is any of the stack's.
    """
    experts, order = chosen.flatten().sort(stable=True)
    places = _inverse(order)
    ends = torch.searchsorted(experts, torch.arange(1, len(parameter) + 1, device=x.device), out_int32=True)
    rows = _Take.apply(x, order // chosen.shape[1], places)
    if isinstance(parameter, DTensor):
        rows = _compute_at_owners(rows, ends, parameter.device_mesh.get_group(), compute)
    else:
        rows = compute(rows, ends)
    outputs = _Take.apply(rows, places, order).unflatten(0, chosen.shape)
    return (outputs * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def expert_of_rows(ends: Tensor, rows: int) -> Tensor:
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True)


@torch.compiler.disable  # how many rows arrive depends on the data
def _compute_at_owners(rows: Tensor, ends: Tensor, group: dist.ProcessGroup, compute: Compute) -> Tensor:
    outgoing = ends.diff(prepend=ends.new_zeros(1)).view(group.size(), -1)  # (owner, its expert)
    incoming = torch.empty_like(outgoing)  # (sender, own expert)
    dist.all_to_all_single(incoming, outgoing, group=group)
    if compat.is_fake(rows):  # a plan has no values, and takes the routing to be even
        sent = received = [len(part) for part in rows.tensor_split(group.size())]
    else:  # the one time in a layer that the host waits
        sent, received = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
    arrived = _Exchange.apply(rows, sent, received, group)

    # They arrive by sender, and the products want them by expert.
    slots = expert_of_rows(incoming.flatten().cumsum(0), len(arrived))
    order = (slots % incoming.shape[1]).argsort(stable=True)
    places = _inverse(order)
    results = compute(_Take.apply(arrived, order, places), incoming.sum(0).cumsum(0, dtype=torch.int32))
    return _Exchange.apply(_Take.apply(results, places, order), received, sent, group)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Take(torch.autograd.Function):
    """`x[rows]`, where `places` lists the copies of each row in turn.

    So the backward pass gathers too. A scatter would be slower, and on a GPU would add in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(rows) // max(1, len(x))
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad, None, None


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows: `sent[r]` go to rank r, and `received[r]` come from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None
