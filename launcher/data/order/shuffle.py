"""Shuffling and mixing by computation, with nothing stored, so that any step is reached at the same cost."""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

_ROUNDS = 6


def permute(index: int, size: int, key: str) -> int:
    """Return where `index` goes in the permutation of range(size) that `key` chooses.

    A Feistel network permutes the next power of four; applying it until the result is in range leaves a
    permutation of the range. Unlike a library's generator, it cannot change with a version.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    seed = xxh3_64_intdigest(key.encode())
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (_noise(right, round_, seed) & mask)
        index = left << half | right
        if index < size:
            return index


def shuffled(index: int, size: int, key: str | None, turn: object) -> int:
    """Return where `index` goes in a shuffle. Each `turn`, such as an epoch, has its own order.

    With no key, nothing moves.
    """
    if key is None:
        return index
    return permute(index, size, f"{key}/{turn}")


def shuffler(size: int, key: str | None, turn: object) -> Callable[[NDArray[np.int64]], NDArray[np.int64]]:
    """Return a function that does `shuffled` for a whole array of indices."""
    if key is None:
        return lambda indices: indices
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    seed = xxh3_64_intdigest(f"{key}/{turn}".encode())
    tables = np.array(
        [[_noise(x, round_, seed) & mask for x in range(mask + 1)] for round_ in range(_ROUNDS)]
    )

    def shuffle(indices: NDArray[np.int64]) -> NDArray[np.int64]:
        left, right = indices >> half, indices & mask
        for table in tables:
            left, right = right, left ^ table[right]
        moved = left << half | right
        beyond = moved >= size
        if beyond.any():
            moved[beyond] = shuffle(moved[beyond])
        return moved

    return shuffle


def _noise(half: int, round_: int, seed: int) -> int:
    return xxh3_64_intdigest((half * _ROUNDS + round_).to_bytes(8, "little"), seed)


class DataMix:
    """Assigns the sequences of a run to weighted sources, as evenly as Bresenham's algorithm draws a line."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each source takes its share of the sequences that the sources before it have left.
        self._shares = [(weight / sum(exact[i:])).as_integer_ratio() for i, weight in enumerate(exact[:-1])]
        self.fractions = [float(weight / sum(exact)) for weight in exact]

    def deal(self, sequence: int) -> tuple[int, int]:
        """Return the source of a sequence of the run, and how many that source has given before it."""
        for source, (share, whole) in enumerate(self._shares):
            given = (sequence * share + whole // 2) // whole
            if ((sequence + 1) * share + whole // 2) // whole > given:
                return source, given
            sequence -= given
        return len(self._shares), sequence

    def counts(self, sequences: int) -> list[int]:
        """Return how many of the first `sequences` each source gives."""
        counts = []
        for share, whole in self._shares:
            counts.append((sequences * share + whole // 2) // whole)
            sequences -= counts[-1]
        return [*counts, sequences]
