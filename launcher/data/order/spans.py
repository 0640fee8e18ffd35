"""Arithmetic on spans of a source's flat token array."""

import numpy as np
from numpy.typing import NDArray

from launcher.data.encode.documents import Documents

Span = tuple[int, int]
Spans = NDArray[np.int64]  # (spans, 2): start, stop
Indices = NDArray[np.int64]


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
    """Return the tokens of `length` that the sorted `spans` leave."""
    gaps = np.concatenate([[0], spans.ravel(), [length]]).reshape(-1, 2)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def lies_within(spans: Spans, cover: Spans) -> NDArray[np.bool_]:
    """Return whether each of `spans` lies wholly in `cover`, which `union` has made."""
    reach = np.append(0, cover[:, 1])[cover[:, 0].searchsorted(spans[:, 0], "right")]
    return spans[:, 1] <= reach


def expand_ranges(firsts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Return, for every index in the ranges from `firsts` to `stops`, its range's number and the index."""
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
