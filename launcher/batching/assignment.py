"""Dealing the pieces of a batch out to ranks and micro-batches, so that all have about the same work.

A piece is a sequence or a document. The global batch is chosen before this, so nothing here can change it.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

Assignment = list[list[list[int]]]  # for each micro-batch and each rank, the numbers of its pieces

_USUAL_FILL = 0.93  # of a micro-batch. Above this, documents seldom fit


def deal_sequences(costs: NDArray[np.float64], ranks: int, count: int, each: int) -> Assignment:
    """Return `count` micro-batches of up to `each` sequences for each rank.

    Ranks wait for each other in every micro-batch, so sequences of similar cost run at the same time.
    """
    order, totals, assignment = np.argsort(-costs, kind="stable").tolist(), [0.0] * ranks, []
    for first in range(0, count * ranks * each, ranks * each):
        shares: list[list[int]] = [[] for _ in range(ranks)]
        for piece in order[first : first + ranks * each]:
            rank = min((rank for rank in range(ranks) if len(shares[rank]) < each), key=totals.__getitem__)
            shares[rank].append(piece)
            totals[rank] += costs[piece]
        assignment.append(list(map(sorted, shares)))
    return assignment


def fewest_micro_batches(tokens: int, ranks: int, capacity: int) -> int:
    """Return how many micro-batches of that `capacity` each rank is likely to need for so many tokens."""
    return max(1, int(np.ceil(tokens / (ranks * capacity * _USUAL_FILL))))


def deal_documents(
    costs: NDArray[np.float64], lengths: NDArray[np.int64], ranks: int, count: int, capacity: int
) -> Assignment | None:
    """Return `count` micro-batches of up to `capacity` tokens for each rank, or None if they do not fit.

    Each document, the costliest first, goes to the micro-batch with the least work that has room for it.
    """
    bins: list[list[int]] = [[] for _ in range(ranks * count)]
    heap = [(0.0, 0, number) for number in range(len(bins))]  # the work, the tokens and the bin
    for piece in np.argsort(-costs, kind="stable").tolist():
        length, full = int(lengths[piece]), []
        while heap and heap[0][1] + length > capacity:
            full.append(heapq.heappop(heap))
        if not heap:
            return None
        work, tokens, number = heap[0]
        bins[number].append(piece)
        heapq.heapreplace(heap, (work + float(costs[piece]), tokens + length, number))
        for entry in full:
            heapq.heappush(heap, entry)
    works = np.array([work for work, _, _ in sorted(heap, key=lambda entry: entry[2])])
    return [
        [sorted(bins[number]) for (number,) in shares] for shares in deal_sequences(works, ranks, count, 1)
    ]
