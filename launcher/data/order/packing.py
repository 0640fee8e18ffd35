"""Packing what is left of an epoch, or of a stream's window, when a new phase has rows of another form."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.common import progress
from launcher.data.cache import Cache
from launcher.data.order.shuffle import shuffler
from launcher.data.sequences import IGNORE, Ids, Sequences
from launcher.data.tokenize.documents import SECOND_ANSWER, Documents, Span, Spans, map_array
from launcher.data.tokenize.source_map import Trace

Plan = Iterator[NDArray[np.int64]]  # `Packed.spans`, a few thousand at a time

# Documents packed at a time: enough to fill rows well, while memory stays flat.
_POOL = 8192

_AT_A_TIME = 1 << 18  # rows or spans, so that memory stays flat

# For each phase that took rows from an epoch or a window: their length, their packing, and how many.
Taken = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Packed:
    """Documents in rows. With no `spans` (packing=concat), row n is the nth `seq_len` tokens."""

    documents: Documents
    seq_len: int
    spans: NDArray[np.int64] | None = None  # (spans, 3): row, start, stop; sorted by row
    open_trace: Callable[[], Trace] | None = None  # of training rows, for a preview

    def __len__(self) -> int:
        if self.spans is None:
            return -(-len(self.documents) // self.seq_len)
        if not len(self.spans):
            return 0
        return int(self.spans[-1, 0]) + 1

    def spans_of(self, row: int) -> list[Span]:
        if self.spans is None:
            return [(row * self.seq_len, min((row + 1) * self.seq_len, len(self.documents)))]
        # np.searchsorted would copy the whole strided column.
        first, last = (bisect_left(self.spans[:, 0], bound) for bound in (row, row + 1))
        return self.spans[first:last, 1:].tolist()

    def firsts_of(self, row: int) -> list[int]:
        """The first token of each document in the row, or of the part of it that the row holds.

        Both documents of a preference pair have the pair's first token.
        """
        starts, firsts = self.documents.starts, []
        for start, stop in self.spans_of(row):
            first, last = starts.searchsorted([start, stop - 1], "right")
            firsts += [start, *starts[first:last].tolist()]
            firsts += [start] * len(_second_answers(self.documents, start, stop))
        return firsts


def pack(documents: Documents, seq_len: int, packing: str, prune: bool = False) -> Packed:
    """`prune` drops the parts of a split document that have no label, such as the start of a long prompt."""
    if packing == "concat":
        return Packed(documents, seq_len)
    return Packed(documents, seq_len, in_memory(_plan(documents, seq_len, packing, prune)))


def pack_cached(
    documents: Documents, seq_len: int, packing: str, cache: Cache, key: Any, prune: bool = False
) -> Packed:
    """As `pack`, with the plan kept in the cache under `key`, which must identify the documents."""
    if packing == "concat":
        return Packed(documents, seq_len)
    if prune and documents.labels is not None:
        key = [key, "pruned"]
    spans = in_cache(lambda: _plan(documents, seq_len, packing, prune), cache, [key, seq_len, packing])
    return Packed(documents, seq_len, spans)


def in_memory(plan: Plan) -> NDArray[np.int64]:
    return np.concatenate([np.empty((0, 3), np.int64), *plan])


def in_cache(plan: Callable[[], Plan], cache: Cache, key: Any) -> NDArray[np.int64]:
    def build(folder: Path) -> None:
        with (folder / "spans.bin").open("wb") as file:
            file.writelines(spans.data for spans in plan())

    folder = cache.folder("packing", key, build)
    return map_array(folder / "spans.bin", np.int64).reshape(-1, 3)


def plan_part(documents: Documents, part: Iterable[Spans], seq_len: int, packing: str) -> Plan:
    """For the tokens of `part` alone. Each of its spans begins a document."""
    if packing == "concat":
        return _end_to_end(part, seq_len)
    return _fit(documents, _pools_within(documents, part), seq_len, packing, prune=True)


def assemble(places: Sequence[tuple[Packed, int]], seq_len: int) -> Sequences:
    """The arrays of the given rows."""
    shape = (len(places), seq_len)
    rows = Sequences(np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64), np.empty(shape, np.int64))
    count, padding = np.arange(seq_len), []
    named = {
        name: np.zeros(shape, np.float32) for packed, _ in places[:1] for name in packed.documents.columns
    }
    for number, (packed, row) in enumerate(places):
        tokens, labels, positions = rows.tokens[number], rows.labels[number], rows.positions[number]
        documents = packed.documents
        begins = np.zeros(seq_len + 1, np.int64)  # a document's first column holds its own index
        column = 0
        for start, stop in packed.spans_of(row):
            tokens[column : column + stop - start] = documents.tokens[start:stop]
            # A span's last token predicts the next span's first, so that a cut loses no label.
            following = documents.targets[start + 1 : stop + 1]
            labels[column : column + len(following)] = following
            for name, values in documents.columns.items():
                named[name][number, column : column + len(following)] = values[start + 1 : stop + 1]
            first, last = documents.starts.searchsorted([start, stop], "right")
            edges = np.append(documents.starts[first:last] - start, _second_answers(documents, start, stop))
            edges += column
            labels[edges - 1] = IGNORE
            begins[edges] = edges
            column += stop - start
            begins[column] = column
        positions[:] = count - np.maximum.accumulate(begins[:-1])
        padding.append(seq_len - column)
    return replace(rows, padding=np.array(padding, np.int64), columns=named)


def _second_answers(documents: Documents, start: int, stop: int) -> NDArray[np.int64]:
    """Where rejected answers' documents begin, counted from `start`."""
    if documents.labels is None:
        return np.empty(0, np.int64)
    return np.flatnonzero(np.asarray(documents.labels[start:stop]) == SECOND_ANSWER)


def _end_to_end(part: Iterable[Spans], seq_len: int) -> Plan:
    done = 0  # tokens
    for spans in filter(len, part):
        progress.tick()
        bounds = np.cumsum(np.append(done, spans[:, 1] - spans[:, 0]))
        cuts = np.union1d(bounds, np.arange(done + -done % seq_len, bounds[-1], seq_len))
        within = bounds.searchsorted(cuts[:-1], "right") - 1
        starts = spans[within, 0] + cuts[:-1] - bounds[within]
        yield np.stack([cuts[:-1] // seq_len, starts, starts + np.diff(cuts)], axis=1)
        done = int(bounds[-1])


def _plan(documents: Documents, seq_len: int, packing: str, prune: bool) -> Plan:
    return _fit(documents, _pools(documents), seq_len, packing, prune)


def _pools(documents: Documents) -> Iterator[list[Span]]:
    for first in range(0, len(documents.starts), _POOL):
        bounds = [*documents.starts[first : first + _POOL + 1].tolist(), len(documents)][: _POOL + 1]
        yield list(pairwise(bounds))


def _pools_within(documents: Documents, part: Iterable[Spans]) -> Iterator[list[Span]]:
    def cut_at_documents() -> Iterator[Span]:
        for spans in part:
            for start, stop in spans.tolist():
                first, last = documents.starts.searchsorted([start, stop - 1], "right")
                yield from pairwise(chain([start], map(int, documents.starts[first:last]), [stop]))

    pieces = cut_at_documents()
    return iter(lambda: list(islice(pieces, _POOL)), [])


def _fit(documents: Documents, pools: Iterable[list[Span]], seq_len: int, packing: str, prune: bool) -> Plan:
    """Place each pool's spans in rows. Each of them lies within a document."""
    rows = enumerate(row for pool in pools for row in _rows_of(documents, pool, seq_len, packing, prune))
    placed = ((number, *span) for number, spans in rows for span in spans)
    while len(some := np.fromiter(islice(placed, _POOL), (np.int64, 3))):
        progress.tick()
        yield some


def _rows_of(
    documents: Documents, pool: list[Span], seq_len: int, packing: str, prune: bool
) -> Iterator[list[Span]]:
    """Yield the rows of one pool. The full rows of a long document stay one span until their turn."""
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
    for row in _PLACEMENTS[packing](pieces, seq_len):
        begin, end = row[0]
        if end - begin < seq_len:
            yield row
        else:
            yield from ([piece] for piece in pairwise(range(begin, end + 1, seq_len)) if is_kept(piece))


def _is_labelled(piece: Span, bounds: set[int], labels: Ids) -> bool:
    """Return True for a piece with a label, and for a whole document. `bounds` are those of documents."""
    start, stop = piece
    reach = stop if stop in bounds else stop + 1  # its last token predicts the next piece's first
    return (start in bounds and stop in bounds) or bool(np.any(np.asarray(labels[start:reach]) != IGNORE))


def _best_fit(pieces: list[Span], seq_len: int) -> list[list[Span]]:
    """Longest first, each piece goes into the fullest row that has room for it."""
    rows: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []  # (free columns, row), sorted
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        at = bisect_left(rooms, (stop - start, 0))
        if at < len(rooms):
            room, row = rooms.pop(at)
        else:
            room, row = seq_len, len(rows)
            rows.append([])
        rows[row].append((start, stop))
        insort(rooms, (room - (stop - start), row))
    return sorted(map(sorted, rows))


def _in_order(pieces: list[Span], seq_len: int) -> list[list[Span]]:
    """Begin a new row whenever the next piece does not fit. Validation data are packed so."""
    rows: list[list[Span]] = []
    room = 0
    for start, stop in pieces:
        if stop - start > room:
            rows.append([])
            room = seq_len
        rows[-1].append((start, stop))
        room -= stop - start
    return rows


_PLACEMENTS: dict[str, Callable[[list[Span], int], list[list[Span]]]] = {
    "fit": _best_fit,
    "in order": _in_order,
    "none": lambda pieces, _: [[piece] for piece in pieces],
}


class SequenceFormat(NamedTuple):
    seq_len: int
    packing: str


def rows_in(taken: Taken) -> int:
    return sum(rows for _, _, rows in taken)


def turn_after(turn: object, taken: Taken) -> object:
    """What chooses the order of the rows that are left."""
    if taken:
        return f"{turn}/rest/{len(taken)}"
    return turn


@dataclass(frozen=True)
class Packer:
    """Packs the training tokens of one source, or of one window."""

    documents: Documents
    cache: Cache | None = None
    identity: Any = None  # of the documents and of `part`, for the cache
    part: Spans | None = None  # None: all of the documents

    def pack(
        self, form: SequenceFormat, taken: Taken = (), key: str | None = None, turn: object = 0
    ) -> Packed:
        """All but the rows that were `taken`, in the order that `key` and `turn` gave them."""
        if not taken and self.part is None:
            if self.cache:
                return pack_cached(self.documents, *form, self.cache, self.identity, prune=True)
            return pack(self.documents, *form, prune=True)

        def plan() -> Plan:
            return plan_part(self.documents, self._left(taken, key, turn), *form)

        if not self.cache:
            return Packed(self.documents, form.seq_len, in_memory(plan()))
        name = ["part", self.identity, form, taken, key, turn]
        return Packed(self.documents, form.seq_len, in_cache(plan, self.cache, name))

    def _left(self, taken: Taken, key: str | None, turn: object) -> Iterator[Spans]:
        if not taken:
            assert self.part is not None
            yield from self.part[:, None]  # one at a time, since each may be long
            return
        *earlier, (seq_len, packing, rows) = taken
        packed = self.pack(SequenceFormat(seq_len, packing), earlier, key, turn)
        is_left, shuffle = np.ones(len(packed), bool), shuffler(len(packed), key, turn_after(turn, earlier))
        for first in range(0, rows, _AT_A_TIME):
            progress.tick()
            is_left[shuffle(np.arange(first, min(first + _AT_A_TIME, rows)))] = False
        for spans in _spans_with_rows(packed):
            yield _merged(spans[is_left[spans[:, 0]], 1:])


def _spans_with_rows(packed: Packed) -> Plan:
    if packed.spans is not None:
        yield from np.split(packed.spans, range(_AT_A_TIME, len(packed.spans), _AT_A_TIME))
        return
    for first in range(0, len(packed), _AT_A_TIME):
        rows = np.arange(first, min(first + _AT_A_TIME, len(packed)))
        starts = rows * packed.seq_len
        yield np.stack([rows, starts, np.minimum(starts + packed.seq_len, len(packed.documents))], axis=1)


def _merged(spans: Spans) -> Spans:
    """In the order of the files, with those that touch as one."""
    edges, counts = np.unique(spans, return_counts=True)
    return edges[counts == 1].reshape(-1, 2)
