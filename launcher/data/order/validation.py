"""The validation examples, and the sequences in which they are scored.

An example that fits a sequence is never cut. A longer text is scored in windows, and a longer example with a
prompt as far as it fits, since the rest would lack that prompt. Only a run that states data.packing=concat
has its plain texts scored end to end, as it trains on them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.data.cache import Cache, digest
from launcher.data.encode.documents import Documents, content_hash
from launcher.data.order.examples import Excerpts, Hashes
from launcher.data.order.packing import Packed, assemble, pack, pack_cached
from launcher.data.order.spans import copy_out, document_spans, union
from launcher.data.rows import Rows, ScoredSet

_PACKED_IN_MEMORY = 1 << 16  # examples; the packing of more is kept in the cache


@dataclass(frozen=True, eq=False)
class ValidationSet:
    """The validation examples that the user has named, or that were split off from one training source."""

    title: str
    documents: Documents
    has_prompts: bool
    identify: Callable[[], Excerpts]  # one for each document; only training needs them
    named_content: str | None = None  # the hash of a named set, which may be too large to hash again
    files: Sequence[Path] = ()  # of a named set
    is_default: bool = False  # chosen by data.eval_fraction=auto

    def __len__(self) -> int:
        return len(self.documents.starts)

    @cached_property
    def excerpts(self) -> Excerpts:
        return self.identify()

    @cached_property
    def content(self) -> str:
        if self.named_content:
            return self.named_content
        arrays = (self.documents.tokens, self.documents.targets, self.documents.starts)
        whole = [*(np.asarray(array, np.int64) for array in arrays), *self.documents.columns.values()]
        return content_hash(xxhash.xxh3_128(np.asarray(array).tobytes()) for array in whole)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.documents.starts, append=len(self.documents))

    def without(self, hashes: Hashes) -> "ValidationSet":
        """Return the set less the examples that have these hashes."""
        if not len(hashes) or (is_kept := ~np.isin(self.excerpts[:, 0], hashes)).all():
            return self
        documents = copy_out(self.documents, union(document_spans(self.documents)[is_kept]))
        return replace(self, documents=documents, identify=lambda: self.excerpts[is_kept], named_content=None)

    def pack(self, seq_len: int, packing: str, cache: Cache) -> Packed:
        documents = self.documents
        if self.has_prompts and packing == "concat":
            packing = "in order"
        if self.has_prompts and documents.count_longer(seq_len):
            spans = document_spans(documents)
            documents = copy_out(documents, union(np.minimum(spans, spans[:, :1] + seq_len)))
        if len(self) <= _PACKED_IN_MEMORY:
            return pack(documents, seq_len, packing)
        return pack_cached(documents, seq_len, packing, cache, [self.content, len(documents)])


@dataclass(frozen=True)
class HeldOut:
    """`parts` make up `eval_loss`. Those that are `named`, among them or not, are also scored alone."""

    parts: Sequence[ValidationSet]
    seq_len: int
    packing: str  # `in order`, `none` or `concat`
    cache: Cache
    named: Mapping[str, ValidationSet] = field(default_factory=dict)
    token_bytes: NDArray[np.int64] | None = None  # by id; None without a tokenizer

    @cached_property
    def fingerprint(self) -> str:
        def cuts(part: ValidationSet) -> list[int]:
            is_end_to_end = part not in self.whole_sets
            return [self.seq_len, is_end_to_end] if is_end_to_end or part.lengths.max() > self.seq_len else []

        return digest(sorted((part.content, cuts(part)) for part in self.parts))[:16]

    @property
    def every_set(self) -> list[ValidationSet]:
        return list(dict.fromkeys([*self.parts, *self.named.values()]))

    @property
    def whole_sets(self) -> list[ValidationSet]:
        """Those whose examples each begin a context of their own."""
        return [one for one in self.every_set if one.has_prompts or self.packing != "concat"]

    def __len__(self) -> int:
        return sum(map(len, self._packed))

    def take(self, rows: Sequence[int]) -> Rows:
        return assemble([self._locate(row) for row in rows], self.seq_len)

    def scored_bytes(self, rows: Rows) -> float:
        labels = rows.labels[rows.labels >= 0]
        if self.token_bytes is None or labels.max(initial=0) >= len(self.token_bytes):
            return math.nan
        return float(self.token_bytes[labels].sum())

    def sets(self) -> list[ScoredSet]:
        return self._sets

    @cached_property
    def _sets(self) -> list[ScoredSet]:
        rest = replace(self, parts=[part for part in self.parts if part not in self.named.values()], named={})
        alone = [
            ScoredSet(name, replace(self, parts=[part], named={}), part in self.parts)
            for name, part in self.named.items()
        ]
        return [ScoredSet(None, rest, True), *alone]

    @cached_property
    def _packed(self) -> list[Packed]:
        return [part.pack(self.seq_len, self.packing, self.cache) for part in self.parts]

    def _locate(self, row: int) -> tuple[Packed, int]:
        for packed in self._packed:
            if row < len(packed):
                return packed, row
            row -= len(packed)
        raise IndexError("there are not that many validation sequences")
