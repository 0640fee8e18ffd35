"""Showing the training sequences as the model will see them, with the source of each document."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.data.builder import DatasetBuilder
from launcher.data.order.batches import Batches
from launcher.data.order.packing import Packed, assemble
from launcher.data.order.position import starts_of
from launcher.data.order.stream import ReaderGroup
from launcher.data.read.formats import format_of
from launcher.data.read.records import RecordOrigin
from launcher.data.sequences import IGNORE
from launcher.data.tokenize.tokenizer import Tokenizer

JSON_VERSION = 1

_OPEN, _CLOSE = "[[", "]]"


@dataclass(frozen=True)
class SavedPosition:
    """The data position that a checkpoint stores, and how far its run had got."""

    step: int
    position: dict[str, Any]
    consumed: int  # sequences
    phase_step: int = 0  # after which its phase began


@dataclass(frozen=True)
class Location:
    """Where in the data a document comes from."""

    file: str  # or the name of a data set
    unit: str  # line, row or token
    number: int
    continues: bool  # whether the document began in another sequence

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}{' (continued)' * self.continues}"


@dataclass(frozen=True)
class Document:
    """A document, or the part of it that one sequence holds."""

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]  # shifted, as in `Sequences`
    location: Location | None

    @property
    def predicted(self) -> list[bool]:
        """Whether each token is in the loss. Its label sits on the token before it."""
        return [False, *(self.labels[:-1] != IGNORE).tolist()]


@dataclass(frozen=True)
class InspectedSequence:
    step: int
    number: int  # in the step's global batch, from 1
    documents: list[Document]
    padding: int

    @property
    def supervised(self) -> int:
        return sum(int(np.count_nonzero(document.labels != IGNORE)) for document in self.documents)


def inspect_sequences(
    config: Config,
    step: int,
    count: int,
    vocab_size: int | None,
    saved: SavedPosition | None = None,
    locate: bool = True,
) -> tuple[list[InspectedSequence], Tokenizer | None]:
    """Return `count` training sequences from the start of `step` on, and the tokenizer if there is one."""
    opener = DatasetBuilder(config, vocab_size, ReaderGroup())
    with closing(opener.corpus(saved.position if saved else None)) as corpus:
        batches, sequences = corpus.train, list[InspectedSequence]()
        assert isinstance(batches, Batches)
        if saved and _seek(batches, saved, step) and not config.train.new_phase:
            raise UsageError(
                "The batches that this run has had cannot be shown, since its data now give other tokens. "
                "To see those that it would continue with, add train.new_phase=true."
            )
        locator = _Locator(corpus.tokenizer) if locate else None
        for now in range(step, config.train.step_reaching(count, step - 1) + 1):
            size = min(config.train.batch_at(now), count - len(sequences))
            for number, (packed, sequence) in enumerate(batches.locate(now, range(size)), 1):
                documents = list(_documents(packed, sequence, locator))
                padding = packed.seq_len - sum(len(document.tokens) for document in documents)
                sequences.append(InspectedSequence(now, number, documents, padding))
    return sequences, corpus.tokenizer


def _seek(batches: Batches, saved: SavedPosition, step: int) -> bool:
    """Move to a position before `step`, and return True if the data differ from the run's.

    A stream cannot go back, so it may start its phase over.
    """
    if saved.step < step:
        return batches.seek(saved.step, saved.position, saved.consumed)
    position = saved.position
    sources = zip(position["sources"], starts_of(position), strict=True)
    rewound = {**position, "sources": [{**source, "cursor": start.cursor} for source, start in sources]}
    return batches.seek(saved.phase_step, rewound, position["first_row"])


def _documents(packed: Packed, sequence: int, locator: "_Locator | None") -> Iterator[Document]:
    sequences = assemble([(packed, sequence)], packed.seq_len)
    is_text = sequences.is_text[0]
    starts = np.flatnonzero(sequences.positions[0, is_text] == 0)[1:]
    tokens, labels = (np.split(array[0, is_text], starts) for array in (sequences.tokens, sequences.labels))
    for ids, targets, first in zip(tokens, labels, packed.firsts_of(sequence), strict=True):
        yield Document(ids, targets, locator.locate(packed, first) if locator else None)


class _Locator:
    """Finds the file and line of a token."""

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


def as_text(
    sequences: Sequence[InspectedSequence], tokenizer: Tokenizer | None, by_token: bool = False
) -> str:
    """Format sequences as text with the supervised tokens marked, or `by_token` as a table."""
    lines = [f"The loss is on the tokens between {_OPEN} and {_CLOSE}."]
    for count, sequence in enumerate(sequences, 1):
        lines.append(
            f"\n=== sequence {count}: {sequence.supervised} supervised tokens, {sequence.padding} of padding"
        )
        for number, document in enumerate(sequence.documents, 1):
            lines.append(f"--- document {number}")
            if document.location:
                lines[-1] += f": {document.location}"
            if by_token:
                lines += _token_table(document, tokenizer)
            else:
                lines.append(_marked(document, tokenizer))
    return "\n".join(lines)


def as_json(
    sequences: Sequence[InspectedSequence], tokenizer: Tokenizer | None, by_token: bool = False
) -> str:
    described = [
        {
            "step": sequence.step,
            "row": sequence.number,
            "supervised": sequence.supervised,
            "padding": sequence.padding,
            "documents": [_described(document, tokenizer, by_token) for document in sequence.documents],
        }
        for sequence in sequences
    ]
    return json.dumps({"version": JSON_VERSION, "rows": described})


def _described(document: Document, tokenizer: Tokenizer | None, by_token: bool) -> dict[str, Any]:
    ids, location = document.tokens.tolist(), document.location
    assert location
    fields: dict[str, Any] = {"file": location.file, "line": None, "place": str(location)}
    if location.unit == "line":
        fields["line"] = location.number
    fields["continued"] = location.continues
    fields["text"] = tokenizer.decode(ids) if tokenizer else None
    fields |= {"tokens": ids, "labels": document.labels.tolist()}
    if by_token and tokenizer:
        fields["pieces"] = [tokenizer.decode([token]) for token in ids]
    return fields


def _marked(document: Document, tokenizer: Tokenizer | None) -> str:
    runs, before = [], list[int]()
    pairs = zip(document.predicted, document.tokens.tolist(), strict=True)
    for marked, run in groupby(pairs, key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = " ".join(map(str, ids))
        if tokenizer:
            text = _decode_after(tokenizer, before, ids)
        before = ids[-4:]
        if marked:
            text = f"{_OPEN}{text}{_CLOSE}"
        runs.append(text)
    return ("" if tokenizer else " ").join(runs)


def _decode_after(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> str:
    """Decode `ids` in the context of `before`. Alone, a SentencePiece text would lose its first space."""
    context, whole = tokenizer.decode(before), tokenizer.decode(before + ids)
    if whole.startswith(context):
        return whole.removeprefix(context)
    return tokenizer.decode(ids)


def _token_table(document: Document, tokenizer: Tokenizer | None) -> Iterator[str]:
    yield f"{'position':>8} {'id':>8} {'predicts':>8}  token"
    columns = zip(document.tokens.tolist(), document.labels.tolist(), document.predicted, strict=True)
    for position, (token, label, marked) in enumerate(columns):
        text = repr(tokenizer.decode([token])) if tokenizer else str(token)
        if marked:
            text = f"{_OPEN}{text}{_CLOSE}"
        yield f"{position:>8} {token:>8} {'-' if label == IGNORE else label:>8}  {text}"
