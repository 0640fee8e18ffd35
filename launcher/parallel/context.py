"""Context parallelism, and the seam through which a model attends without knowing of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from launcher.parallel.attention import ulysses
from launcher.parallel.attention.blocks import chunks_of
from launcher.parallel.attention.operator import attention, chunk_starts
from launcher.parallel.mesh import Mesh
from launcher.parallel.scan import Boundaries, Kernel, scan_documents


@dataclass(frozen=True)
class ContextSplit:
    """How rows are shared among the ranks of a CP group. By default, one rank holds them whole."""

    method: Literal["ring", "ulysses"] = "ring"
    rank: int = 0
    ranks: int = 1
    group: str | None = None

    @classmethod
    def of(cls, mesh: Mesh, method: Literal["ring", "ulysses"]) -> "ContextSplit":
        if mesh.shape.cp == 1:
            return cls()
        return cls(method, mesh.cp.get_local_rank(), mesh.shape.cp, mesh.cp.get_group().group_name)

    @property
    def chunks(self) -> int:
        """What the length of a row must be a multiple of."""
        return 2 * self.ranks if self.method == "ring" and self.ranks > 1 else self.ranks

    def columns(self, length: int) -> NDArray[np.int64]:
        """The columns of each row that this rank holds."""
        if self.method == "ulysses":
            return np.arange(length).reshape(self.ranks, -1)[self.rank]
        return np.concatenate([np.arange(c.start, c.stop) for c in chunks_of(self.rank, self.ranks, length)])

    def to_whole_rows(self, x: Tensor) -> Tensor:
        """From this rank's columns of all heads to all columns, in order, of its own heads. Collective."""
        assert self.group
        x = ulysses.to_whole_rows(x, self.group, self.ranks)
        if self.method == "ulysses":
            return x
        chunks = x.tensor_split(self.chunks, dim=1)  # each rank's early one, then its late one
        return torch.cat([*chunks[::2], *chunks[::-2]], dim=1)

    def to_all_heads(self, x: Tensor) -> Tensor:
        """The inverse of `to_whole_rows`."""
        assert self.group
        if self.method == "ring":
            chunks = x.tensor_split(self.chunks, dim=1)
            x = torch.cat([chunks[index] for rank in range(self.ranks) for index in (rank, -1 - rank)], dim=1)
        return ulysses.to_all_heads(x, self.group, self.ranks)


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a micro-batch lie in their documents. A model needs `positions` and `attend`."""

    positions: Tensor  # (rows, this rank's columns): each token's place in its document
    starts: Tensor  # (rows, all columns) on the host: true at the first token of each document
    split: ContextSplit = ContextSplit()
    terms: list[tuple[str, Tensor, float]] = field(default_factory=list, compare=False)  # of `add_loss`

    @classmethod
    def whole(cls, positions: Tensor) -> "Layout":
        """For rows that one process holds whole."""
        return cls(positions, (positions == 0).cpu())

    def add_loss(self, name: str, values: Tensor, weight: float = 1.0) -> None:
        """Add `weight` × the mean of `values` over the global batch's tokens to the loss, and log the mean.

        `values` are (rows, columns), like the hidden states. Padding is left out.
        """
        self.terms.append((name, values, weight))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        chunk: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention inside each document, over (rows, columns, heads, dim). Collective under CP.

        k and v may have fewer heads than q. With `window`, a token sees itself and the window - 1 before it.
        With `chunk`, it sees only its own run of that many tokens of its document. `sinks` are a logit for
        each head, which takes part in the softmax and has no value.
        """
        split, starts = self.split, self.starts
        options = (q.shape[-1] ** -0.5 if scale is None else scale, window, softcap)
        if chunk:
            starts = chunk_starts(starts, chunk)

        def within(ring: str | None, qkv: Sequence[Tensor], sinks: Tensor | None) -> Tensor:
            out, _ = attention(*(x.flatten(0, 1) for x in qkv), sinks, starts, ring, *options)
            return out.view(qkv[0].shape)

        if split.group is None or split.method == "ring":
            return within(split.group, (q, k, v), sinks)
        whole = [split.to_whole_rows(x) for x in ulysses.divisible_heads((q, k, v), split.ranks)]
        out = within(None, whole, ulysses.own_heads(sinks, split.rank, split.ranks))
        return split.to_all_heads(out)[:, :, : q.shape[2]]

    def scan(
        self,
        kernel: Kernel,
        sequences: Sequence[Tensor],
        weights: Sequence[Tensor | None] = (),
        *,
        boundaries: Boundaries | None = None,
    ) -> Tensor:
        """A recurrence or a causal convolution, begun anew at each document. Collective under CP.

        `kernel(*sequences, *weights)` takes each row to be one document, and keeps heads apart. Its result
        and `sequences` are (rows, columns, heads, ...), and `weights` are (heads, ...). A sequence may have
        one head for each group of heads. On a GPU, the kernel is told of documents by the keyword that
        `boundaries` names.

        Under either method of CP, a rank scans whole rows of its share of the heads.
        """
        split = self.split
        if split.group is None:
            return scan_documents(kernel, sequences, weights, self.starts, boundaries)
        whole = [split.to_whole_rows(x) for x in ulysses.divisible_heads(sequences, split.ranks)]
        own = [ulysses.own_heads(weight, split.rank, split.ranks) for weight in weights]
        out = split.to_all_heads(scan_documents(kernel, whole, own, self.starts, boundaries))
        return out[:, :, : max(x.shape[2] for x in sequences)].contiguous()
