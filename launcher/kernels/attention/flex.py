"""FlexAttention, for what no other fused kernel takes: capped scores, very wide heads, a window in fp32."""

from collections.abc import Callable
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from launcher.common import compat
from launcher.common.compat import why_not_compile
from launcher.kernels.attention.cuda import CudaKernel, to_device
from launcher.kernels.attention.tiled import Gradients, Pair, as_batch, from_batch, soft_cap

_SIDE = 128  # of a tile of the mask


class CudaFlex(CudaKernel):
    """FlexAttention. Its backward pass is only available through autograd, so it repeats the forward pass."""

    NAME = "FlexAttention"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        return q.shape[-1] >= 16 and why_not_compile(q.device) is None

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> Pair:
        return self._forward(q, k, v, packed_mask(bounds, self.window, q.device))

    def backward_packed(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        return self._backward(dout, [q, k, v], out, lse, packed_mask(bounds, self.window, q.device))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        return self._forward(q, k, v, block_mask(len(q), len(k), offset, self.window, q.device))

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        return self._backward(
            dout, [q, k, v], out, lse, block_mask(len(q), len(k), offset, self.window, q.device)
        )

    def _backward(
        self, dout: Tensor, qkv: list[Tensor], out: Tensor, lse: Tensor, mask: BlockMask
    ) -> Gradients:
        with compat.autograd_inside_operator():
            inputs = [tensor.detach().requires_grad_() for tensor in qkv]
            part, part_lse = self._attend(*inputs, mask=mask)
            with torch.no_grad():  # the gradient of the ring's merge, which weighed these keys by their share
                dpart = dout * (part_lse - lse).exp_()[..., None]
                dlse = (dpart * (part - out)).sum(-1)
            dq, dk, dv = torch.autograd.grad((part, part_lse), inputs, (dpart.to(dout.dtype), dlse))
        return dq, dk, dv

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Pair:
        with compat.autograd_inside_operator():  # so that both passes share one compiled graph
            out, lse = self._attend(*(tensor.detach().requires_grad_() for tensor in (q, k, v)), mask=mask)
        return out.detach(), lse.detach()

    def _attend(self, *qkv: Tensor, mask: BlockMask) -> Pair:
        count = len(qkv[0])
        out, lse = _compiled(self.scale, self.softcap)(*map(_pad, qkv), mask)
        return (out, lse) if len(out) == count else (out[:count], lse[:count])


@cache
def _compiled(scale: float, softcap: float | None) -> Callable[..., Pair]:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return soft_cap(score, softcap)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Pair:
        q, k, v = as_batch(q, k, v)
        out, aux = flex_attention(
            q, k, v, capped, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        assert aux.lse is not None
        return from_batch(out), from_batch(aux.lse)

    return torch.compile(attend, fullgraph=True)


@lru_cache(maxsize=64)  # every layer asks again, in both passes
def packed_mask(bounds: tuple[int, ...], window: int | None, device: torch.device) -> BlockMask:
    edges, tokens = torch.tensor(bounds), torch.arange(bounds[-1])
    first = edges[:-1].repeat_interleave(edges.diff())
    return _mask(first.maximum(tokens - (window or len(tokens)) + 1), tokens, len(tokens), device)


@lru_cache(maxsize=256)
def block_mask(queries: int, keys: int, offset: int, window: int | None, device: torch.device) -> BlockMask:
    places = offset + torch.arange(queries)
    first = places - (window or offset + queries) + 1
    return _mask(first.clamp(min=0), places.clamp(max=keys - 1), keys, device)


def _mask(first: Tensor, last: Tensor, keys: int, device: torch.device) -> BlockMask:
    """Return the block mask in which query i sees the keys from first[i] to last[i]."""
    queries, keys = _padded(len(first)), _padded(keys)
    # A query of padding sees what the last real one sees, so that none sees nothing.
    first, last = (torch.cat([end, end[-1].expand(queries - len(end))]).int() for end in (first, last))
    lows, highs = first.view(-1, _SIDE), last.view(-1, _SIDE)
    begins = torch.arange(0, keys, _SIDE)
    touched = (lows.amin(1, True) < begins + _SIDE) & (highs.amax(1, True) >= begins)
    full = (lows.amax(1, True) <= begins) & (highs.amin(1, True) >= begins + _SIDE - 1)

    lists = []  # partial and full tiles by queries, then by keys: how many, and which
    for tiles in (touched & ~full, full, (touched & ~full).T, full.T):
        order = tiles.int().argsort(dim=1, descending=True, stable=True)
        lists += [to_device(x[None, None].int().contiguous(), device) for x in (tiles.sum(1), order)]
    first, last = to_device(first, device), to_device(last, device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    return BlockMask((queries, keys), *lists, (_SIDE, _SIDE), sees)  # type: ignore[call-arg, arg-type]


def _pad(x: Tensor) -> Tensor:
    missing = _padded(len(x)) - len(x)
    return F.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x


def _padded(length: int) -> int:
    """Round a length up to whole tiles, and to at least two. Any other length would be compiled anew."""
    return max(2 * _SIDE, length + -length % _SIDE)
