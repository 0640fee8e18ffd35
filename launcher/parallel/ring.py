"""Ring attention: the queries stay, and each rank in turn sends the keys and values that they see.

A sequence is cut into 2 × cp chunks, and rank r holds chunks r and 2·cp − 1 − r, so that every rank has the
same share of the causal triangle. The causal, document and window masks become a schedule of dense blocks.
Indices count a rank's tokens, with its sequences laid end to end.

A document may branch, so that several answers follow one prompt. A branch that begins at position p sees the
first p tokens of its document, and nothing else outside itself.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from launcher.common import compat
from launcher.kernels.attention.tiled import Gradients, Pair, Tiled

Arrival = Callable[[], list[Tensor]]  # waits, and gives (2, keys, kv_heads, dim) for each block


@dataclass(frozen=True)
class Rectangle:
    """Queries that see keys from an earlier chunk or a shared prompt. Every query sees at least one."""

    queries: slice
    keys: slice
    offset: int  # the position of the first query, less that of the first key

    @property
    def key_count(self) -> int:
        return self.keys.stop - self.keys.start


@dataclass(frozen=True)
class Hop:
    """One exchange of a ring: keys come from the rank `shift` behind, and go to the one as far ahead."""

    shift: int
    wanted: tuple[Rectangle, ...]  # this rank's queries, with the keys of the rank behind
    offered: tuple[Rectangle, ...]  # this rank's keys, with the queries of the rank ahead


@dataclass(frozen=True)
class Schedule:
    """The blocks of attention that one rank computes, and the exchanges that they need."""

    bounds: tuple[int, ...]  # cuts the rank's own tokens into runs, each causal within itself
    own: tuple[Rectangle, ...]  # from the rank's early chunks to its late ones, and from prompts to branches
    hops: tuple[Hop, ...]


class _Run(NamedTuple):
    """Consecutive tokens of a sequence: a document up to its first branch, or a branch."""

    columns: range
    prompt: range  # the columns of the earlier tokens that a branch sees


def chunks_of(rank: int, ranks: int, length: int) -> list[range]:
    """Return the ranges of a sequence's columns that a rank holds."""
    if ranks == 1:
        return [range(length)]
    size = length // (2 * ranks)
    return [range(index * size, (index + 1) * size) for index in (rank, 2 * ranks - 1 - rank)]


@lru_cache(maxsize=64)  # every layer asks again, in both passes
def schedule(starts: bytes, rows: int, rank: int, ranks: int, window: int | None) -> Schedule:
    """Return a rank's schedule. `starts` holds `Layout.starts`, as (rows, length) in int32."""
    marks = np.frombuffer(starts, dtype=np.int32).reshape(rows, -1)
    length, runs = marks.shape[1], [_runs(row) for row in marks]

    bounds = []
    for row, own_runs in enumerate(runs):
        cuts = [run.columns.start for run in own_runs]
        for chunk, base in _own_chunks(row, rank, ranks, length):
            bounds += [base, *(base + cut - chunk.start for cut in cuts if chunk.start < cut < chunk.stop)]

    def blocks(queries: int, keys: int) -> tuple[Rectangle, ...]:
        found = _crossings(runs, queries % ranks, keys % ranks, ranks, window or length)
        return tuple(found if window else _merged(found))

    # Neighbours first: with short documents or a window, only they have anything to exchange.
    shifts = sorted(range(1, ranks), key=lambda shift: min(shift, ranks - shift))
    hops = tuple(Hop(shift, blocks(rank, rank - shift), blocks(rank + shift, rank)) for shift in shifts)
    return Schedule((*bounds, rows * length // ranks), blocks(rank, rank), hops)


def _own_chunks(row: int, rank: int, ranks: int, length: int) -> list[tuple[range, int]]:
    """Return each chunk of a sequence that a rank holds, and where it begins among that rank's tokens."""
    chunks = chunks_of(rank, ranks, length)
    return [(chunk, row * length // ranks + place * len(chunk)) for place, chunk in enumerate(chunks)]


def _runs(marks: NDArray[np.int32]) -> list[_Run]:
    """Return the runs of one sequence."""
    runs, document = [], 0
    for start, stop in pairwise([0, *(np.flatnonzero(marks[1:]) + 1).tolist(), len(marks)]):
        shared = max(0, int(marks[start]) - 1)
        if not shared:
            document = start
        runs.append(_Run(range(start, stop), range(document, document + shared)))
    return runs


def _crossings(
    runs: list[list[_Run]], query_rank: int, key_rank: int, ranks: int, reach: int
) -> Iterator[Rectangle]:
    """Yield the blocks in which one rank's queries see another's keys, outside the runs of `bounds`."""
    for row, own_runs in enumerate(runs):
        length = own_runs[-1].columns.stop
        for chunk, base in _own_chunks(row, query_rank, ranks, length):
            for key_chunk, key_base in _own_chunks(row, key_rank, ranks, length):
                for queries, keys, offset in _seen_in(own_runs, chunk, key_chunk, reach):
                    first, first_key = (
                        base + queries.start - chunk.start,
                        key_base + keys.start - key_chunk.start,
                    )
                    yield Rectangle(
                        slice(first, first + len(queries)), slice(first_key, first_key + len(keys)), offset
                    )


def _seen_in(
    runs: list[_Run], chunk: range, key_chunk: range, reach: int
) -> Iterator[tuple[range, range, int]]:
    """Yield the columns of queries in `chunk`, those of earlier keys in `key_chunk`, and their offset."""
    for run in runs:
        queries = _overlap(run.columns, chunk)
        if not queries or (queries.start == run.columns.start and not run.prompt):
            continue
        earlier = range(run.columns.start, queries.start)
        # Each with the column where the first query would be if it followed those keys directly.
        for seen, column in ((earlier, earlier.stop), (run.prompt, run.prompt.stop + len(earlier))):
            if keys := _overlap(range(max(seen.start, column - reach + 1), seen.stop), key_chunk):
                yield queries[: keys.stop - 1 + reach - column], keys, column - keys.start


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _merged(blocks: Iterator[Rectangle]) -> list[Rectangle]:
    """Join the neighbouring branches of a prompt into one block. Without a window, all see the same keys."""
    merged: list[Rectangle] = []
    for block in blocks:
        if merged and merged[-1].keys == block.keys and merged[-1].queries.stop == block.queries.start:
            merged[-1] = replace(merged[-1], queries=slice(merged[-1].queries.start, block.queries.stop))
        else:
            merged.append(block)
    return merged


class Ring:
    """The ranks of a CP group, which pass keys and values to each other."""

    def __init__(self, group_name: str | None) -> None:
        self.group, self.rank, self.size = None, 0, 1
        if group_name:
            self.group = compat.group_named(group_name)
            self.rank, self.size = self.group.rank(), self.group.size()

    def exchange(self, sent: Tensor, received: Tensor, shift: int) -> Callable[[], None]:
        """Start sending to the rank `shift` ahead and receiving from the one behind.

        Return a function that waits for both. An empty tensor is not sent. Every rank must make its exchanges
        in the same order.
        """
        moves = ((dist.isend, sent, self.rank + shift), (dist.irecv, received, self.rank - shift))
        operations = [
            dist.P2POp(move, tensor, group=self.group, group_peer=peer % self.size)
            for move, tensor, peer in moves
            if len(tensor)
        ]
        if not operations:
            return lambda: None
        transfers = dist.batch_isend_irecv(operations)

        def wait() -> None:
            for transfer in transfers:
                transfer.wait()
            operations.clear()  # which kept the sent tensor alive

        return wait


def forward(ring: Ring, kernel: Tiled, plan: Schedule, q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Return the attention's output and log-sum-exp for this rank's queries. Collective."""
    if ring.size == 1 and not plan.own:
        return kernel.forward_packed(q, k, v, plan.bounds)
    for turn, (blocks, keys) in enumerate(_visits(ring, plan, k, v)):
        if turn == 0:
            out, lse = (part.float() for part in kernel.forward_packed(q, k, v, plan.bounds))
        for block, kv in zip(blocks, keys, strict=True):
            rows = block.queries
            part, part_lse = kernel.forward(q[rows], kv[0], kv[1], block.offset)
            out[rows].lerp_(part.float(), torch.sigmoid(part_lse - lse[rows]).unsqueeze(-1))
            torch.logaddexp(lse[rows], part_lse, out=lse[rows])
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
    """Return the gradients of this rank's queries, keys and values. Collective.

    Gradients travel in the kernel's dtype, and are summed in fp32 by the rank that holds the keys.
    """
    if ring.size == 1 and not plan.own:
        return kernel.backward_packed(dout, q, k, v, out, lse, plan.bounds)

    def differentiate(blocks: Sequence[Rectangle], keys: Sequence[Any]) -> list[Tensor]:
        """Add to `dq`, and return the gradients of each block's keys and values in turn."""
        grads = []
        for block, kv in zip(blocks, keys, strict=True):
            rows = block.queries
            part, *dkv = kernel.backward(
                dout[rows], q[rows], kv[0], kv[1], out[rows], lse[rows], block.offset
            )
            dq[rows].add_(part)
            grads += dkv
        return grads

    def collect(blocks: Sequence[Rectangle], arrival: Arrival) -> None:
        for block, grad in zip(blocks, arrival(), strict=True):
            dkv[:, block.keys].add_(grad)

    visits = _visits(ring, plan, k, v)
    own = next(visits)
    dq, *grads = kernel.backward_packed(dout, q, k, v, out, lse, plan.bounds)
    dq, dkv = dq.float(), torch.stack(grads).float()
    grads = differentiate(*own)
    returning: tuple[Sequence[Rectangle], Arrival] = plan.own, lambda: _by_block(_joined(grads, k), plan.own)
    for hop, visit in zip(plan.hops, visits, strict=True):
        found = differentiate(*visit)
        collect(*returning)
        returning = hop.offered, _send(ring, _joined(found, k), hop.offered, -hop.shift)
    collect(*returning)
    dk, dv = (grad.to(k.dtype, copy=True) for grad in dkv)
    return dq.to(q.dtype), dk, dv


def _visits(
    ring: Ring, plan: Schedule, k: Tensor, v: Tensor
) -> Iterator[tuple[Sequence[Rectangle], Sequence[Any]]]:
    """Yield blocks with their keys and values: first this rank's own, then those of each hop."""
    blocks = plan.own
    keys: Sequence[Any] = [(k[block.keys], v[block.keys]) for block in blocks]
    for hop in plan.hops:
        offer = _joined([x[block.keys] for block in hop.offered for x in (k, v)], k)
        arrival = _send(ring, offer, hop.wanted, hop.shift)
        del offer
        yield blocks, keys
        blocks, keys = hop.wanted, arrival()
    yield blocks, keys


def _send(ring: Ring, sent: Tensor, expected: Sequence[Rectangle], shift: int) -> Arrival:
    received = sent.new_empty(2 * sum(block.key_count for block in expected), *sent.shape[1:])
    wait = ring.exchange(sent, received, shift)

    def arrival() -> list[Tensor]:
        wait()
        return _by_block(received, expected)

    return arrival


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat(parts) if parts else like[:0]


def _by_block(joined: Tensor, blocks: Sequence[Rectangle]) -> list[Tensor]:
    return [part.unflatten(0, (2, -1)) for part in joined.split([2 * block.key_count for block in blocks])]
