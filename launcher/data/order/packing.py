"""Packing documents into sequences. A sequence is a list of spans of the flat token array."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.common import progress
from launcher.data.cache import Cache
from launcher.data.order.shuffle import shuffler
from launcher.data.sequences import IGNORE, Ids, Sequences
from launcher.data.tokenize.documents import SECOND_ANSWER, Documents, Span, Spans, as_spans, map_array, union
from launcher.data.tokenize.source_map import Trace

Plan = Iterator[NDArray[np.int64]]  # `Packed.spans`, a few thousand at a time

# Documents packed at a time: enough to fill sequences well, while memory stays flat.
_POOL = 8192

_AT_A_TIME = 1 << 18  # sequences or spans, so that memory stays flat

# For each phase that took sequences from an epoch or a window: their seq_len, packing and count.
Taken = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Packed:
    """Documents packed into sequences.

    With no `spans` (packing=concat), they are simply cut every `seq_len`.
    """

    documents: Documents
    seq_len: int
    spans: NDArray[np.int64] | None = None  # (spans, 3): sequence, start, stop; sorted by sequence
    open_trace: Callable[[], Trace] | None = None  # of training sequences, for a preview

    def __len__(self) -> int:
        if self.spans is None:
            return math.ceil(len(self.documents) / self.seq_len)
        if not len(self.spans):
            return 0
        return int(self.spans[-1, 0]) + 1

    def spans_of(self, sequence: int) -> list[Span]:
        if self.spans is None:
            return [(sequence * self.seq_len, min((sequence + 1) * self.seq_len, len(self.documents)))]
        # np.searchsorted would copy the whole strided column.
        first, last = (bisect_left(self.spans[:, 0], bound) for bound in (sequence, sequence + 1))
        return self.spans[first:last, 1:].tolist()

    def firsts_of(self, sequence: int) -> list[int]:
        """Return the offset of the first token of each document, or part of one, in a sequence.

        Both documents of a preference pair have the pair's first token.
        """
        starts, firsts = self.documents.starts, []
        for start, stop in self.spans_of(sequence):
            first, last = starts.searchsorted([start, stop - 1], "right")
            firsts += [start, *starts[first:last].tolist()]
            firsts += [start] * len(_second_answers(self.documents, start, stop))
        return firsts


class SequenceFormat(NamedTuple):
    seq_len: int
    packing: str


@dataclass(frozen=True)
class Packer:
    """Packs documents into sequences, and keeps the result in the cache if it is given one."""

    documents: Documents
    cache: Cache | None = None
    identity: Any = None  # of the documents and of `part`, for the cache
    part: Spans | None = None  # None: all of the documents
    prune: bool = True  # drop the parts of a split document that have no label, such as a long prompt's start

    def pack(
        self, form: SequenceFormat, taken: Taken = (), key: str | None = None, turn: object = 0
    ) -> Packed:
        """Pack the tokens, except those that earlier phases have `taken` in the order of `key` and `turn`."""
        documents, (seq_len, packing) = self.documents, form
        if documents.are_prompts:
            packing = "none"
        is_whole = not taken and self.part is None
        if is_whole and packing == "concat":
            return Packed(documents, seq_len)

        def plan() -> Plan:
            part = self._left(taken, key, turn)
            if packing == "concat":
                return _end_to_end(part, seq_len)
            return _fit(documents, _pools(documents, part), seq_len, packing, self.prune)

        def build(folder: Path) -> None:
            with (folder / "spans.bin").open("wb") as file:
                file.writelines(spans.data for spans in plan())

        if not self.cache:
            return Packed(documents, seq_len, np.concatenate([np.empty((0, 3), np.int64), *plan()]))
        if not is_whole:
            name = ["part", self.identity, form, taken, key, turn]
        elif self.prune and documents.labels is not None:
            name = [[self.identity, "pruned"], seq_len, packing]
        else:
            name = [self.identity, seq_len, packing]
        file = self.cache.folder("packing", name, build) / "spans.bin"
        return Packed(documents, seq_len, map_array(file, np.int64).reshape(-1, 3))

    def _left(self, taken: Taken, key: str | None, turn: object) -> Iterator[Spans]:
        """Yield the spans that are left to pack."""
        if not taken:
            part = self.part
            if part is None:
                part = as_spans([(first, len(self.documents)) for first in self.documents.starts[:1]])
            yield from part[:, None]  # one at a time, since each may be long
            return
        *earlier, (seq_len, packing, sequences) = taken
        packed = self.pack(SequenceFormat(seq_len, packing), earlier, key, turn)
        is_left, shuffle = np.ones(len(packed), bool), shuffler(len(packed), key, turn_after(turn, earlier))
        for first in range(0, sequences, _AT_A_TIME):
            progress.tick()
            is_left[shuffle(np.arange(first, min(first + _AT_A_TIME, sequences)))] = False
        for spans in _numbered_spans(packed):
            yield union(spans[is_left[spans[:, 0]], 1:])


def count_taken(taken: Taken) -> int:
    """Return how many sequences earlier phases have taken."""
    return sum(sequences for _, _, sequences in taken)


def turn_after(turn: object, taken: Taken) -> object:
    """Return a new `turn` for `shuffled`, so that what earlier phases have left gets a fresh order."""
    if taken:
        return f"{turn}/rest/{len(taken)}"
    return turn


def assemble(places: Sequence[tuple[Packed, int]], seq_len: int) -> Sequences:
    """Build the arrays of the given sequences, each of which is a packing and a number in it."""
    shape = (len(places), seq_len)
    tokens, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    positions, padding = np.empty(shape, np.int64), np.empty(len(places), np.int64)
    column_names = places[0][0].documents.columns if places else ()
    named = {name: np.zeros(shape, np.float32) for name in column_names}
    records = []
    for number, (packed, sequence) in enumerate(places):
        documents = packed.documents
        if documents.are_prompts:
            prompt, record = documents.split_prompt(*packed.spans_of(sequence)[0])
            tokens[number, : len(prompt)], padding[number] = prompt, seq_len - len(prompt)
            positions[number] = np.append(np.arange(len(prompt)), np.arange(padding[number]))
            records.append(record)
            continue
        begins = np.zeros(seq_len + 1, np.int64)  # a document's first column holds its own index
        column = 0
        for start, stop in packed.spans_of(sequence):
            tokens[number, column : column + stop - start] = documents.tokens[start:stop]
            # A span's last token predicts the next span's first, so that a cut loses no label.
            following = documents.targets[start + 1 : stop + 1]
            labels[number, column : column + len(following)] = following
            for name, values in documents.columns.items():
                named[name][number, column : column + len(following)] = values[start + 1 : stop + 1]
            first, last = documents.starts.searchsorted([start, stop], "right")
            edges = np.append(documents.starts[first:last] - start, _second_answers(documents, start, stop))
            edges += column
            labels[number, edges - 1] = IGNORE
            begins[edges] = edges
            column += stop - start
            begins[column] = column
        positions[number] = np.arange(seq_len) - np.maximum.accumulate(begins[:-1])
        padding[number] = seq_len - column
    return Sequences(tokens, labels, positions, padding, named, records)


def _second_answers(documents: Documents, start: int, stop: int) -> NDArray[np.int64]:
    """Return the offsets from `start` at which rejected answers begin."""
    if documents.labels is None:
        return np.empty(0, np.int64)
    return np.flatnonzero(np.asarray(documents.labels[start:stop]) == SECOND_ANSWER)


def _end_to_end(part: Iterable[Spans], seq_len: int) -> Plan:
    """Lay spans end to end, and cut them into sequences."""
    done = 0  # tokens
    for spans in filter(len, part):
        progress.tick()
        bounds = np.cumsum(np.append(done, spans[:, 1] - spans[:, 0]))
        cuts = np.union1d(bounds, np.arange(done + -done % seq_len, bounds[-1], seq_len))
        within = bounds.searchsorted(cuts[:-1], "right") - 1
        starts = spans[within, 0] + cuts[:-1] - bounds[within]
        yield np.stack([cuts[:-1] // seq_len, starts, starts + np.diff(cuts)], axis=1)
        done = int(bounds[-1])


def _pools(documents: Documents, part: Iterable[Spans]) -> Iterator[list[Span]]:
    """Split the spans of `part` into documents, and yield them in groups that are packed together."""

    def cut_at_documents() -> Iterator[Span]:
        for spans in part:
            for start, stop in spans.tolist():
                first, last = documents.starts.searchsorted([start, stop - 1], "right")
                yield from pairwise(chain([start], map(int, documents.starts[first:last]), [stop]))

    pieces = cut_at_documents()
    return iter(lambda: list(islice(pieces, _POOL)), [])


def _fit(documents: Documents, pools: Iterable[list[Span]], seq_len: int, packing: str, prune: bool) -> Plan:
    """Place each pool's spans in sequences, by the method that `packing` names."""
    sequences = enumerate(
        sequence for pool in pools for sequence in _sequences_of(documents, pool, seq_len, packing, prune)
    )
    placed = ((number, *span) for number, spans in sequences for span in spans)
    while len(some := np.fromiter(islice(placed, _POOL), (np.int64, 3))):
        progress.tick()
        yield some


def _sequences_of(
    documents: Documents, pool: list[Span], seq_len: int, packing: str, prune: bool
) -> Iterator[list[Span]]:
    """Yield the sequences of one pool. A long document's full sequences are placed as one span, then cut."""
    if documents.are_prompts:
        yield from ([span] for span in pool)
        return
    bounds: set[int] = set()
    if prune and documents.labels is not None:
        first, last = documents.starts.searchsorted([min(pool)[0], max(pool)[1] + 1])
        bounds = {*documents.starts[first:last].tolist(), len(documents)}

    def is_kept(piece: Span) -> bool:
        return not bounds or _is_labelled(piece, bounds, documents.targets)

    pieces = []
    for begin, end in pool:
        cut = end - (end - begin) % seq_len
        if begin < cut:
            pieces.append((begin, cut))
        if cut < end and is_kept((cut, end)):
            pieces.append((cut, end))
    for sequence in _PLACEMENTS[packing](pieces, seq_len):
        begin, end = sequence[0]
        if end - begin < seq_len:
            yield sequence
        else:
            yield from ([piece] for piece in pairwise(range(begin, end + 1, seq_len)) if is_kept(piece))


def _is_labelled(piece: Span, bounds: set[int], labels: Ids) -> bool:
    """Return True if a piece has a label or is a whole document. `bounds` are those of documents."""
    start, stop = piece
    reach = stop if stop in bounds else stop + 1  # its last token predicts the next piece's first
    return (start in bounds and stop in bounds) or bool(np.any(np.asarray(labels[start:reach]) != IGNORE))


def best_fit(pieces: list[Span], seq_len: int) -> list[list[Span]]:
    """Put each piece, longest first, into the fullest sequence that has room for it."""
    sequences: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []  # (free columns, sequence), sorted
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        at = bisect_left(rooms, (stop - start, 0))
        if at < len(rooms):
            room, sequence = rooms.pop(at)
        else:
            room, sequence = seq_len, len(sequences)
            sequences.append([])
        sequences[sequence].append((start, stop))
        insort(rooms, (room - (stop - start), sequence))
    return sorted(map(sorted, sequences))


def _in_order(pieces: list[Span], seq_len: int) -> list[list[Span]]:
    """Begin a new sequence whenever the next piece does not fit. Validation data are packed this way."""
    sequences: list[list[Span]] = []
    room = 0
    for start, stop in pieces:
        if stop - start > room:
            sequences.append([])
            room = seq_len
        sequences[-1].append((start, stop))
        room -= stop - start
    return sequences


_PLACEMENTS: dict[str, Callable[[list[Span], int], list[list[Span]]]] = {
    "fit": best_fit,
    "in order": _in_order,
    "none": lambda pieces, _: [[piece] for piece in pieces],
}


def _numbered_spans(packed: Packed) -> Plan:
    if packed.spans is not None:
        yield from np.split(packed.spans, range(_AT_A_TIME, len(packed.spans), _AT_A_TIME))
        return
    for first in range(0, len(packed), _AT_A_TIME):
        sequences = np.arange(first, min(first + _AT_A_TIME, len(packed)))
        starts = sequences * packed.seq_len
        yield np.stack(
            [sequences, starts, np.minimum(starts + packed.seq_len, len(packed.documents))], axis=1
        )
