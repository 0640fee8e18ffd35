"""Context parallelism, and the seam through which a model attends without knowing of it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from launcher.parallel.attention import ulysses
from launcher.parallel.attention.blocks import chunks_of
from launcher.parallel.attention.operator import attention
from launcher.parallel.mesh import Mesh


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
    ) -> Tensor:
        """Causal attention inside each document, over (rows, columns, heads, dim). Collective under CP.

        k and v may have fewer heads than q. With `window`, a token sees itself and the window - 1 before it.
        """
        heads, group, ranks = q.shape[2], self.split.group, self.split.ranks
        options = (q.shape[-1] ** -0.5 if scale is None else scale, window, softcap)

        def within(ring: str | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, _ = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), self.starts, ring, *options)
            return out.view(q.shape)

        if group is None or self.split.method == "ring":
            return within(group, q, k, v)
        whole = [ulysses.to_whole_rows(x, group, ranks) for x in ulysses.divisible_heads(q, k, v, ranks)]
        return ulysses.to_all_heads(within(None, *whole), group, ranks)[:, :, :heads]
