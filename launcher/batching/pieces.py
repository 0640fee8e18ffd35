"""Which tokens of some sequences must be computed, and the pieces in which they may move."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher.data.sequences import IGNORE, Sequences

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Pieces:
    """Runs of tokens that must stay together."""

    tokens: NDArray[np.int64]  # indices into the flattened sequences, in order
    bounds: NDArray[np.int64]  # where each piece begins in `tokens`, and where the last one ends

    @classmethod
    def of(cls, is_computed: Mask, is_first: Mask) -> "Pieces":
        tokens = np.flatnonzero(is_computed)
        return cls(tokens, np.append(np.flatnonzero(is_first.flat[tokens]), len(tokens)))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.bounds)

    def sums(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the sum over each piece of a value for each token of the sequences."""
        return np.diff(np.append(0, values.flat[self.tokens].cumsum())[self.bounds])

    def joined(self, numbers: list[int]) -> NDArray[np.int64]:
        """Return the tokens of those pieces, end to end."""
        parts = (self.tokens[self.bounds[number] : self.bounds[number + 1]] for number in numbers)
        return np.concatenate([self.tokens[:0], *parts])


def repeated_prompts(pairs: Sequences) -> Mask:
    """Return a mask of the tokens with which a rejected answer's document repeats the chosen one's.

    The rest of that document can be a branch of the chosen one. A token with a label is never left out.
    """
    is_repeat, is_text = np.zeros(pairs.tokens.shape, bool), pairs.is_text
    for row, is_start in enumerate(pairs.starts & is_text):
        tokens, is_free = pairs.tokens[row], pairs.labels[row] == IGNORE
        bounds = [*np.flatnonzero(is_start).tolist(), int(is_text[row].sum())]
        for chosen, rejected, end in zip(bounds[::2], bounds[1::2], bounds[2::2], strict=False):
            most = min(rejected - chosen, end - rejected) - 1  # each keeps a token of its own
            first, second = slice(chosen, chosen + most), slice(rejected, rejected + most)
            is_same = (tokens[first] == tokens[second]) & is_free[first] & is_free[second]
            is_repeat[row, second] = np.logical_and.accumulate(is_same)
    return is_repeat


def hash_tokens(*fields: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return a hash of each token's values. Their sum is a hash of a set of tokens, in any order."""
    mixed = np.zeros(fields[0].shape, dtype=np.uint64)
    for values in fields:
        mixed = (mixed + values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed


def hash_documents(sequences: Sequences) -> NDArray[np.uint64]:
    """Return, for each token, a hash of its document's tokens and labels."""
    if not sequences.tokens.size:
        return np.zeros(sequences.tokens.shape, np.uint64)
    hashes = hash_tokens(sequences.positions, sequences.tokens, sequences.labels).ravel()
    is_start = sequences.starts.ravel()
    sums = np.add.reduceat(hashes, np.flatnonzero(is_start))
    return sums[is_start.cumsum() - 1].reshape(sequences.tokens.shape)
