"""Rows for added tokens. Each starts as the mean of the old rows, as in `resize_token_embeddings`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from launcher.modeling.spec import Region

_TOKENS_AT_ONCE = 4096


def grown_dim(stored: Sequence[int], wanted: Sequence[int], old_vocab_size: int) -> int | None:
    """The dimension of the vocabulary, if a larger one is all that tells the two shapes apart."""
    if len(stored) != len(wanted):
        return None
    changed = [dim for dim in range(len(stored)) if stored[dim] != wanted[dim]]
    if len(changed) == 1 and stored[changed[0]] == old_vocab_size < wanted[changed[0]]:
        return changed[0]
    return None


@dataclass(frozen=True)
class Grown:
    """A stored tensor, extended along `dim` to `shape`."""

    read_stored: Callable[[Region], Tensor]
    shape: tuple[int, ...]
    dim: int
    old_vocab_size: int

    def read(self, region: Region) -> Tensor:
        first, last, _ = region[self.dim].indices(self.shape[self.dim])
        parts = []
        if first < self.old_vocab_size:
            parts.append(self.read_stored(self._of_tokens(region, first, min(last, self.old_vocab_size))))
        if added := len(range(max(first, self.old_vocab_size), last)):
            parts.append(self._mean[self._of_tokens(region, 0, 1)].repeat_interleave(added, self.dim))
        return torch.cat(parts, self.dim)

    @cached_property
    def _mean(self) -> Tensor:
        """numpy adds in one order, however many threads a rank has."""
        whole, sums = tuple(slice(0, size) for size in self.shape), []
        for first in range(0, self.old_vocab_size, _TOKENS_AT_ONCE):
            last = min(first + _TOKENS_AT_ONCE, self.old_vocab_size)
            part = self.read_stored(self._of_tokens(whole, first, last)).numpy()
            sums.append(part.sum(self.dim, np.float64, keepdims=True))
        return torch.from_numpy(np.sum(sums, axis=0) / self.old_vocab_size).float()

    def _of_tokens(self, region: Region, first: int, last: int) -> Region:
        return *region[: self.dim], slice(first, last), *region[self.dim + 1 :]
