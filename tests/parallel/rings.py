"""A kernel inside a ring whose ranks are played by threads, against dense masked attention."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import torch

from launcher.parallel import ring
from launcher.parallel.context import ContextSplit
from launcher.parallel.ring import schedule
from tests.reference import plain_attention, random_rows


class ThreadRing(ring.Ring):
    def __init__(self, rank, boxes):
        """boxes[a][b] holds what is on its way from a to b."""
        self.rank, self.size, self.boxes = rank, len(boxes), boxes

    def exchange(self, sent, received, shift):
        if len(sent):
            self.boxes[self.rank][(self.rank + shift) % self.size].put(sent.clone())
        if len(received):
            arrived = self.boxes[(self.rank - shift) % self.size][self.rank].get(timeout=200)
            assert arrived.shape == received.shape
            return lambda: received.copy_(arrived)
        return lambda: None


def thread_rings(ranks):
    boxes = [[Queue() for _ in range(ranks)] for _ in range(ranks)]
    return [ThreadRing(rank, boxes) for rank in range(ranks)]


def ring_error(
    kernel,
    ranks,
    length,
    *,
    dtype=torch.float32,
    device="cpu",
    dim=8,
    seed=0,
    rows=3,
    positions=None,
    attend=plain_attention,
):
    """By default the first row is one document, and the others hold many."""
    if positions is None:
        positions = torch.from_numpy(random_rows(rows, length, 9, seed).positions)
    starts = (positions.diff(prepend=torch.zeros(rows, 1)) != 1) * (1 + positions)
    generator = torch.Generator().manual_seed(seed)
    q, k, v, dout = (torch.randn(rows, length, h, dim, generator=generator).to(dtype) for h in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    out = attend(*exact, positions, scale=kernel.scale, window=kernel.window, softcap=kernel.softcap)
    expected = [out.detach(), *torch.autograd.grad(out, exact, dout.double())]

    def play(me):
        columns = ContextSplit("ring", me.rank, ranks).columns(length)
        plan = schedule(starts.int().numpy().tobytes(), rows, me.rank, ranks, kernel.window)
        grad, *inputs = (x[:, columns].flatten(0, 1).to(device) for x in (dout, q, k, v))
        out, lse = ring.forward(me, kernel, plan, *inputs)
        found = [out, *ring.backward(me, kernel, plan, grad, *inputs, out.contiguous(), lse.contiguous())]
        pairs = zip(found, expected, strict=True)
        return torch.stack(
            [(a.cpu() - b[:, columns].flatten(0, 1)).abs().max() / b.abs().max() for a, b in pairs]
        )

    with ThreadPoolExecutor(ranks) as pool:
        return torch.stack(list(pool.map(play, thread_rings(ranks)))).max()
