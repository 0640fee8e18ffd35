"""Attention over one dense block, with the log-sum-exp that lets blocks be merged.

Queries are (tokens, heads, dim), keys and values (tokens, kv_heads, dim), the log-sum-exp (tokens, heads).
Query i sees key j when 0 <= offset + i - j < window. An offset of 0 is a causal square; any other puts
all the keys before the first query.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from launcher.common import compat

Pair = tuple[Tensor, Tensor]
Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Tiled:
    """Attention by plain matmuls, a tile of queries at a time. It works on any device and with any mask.

    The fused kernels are subclasses, and fall back on it for what they do not support.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None

    TILE = 128

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> Pair:
        """Return the output and log-sum-exp of causal attention within each span between two bounds."""
        parts = [self.forward(q[a:b], k[a:b], v[a:b], 0) for a, b in pairwise(bounds)]
        out, lse = map(_join, zip(*parts, strict=True))
        return out, lse

    def backward_packed(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        parts = [
            self.backward(dout[a:b], q[a:b], k[a:b], v[a:b], out[a:b], lse[a:b], 0)
            for a, b in pairwise(bounds)
        ]
        dq, dk, dv = map(_join, zip(*parts, strict=True))
        return dq, dk, dv

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        heads, kv_heads = q.shape[1], k.shape[1]
        keys, values = _by_kv_head(k, kv_heads), _by_kv_head(v, kv_heads)
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for rows, seen in self._tiles(len(q), len(k), offset):
            scores = self._scores(_by_kv_head(q[rows], kv_heads) * self.scale, keys[:, seen])
            self._hide(scores, rows, seen, offset)
            top = scores.amax(-1, keepdim=True)
            total = scores.sub_(top).exp_().sum(-1, keepdim=True)
            out[rows] = _by_token(scores.bmm(values[:, seen]).div_(total), heads)
            lse[rows] = _by_token(total.log_().add_(top), heads).squeeze(-1)
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        """Return dq, dk and dv. `out` and `lse` cover all the keys that the queries see, not only these."""
        heads, kv_heads = q.shape[1], k.shape[1]
        keys, values = _by_kv_head(k, kv_heads), _by_kv_head(v, kv_heads)
        dq, dk, dv = q.new_empty(q.shape), torch.zeros_like(keys), torch.zeros_like(values)
        delta = (dout.float() * out).sum(-1, keepdim=True)
        for rows, seen in self._tiles(len(q), len(k), offset):
            queries, grad = _by_kv_head(q[rows], kv_heads) * self.scale, _by_kv_head(dout[rows], kv_heads)
            scores = self._scores(queries, keys[:, seen])
            dscores = grad.bmm(values[:, seen].mT).sub_(_by_kv_head(delta[rows], kv_heads))
            if self.softcap:
                dscores.mul_(1 - (scores / self.softcap).square_())
            self._hide(scores, rows, seen, offset)
            weights = scores.sub_(_by_kv_head(lse[rows, :, None], kv_heads)).exp_()
            dscores.mul_(weights)
            dv[:, seen] += weights.mT.bmm(grad)
            dk[:, seen] += dscores.mT.bmm(queries)
            dq[rows] = _by_token(dscores.bmm(keys[:, seen]).mul_(self.scale), heads)
        return dq, dk.transpose(0, 1).to(k.dtype), dv.transpose(0, 1).to(v.dtype)

    def _window_cuts(self, q: Tensor, offset: int) -> bool:
        """Return True if the sliding window hides any key of this block from a query."""
        return self.window is not None and offset + len(q) > self.window

    def _tiles(self, queries: int, keys: int, offset: int) -> Iterator[tuple[slice, slice]]:
        for start in range(0, queries, self.TILE):
            stop = min(start + self.TILE, queries)
            first = max(0, offset + start - self.window + 1) if self.window else 0
            yield slice(start, stop), slice(first, min(keys, offset + stop))

    def _scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores = queries.bmm(keys.mT)
        if self.softcap:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores

    def _hide(self, scores: Tensor, rows: slice, seen: slice, offset: int) -> None:
        """Mask the two edges of a tile: keys after a query, and keys that its window has left behind."""
        count, width = rows.stop - rows.start, seen.stop - seen.start
        tile = scores.view(len(scores), -1, count, width)
        lead = offset + rows.start - seen.start  # from the first key to the first query
        if lead < width - 1:
            tile[..., lead:] += scores.new_full((count, width - lead), -torch.inf).triu_(1)
        if self.window and lead + count > self.window:
            edge = min(count, width)
            tile[..., :edge] += scores.new_full((count, edge), -torch.inf).tril_(lead - self.window)


class CpuFlash(Tiled):
    """torch's fused CPU kernel, in fp32."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        if self._window_cuts(q, offset):
            return super().forward(q, k, v, offset)
        out, lse = compat.cpu_flash(
            *as_batch(q.float(), k.float(), v.float()), 0.0, offset == 0, scale=self.scale
        )
        return from_batch(out).to(q.dtype), from_batch(lse)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        if self._window_cuts(q, offset):
            return super().backward(dout, q, k, v, out, lse, offset)
        wide = [tensor.float() for tensor in (dout, q, k, v, out, lse)]
        grads = self._causal_backward(*wide) if offset == 0 else self._fused_backward(*wide, causal=False)
        dq, dk, dv = (grad.to(q.dtype) for grad in grads)
        return dq, dk, dv

    def _causal_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        """Run the backward pass in narrow strips of keys, since the kernel skips hidden keys only by 512."""
        width, dq, parts = max(self.TILE, len(k) // 8), torch.zeros_like(q), []
        for start in range(0, len(k), width):
            rows, keys = slice(start, None), slice(start, start + width)
            part, *rest = self._fused_backward(
                dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], causal=True
            )
            dq[rows] += part
            parts.append(rest)
        dk, dv = map(_join, zip(*parts, strict=True))
        return dq, dk, dv

    def _fused_backward(self, *tensors: Tensor, causal: bool) -> list[Tensor]:
        grads = compat.cpu_flash_backward(*as_batch(*tensors), 0.0, causal, scale=self.scale)
        return [from_batch(grad) for grad in grads]


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    if not cap:
        return x
    return cap * torch.tanh(x / cap)


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """(tokens, heads, dim) -> (kv_heads, group × tokens, dim) in fp32."""
    return x.transpose(0, 1).float().contiguous().view(kv_heads, -1, x.shape[-1])


def _by_token(x: Tensor, heads: int) -> Tensor:
    return x.view(heads, -1, x.shape[-1]).transpose(0, 1)


def as_batch(*tensors: Tensor) -> list[Tensor]:
    """(tokens, heads, ...) -> (1, heads, tokens, ...)"""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def from_batch(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)
