"""Collectives for a few numbers on the host, in log2(ranks) rounds and with as many peers.

gloo's all-reduce goes twice round a ring, which at 512 ranks is a thousand hops one after another.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor


def all_reduce(
    values: Tensor, group: dist.ProcessGroup, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Every rank's `values`, combined up a binomial tree and handed back down it. Collective."""
    rank, received = group.rank(), torch.empty_like(values)
    parent, children = neighbours(rank, group.size())
    for child in children:
        group.recv([received], child, 0).wait()
        values = combine(values, received)
    if parent is not None:
        group.send([values], parent, 0).wait()
        group.recv([received], parent, 0).wait()
        values = received
    for child in reversed(children):
        group.send([values], child, 0).wait()
    return values


def neighbours(rank: int, ranks: int) -> tuple[int | None, list[int]]:
    """The parent, and the children with the smallest subtree first."""
    span = rank & -rank or ranks  # of this rank's subtree
    children = [rank + 2**bit for bit in range((span - 1).bit_length()) if rank + 2**bit < ranks]
    return (rank - span if rank else None), children
