"""Validation sets: packing them into sequences, and keeping their examples out of training.

An example that fits a sequence is never cut. A longer text is scored in windows, and a longer example with a
prompt as far as it fits, since the rest would lack that prompt. Only a run that states data.packing=concat
has its plain texts scored end to end, as it trains on them.
"""

import base64
import logging
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.data.cache import Cache, digest
from launcher.data.order.packing import Packed, Packer, SequenceFormat, assemble
from launcher.data.order.splitting import MAX_HASH, Excerpts, Hashes, Split, hash_tokens, is_too_small
from launcher.data.sequences import ScoredSet, Sequences
from launcher.data.tokenize.documents import (
    Documents,
    Spans,
    as_spans,
    content_hash,
    copy_out,
    document_spans,
    lies_within,
    total_length,
    union,
)

_PACKED_IN_MEMORY = 1 << 16  # examples; the packing of more is kept in the cache

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 8192  # hashes of training examples that a checkpoint keeps
_CHANCE_MATCHES = 0.05  # the share of validation examples that may equal training examples by chance
_NO_HASHES = np.empty(0, np.int64)
_MOST_DECODED = 1 << 30  # bytes

OTHER_DATA = "Name other validation data; `python -m launcher eval` scores any data, trained on or not."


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
        if not len(hashes):
            return self
        is_kept = ~np.isin(self.excerpts[:, 0], hashes)
        if is_kept.all():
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
        packer = Packer(documents, prune=False)
        if len(self) > _PACKED_IN_MEMORY:
            packer = replace(packer, cache=cache, identity=[self.content, len(documents)])
        return packer.pack(SequenceFormat(seq_len, packing))


@dataclass(frozen=True)
class Validation:
    """The ValidationData of a run.

    `parts` make up `eval_loss`. Those that are `named`, among them or not, are also scored alone.
    """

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
            if is_end_to_end or part.documents.count_longer(self.seq_len):
                return [self.seq_len, is_end_to_end]
            return []

        return digest(sorted((part.content, cuts(part)) for part in self.parts))[:16]

    @property
    def every_set(self) -> list[ValidationSet]:
        return list(dict.fromkeys([*self.parts, *self.named.values()]))

    @property
    def whole_sets(self) -> list[ValidationSet]:
        """The sets whose examples are scored one by one, and not joined end to end."""
        return [one for one in self.every_set if one.has_prompts or self.packing != "concat"]

    def __len__(self) -> int:
        return sum(map(len, self._packed))

    def take(self, sequences: Sequence[int]) -> Sequences:
        return assemble([self._locate(sequence) for sequence in sequences], self.seq_len)

    def scored_bytes(self, sequences: Sequences) -> float:
        labels = sequences.labels[sequences.labels >= 0]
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

    def _locate(self, sequence: int) -> tuple[Packed, int]:
        for packed in self._packed:
            if sequence < len(packed):
                return packed, sequence
            sequence -= len(packed)
        raise IndexError("there are not that many validation sequences")


@dataclass
class Separation:
    """A record, kept in checkpoints, of how a run keeps its validation examples out of training.

    A source that is new to a run loses its copies of the validation examples. A source that the run has begun
    must keep its order, and what was trained on cannot be undone, so validation data that come later lose the
    examples instead.
    """

    copies: dict[str, Spans] = field(default_factory=dict)  # by the content of a split before their removal
    checked: list[str] = field(default_factory=list)  # the contents of the validation sets in use
    unscored: Hashes = field(default_factory=_NO_HASHES.copy)  # validation examples that were trained on
    trained: Hashes = field(
        default_factory=_NO_HASHES.copy
    )  # every training example with a hash up to `bound`
    bound: int = MAX_HASH
    truncations: list[int] = field(default_factory=list)  # the lengths at which examples may have been cut
    streamed_files: Hashes = field(default_factory=_NO_HASHES.copy)  # of their paths

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Separation":
        arrays = {name: _decode(stored[name]) for name in ("unscored", "trained", "streamed_files")}
        copies = {content: as_spans(_decode(spans)) for content, spans in stored["copies"].items()}
        fields: dict[str, Any] = stored | arrays | {"copies": copies}
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        arrays = {name: _encode(value) for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return vars(self) | arrays | {"copies": {key: _encode(spans) for key, spans in self.copies.items()}}

    def as_recorded(self, split: Split) -> Split:
        """Return `split` with the copies that the run removed from it when it began."""
        return replace(split, copies=self.copies.get(split.content, split.copies))

    def remove_copies(self, title: str, split: Split, sets: Sequence[ValidationSet]) -> Split:
        """Return the split of a new source without any copy of a validation example."""
        split, examples = replace(split, copies=as_spans()), split.examples
        spans, hashes = examples.find(all_excerpts(sets))
        is_copy = ~lies_within(spans, union(split.validation))
        if not is_copy.any():
            return split
        names = " and ".join(one.title for one in sets if np.isin(one.excerpts[:, 0], hashes[is_copy]).any())
        reduced = replace(split, copies=union(spans[is_copy]))
        if total_length(reduced.untrained) == len(examples.documents):
            raise UsageError(f"Every training example of {title} is also in {names}. {OTHER_DATA}")
        log.info("%s: %s left out of training, being in %s", title, counted(is_copy.sum(), "example"), names)
        self.copies[split.content] = reduced.copies
        return reduced

    def check_new_set(self, new: ValidationSet, begun: Sequence[Split], seq_len: int) -> None:
        """Mark the examples of a new validation set that were trained on, so that they are not scored.

        `begun` are the sources that the run continues.
        """
        streamed = list(compress(new.files, np.isin(_hash_paths(new.files), self.streamed_files)))
        if streamed:
            raise UsageError(f"This run has trained on {streamed[0]}, which is in {new.title}. {OTHER_DATA}")
        hashes, is_trained = new.excerpts[:, 0], self._matches_sample(new, seq_len)
        for split in begun:
            spans, found = split.examples.find(new.excerpts)
            is_trained |= np.isin(hashes, found[~lies_within(spans, split.untrained)])
        if not is_trained.any():
            return
        if new.is_default and is_too_small(new.without(hashes[is_trained]).documents):
            is_trained[:] = True
        elif is_trained.all():
            raise UsageError(f"This run has already trained on the examples of {new.title}. {OTHER_DATA}")
        log.info("%s: %s not scored, having been trained on", new.title, counted(is_trained.sum(), "example"))
        self.unscored = np.union1d(self.unscored, hashes[is_trained])

    def add_trained(self, split: Split, truncation: int | None) -> None:
        """Add a source's training examples to `trained`, a sample that keeps the lowest hashes."""
        examples = split.examples
        numbers = examples.lowest(_SAMPLE_SIZE + 1)
        if len(numbers) > _SAMPLE_SIZE:
            self.bound = min(self.bound, int(examples.hashes[numbers[-1]]) - 1)
        numbers = numbers[~lies_within(document_spans(examples.documents, numbers), split.untrained)]
        trained = np.union1d(self.trained, examples.hashes[numbers])
        if len(trained) > _SAMPLE_SIZE:
            self.bound = min(self.bound, int(trained[_SAMPLE_SIZE]) - 1)
        self.trained = trained[trained <= self.bound]
        if truncation and truncation not in self.truncations:
            self.truncations = [*self.truncations, truncation]

    def add_streamed(self, files: Sequence[Path]) -> None:
        self.streamed_files = np.union1d(self.streamed_files, _hash_paths(files))

    def _matches_sample(self, new: ValidationSet, seq_len: int) -> NDArray[np.bool_]:
        """Return a mask of the examples that were trained on, or may have been as far as the sample tells."""
        hashes, documents = new.excerpts[:, 0], new.documents
        is_known, is_trained = hashes <= self.bound, np.isin(hashes, self.trained)
        if is_trained.sum() > _CHANCE_MATCHES * is_known.sum():
            is_trained |= ~is_known
        for length in self.truncations if new.has_prompts else ():
            (longer,) = np.nonzero(new.lengths > length)
            beginnings = [hash_tokens(documents.tokens[at : at + length]) for at in documents.starts[longer]]
            is_trained[longer] |= np.isin(np.array(beginnings, np.int64), self.trained)
            if length > seq_len and not new.named_content:  # what is cut now had another hash then
                is_trained |= new.lengths == seq_len
        return is_trained


def all_excerpts(sets: Iterable[ValidationSet]) -> Excerpts:
    return np.concatenate([np.empty((0, 3), np.int64), *(one.excerpts for one in sets)])


def _hash_paths(files: Sequence[Path]) -> Hashes:
    names = (str(file.resolve()).encode(errors="surrogateescape") for file in files)
    return np.array([xxhash.xxh3_64_intdigest(name) >> 1 for name in names], np.int64)


def _encode(ascending: NDArray[np.int64]) -> str:
    steps = np.diff(ascending.ravel(), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.tobytes())).decode()


def _decode(text: str) -> NDArray[np.int64]:
    steps = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_DECODED)
    return np.frombuffer(steps, "<i8").cumsum()
