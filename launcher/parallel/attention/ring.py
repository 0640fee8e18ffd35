"""Ring attention: queries stay, while keys and values visit every rank in turn.

Each transfer starts before the work that it hides behind. A rank holds its own keys and at most two
other ranks', so memory falls with the size of the ring. A ring of one is plain packed attention.
"""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.parallel.attention.blocks import Block, Schedule
from launcher.parallel.attention.kernels import Gradients, Pair, Tiled


class Ring:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def pass_on(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start sending to the next rank; the result waits for the tensor of the one before. Collective."""
        received = torch.empty_like(tensor)
        operations = [
            dist.P2POp(dist.isend, tensor, group=self.group, group_peer=(self.rank + 1) % self.size),
            dist.P2POp(dist.irecv, received, group=self.group, group_peer=(self.rank - 1) % self.size),
        ]
        transfers = dist.batch_isend_irecv(operations)

        def wait() -> Tensor:
            for transfer in transfers:
                transfer.wait()
            operations.clear()  # which kept the sent tensor alive
            return received

        return wait

    def visits(self, k: Tensor, v: Tensor, plan: Schedule) -> Iterator[tuple[Tensor, tuple[Block, ...]]]:
        """The stacked keys and values of each rank, this one first, with the blocks that need them."""
        kv = torch.stack([k, v])
        for hop in range(self.size):
            arrival = self.pass_on(kv) if hop < self.size - 1 else None
            yield kv, plan.crossings[(self.rank - hop) % self.size]
            if arrival:
                kv = arrival()


def forward(ring: Ring, kernel: Tiled, plan: Schedule, q: Tensor, k: Tensor, v: Tensor) -> Pair:
    if ring.size == 1:
        return kernel.forward_packed(q, k, v, plan.bounds)
    for hop, (kv, blocks) in enumerate(ring.visits(k, v, plan)):
        if hop == 0:
            out, lse = (part.float() for part in kernel.forward_packed(q, k, v, plan.bounds))
        for block in blocks:
            rows, keys = block.queries, block.keys
            part, part_lse = kernel.forward(q[rows], kv[0, keys], kv[1, keys], block.offset)
            out[rows].lerp_(part.float(), torch.sigmoid(part_lse - lse[rows]).unsqueeze(-1))
            lse[rows] = torch.logaddexp(lse[rows], part_lse)
    return out.to(q.dtype), lse


def backward(
    ring: Ring,
    kernel: Tiled,
    plan: Schedule,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
) -> Gradients:
    """The gradient of each rank's keys follows them round the ring, one hop behind, and ends up at home."""
    if ring.size == 1:
        return kernel.backward_packed(dout, q, k, v, out, lse, plan.bounds)
    arrival: Callable[[], Tensor] | None = None
    for kv, blocks in ring.visits(k, v, plan):
        if arrival is None:
            dq, dk, dv = kernel.backward_packed(dout, q, k, v, out, lse, plan.bounds)
            dq, dkv = dq.float(), torch.stack([dk, dv]).float()
        else:
            dkv = torch.zeros_like(kv, dtype=torch.float32)
        for block in blocks:
            rows, keys = block.queries, block.keys
            part, dk, dv = kernel.backward(
                dout[rows], q[rows], kv[0, keys], kv[1, keys], out[rows], lse[rows], block.offset
            )
            dq[rows] += part
            dkv[0, keys] += dk
            dkv[1, keys] += dv
        arrival = ring.pass_on(dkv if arrival is None else dkv.add_(arrival()))
    assert arrival is not None
    dk, dv = (grad.to(k.dtype, copy=True) for grad in arrival())
    return dq.to(q.dtype), dk, dv
