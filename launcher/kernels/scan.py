"""Recurrences and causal convolutions that restart at each document of a packed sequence."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from launcher.common import compat
from launcher.kernels.attention.cuda import to_device

log = logging.getLogger(__name__)

Kernel = Callable[..., Tensor]
# The keyword by which a fused kernel is told of documents: each token's document, or where each one begins.
Boundaries = Literal["seq_idx", "cu_seqlens"]


@torch.compiler.disable  # the calls depend on the documents
def scan_documents(
    kernel: Kernel,
    sequences: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    starts: Tensor,
    boundaries: Boundaries | None,
) -> Tensor:
    """Return `kernel(*sequences, *weights)` as if each document were a sequence of its own.

    `starts` marks the documents, on the host.
    """
    if compat.is_fake(starts) or not starts[:, 1:].any():  # a plan takes each row to be one document
        return kernel(*sequences, *weights)
    marks, device = starts.numpy().tobytes(), sequences[0].device
    tokens = [x.flatten(0, 1) for x in sequences]

    if boundaries and device.type == "cuda":
        told = {boundaries: _boundaries(marks, boundaries, device)}
        try:
            return kernel(*(x[None] for x in tokens), *weights, **told)[0].unflatten(0, starts.shape)
        except ValueError as error:  # how transformers says that the fused kernel is not installed
            _warn_once(str(error))

    shapes, sources, places = _batches(marks, device)
    sizes = [rows * length for rows, length in shapes]
    batches = zip(*(x.index_select(0, sources).split(sizes) for x in tokens), strict=True)
    outputs = [
        kernel(*(x.unflatten(0, shape) for x in batch), *weights).flatten(0, 1)
        for shape, batch in zip(shapes, batches, strict=True)
    ]
    return torch.cat(outputs).index_select(0, places).unflatten(0, starts.shape)


@cache
def _warn_once(reason: str) -> None:
    log.warning("%s Documents go through it in padded batches instead, which is exact but slow.", reason)


def _edges(marks: bytes) -> NDArray[np.int64]:
    """Return where each document begins, with the sequences laid end to end, and where the last one ends."""
    return np.append(np.flatnonzero(np.frombuffer(marks, dtype=np.bool_)), len(marks))


@lru_cache(maxsize=16)  # every layer asks again
def _boundaries(marks: bytes, kind: Boundaries, device: torch.device) -> Tensor:
    edges = _edges(marks)
    if kind == "cu_seqlens":
        return to_device(torch.from_numpy(edges), device)
    numbers = np.arange(len(edges) - 1, dtype=np.int32).repeat(np.diff(edges))
    return to_device(torch.from_numpy(numbers[None]), device)


@lru_cache(maxsize=16)
def _batches(marks: bytes, device: torch.device) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
    """Group the documents into padded batches, one for each power of two of their lengths.

    Return each batch's shape, the token that each place in them reads, and the place of each token. A short
    document is padded with copies of its last token, which a causal kernel hides from the real ones.
    """
    edges = _edges(marks)
    firsts, lengths = edges[:-1], np.diff(edges)
    powers = np.ceil(np.log2(lengths))
    shapes, sources, is_real = [], [], []
    for power in np.unique(powers):
        first, length = firsts[powers == power, None], lengths[powers == power, None]
        columns = np.arange(length.max())
        shapes.append((len(first), len(columns)))
        sources.append((first + np.minimum(columns, length - 1)).ravel())
        is_real.append((columns < length).ravel())
    read, real = np.concatenate(sources), np.flatnonzero(np.concatenate(is_real))
    places = real[read[real].argsort()]
    return shapes, to_device(torch.from_numpy(read), device), to_device(torch.from_numpy(places), device)
