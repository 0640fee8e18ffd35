"""Which tokens of a source are held out, and the rows that are scored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.config.data import DataConfig
from launcher.data.cache import digest
from launcher.data.encode.documents import Documents, content_hash
from launcher.data.order.packing import Packed, Span, Spans, assemble
from launcher.data.order.shuffle import permute
from launcher.data.rows import Rows, ScoredSet

_SHORTEST_CUT = 16  # tokens; a held-out part below this would measure nothing
_FEWEST_PICKS = 16  # of a random part
_LONGEST_EXCERPT = 8192  # tokens


@dataclass(frozen=True)
class ValidationPart(Packed):
    """The packed validation examples of one source."""

    fingerprint: str = ""


def validation_part(packed: Packed, content: str | None = None) -> ValidationPart:
    """Add a fingerprint to packed examples. Without a `content` that identifies them, they are hashed."""
    documents = packed.documents
    if content is None:
        arrays = (documents.tokens, documents.targets, documents.starts)
        content = content_hash(xxhash.xxh3_128(np.asarray(array, np.int64).tobytes()) for array in arrays)
    is_cut = packed.spans is None or documents.count_longer(packed.seq_len)
    fingerprint = digest(content, [packed.seq_len, packed.spans is None] if is_cut else None)
    return ValidationPart(documents, packed.seq_len, packed.spans, fingerprint=fingerprint)


@dataclass(frozen=True)
class HeldOut:
    """`parts` make up `eval_loss`. Those that are `named`, among them or not, are also scored alone."""

    parts: Sequence[ValidationPart]
    seq_len: int
    named: Mapping[str, ValidationPart] = field(default_factory=dict)
    token_bytes: NDArray[np.int64] | None = None  # by id; None without a tokenizer

    @property
    def fingerprint(self) -> str:
        return digest(sorted(part.fingerprint for part in self.parts))[:16]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def take(self, rows: Sequence[int]) -> Rows:
        return assemble([self._locate(row) for row in rows], self.seq_len)

    def scored_bytes(self, rows: Rows) -> float:
        labels = rows.labels[rows.labels >= 0]
        if self.token_bytes is None or labels.max(initial=0) >= len(self.token_bytes):
            return math.nan
        return float(self.token_bytes[labels].sum())

    def sets(self) -> list[ScoredSet]:
        counted, named = set(map(id, self.parts)), set(map(id, self.named.values()))
        rest = replace(self, parts=[part for part in self.parts if id(part) not in named], named={})
        alone = [
            ScoredSet(name, replace(self, parts=[part], named={}), id(part) in counted)
            for name, part in self.named.items()
        ]
        return [ScoredSet(None, rest, True), *alone]

    def _locate(self, row: int) -> tuple[Packed, int]:
        for part in self.parts:
            if row < len(part):
                return part, row
            row -= len(part)
        raise IndexError("there are not that many held-out rows")


@dataclass(frozen=True)
class Split:
    """The tokens of a source, as a training part and a held-out one."""

    documents: Documents
    part: Spans | None  # those of `documents` that are trained on; None: all
    held_out: Documents
    identity: list[Any]  # of the training part

    @property
    def content(self) -> str:
        return "/".join(map(str, self.identity))


def hold_out(documents: Documents, content: str, config: DataConfig) -> Split:
    """`content` identifies the documents."""
    if config.eval_seed is not None and len(picked := _random_part(documents, config)):
        identity = [content, digest(picked.tolist())[:16]]
        return Split(documents, _between(picked, len(documents)), _excerpts(documents, picked), identity)
    cut = _tail_start(documents, config)
    return Split(documents.head(cut), None, documents.tail(cut), [content, cut])


def _tail_start(documents: Documents, config: DataConfig) -> int:
    """Where the held-out tail begins: with a document, unless it must be cut from one long text."""
    wanted = _wanted(documents, config)
    cut = len(documents) - wanted
    later = documents.starts[documents.starts.searchsorted(cut) :]
    whole = int(next(iter(later), len(documents)))
    is_text = documents.labels is None
    if is_text and wanted >= _SHORTEST_CUT and len(documents) - whole < wanted / 2:
        return cut
    return whole


def _random_part(documents: Documents, config: DataConfig) -> Spans:
    """What `data.eval_seed` holds out, in the order of the files. The row length has no say in it."""
    wanted = room = _wanted(documents, config)
    picked = []
    for start, stop in _candidates(documents, wanted, f"held-out/{config.eval_seed}"):
        if stop - start > wanted:
            continue
        if (room := room - (stop - start)) < 0:
            break
        picked.append((start, stop))
    return np.array(sorted(picked), np.int64).reshape(-1, 2)


def _excerpts(documents: Documents, spans: Spans) -> Documents:
    """Each span begins a document."""
    parts = []
    for start, stop in spans.tolist():
        part = documents.head(stop).tail(start)
        labels = None if part.labels is None else np.asarray(part.labels)
        parts.append(Documents(np.asarray(part.tokens), labels, part.starts))
    return Documents.join(parts)


def _between(spans: Spans, length: int) -> Spans:
    """The tokens that `spans` leave of `length`."""
    gaps = np.concatenate([[0], spans.ravel(), [length]]).reshape(-1, 2)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def _wanted(documents: Documents, config: DataConfig) -> int:
    return min(int(len(documents) * config.eval_fraction), config.eval_max_tokens)


def _candidates(documents: Documents, wanted: int, key: str) -> Iterator[Span]:
    """Documents in a random order, or excerpts where the texts are too long to give a sample."""
    starts, length = documents.starts, len(documents)
    if not wanted:
        return
    if documents.labels is None and length * _FEWEST_PICKS > wanted * len(starts):
        size = min(max(wanted // _FEWEST_PICKS, _SHORTEST_CUT), _LONGEST_EXCERPT)
        for turn in range(length // size):
            start = permute(turn, length // size, key) * size
            yield start, start + size
        return
    for turn in range(len(starts)):
        number = permute(turn, len(starts), key)
        bounds = [*map(int, starts[number : number + 2]), length]
        yield bounds[0], bounds[1]
