"""The CPU's kernels inside the ring, with the ranks played by threads, against dense masked attention."""

from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.kernels.attention import flex, tiled
from launcher.kernels.attention.choice import choose_kernel
from launcher.parallel import ring
from launcher.parallel.context import ContextSplit, Layout
from launcher.parallel.ring import schedule
from launcher.verify.plain import dense_attention
from tests.parallel.rings import ring_error
from tests.reference import plain_attention


@given(
    kind=st.sampled_from([tiled.Tiled, tiled.CpuFlash]),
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
    kernel = choose_kernel(torch.empty(0), torch.empty(0), 0.3, window, softcap)
    for each in {kernel, tiled.Tiled(0.3, window, softcap)}:
        assert ring_error(each, ranks, 560) < 1e-5


@given(
    groups=st.lists(
        st.tuples(st.integers(0, 9), st.lists(st.integers(1, 7), min_size=1, max_size=4)), max_size=3
    ),
    ranks=st.integers(1, 3),
    window=st.none() | st.integers(2, 12),
)
def test_answers_that_share_a_prompt_attend_as_separate_copies_do(groups, ranks, window):
    """Each group is a prompt's length and its answers' lengths."""
    positions, paths = [], []  # for each answer, the columns of its prompt and its own
    for shared, lengths in [*groups, (0, [3])]:
        prompt = list(range(len(positions), len(positions) + shared))
        positions += range(shared)
        for length in lengths:
            paths.append(prompt + list(range(len(positions), len(positions) + length)))
            positions += range(shared, shared + length)
    paths += [[column] for column in range(len(positions), len(positions) + -len(positions) % (2 * ranks))]
    positions = torch.tensor([positions + [0] * (-len(positions) % (2 * ranks))])

    def separately(q, k, v, positions, **options):
        out = torch.zeros_like(q)
        for path in paths:
            out[:, path] = plain_attention(q[:, path], k[:, path], v[:, path], positions[:, path], **options)
        return out

    kernel, length = tiled.CpuFlash(0.3, window), positions.shape[1]
    for attend in (separately, dense_attention):
        assert ring_error(kernel, ranks, length, rows=1, positions=positions, attend=attend) < 1e-5


def test_each_transfer_begins_before_the_work_that_hides_it():
    events = []

    class Noting(tiled.Tiled):
        def forward(self, *args):
            events.append("work")
            return super().forward(*args)

    class Alone(ring.Ring):
        def exchange(self, sent, received, shift):
            events.append("send")
            return lambda: events.append("wait")

    x, me = torch.randn(16, 2, 8), Alone(None)
    me.rank, me.size = 1, 4
    ring.forward(me, Noting(1.0), schedule(bytes(4 * 64), 1, 1, 4, None), x, x, x)
    assert [event for event, _ in groupby(events)] == ["send", "work", "wait"] * 3 + ["work"]


@given(
    lengths=st.lists(st.integers(1, 40), min_size=48, max_size=48),
    window=st.none() | st.integers(1, 30),
    ranks=st.sampled_from([2, 3, 4]),
)
def test_a_key_travels_only_to_queries_that_see_it(lengths, window, ranks):
    positions = np.concatenate([np.arange(length) for length in lengths])[:48]
    distance = np.arange(48)[:, None] - np.arange(48)
    sees = (distance >= 0) & (distance <= positions[:, None]) & (distance < (window or 48))
    columns = [ContextSplit("ring", rank, ranks).columns(48) for rank in range(ranks)]
    plans = [
        schedule((positions == 0).astype(np.int32).tobytes(), 1, rank, ranks, window) for rank in range(ranks)
    ]
    for rank, plan in enumerate(plans):
        for turn, hop in enumerate(plan.hops):
            target = (rank + hop.shift) % ranks
            assert hop.offered == plans[target].hops[turn].wanted
            for block in hop.offered:
                assert sees[np.ix_(columns[target][block.queries], columns[rank][block.keys])].any(0).all()


@given(
    cuts=st.sets(st.integers(1, 699), max_size=4),
    window=st.none() | st.integers(1, 500),
    keys=st.integers(1, 400),
)
def test_flex_attentions_tiles_are_those_that_torch_finds_for_the_mask(cuts, window, keys):
    cpu, queries = torch.device("cpu"), min(300, window or 300)
    for mask in (
        flex.packed_mask((0, *sorted(cuts), 700), window, cpu),
        flex.block_mask(queries, keys, keys, window and window + 1, cpu),
    ):
        expected = create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device=cpu)
        for side in ("kv", "full_kv", "q", "full_q"):
            for name in (f"{side}_num_blocks", f"{side}_indices"):
                assert torch.equal(getattr(mask, name), getattr(expected, name))


def pairs_computed(starts, rank, ranks):
    plan = schedule(starts.astype(np.int32).tobytes(), 1, rank, ranks, None)
    runs = np.diff(plan.bounds)
    blocks = [*plan.own, *(block for hop in plan.hops for block in hop.wanted)]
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
    kernel = choose_kernel(x, x, 1.0, options.get("window"), options.get("softcap"))
    with Largest() as largest:
        kernel.backward(x, x, x, x, *kernel.forward(x, x, x, 0), 0)
    assert 0 < largest.size <= 4096 * kernel.TILE


def test_strided_inputs_are_read_correctly():
    q, k, v = torch.randn(3, 2, 20, 8, 4).mT
    positions = torch.arange(20).expand(2, 20)
    torch.testing.assert_close(Layout.whole(positions).attend(q, k, v), plain_attention(q, k, v, positions))
