"""Which queries see which keys: the causal, document and window masks as a list of dense blocks.

A row is cut into 2 × cp chunks, and rank r holds chunks r and 2·cp − 1 − r, so that every rank has the
same share of the causal triangle. Indices count a rank's tokens, with its rows laid end to end.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Rectangle:
    """Queries that see keys from an earlier chunk of their document. Every query sees at least one."""

    queries: slice
    keys: slice
    offset: int  # from the first key to the first query, in the whole row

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
    bounds: tuple[int, ...]  # cuts the rank's own tokens into runs, each causal within itself
    own: tuple[Rectangle, ...]  # from the rank's early chunks to its late ones
    hops: tuple[Hop, ...]


def chunks_of(rank: int, ranks: int, length: int) -> list[range]:
    """The columns of a row that a rank holds."""
    if ranks == 1:
        return [range(length)]
    size = length // (2 * ranks)
    return [range(index * size, (index + 1) * size) for index in (rank, 2 * ranks - 1 - rank)]


@lru_cache(maxsize=64)  # every layer asks again, in both passes
def schedule(starts: bytes, rows: int, rank: int, ranks: int, window: int | None) -> Schedule:
    """`starts` is a (rows, length) array of booleans, true at the first token of each document."""
    marks = np.frombuffer(starts, dtype=np.bool_).reshape(rows, -1)
    length = marks.shape[1]
    edges = [[0, *(np.flatnonzero(row[1:]) + 1).tolist(), length] for row in marks]

    bounds = []
    for row, cuts in enumerate(edges):
        for chunk, base in _held(row, rank, ranks, length):
            bounds += [base, *(base + cut - chunk.start for cut in cuts if chunk.start < cut < chunk.stop)]

    def blocks(queries: int, keys: int) -> tuple[Rectangle, ...]:
        return tuple(_crossings(edges, queries % ranks, keys % ranks, ranks, window or length))

    # Neighbours first: with short documents or a window, only they have anything to exchange.
    shifts = sorted(range(1, ranks), key=lambda shift: min(shift, ranks - shift))
    hops = tuple(Hop(shift, blocks(rank, rank - shift), blocks(rank + shift, rank)) for shift in shifts)
    return Schedule((*bounds, rows * length // ranks), blocks(rank, rank), hops)


def _held(row: int, rank: int, ranks: int, length: int) -> list[tuple[range, int]]:
    """Each chunk of a row that a rank holds, and where it begins among that rank's tokens."""
    chunks = chunks_of(rank, ranks, length)
    return [(chunk, row * length // ranks + place * len(chunk)) for place, chunk in enumerate(chunks)]


def _crossings(
    edges: list[list[int]], query_rank: int, key_rank: int, ranks: int, reach: int
) -> Iterator[Rectangle]:
    for row, cuts in enumerate(edges):
        for chunk, base in _held(row, query_rank, ranks, cuts[-1]):
            # Only the document that is under way where the chunk begins has keys in earlier chunks.
            document = bisect_right(cuts, chunk.start)
            begin, end = cuts[document - 1], min(cuts[document], chunk.stop)
            for keys, key_base in _held(row, key_rank, ranks, cuts[-1]):
                first = max(keys.start, begin, chunk.start - reach + 1)
                if first < keys.stop <= chunk.start:
                    count = min(end, keys.stop - 1 + reach) - chunk.start
                    seen = slice(key_base + first - keys.start, key_base + len(keys))
                    yield Rectangle(slice(base, base + count), seen, chunk.start - first)
