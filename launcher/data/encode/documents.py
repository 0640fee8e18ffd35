"""Tokenised documents, end to end in flat arrays that live in memory or in mapped files."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

Ids = NDArray[Any]  # integers of any width


@dataclass(frozen=True)
class Documents:
    tokens: Ids
    labels: NDArray[np.int32] | None  # unshifted, one a token; None: the tokens themselves
    starts: NDArray[np.int64]  # where each document begins; tokens before the first go on an earlier one

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> Ids:
        return self.tokens if self.labels is None else self.labels

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        offsets = np.cumsum([0, *map(len, parts)])
        labels = [part.labels for part in parts if part.labels is not None]
        return Documents(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate(labels) if labels else None,
            np.concatenate([part.starts + offset for part, offset in zip(parts, offsets, strict=False)]),
        )

    def count_longer(self, length: int) -> int:
        step = 1 << 20  # documents at a time, so that memory stays flat
        inner = (np.diff(self.starts[at : at + step + 1]) for at in range(0, len(self.starts), step))
        last = len(self) - self.starts[-1:]
        return sum(int(np.count_nonzero(lengths > length)) for lengths in chain(inner, [last]))

    def head(self, cut: int) -> "Documents":
        return self._part(slice(cut), self.starts[: self.starts.searchsorted(cut)])

    def tail(self, cut: int) -> "Documents":
        """The tokens from `cut` on, the first of which begins a document."""
        starts = self.starts[self.starts.searchsorted(cut, "right") :] - cut
        if cut < len(self):
            starts = np.concatenate([[0], starts])
        return self._part(slice(cut, None), starts)

    def _part(self, span: slice, starts: NDArray[np.int64]) -> "Documents":
        if self.labels is None:
            return Documents(self.tokens[span], None, starts)
        return Documents(self.tokens[span], self.labels[span], starts)


def write_documents(folder: Path, batches: Iterable[Documents], dtype: DTypeLike) -> str:
    """Write the batches end to end, and return a hash of their content however it was batched."""
    hashes = {name: xxhash.xxh3_128() for name in ("tokens", "labels", "starts")}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in hashes}
        written = 0
        for batch in batches:
            arrays = (batch.tokens.astype(dtype, copy=False), batch.labels, batch.starts + written)
            for name, array in zip(hashes, arrays, strict=True):
                if array is not None:
                    files[name].write(array.data)
                    hashes[name].update(array.data)
            written += len(batch)
    return xxhash.xxh3_64_hexdigest(b"".join(part.digest() for part in hashes.values()))


def read_documents(folder: Path, dtype: DTypeLike) -> Documents:
    labels = map_array(folder / "labels.bin", np.int32)
    return Documents(
        map_array(folder / "tokens.bin", dtype),
        labels if len(labels) else None,
        map_array(folder / "starts.bin", np.int64),
    )


def map_array(file: Path, dtype: DTypeLike) -> NDArray[Any]:
    if not file.stat().st_size:  # it cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(file, dtype, "r"))  # a plain array is sliced several times faster
