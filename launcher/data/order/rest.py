"""Packing what is left of an epoch, or of a stream's window, when a new phase has rows of another form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from launcher.common import progress
from launcher.data.cache import Cache
from launcher.data.encode.documents import Documents
from launcher.data.order.packing import Packed, Plan, in_cache, in_memory, pack, pack_cached, plan_part
from launcher.data.order.shuffle import shuffler
from launcher.data.order.spans import Spans

_AT_A_TIME = 1 << 18  # rows or spans, so that memory stays flat


class RowForm(NamedTuple):
    seq_len: int
    packing: str


# For each phase that took rows from an epoch or a window: their length, their packing, and how many.
Taken = Sequence[Sequence[Any]]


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

    def pack(self, form: RowForm, taken: Taken = (), key: str | None = None, turn: object = 0) -> Packed:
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
        packed = self.pack(RowForm(seq_len, packing), earlier, key, turn)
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
