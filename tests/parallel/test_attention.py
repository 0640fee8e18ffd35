"""Every kernel inside the ring, with the ranks played by threads, against dense masked attention."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.parallel.attention import kernels, ring
from launcher.parallel.attention.blocks import schedule
from launcher.parallel.context import ContextSplit, Layout
from tests.reference import plain_attention, random_rows


class ThreadRing(ring.Ring):
    def __init__(self, rank, boxes):
        self.rank, self.size, self.boxes = rank, len(boxes), boxes
        self.sent, self.events = 0, []

    def pass_on(self, tensor):
        turn, self.sent = self.sent, self.sent + 1
        self.events.append("send")
        self.boxes[(self.rank + 1) % self.size][turn].put(tensor.clone())

        def wait():
            self.events.append("wait")
            return self.boxes[self.rank][turn].get(timeout=60)

        return wait


def thread_rings(ranks):
    boxes = [[Queue() for _ in range(3 * ranks)] for _ in range(ranks)]
    return [ThreadRing(rank, boxes) for rank in range(ranks)]


def ring_error(kernel, ranks, length, *, dtype=torch.float32, device="cpu", dim=8, seed=0):
    positions = torch.from_numpy(random_rows(3, length, 9, seed).positions)
    generator = torch.Generator().manual_seed(seed)
    q, k, v, dout = (torch.randn(3, length, h, dim, generator=generator).to(dtype) for h in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    out = plain_attention(*exact, positions, **vars(kernel))
    expected = [out.detach(), *torch.autograd.grad(out, exact, dout.double())]

    def play(me):
        columns = ContextSplit("ring", me.rank, ranks).columns(length)
        plan = schedule((positions == 0).numpy().tobytes(), 3, me.rank, ranks, kernel.window)
        grad, *inputs = (x[:, columns].flatten(0, 1).to(device) for x in (dout, q, k, v))
        out, lse = ring.forward(me, kernel, plan, *inputs)
        found = [out, *ring.backward(me, kernel, plan, grad, *inputs, out.contiguous(), lse.contiguous())]
        pairs = zip(found, expected, strict=True)
        return torch.stack(
            [(a.cpu() - b[:, columns].flatten(0, 1)).abs().max() / b.abs().max() for a, b in pairs]
        )

    with ThreadPoolExecutor(ranks) as pool:
        return torch.stack(list(pool.map(play, thread_rings(ranks)))).max()


@given(
    kind=st.sampled_from([kernels.Tiled, kernels.CpuFlash]),
    ranks=st.integers(1, 4),
    chunk=st.integers(2, 12),
    window=st.none() | st.integers(2, 30),
    seed=st.integers(0, 99),
)
def test_a_ring_equals_dense_attention(kind, ranks, chunk, window, seed):
    assert ring_error(kind(0.3, window), ranks, 2 * ranks * chunk, seed=seed) < 1e-5


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (5, None), (150, 2.0), (400, None)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_rows_of_several_tiles(ranks, window, softcap):
    kernel = kernels.choose_kernel(torch.empty(0), 0.3, window, softcap)
    for each in {kernel, kernels.Tiled(0.3, window, softcap)}:
        assert ring_error(each, ranks, 560) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        (kernels.CudaFlash, torch.bfloat16, 2e-2),
        (kernels.CudaFlash, torch.float16, 3e-3),
        (kernels.CudaEfficient, torch.float16, 3e-3),
        (kernels.CudaEfficient, torch.float32, 2e-5),
    ],
)
def test_the_cuda_kernels(kind, dtype, tolerance, ranks, window):
    assert ring_error(kind(0.125, window), ranks, 600, dtype=dtype, device="cuda", dim=64) < tolerance


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("kind", [kernels.CudaFlash, kernels.CudaEfficient])
def test_the_cuda_calls_fit_the_shapes_that_torch_declares(kind, window):
    """On the meta device, which checks each operator's signature without running its kernel."""
    q, k, v = (torch.empty(40, heads, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2, 2))
    for me in thread_rings(2):
        me.pass_on = lambda tensor: lambda: tensor
        plan = schedule((np.arange(80) % 50 == 0).tobytes(), 1, me.rank, 2, window)
        out, lse = ring.forward(me, kind(0.25, window), plan, q, k, v)
        grads = ring.backward(me, kind(0.25, window), plan, out, q, k, v, out, lse)
        assert [x.shape for x in (out, lse, *grads)] == [q.shape, q.shape[:2], q.shape, k.shape, v.shape]


def test_each_transfer_begins_before_the_work_that_hides_it():
    me = thread_rings(4)[1]
    me.boxes = [me.boxes[0]] * 4  # so that it receives what it sent

    class Noting(kernels.Tiled):
        def forward(self, *args):
            me.events.append("work")
            return super().forward(*args)

    x = torch.randn(16, 2, 8)
    ring.forward(me, Noting(1.0), schedule(bytes(64), 1, 1, 4, None), x, x, x)
    phases = [event for event, after in zip(me.events, [*me.events[1:], None], strict=True) if event != after]
    assert phases == ["send", "work", "wait"] * 3 + ["work"]


def pairs_computed(starts, rank, ranks):
    plan = schedule(starts.tobytes(), 1, rank, ranks, None)
    runs = np.diff(plan.bounds)
    blocks = [block for source in plan.crossings for block in source]
    crossing = sum((b.queries.stop - b.queries.start) * (b.keys.stop - b.keys.start) for b in blocks)
    return (runs * (runs + 1) // 2).sum() + crossing


def test_ranks_share_the_work_evenly_and_skip_what_is_hidden():
    index = np.arange(8192)
    assert {pairs_computed(index == 0, rank, 4) for rank in range(4)} == {8192 * 8193 // 2 // 4}
    assert sum(pairs_computed(index % 128 == 64, rank, 4) for rank in range(4)) < 8192 * 65


@pytest.mark.parametrize("options", [{}, {"window": 3000, "softcap": 30.0}])
def test_a_long_row_builds_nothing_of_its_length_squared(options):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    x = torch.randn(4096, 1, 8)
    kernel = kernels.choose_kernel(x, 1.0, options.get("window"), options.get("softcap"))
    with Largest() as largest:
        kernel.backward(x, x, x, x, *kernel.forward(x, x, x, 0), 0)
    assert 0 < largest.size <= 4096 * kernel.TILE


def test_strided_inputs_are_read_correctly():
    q, k, v = torch.randn(3, 2, 20, 8, 4).mT
    positions = torch.arange(20).expand(2, 20)
    torch.testing.assert_close(Layout.whole(positions).attend(q, k, v), plain_attention(q, k, v, positions))
