"""The interface between the data and the trainer: batches of packed sequences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORE = -100

Ids = NDArray[Any]  # integers of any width
Values = NDArray[np.float32]


@dataclass(frozen=True)
class Sequences:
    """A batch of sequences, as arrays of shape (sequences, seq_len).

    Padding is a document of token 0 with no labels. Positions that go back to p > 0 begin a branch: another
    answer, which follows the first p tokens of the document before it.
    """

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]  # what each token must predict (already shifted), or IGNORE
    positions: NDArray[np.int64]  # count from 0 at the start of the sequence and of each document in it
    padding: NDArray[np.int64] | None = None  # its length in each sequence, since 0 is also a real token
    columns: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)  # named values of the labels
    records: Sequence[bytes] = ()  # where each sequence is a prompt of online RL, the JSON of its record

    @property
    def starts(self) -> NDArray[np.bool_]:
        """A mask of the first token of each document or branch."""
        return np.diff(self.positions, axis=1, prepend=0) != 1

    @property
    def documents(self) -> NDArray[np.int64]:
        """The number of each token's document or branch, counted from 0 in each sequence."""
        return self.starts.cumsum(axis=1) - 1

    @property
    def is_text(self) -> NDArray[np.bool_]:
        """A mask of the tokens that are not padding."""
        sequences, length = self.tokens.shape
        padding = np.zeros(sequences) if self.padding is None else self.padding
        return np.arange(length) < length - padding[:, None]


class TrainData(Protocol):
    """The global batches of a run, which depend on the config and the seed alone."""

    def batch(self, step: int, sequences: range) -> Sequences:
        """Return the given sequences, which may be none, of the global batch of `step` (from 1).

        Every rank asks for every step, in order, from one background thread that runs a few steps ahead. If a
        server stays down, all raise Unavailable from the same step on, and earlier positions hold.
        """

    def position(self, step: int) -> dict[str, Any]:
        """Return the JSON with which `seek` resumes after `step`, which is one of the last few served.

        It is equal on all ranks.
        """

    def seek(self, step: int, position: dict[str, Any], consumed: int | None = None) -> bool:
        """Resume after `step` and the `consumed` sequences, on any number of ranks.

        Returns True if the data or their packing have changed, which only a new phase allows.
        """

    def give_up(self) -> None:
        """Stop retrying, so that a server's next failure raises Unavailable. Any thread may call it."""


class ValidationData(Protocol):
    """The validation sequences, which hold each validation token once."""

    @property
    def fingerprint(self) -> str:
        """A hash of what `eval_loss` is computed on. It depends on neither the mesh nor the files' paths."""

    def __len__(self) -> int: ...

    def take(self, sequences: Sequence[int]) -> Sequences: ...

    def scored_bytes(self, sequences: Sequences) -> float:
        """Return the UTF-8 bytes that the labels of `sequences` stand for, or NaN if that is not known."""

    def sets(self) -> list["ScoredSet"]:
        """Return the validation sets that are scored, with no sequence in two of them."""


class ScoredSet(NamedTuple):
    """One validation set, and how its loss is reported."""

    name: str | None  # None: it has no metrics of its own
    sequences: ValidationData
    is_counted: bool  # in eval_loss
