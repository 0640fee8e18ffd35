"""Tensor parallelism for a Linear whose output is several parts side by side, such as queries, keys, values.

Its weight is cut into even runs of rows like any other, so checkpoints hold it in its published layout. A
rank then has some of one part and none of another. An all-to-all leaves it with its share of each.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from launcher.parallel import compat


def shares(parts: tuple[int, ...], rank: int, ranks: int) -> list[range]:
    """The features of each part that `rank` works with."""
    starts = accumulate(parts[:-1], initial=0)
    return [
        range(start + width * rank // ranks, start + width * (rank + 1) // ranks)
        for start, width in zip(starts, parts, strict=True)
    ]


class Regrouping:
    """A forward hook for the column-wise Linear. Collective."""

    def __init__(self, parts: tuple[int, ...], mesh: DeviceMesh) -> None:
        rank, ranks = mesh.get_local_rank(), mesh.size()
        outgoing = [_pieces(parts, rank, other, ranks) for other in range(ranks)]
        incoming = [_pieces(parts, other, rank, ranks) for other in range(ranks)]
        self.group = mesh.get_group().group_name
        self.spans = [(piece.start, piece.stop) for pieces in outgoing for piece in pieces]
        self.widths = [len(piece) for pieces in incoming for piece in pieces]
        self.sent = [sum(map(len, pieces)) for pieces in outgoing]
        self.received = [sum(map(len, pieces)) for pieces in incoming]

    def __call__(self, linear: nn.Module, args: Any, output: Tensor) -> Tensor:
        rows, columns, features = output.shape
        # Each piece travels as it lies in memory, and counts as many rows of the buffer as it has features.
        buffer = torch.cat([output[..., start:stop].flatten() for start, stop in self.spans])
        arrived = _Exchange.apply(buffer.view(features, -1), self.sent, self.received, self.group)
        return torch.cat([piece.view(rows, columns, -1) for piece in arrived.split(self.widths)], dim=-1)


def _pieces(parts: tuple[int, ...], sender: int, receiver: int, ranks: int) -> list[range]:
    """What `receiver` needs of the features that `sender` computes, counted from the sender's first."""
    count = sum(parts) // ranks
    first = sender * count
    pieces = (
        range(max(0, x.start - first), min(count, x.stop - first)) for x in shares(parts, receiver, ranks)
    )
    return [piece for piece in pieces if piece]


class _Exchange(torch.autograd.Function):
    """By functional collectives, since the sizes are fixed and a compiled block can hold it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.way_back = received, sent, group
        return compat.all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return compat.all_to_all(grad.contiguous(), *ctx.way_back), None, None, None
