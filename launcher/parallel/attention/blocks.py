"""Which queries see which keys: the causal, document and window masks as a list of dense blocks.

A row is cut into 2 × cp chunks, and rank r holds chunks r and 2·cp − 1 − r, so that every rank has the
same share of the causal triangle. Indices count a rank's tokens, with its rows laid end to end.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Block:
    """Queries that see keys from an earlier chunk of their document. Every query sees at least one."""

    queries: slice
    keys: slice
    offset: int  # from the first key to the first query, in the whole row


@dataclass(frozen=True)
class Schedule:
    bounds: tuple[int, ...]  # cuts the rank's own tokens into runs, each causal within itself
    crossings: tuple[tuple[Block, ...], ...]  # by the rank that holds the keys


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
    held = length // ranks
    bounds: list[int] = []
    crossings: list[list[Block]] = [[] for _ in range(ranks)]
    for row in range(rows):
        edges = np.concatenate([[0], np.flatnonzero(marks[row, 1:]) + 1, [length]])
        for place, chunk in enumerate(chunks_of(rank, ranks, length)):
            base = row * held + place * len(chunk)
            inside = edges[(edges > chunk.start) & (edges < chunk.stop)]
            bounds += [base, *(base + inside - chunk.start).tolist()]

            # Only the document that is under way where the chunk begins has keys in earlier chunks.
            document = int(np.searchsorted(edges, chunk.start, side="right"))
            begin, end = int(edges[document - 1]), min(int(edges[document]), chunk.stop)
            reach = window or length
            for source in range(ranks):
                for key_place, keys in enumerate(chunks_of(source, ranks, length)):
                    first = max(keys.start, begin, chunk.start - reach + 1)
                    if first < keys.stop <= chunk.start:
                        count = min(end, keys.stop - 1 + reach) - chunk.start
                        shift = row * held + key_place * len(keys) - keys.start
                        seen = slice(first + shift, keys.stop + shift)
                        crossings[source].append(Block(slice(base, base + count), seen, chunk.start - first))
    return Schedule((*bounds, rows * held), tuple(map(tuple, crossings)))
