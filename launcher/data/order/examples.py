"""Recognising an example by a hash of its tokens, whichever file, split or Dataset it was read from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.common import progress
from launcher.data.cache import Cache
from launcher.data.encode.documents import Documents, Ids, map_array
from launcher.data.order.spans import Indices, Spans, as_spans, document_spans, expand_ranges

Hashes = NDArray[np.int64]  # never negative
Excerpts = NDArray[np.int64]  # (excerpts, 3): an example's hash, and a start and a stop within that example

MAX_HASH = 2**63 - 1
_STEP = 1 << 20  # tokens or examples at a time, so that memory stays flat


@dataclass(frozen=True)
class Examples:
    """The documents of a source. A large source keeps their hashes in the `cache`, under its `content`."""

    documents: Documents
    content: str = ""
    cache: Cache | None = None

    @cached_property
    def hashes(self) -> Hashes:
        if self.cache is None or len(self.documents) <= _STEP:
            return np.concatenate([np.empty(0, np.int64), *_hash_documents(self.documents)])

        def build(folder: Path) -> None:
            with (folder / "hashes.bin").open("wb") as file:
                file.writelines(hashes.tobytes() for hashes in _hash_documents(self.documents))

        return map_array(self.cache.folder("example-hashes", self.content, build) / "hashes.bin", np.int64)

    def excerpts(self, spans: Spans | None = None) -> Excerpts:
        """Return one excerpt for each part of a document that lies in `spans`, or for each document."""
        starts = self.documents.starts
        if spans is None:
            spans = document_spans(self.documents)
        firsts = starts.searchsorted(spans[:, 0], "right") - 1
        owners, numbers = expand_ranges(firsts, starts.searchsorted(spans[:, 1]))
        whole = document_spans(self.documents, numbers)
        within = spans[owners].clip(whole[:, :1], whole[:, 1:]) - whole[:, :1]
        return np.column_stack([self.hashes[numbers], within])

    def find(self, excerpts: Excerpts) -> tuple[Spans, Hashes]:
        """Return every place where one of the `excerpts` occurs, and the hash of the example there."""
        if not len(excerpts):
            return as_spans(), np.empty(0, np.int64)
        excerpts, spans, hashes = np.unique(excerpts, axis=0), [as_spans()], [np.empty(0, np.int64)]
        wanted = np.ascontiguousarray(excerpts[:, 0])
        for first, chunk in self._chunks():
            numbers, found = expand_ranges(wanted.searchsorted(chunk), wanted.searchsorted(chunk, "right"))
            spans.append(self.documents.starts[first + numbers, None] + excerpts[found, 1:])
            hashes.append(chunk[numbers])
        return np.concatenate(spans), np.concatenate(hashes)

    def lowest(self, count: int, seed: int | None = None) -> Indices:
        """Return the numbers of the `count` examples with the lowest hashes, in that order.

        They are a random sample that depends little on what else the source holds, and in which the copies
        of an example are neighbours. A `seed` gives another order.
        """
        factor = 1 if seed is None else xxhash.xxh3_64_intdigest(str(seed).encode()) >> 1 | 1
        numbers = keys = np.empty(0, np.int64)
        for first, chunk in self._chunks():
            mixed = chunk * factor & MAX_HASH
            (low,) = np.nonzero(mixed <= (keys[-1] if len(keys) == count else MAX_HASH))
            numbers, keys = np.append(numbers, first + low), np.append(keys, mixed[low])
            order = keys.argsort(kind="stable")[:count]
            numbers, keys = numbers[order], keys[order]
        return numbers

    def _chunks(self) -> Iterator[tuple[int, Hashes]]:
        for first in range(0, len(self.hashes), _STEP):
            progress.tick()
            yield first, self.hashes[first : first + _STEP]


def hash_tokens(tokens: Ids) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(tokens, np.int32).tobytes()) >> 1


def _hash_documents(documents: Documents) -> Iterator[Hashes]:
    """Yield `hash_tokens` of each document, without holding a long one in memory."""
    running = xxhash.xxh3_64()
    for first in range(0, len(documents), _STEP):
        progress.tick()
        tokens = np.ascontiguousarray(documents.tokens[first : first + _STEP], np.int32).data
        low, high = documents.starts.searchsorted([first, first + len(tokens)], "right")
        hashes, start = [], 0
        for stop in (documents.starts[low:high] - first).tolist():
            running.update(tokens[start:stop])
            hashes.append(running.intdigest() >> 1)
            running.reset()
            start = stop
        running.update(tokens[start:])
        yield np.array(hashes, np.int64)
    if len(documents):
        yield np.array([running.intdigest() >> 1], np.int64)
