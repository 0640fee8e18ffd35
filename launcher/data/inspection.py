"""The rows that a run trains on, taken apart into documents, each with the place that it came from."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.data.encode.tokenizer import Tokenizer
from launcher.data.opener import Opener
from launcher.data.order.batches import Batches
from launcher.data.order.packing import Packed, assemble
from launcher.data.order.position import starts_of
from launcher.data.order.readers import ReaderGroup
from launcher.data.read.records import RecordOrigin
from launcher.data.read.suffixes import format_of
from launcher.data.rows import IGNORE


@dataclass(frozen=True)
class SavedPosition:
    """What a checkpoint knows of its data."""

    step: int
    position: dict[str, Any]
    consumed: int  # rows
    phase_step: int = 0  # after which its phase began


@dataclass(frozen=True)
class Location:
    file: str  # or the name of a data set
    unit: str  # line, row or token
    number: int
    continues: bool  # whether the document began in another row

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}{' (continued)' * self.continues}"


@dataclass(frozen=True)
class Document:
    """As much of one as its row holds."""

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]  # shifted, as in `Rows`
    location: Location | None

    @property
    def predicted(self) -> list[bool]:
        """Whether the loss is on each token. Its label sits on the token before it."""
        return [False, *(self.labels[:-1] != IGNORE).tolist()]


@dataclass(frozen=True)
class Row:
    step: int
    number: int  # in the step's global batch, from 1
    documents: list[Document]
    padding: int

    @property
    def supervised(self) -> int:
        return sum(int(np.count_nonzero(document.labels != IGNORE)) for document in self.documents)


def inspect_rows(
    config: Config,
    step: int,
    count: int,
    vocab_size: int | None,
    saved: SavedPosition | None = None,
    locate: bool = True,
) -> tuple[list[Row], Tokenizer | None]:
    """`count` rows from the first of `step` on, and the run's tokenizer if it has one."""
    opener = Opener(config, vocab_size, ReaderGroup())
    with closing(opener.corpus(saved.position if saved else None)) as corpus:
        batches, rows = corpus.train, list[Row]()
        assert isinstance(batches, Batches)
        if saved and _seek(batches, saved, step) and not config.train.new_phase:
            raise UsageError(
                "The batches that this run has had cannot be shown, since its data now give other tokens. "
                "To see those that it would continue with, add train.new_phase=true."
            )
        locator = _Locator(corpus.tokenizer) if locate else None
        for now in range(step, config.train.step_reaching(count, step - 1) + 1):
            size = min(config.train.batch_at(now), count - len(rows))
            for number, (packed, row) in enumerate(batches.locate(now, range(size)), 1):
                documents = list(_documents(packed, row, locator))
                padding = packed.seq_len - sum(len(document.tokens) for document in documents)
                rows.append(Row(now, number, documents, padding))
    return rows, corpus.tokenizer


def _seek(batches: Batches, saved: SavedPosition, step: int) -> bool:
    """Go to a place before `step`, and return True if the data differ from the run's.

    A stream cannot go back, so it may start its phase over.
    """
    if saved.step < step:
        return batches.seek(saved.step, saved.position, saved.consumed)
    position = saved.position
    sources = zip(position["sources"], starts_of(position), strict=True)
    rewound = {**position, "sources": [{**source, "cursor": start.cursor} for source, start in sources]}
    return batches.seek(saved.phase_step, rewound, position["first_row"])


def _documents(packed: Packed, row: int, locator: "_Locator | None") -> Iterator[Document]:
    rows = assemble([(packed, row)], packed.seq_len)
    is_text = rows.is_text[0]
    starts = np.flatnonzero(rows.positions[0, is_text] == 0)[1:]
    tokens, labels = (np.split(array[0, is_text], starts) for array in (rows.tokens, rows.labels))
    for ids, targets, first in zip(tokens, labels, packed.firsts_of(row), strict=True):
        yield Document(ids, targets, locator.locate(packed, first) if locator else None)


class _Locator:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._lines_before = lru_cache(None)(RecordOrigin.lines_before)
        self._line_ends_in = lru_cache(None)(self._count_line_ends)

    def locate(self, packed: Packed, token: int) -> Location:
        assert packed.open_trace
        first, origin, number = packed.open_trace()(token)
        number += self._lines_before(origin)
        if self._tokenizer and format_of(Path(origin.name)) == "text":  # a long text has few marks
            ids, counts = np.unique(packed.documents.tokens[first:token], return_counts=True)
            number += int(np.dot(list(map(self._line_ends_in, ids.tolist())), counts))
        starts = packed.documents.starts
        begins = starts[starts.searchsorted(token, "right") - 1] == token
        return Location(origin.name, origin.unit, number, not begins)

    def _count_line_ends(self, token: int) -> int:
        assert self._tokenizer
        return self._tokenizer.decode([token]).count("\n")
