"""Splitting a source into a training part and a validation part, for cached sources and for streams."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.common import progress
from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest
from launcher.data.order.packing import Packer
from launcher.data.order.shuffle import permute
from launcher.data.read.hub import Hub
from launcher.data.read.records import Record, size_of
from launcher.data.read.sources import Source
from launcher.data.sequences import Ids
from launcher.data.tokenize.cached import tokens_key
from launcher.data.tokenize.documents import (
    Documents,
    Indices,
    Span,
    Spans,
    array_files,
    as_spans,
    complement,
    copy_out,
    document_spans,
    expand_ranges,
    map_array,
    read_documents,
    stored_arrays,
    union,
)
from launcher.data.tokenize.encoder import Encoder, EncodeStats
from launcher.storage.remote import is_url

Hashes = NDArray[np.int64]  # never negative
Excerpts = NDArray[np.int64]  # (excerpts, 3): an example's hash, and a start and a stop within that example

MAX_HASH = 2**63 - 1
_STEP = 1 << 20  # tokens or examples at a time, so that memory stays flat

MAX_DEFAULT_SHARE = 0.2  # of a source, which data.eval_fraction=auto never exceeds

_SHORTEST_CUT = 16  # tokens; a validation part below this would measure nothing
_FEWEST_PICKS = 16  # of a random part
_LONGEST_EXCERPT = 8192  # tokens
_ENOUGH_TOKENS = 8192  # a small source gives a larger share, to come near this
_WANTED_LABELS, _FEWEST_LABELS = 1000, 100

Place = tuple[int, int]  # a shard, and how many of its records come before

_SAMPLED_FROM = 5  # the default sample is drawn from this many times its size


@dataclass(frozen=True)
class Examples:
    """The documents of a source, identified by hashes of their tokens, whichever file they came from.

    A large source keeps the hashes in the `cache`, under its `content`.
    """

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
        """Return the hash and bounds of each part of a document that lies in `spans`, or of each document."""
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
            if self.documents.are_prompts:  # copies of a prompt may have records of other lengths
                spans.append(document_spans(self.documents, first + numbers))
            else:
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
    if documents.are_prompts:  # a prompt is the same example whatever else its record holds
        spans = document_spans(documents)
        yield np.array([hash_tokens(documents.split_prompt(*span)[0]) for span in spans], np.int64)
        return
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


@dataclass(frozen=True)
class Split:
    """A source's tokens, of which all but `validation` and `copies` are trained on."""

    examples: Examples
    validation: Spans
    is_tail: bool
    copies: Spans = field(default_factory=as_spans)  # of validation examples, from this source or another

    @property
    def identity(self) -> list[Any]:
        """Values that identify the training part, for cache keys and the data position."""
        validation = self._tail_start if self.is_tail else digest(self.validation.tolist())[:16]
        copies = [digest(self.copies.tolist())[:16]] if len(self.copies) else []
        return [self.examples.content, validation, *copies]

    @property
    def content(self) -> str:
        return "/".join(map(str, self.identity))

    @property
    def untrained(self) -> Spans:
        return union(self.validation, self.copies)

    def packer(self) -> Packer:
        documents, cache = self.examples.documents, self.examples.cache
        if self.is_tail and not len(self.copies):
            return Packer(documents.head(self._tail_start), cache, self.identity)
        return Packer(documents, cache, self.identity, complement(self.untrained, len(documents)))

    def validation_documents(self) -> Documents:
        if self.is_tail:
            return self.examples.documents.tail(self._tail_start)
        return copy_out(self.examples.documents, self.validation)

    @property
    def _tail_start(self) -> int:
        return int(self.validation[:, 0].min(initial=len(self.examples.documents)))


def split_validation(
    examples: Examples, config: DataConfig, *, has_prompts: bool, is_whole_files: bool
) -> Split:
    """Choose the validation part. With `is_whole_files`, each document is a text file."""
    documents = examples.documents
    if config.eval_fraction == "auto":
        picked = _default_sample(examples, config, has_prompts, is_whole_files)
        return Split(examples, picked, is_tail=not len(picked))
    wanted = min(int(len(documents) * config.eval_fraction), config.eval_max_tokens)
    if config.eval_seed is not None:
        picked = _random_part(documents, wanted, config.eval_seed)
        if len(picked):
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
    """Return the spans that data.eval_fraction=auto holds out."""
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
    if labels < _FEWEST_LABELS and is_too_small(copy_out(documents, spans)):
        return as_spans()
    return spans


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
    count = len(documents) // size
    for turn in range(min(count, 64 * wanted // size)):
        start = permute(turn, count, key) * size
        number = documents.starts.searchsorted([start], "right") - 1
        first, end = document_spans(documents, number)[0].tolist()
        length = min(size, end - start, (end - first) // 2 - taken[first])
        if length >= _SHORTEST_CUT // 2:
            taken[first] += length
            yield (start, start + length), 1


def _count_labels(documents: Documents, start: int, stop: int) -> int:
    return int(np.count_nonzero(np.asarray(documents.targets[start + 1 : stop]) >= 0))


def _tail_start(documents: Documents, wanted: int) -> int:
    """Return where the validation tail begins: with a document, unless it must be cut from one long text."""
    cut = len(documents) - wanted
    later = documents.starts[documents.starts.searchsorted(cut) :]
    whole = int(next(iter(later), len(documents)))
    is_text = documents.labels is None
    if is_text and wanted >= _SHORTEST_CUT and len(documents) - whole < wanted / 2:
        return cut
    return whole


def _random_part(documents: Documents, wanted: int, seed: int) -> Spans:
    """Return the spans that a stated data.eval_fraction holds out under data.eval_seed, in file order."""
    room, picked = wanted, []
    for start, stop in _candidates(documents, wanted, f"held-out/{seed}"):
        if stop - start > wanted:
            continue
        room -= stop - start
        if room < 0:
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


@dataclass(frozen=True)
class StreamHead:
    """The validation examples of a stream, which come from its first records.

    A stated fraction is the records before `start`. The default is a sample, known by its `hashes`.
    """

    documents: Documents
    stats: EncodeStats
    start: Place = (0, 0)  # where training begins
    hashes: frozenset[int] = frozenset()

    def remove_from(self, records: list[Record]) -> list[Record]:
        """Return the records without the validation ones. A long text begins anew after a removed part."""
        if not self.hashes:
            return records
        kept, follows_gap = [], False
        for record in records:
            is_validation = _hash_record(record) in self.hashes
            if not is_validation:
                kept.append(replace(record, opens=True) if follows_gap else record)
            follows_gap = is_validation
        return kept


def stream_head(source: Source, encoder: Encoder, config: DataConfig, cache: Cache) -> StreamHead:
    """Read a stream's validation examples.

    Those of a remote source are cached, so a node fetches them once.
    """

    def read() -> StreamHead:
        if config.eval_fraction == "auto":
            return _sample_stream(source, encoder, config)
        records, start = _leading_share(source, config.eval_fraction, config)
        documents, _, stats = encoder.encode(records)
        return StreamHead(documents, stats, start)

    def build(folder: Path) -> None:
        head = read()
        arrays = stored_arrays(head.documents, encoder.dtype)
        for name in array_files(encoder.columns):
            (folder / name).write_bytes(arrays[name].tobytes() if name in arrays else b"")
        (folder / "facts.json").write_text(json.dumps([vars(head.stats), head.start, *sorted(head.hashes)]))

    if not (source.commit if isinstance(source, Hub) else is_url(source.name)):
        return read()
    sizes = [config.eval_fraction, config.eval_max_tokens, config.stream_block]
    folder = cache.folder("stream-heads", [tokens_key(source, encoder, config), sizes], build)
    stats, start, *hashes = json.loads((folder / "facts.json").read_text())
    return StreamHead(
        read_documents(folder, encoder.dtype, encoder.columns),
        EncodeStats.from_json(stats),
        tuple(start),
        frozenset(hashes),
    )


def _sample_stream(source: Source, encoder: Encoder, config: DataConfig) -> StreamHead:
    """Choose the leading records with the lowest hashes, so that all copies of a record go together."""
    copies: dict[int, list[Record]] = {}
    size = 0
    for _, record in _records(source):
        copies.setdefault(_hash_record(record), []).append(record)
        size += size_of(record.value)
        if size > _SAMPLED_FROM * config.eval_max_tokens:
            break
        if source.size and size > _SAMPLED_FROM * 2 * default_size(max(size, source.size), config):
            break
    if source.size or size <= _SAMPLED_FROM * config.eval_max_tokens:
        wanted = default_size(max(size, source.size or 0), config)
    else:  # the source is large, and its size unknown
        wanted = config.eval_max_tokens
    most, taken, picked = min(size * MAX_DEFAULT_SHARE, config.eval_max_tokens), 0, {}
    for key, records in sorted(copies.items()):
        cost = size_of(records[0].value) * len(records)
        if taken < wanted and taken + cost <= most:
            picked[key] = replace(records[0], opens=True)
            taken += cost
    documents, _, stats = encoder.encode(list(picked.values()))
    if is_too_small(documents):
        return StreamHead(encoder.encode([]).documents, stats)
    return StreamHead(documents, stats, hashes=frozenset(picked))


def _leading_share(source: Source, fraction: float, config: DataConfig) -> tuple[list[Record], Place]:
    """Return the leading records that make up `fraction`, and the place where training begins."""
    if not fraction:
        return [], (0, 0)
    seen: list[tuple[Place, Record]] = []
    size, total = 0, None
    for place, record in _records(source):
        seen.append((place, record))
        size += size_of(record.value)
        if size > config.eval_max_tokens:
            total = max(size, source.size or size / fraction)
            break
    budget = min(fraction * (total or size), config.eval_max_tokens)
    for count, (place, record) in enumerate(seen):
        budget -= size_of(record.value)
        if budget < 0 and (count or record.closes):  # a long text can spare its first part
            return [record for _, record in seen[:count]], place
    return [], (0, 0)


def _records(source: Source) -> Iterator[tuple[Place, Record]]:
    for shard in range(source.shards):
        for number, record in enumerate(source.read(shard)):
            progress.tick()
            yield (shard, number), record


def _hash_record(record: Record) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(record.value, default=str).encode())
