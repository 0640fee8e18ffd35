"""Routing each token to its experts and back, on this rank or, with expert parallelism, on others.

A layer's experts are one module, whose parameters have an entry for each expert in their first dimension. No
token is dropped, however uneven the routing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from launcher.common import compat

# (rows in the order of their experts, where each expert's rows end) -> what the experts make of them
Compute = Callable[[Tensor, Tensor], Tensor]


def apply_ep(experts: nn.Module, mesh: DeviceMesh) -> None:
    """Leave each rank of `mesh` with an equal share of the experts."""
    for module in experts.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            share = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(share, parameter.requires_grad))


def own_experts(parameter: Tensor) -> Tensor:
    """Return this rank's share of a parameter of the experts, connected to autograd."""
    if isinstance(parameter, DTensor):
        return parameter.to_local()
    return parameter


def mix(x: Tensor, chosen: Tensor, weights: Tensor, parameter: Tensor, compute: Compute) -> Tensor:
    """Return, for each token, the weighted sum of its experts' outputs. Collective under expert parallelism.

    `x` is (tokens, dim), `chosen` and `weights` are (tokens, active), and `parameter` is any of the experts'.
    """
    experts, order = chosen.flatten().sort(stable=True)
    places = _inverse(order)
    ends = torch.searchsorted(experts, torch.arange(1, len(parameter) + 1, device=x.device), out_int32=True)
    rows = _Take.apply(x, order // chosen.shape[1], places)
    if isinstance(parameter, DTensor):
        rows = _compute_at_owners(rows, ends, parameter.device_mesh.get_group().group_name, compute)
    else:
        rows = compute(rows, ends)
    outputs = _Take.apply(rows, places, order).unflatten(0, chosen.shape)
    return (outputs * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def expert_of_rows(ends: Tensor, rows: int) -> Tensor:
    """Return the expert of each row, given where each expert's rows end."""
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True)


def _compute_at_owners(rows: Tensor, ends: Tensor, group: str, compute: Compute) -> Tensor:
    """Send the rows to the ranks that own their experts, compute there, and bring the results back."""
    own_ends, *route = plan_exchange(ends, rows.shape[0], group)
    results = compute(_dispatch(rows, *route, rows.shape[0], group), own_ends)
    return _combine(results, *route, rows.shape[0], group)


# The exchange is made of custom operators, so that a block compiles to one graph. Only the number of rows
# that arrive depends on the data there, and the compiler treats it as a symbol.
@torch.library.custom_op("meshlaunch::plan_exchange", mutates_args=())
def plan_exchange(ends: Tensor, rows: int, group: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tell the other ranks how many rows each expert gets. This is the one host wait of a layer.

    Returns where the rows of each of this rank's experts will end; the numbers of rows sent to and received
    from each rank, on the host; the order that sorts the arriving rows by expert; and its inverse.
    """
    ranks = compat.group_named(group)
    outgoing = ends.diff(prepend=ends.new_zeros(1)).view(ranks.size(), -1)  # (owner, its expert)
    incoming = torch.empty_like(outgoing)  # (sender, own expert)
    dist.all_to_all_single(incoming, outgoing, group=ranks)
    sizes = torch.stack([outgoing.sum(1), incoming.sum(1)]).cpu()
    slots = expert_of_rows(incoming.flatten().cumsum(0), int(sizes[1].sum()))
    order = (slots % incoming.shape[1]).argsort(stable=True)
    return incoming.sum(0).cumsum(0, dtype=torch.int32), sizes, order, _inverse(order)


@plan_exchange.register_fake
def _plan_without_values(ends: Tensor, rows: int, group: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ranks = compat.group_named(group).size()
    # The planner has no values either, and takes the routing to be even.
    arriving = torch.library.get_ctx().new_dynamic_size() if compat.is_traced(ends) else rows
    sizes = torch.empty(2, ranks, dtype=torch.int64, device="cpu")
    order, places = (ends.new_empty(arriving, dtype=torch.int64) for _ in range(2))
    return ends.new_empty(ends.shape[0] // ranks), sizes, order, places


@torch.library.custom_op("meshlaunch::dispatch", mutates_args=())
def _dispatch(x: Tensor, sizes: Tensor, order: Tensor, places: Tensor, rows: int, group: str) -> Tensor:
    """Send this rank's rows to their experts' owners, and return those that arrive, sorted by expert."""
    sent, received = sizes.tolist()
    return compat.all_to_all(x.contiguous(), sent, received, group).index_select(0, order)


@torch.library.custom_op("meshlaunch::combine", mutates_args=())
def _combine(x: Tensor, sizes: Tensor, order: Tensor, places: Tensor, rows: int, group: str) -> Tensor:
    """Return rows to where `_dispatch` took them from. Each of the two is the other's backward pass."""
    sent, received = sizes.tolist()
    return compat.all_to_all(x.index_select(0, places), received, sent, group)


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *route, ctx.rows, ctx.group = inputs
    ctx.save_for_backward(*route)


def _send_back(exchange: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return exchange(grad, *ctx.saved_tensors, ctx.rows, ctx.group), None, None, None, None, None


_dispatch.register_fake(lambda x, sizes, order, places, rows, group: x.new_empty(order.shape[0], x.shape[1]))
_combine.register_fake(lambda x, sizes, order, places, rows, group: x.new_empty(rows, x.shape[1]))
_dispatch.register_autograd(partial(_send_back, _combine), setup_context=_save_route)
_combine.register_autograd(partial(_send_back, _dispatch), setup_context=_save_route)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Take(torch.autograd.Function):
    """Computes `x[rows]` with a backward pass that gathers too. `places` lists each row's copies in turn.

    A scatter would be slower, and on a GPU would add in no fixed order.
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
