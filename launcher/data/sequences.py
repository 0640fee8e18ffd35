"""What the data package hands to the trainer."""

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
    """Arrays of shape (rows, seq_len). Padding is a document of token 0 with no labels."""

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]  # what each token must predict (already shifted), or IGNORE
    positions: NDArray[np.int64]  # count from 0 at the start of the row and of each document in it
    padding: NDArray[np.int64] | None = None  # how many columns of it end each row; 0 is also a real token
    columns: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)  # named values of the labels

    @property
    def documents(self) -> NDArray[np.int64]:
        """Each token's document, counted from 0 in each row."""
        return (self.positions == 0).cumsum(axis=1) - 1

    @property
    def is_text(self) -> NDArray[np.bool_]:
        rows, length = self.tokens.shape
        padding = np.zeros(rows) if self.padding is None else self.padding
        return np.arange(length) < length - padding[:, None]


class TrainData(Protocol):
    """The global batches of a run, which depend on the config and the seed alone."""

    def batch(self, step: int, rows: range) -> Sequences:
        """Some rows, or none, of the global batch of `step` (from 1).

        Every rank asks for every step, in order, from one background thread that runs a few steps ahead.
        If a server stays down, all raise Unavailable from the same step on, and earlier positions hold.
        """

    def position(self, step: int) -> dict[str, Any]:
        """JSON that `seek` takes to go on after `step`, one of the last few served. Equal on all ranks."""

    def seek(self, step: int, position: dict[str, Any], consumed: int | None = None) -> bool:
        """Go on after `step` and the `consumed` rows, on any number of ranks.

        Returns whether the data or the form of their rows have changed, which only a new phase allows.
        """

    def give_up(self) -> None:
        """Raise Unavailable at a server's next failure, without the minutes of retries. For any thread."""


class ValidationData(Protocol):
    """The held-out rows, which hold each held-out token once."""

    @property
    def fingerprint(self) -> str:
        """A hash of what `eval_loss` is computed on. It depends on neither the mesh nor the files' paths."""

    def __len__(self) -> int: ...

    def take(self, rows: Sequence[int]) -> Sequences: ...

    def scored_bytes(self, rows: Sequences) -> float:
        """Return the UTF-8 bytes that the labels of `rows` stand for, or NaN if that is not known."""

    def sets(self) -> list["ScoredSet"]:
        """These rows and any others that are scored, with no row in two sets."""


class ScoredSet(NamedTuple):
    name: str | None  # None: it has no metrics of its own
    rows: ValidationData
    is_counted: bool  # in eval_loss
