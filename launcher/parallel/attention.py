"""Attention as one custom torch operator, including the ring's communication.

To torch.compile, selective recomputation and fake tensors it is then a single node with known shapes,
whatever the documents in a batch are and however many ranks take part.
"""

from typing import Any

import torch
from torch import Tensor

from launcher.kernels.attention.choice import choose_kernel
from launcher.kernels.attention.tiled import Tiled
from launcher.parallel import ring
from launcher.parallel.ring import Schedule, schedule


def _prepare(
    q: Tensor,
    k: Tensor,
    starts: Tensor,
    group: str | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[ring.Ring, Tiled, Schedule]:
    ranks = ring.Ring(group)
    plan = schedule(starts.cpu().int().numpy().tobytes(), len(starts), ranks.rank, ranks.size, window)
    return ranks, choose_kernel(q, k, scale, window, softcap), plan


@torch.library.custom_op("meshlaunch::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    starts: Tensor,
    group: str | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of causal attention within each document.

    q is (tokens, heads, dim). `starts` marks the documents of the full sequences, and stays on the host. The
    log-sum-exp is (heads, tokens), as the fused kernels have it. A head's sink is merged like one more block
    of keys whose value is zero, so the kernels need not know of it.
    """
    setting = _prepare(q, k, starts, group, scale, window, softcap)
    # The CPU kernel silently misreads a tensor whose last dimension is strided.
    out, lse = ring.forward(*setting, q.contiguous(), k.contiguous(), v.contiguous())
    if sinks is not None:
        out = (out * torch.sigmoid(lse - sinks).unsqueeze(-1)).to(q.dtype)
        lse = torch.logaddexp(lse, sinks.float())
    return out.contiguous(), lse.T.contiguous()


@torch.library.custom_op("meshlaunch::attention_backward", mutates_args=())
def _attention_backward(
    tensors: list[Tensor],
    starts: Tensor,
    group: str | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk and dv. `tensors` are the output's gradient, q, k, v, the output and its log-sum-exp."""
    setting = _prepare(tensors[1], tensors[2], starts, group, scale, window, softcap)
    dout, q, k, v, out, lse = (tensor.contiguous() for tensor in tensors)
    dq, dk, dv = ring.backward(*setting, dout, q, k, v, out, lse.T)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@attention.register_fake
def _attention_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


@_attention_backward.register_fake
def _gradient_shapes(tensors: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[1:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, starts, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, *output, sinks, starts)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, sinks, starts = ctx.saved_tensors
    dsinks = None
    if sinks is not None:
        shares = (sinks - lse.T).exp()  # of each query's attention, (tokens, heads)
        dsinks = -(shares * (dout.float() * out).sum(-1)).sum(0).to(sinks.dtype)
    dqkv = _attention_backward([dout, q, k, v, out, lse], starts, *ctx.options)
    return *dqkv, dsinks, None, None, None, None, None


attention.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("meshlaunch::chunk_starts", mutates_args=())
def chunk_starts(starts: Tensor, size: int) -> Tensor:
    """Return `starts` with each document cut into pieces of `size` tokens.

    It is an operator so that no host code is compiled.
    """
    columns = torch.arange(starts.shape[1], device=starts.device)
    return (columns - (columns * starts).cummax(1).values) % size == 0


chunk_starts.register_fake(lambda starts, size: torch.empty_like(starts))
