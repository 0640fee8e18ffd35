"""Tokenised documents in flat arrays: their files, and arithmetic on spans of their tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from launcher.data.cache.integrity import blocks_of
from launcher.data.sequences import Ids, Values

# In place of a label: the first token of a rejected answer's document, which is stored with the chosen one's.
SECOND_ANSWER = -101
# In place of a label: the token is a byte of the record that is stored after a prompt of online RL.
RECORD_BYTE = -102

ARRAY_FILES = TOKENS_FILE, LABELS_FILE, STARTS_FILE = "tokens.bin", "labels.bin", "starts.bin"

Span = tuple[int, int]
Spans = NDArray[np.int64]  # (spans, 2): start, stop
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Documents:
    """Documents laid end to end in flat arrays, which are in memory or mapped from files."""

    tokens: Ids
    labels: NDArray[np.int32] | None  # unshifted, one a token; None: the tokens themselves
    starts: NDArray[np.int64]  # where each document begins; tokens before the first continue an earlier one
    columns: Mapping[str, Values] = field(default_factory=dict)  # named values, one for each token

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> Ids:
        return self.tokens if self.labels is None else self.labels

    @property
    def are_prompts(self) -> bool:
        """Whether each is a prompt that is followed by its record, and so must never be cut."""
        return self.labels is not None and len(self) > 0 and np.asarray(self.labels[-1:])[0] == RECORD_BYTE

    def split_prompt(self, start: int, stop: int) -> tuple[Ids, bytes]:
        """Return the tokens of the prompt in that span, and its record."""
        is_record = np.asarray(self.targets[start:stop]) == RECORD_BYTE
        tokens = np.asarray(self.tokens[start:stop])
        return tokens[~is_record], tokens[is_record].astype(np.uint8).tobytes()

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        offsets = np.cumsum([0, *map(len, parts)])
        labels = [part.labels for part in parts if part.labels is not None]
        return Documents(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate(labels) if labels else None,
            np.concatenate([part.starts + offset for part, offset in zip(parts, offsets, strict=False)]),
            {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns},
        )

    def count_longer(self, length: int) -> int:
        """Return how many documents have more than `length` tokens. Prompts that do were skipped."""
        if self.are_prompts:
            return 0
        step = 1 << 20  # documents at a time, so that memory stays flat
        inner = (np.diff(self.starts[at : at + step + 1]) for at in range(0, len(self.starts), step))
        last = len(self) - self.starts[-1:]
        return sum(int(np.count_nonzero(lengths > length)) for lengths in chain(inner, [last]))

    def head(self, cut: int) -> "Documents":
        """Return the tokens before `cut`."""
        return self._part(slice(cut), self.starts[: self.starts.searchsorted(cut)])

    def tail(self, cut: int) -> "Documents":
        """Return the tokens from `cut` on, the first of which then begins a document."""
        starts = self.starts[self.starts.searchsorted(cut, "right") :] - cut
        if cut < len(self):
            starts = np.concatenate([[0], starts])
        return self._part(slice(cut, None), starts)

    def _part(self, span: slice, starts: NDArray[np.int64]) -> "Documents":
        labels = None if self.labels is None else self.labels[span]
        columns = {name: values[span] for name, values in self.columns.items()}
        return Documents(self.tokens[span], labels, starts, columns)


def column_files(names: Iterable[str]) -> dict[str, str]:
    """Return the file of each column. A column's own name may be no valid one for a file."""
    return {name: f"column{number}.bin" for number, name in enumerate(names)}


def array_files(columns: Iterable[str]) -> list[str]:
    """Return the files that hold documents with these columns."""
    return [*ARRAY_FILES, *column_files(columns).values()]


def stored_arrays(documents: Documents, dtype: DTypeLike, written: int = 0) -> dict[str, NDArray[Any]]:
    """Return what to append to each file, after `written` tokens."""
    arrays = [documents.tokens.astype(dtype, copy=False), documents.labels, documents.starts + written]
    named = zip(array_files(documents.columns), [*arrays, *documents.columns.values()], strict=True)
    return {name: array for name, array in named if array is not None}


def content_hash(hashes: Iterable[xxhash.xxh3_128]) -> str:
    """Combine the hashes of the documents' files into one."""
    return xxhash.xxh3_64_hexdigest(b"".join(part.digest() for part in hashes))


def hash_documents(folder: Path) -> str:
    hashes = {name: xxhash.xxh3_128() for name in ARRAY_FILES}
    for name, content in hashes.items():
        for block in blocks_of(folder / name):
            content.update(block)
    return content_hash(hashes.values())


def read_documents(folder: Path, dtype: DTypeLike, columns: Iterable[str] = ()) -> Documents:
    labels = map_array(folder / LABELS_FILE, np.int32)
    return Documents(
        map_array(folder / TOKENS_FILE, dtype),
        labels if len(labels) else None,
        map_array(folder / STARTS_FILE, np.int64),
        {name: map_array(folder / file, np.float32) for name, file in column_files(columns).items()},
    )


def map_array(file: Path, dtype: DTypeLike) -> NDArray[Any]:
    if not file.stat().st_size:  # it cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(file, dtype, "r"))  # a plain array is sliced several times faster


def as_spans(pairs: object = ()) -> Spans:
    return np.array(pairs, np.int64).reshape(-1, 2)


def total_length(spans: Spans) -> int:
    return int((spans[:, 1] - spans[:, 0]).sum())


def union(*parts: Spans) -> Spans:
    """Return the same tokens as sorted spans that neither overlap nor touch."""
    spans = np.concatenate(parts)
    if not len(spans):
        return spans
    starts, stops = np.sort(spans[:, 0]), np.sort(spans[:, 1])
    is_gap = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]], axis=1)


def complement(spans: Spans, length: int) -> Spans:
    """Return the spans of range(length) that the sorted `spans` do not cover."""
    gaps = np.concatenate([[0], spans.ravel(), [length]]).reshape(-1, 2)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def lies_within(spans: Spans, cover: Spans) -> NDArray[np.bool_]:
    """Return whether each of `spans` lies wholly in `cover`, which `union` has made."""
    reach = np.append(0, cover[:, 1])[cover[:, 0].searchsorted(spans[:, 0], "right")]
    return spans[:, 1] <= reach


def expand_ranges(firsts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Return two arrays with an item for each index in the given ranges: its range's number, and itself."""
    counts = stops - firsts
    numbers = np.repeat(np.arange(len(counts)), counts)
    return numbers, np.arange(len(numbers)) + (firsts - np.cumsum(counts) + counts)[numbers]


def document_spans(documents: Documents, numbers: Indices | None = None) -> Spans:
    """Return the spans of the documents with these numbers, or of all."""
    starts = documents.starts
    if numbers is None:
        numbers = np.arange(len(starts))
    following = starts[np.minimum(numbers + 1, len(starts) - 1)]
    return np.stack([starts[numbers], np.where(numbers + 1 < len(starts), following, len(documents))], axis=1)


def copy_out(documents: Documents, spans: Spans) -> Documents:
    """Return the tokens of `spans` in memory. Each span begins a document."""
    parts = []
    for start, stop in spans.tolist() or [(0, 0)]:
        first, last = documents.starts.searchsorted([start + 1, stop])
        starts = np.append(0, documents.starts[first:last] - start)[: stop - start]
        labels = None if documents.labels is None else np.asarray(documents.labels[start:stop])
        columns = {name: np.asarray(values[start:stop]) for name, values in documents.columns.items()}
        parts.append(Documents(np.asarray(documents.tokens[start:stop]), labels, starts, columns))
    return Documents.join(parts)


def lazy_array(length: int, read: Callable[[int, int], NDArray[Any]]) -> NDArray[Any]:
    """Return a stand-in for an array, whose items from a start to a stop come from `read`.

    It can be measured, sliced and converted by numpy. Only converting it reads anything.
    """
    return cast(NDArray[Any], _LazyArray(range(length), read))


@dataclass(frozen=True)
class _LazyArray:
    span: range
    read: Callable[[int, int], NDArray[Any]]

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, span: slice) -> "_LazyArray":
        return _LazyArray(self.span[span], self.read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        start, stop = (self.span.start, self.span.stop) if self.span else (0, 0)
        return np.array(self.read(start, stop), dtype)
