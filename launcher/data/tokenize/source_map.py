"""The source map, which leads from a token back to the file and the line that it came from."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.read.records import RecordOrigin
from launcher.data.tokenize.documents import map_array

PLACES_VERSION = 1
# The first file has three int64 for each mark: its token, the index of its origin in the second file, and its
# record's number in that origin.
MARKS_FILE, _ORIGINS_FILE = f"marks.v{PLACES_VERSION}.bin", f"origins.v{PLACES_VERSION}.json"


class Mark(NamedTuple):
    """The record that begins at a token.

    Each document has one mark, and a long text has more along the way.
    """

    token: int
    origin: RecordOrigin
    number: int


Trace = Callable[[int], Mark]  # gives the last mark at or before a token


@dataclass(frozen=True)
class BlockTrace:
    """The source map of several blocks of documents that a stream has joined."""

    firsts: list[int]  # each block's first token
    marks: list[list[Mark]]  # counted from there

    def __call__(self, token: int) -> Mark:
        block = bisect_right(self.firsts, token) - 1
        first, marks = self.firsts[block], self.marks[block]
        mark = marks[bisect_right(marks, token - first, key=lambda mark: mark.token) - 1]
        return mark._replace(token=first + mark.token)


class MarkWriter:
    """Turns marks into the arrays that the cache stores.

    A file is stored by its number in the source, since the cache outlives a move of the files.
    """

    def __init__(self, names: Sequence[str], origins: Sequence[list[Any]]) -> None:
        """Continue after the marks that are written already, whose `origins` are given."""
        self._numbers = {name: number for number, name in enumerate(names)}
        self._origins = {(number, unit): index for index, (number, unit) in enumerate(origins)}

    @property
    def origins(self) -> list[tuple[int, str]]:
        return list(self._origins)

    def rows(self, marks: Sequence[Mark], first: int) -> NDArray[np.int64]:
        origins, numbers = self._origins, self._numbers
        rows = [
            (first + token, origins.setdefault((numbers[origin.name], origin.unit), len(origins)), number)
            for token, origin, number in marks
        ]
        return np.array(rows, np.int64)

    def finish(self, folder: Path) -> None:
        (folder / _ORIGINS_FILE).write_text(json.dumps(self.origins))


def read_trace(folder: Path, names: Sequence[str]) -> Trace:
    """Open the source map of a cache entry. `names` are the source's files today."""
    marks = map_array(folder / MARKS_FILE, np.int64).reshape(-1, 3)
    stored = json.loads((folder / _ORIGINS_FILE).read_text())
    origins = [RecordOrigin(names[number], unit) for number, unit in stored]

    def trace(token: int) -> Mark:
        first, origin, number = marks[bisect_right(marks[:, 0], token) - 1].tolist()
        return Mark(first, origins[origin], number)

    return trace
