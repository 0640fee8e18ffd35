"""Context parallelism, and the `Layout` through which a model attends without knowing of it.

There are two methods. The ring passes keys and values between the ranks. Ulysses uses an all-to-all to give
each rank the full sequences of some heads, and another to undo that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from launcher.common import compat
from launcher.kernels.scan import Boundaries, Kernel, scan_documents
from launcher.parallel.attention import attention, chunk_starts
from launcher.parallel.mesh import Mesh
from launcher.parallel.ring import chunks_of


@dataclass(frozen=True)
class ContextSplit:
    """How sequences are shared among the ranks of a CP group. By default, one rank holds all of each."""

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
        """The number that a sequence's length must be a multiple of."""
        return 2 * self.ranks if self.method == "ring" and self.ranks > 1 else self.ranks

    def columns(self, length: int) -> NDArray[np.int64]:
        """Return the columns of each sequence that this rank holds."""
        if self.method == "ulysses":
            return np.arange(length).reshape(self.ranks, -1)[self.rank]
        return np.concatenate([np.arange(c.start, c.stop) for c in chunks_of(self.rank, self.ranks, length)])

    def to_full_sequences(self, x: Tensor) -> Tensor:
        """Exchange this rank's columns of all heads for all columns of its own heads. Collective."""
        assert self.group
        x = to_full_sequences(x, self.group, self.ranks)
        if self.method == "ulysses":
            return x
        chunks = x.tensor_split(self.chunks, dim=1)  # each rank's early one, then its late one
        return torch.cat([*chunks[::2], *chunks[::-2]], dim=1)

    def to_all_heads(self, x: Tensor) -> Tensor:
        """Exchange all columns of this rank's heads for its own columns of all heads. Collective."""
        assert self.group
        if self.method == "ring":
            chunks = x.tensor_split(self.chunks, dim=1)
            x = torch.cat([chunks[index] for rank in range(self.ranks) for index in (rank, -1 - rank)], dim=1)
        return to_all_heads(x, self.group, self.ranks)


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a micro-batch lie in their documents. A model needs `positions` and `attend`."""

    positions: Tensor  # (rows, this rank's columns): each token's place in its document
    # (rows, all columns) on the host: true at the first token of each document. Where answers share a prompt
    # it holds integers: 1 + the position at the first token of each document or branch, and 0 elsewhere.
    starts: Tensor
    split: ContextSplit = ContextSplit()
    terms: list[tuple[str, Tensor, float]] = field(default_factory=list, compare=False)  # of `add_loss`

    @classmethod
    def whole(cls, positions: Tensor) -> "Layout":
        """Return the layout of sequences that one process holds in full."""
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
        """Return causal attention within each document, for (rows, columns, heads, dim). Collective under CP.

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
        whole = [split.to_full_sequences(x) for x in divisible_heads((q, k, v), split.ranks)]
        out = within(None, whole, own_heads(sinks, split.rank, split.ranks))
        return split.to_all_heads(out)[:, :, : q.shape[2]]

    def scan(
        self,
        kernel: Kernel,
        sequences: Sequence[Tensor],
        weights: Sequence[Tensor | None] = (),
        *,
        boundaries: Boundaries | None = None,
    ) -> Tensor:
        """Run a recurrence or a causal convolution, restarting it at each document. Collective under CP.

        `kernel(*sequences, *weights)` takes each row to be one document, and keeps heads apart. Its result
        and `sequences` are (rows, columns, heads, ...), and `weights` are (heads, ...). A sequence may have
        one head for each group of heads. On a GPU, the kernel is told of documents by the keyword that
        `boundaries` names.

        Under either method of CP, a rank scans whole rows of its share of the heads.
        """
        split = self.split
        if split.group is None:
            return scan_documents(kernel, sequences, weights, self.starts, boundaries)
        whole = [split.to_full_sequences(x) for x in divisible_heads(sequences, split.ranks)]
        own = [own_heads(weight, split.rank, split.ranks) for weight in weights]
        out = split.to_all_heads(scan_documents(kernel, whole, own, self.starts, boundaries))
        return out[:, :, : max(x.shape[2] for x in sequences)].contiguous()


@torch.library.custom_op("meshlaunch::all_to_all", mutates_args=())
def all_to_all(parts: Tensor, group: str) -> Tensor:
    """Send parts[r] to rank r. Collective, and its own transpose."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=compat.group_named(group))
    return received


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


all_to_all.register_fake(lambda parts, group: parts.new_empty(parts.shape))
all_to_all.register_autograd(lambda ctx, grad: (all_to_all(grad, ctx.group), None), setup_context=_save)


def divisible_heads(tensors: Sequence[Tensor], ranks: int) -> list[Tensor]:
    """Repeat grouped heads until the ranks divide them; if they never will, add heads of zeros."""
    heads, results = max(x.shape[2] for x in tensors), []
    for x in tensors:
        own, group = x.shape[2], heads // x.shape[2]
        repeats = next((n for n in range(1, group) if group % n == 0 and own * n % ranks == 0), group)
        if repeats > 1:
            x = x.repeat_interleave(repeats, dim=2)
        results.append(_padded(x, 2, ranks))
    return results


def own_heads(weight: Tensor | None, rank: int, ranks: int) -> Tensor | None:
    """Return this rank's part of a weight that has an entry for each head."""
    if weight is None:
        return None
    return _padded(weight, 0, ranks).chunk(ranks)[rank]


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    if missing := -x.shape[dim] % multiple:
        return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing))
    return x


def to_full_sequences(x: Tensor, group: str, ranks: int) -> Tensor:
    """(rows, length / ranks, heads, ...) -> (rows, length, heads / ranks, ...)"""
    return all_to_all(x.unflatten(2, (ranks, -1)).movedim(2, 0), group).movedim(0, 1).flatten(1, 2)


def to_all_heads(x: Tensor, group: str, ranks: int) -> Tensor:
    """Undo `to_full_sequences`."""
    return all_to_all(x.unflatten(1, (ranks, -1)).movedim(1, 0), group).movedim(0, 2).flatten(2, 3)
