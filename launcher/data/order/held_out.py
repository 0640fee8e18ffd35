"""Splitting the tokens of a source into a training part and a validation part."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.cache import digest
from launcher.data.encode.documents import Documents
from launcher.data.order.examples import Examples
from launcher.data.order.rest import Packer
from launcher.data.order.shuffle import permute
from launcher.data.order.spans import Span, Spans, as_spans, complement, copy_out, document_spans, union

MAX_DEFAULT_SHARE = 0.2  # of a source, which data.eval_fraction=auto never exceeds

_SHORTEST_CUT = 16  # tokens; a held-out part below this would measure nothing
_FEWEST_PICKS = 16  # of a random part
_LONGEST_EXCERPT = 8192  # tokens
_ENOUGH_TOKENS = 8192  # a small source gives a larger share, to come near this
_WANTED_LABELS, _FEWEST_LABELS = 1000, 100


@dataclass(frozen=True)
class Split:
    """A source's tokens, of which all but `held_out` and `copies` are trained on."""

    examples: Examples
    held_out: Spans
    is_tail: bool
    copies: Spans = field(default_factory=as_spans)  # of validation examples, from this source or another

    @property
    def identity(self) -> list[Any]:
        """Identifies the training part."""
        held_out = self._tail_start if self.is_tail else digest(self.held_out.tolist())[:16]
        copies = [digest(self.copies.tolist())[:16]] if len(self.copies) else []
        return [self.examples.content, held_out, *copies]

    @property
    def content(self) -> str:
        return "/".join(map(str, self.identity))

    @property
    def untrained(self) -> Spans:
        return union(self.held_out, self.copies)

    def packer(self) -> Packer:
        documents, cache = self.examples.documents, self.examples.cache
        if self.is_tail and not len(self.copies):
            return Packer(documents.head(self._tail_start), cache, self.identity)
        return Packer(documents, cache, self.identity, complement(self.untrained, len(documents)))

    def validation_documents(self) -> Documents:
        if self.is_tail:
            return self.examples.documents.tail(self._tail_start)
        return copy_out(self.examples.documents, self.held_out)

    @property
    def _tail_start(self) -> int:
        return int(self.held_out[:, 0].min(initial=len(self.examples.documents)))


def hold_out(examples: Examples, config: DataConfig, *, has_prompts: bool, is_whole_files: bool) -> Split:
    """Choose the validation part. With `is_whole_files`, each document is a text file."""
    documents = examples.documents
    if config.eval_fraction == "auto":
        picked = _default_sample(examples, config, has_prompts, is_whole_files)
        return Split(examples, picked, is_tail=not len(picked))
    wanted = min(int(len(documents) * config.eval_fraction), config.eval_max_tokens)
    if config.eval_seed is not None and len(picked := _random_part(documents, wanted, config.eval_seed)):
        return Split(examples, picked, is_tail=False)
    tail = complement(as_spans([0, _tail_start(documents, wanted)]), len(documents))
    return Split(examples, tail, is_tail=True)


def default_size(total: int, config: DataConfig) -> int:
    """Return how much data.eval_fraction=auto holds out: 1% of a large source, and 10% of a small one."""
    return min(max(total // 100, min(total // 10, _ENOUGH_TOKENS)), config.eval_max_tokens)


def is_too_small(documents: Documents) -> bool:
    """Return True if a loss over these validation examples would be mostly noise."""
    return (
        len(documents.starts) < _FEWEST_PICKS and _count_labels(documents, 0, len(documents)) < _FEWEST_LABELS
    )


def _default_sample(examples: Examples, config: DataConfig, has_prompts: bool, is_whole_files: bool) -> Spans:
    documents = examples.documents
    wanted = default_size(len(documents), config)
    most = min(int(len(documents) * MAX_DEFAULT_SHARE), config.eval_max_tokens)
    are_long = len(documents) * _FEWEST_PICKS > max(wanted, _ENOUGH_TOKENS) * len(documents.starts)
    if is_whole_files or (are_long and not has_prompts):
        candidates = _excerpts_of_texts(documents, wanted, f"held-out/{config.eval_seed or 0}")
    else:
        candidates = _whole_examples(examples, wanted, config.eval_seed)
    picked, size, labels = [], 0, 0
    for (start, stop), copies in candidates:
        if size >= wanted and labels >= _WANTED_LABELS:
            break
        if size + (stop - start) * copies <= most:  # the copies of an example leave training with it
            picked.append((start, stop))
            size += (stop - start) * copies
            labels += _count_labels(documents, start, stop)
    spans = as_spans(sorted(picked))
    return as_spans() if labels < _FEWEST_LABELS and is_too_small(copy_out(documents, spans)) else spans


def _whole_examples(examples: Examples, wanted: int, seed: int | None) -> Iterator[tuple[Span, int]]:
    """Yield distinct examples in a random order, each with the number of times that it occurs."""
    documents = examples.documents
    numbers = examples.lowest(4 * wanted * len(documents.starts) // len(documents) + 4096, seed)
    found = zip(examples.hashes[numbers].tolist(), document_spans(documents, numbers).tolist(), strict=True)
    for _, group in groupby(found, key=lambda pair: pair[0]):
        copies = [span for _, span in group]
        yield tuple(copies[0]), len(copies)


def _excerpts_of_texts(documents: Documents, wanted: int, key: str) -> Iterator[tuple[Span, int]]:
    """Yield excerpts in a random order, which together take at most half of any text."""
    size = min(wanted // _FEWEST_PICKS, len(documents) // len(documents.starts) // 2, _LONGEST_EXCERPT)
    size, taken = max(size, _SHORTEST_CUT), Counter[int]()
    for turn in range(count := min(len(documents) // size, 64 * wanted // size)):
        start = permute(turn, max(count, len(documents) // size), key) * size
        number = documents.starts.searchsorted([start], "right") - 1
        first, end = document_spans(documents, number)[0].tolist()
        length = min(size, end - start, (end - first) // 2 - taken[first])
        if length >= _SHORTEST_CUT // 2:
            taken[first] += length
            yield (start, start + length), 1


def _count_labels(documents: Documents, start: int, stop: int) -> int:
    return int(np.count_nonzero(np.asarray(documents.targets[start + 1 : stop]) >= 0))


def _tail_start(documents: Documents, wanted: int) -> int:
    """Return where the held-out tail begins: with a document, unless it must be cut from one long text."""
    cut = len(documents) - wanted
    later = documents.starts[documents.starts.searchsorted(cut) :]
    whole = int(next(iter(later), len(documents)))
    is_text = documents.labels is None
    if is_text and wanted >= _SHORTEST_CUT and len(documents) - whole < wanted / 2:
        return cut
    return whole


def _random_part(documents: Documents, wanted: int, seed: int) -> Spans:
    """Return what `data.eval_seed` holds out of a stated fraction, in the order of the files."""
    room, picked = wanted, []
    for start, stop in _candidates(documents, wanted, f"held-out/{seed}"):
        if stop - start > wanted:
            continue
        if (room := room - (stop - start)) < 0:
            break
        picked.append((start, stop))
    return as_spans(sorted(picked))


def _candidates(documents: Documents, wanted: int, key: str) -> Iterator[Span]:
    """Yield documents in a random order, or excerpts where the texts are too long to give a sample."""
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
