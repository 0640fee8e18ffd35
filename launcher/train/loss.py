"""Cross-entropy fused with the output projection, so that the logits of a whole batch never exist.

A few tokens at a time, the forward pass makes their logits, turns those into their own gradient in
place, and multiplies that out. The backward pass has nothing left to do but hand the results over.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.parallel.matmul import add_matmul, linear, matmul
from launcher.parallel.precision import matmul_dtype
from launcher.parallel.tensor import Vocabulary

_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**28}


@dataclass(frozen=True)
class LossOptions:
    logit_scale: float = 1.0
    softcap: float | None = None
    compile: bool = False


def tokens_at_once(vocab_size: int, device_type: str) -> int:
    return max(1, _LOGITS_AT_ONCE[device_type] // vocab_size // 128) * 128


def linear_cross_entropy(
    hidden: Tensor, vocabulary: Vocabulary, labels: Tensor, factor: float, options: LossOptions
) -> Tensor:
    """`factor` × the summed loss of (tokens, dim) hidden states. Collective over a split vocabulary."""
    inputs = (hidden, vocabulary.weight, vocabulary.bias)
    wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]
    return _Fused.apply(*inputs, labels - vocabulary.first, vocabulary, factor, options, wanted)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        vocabulary: Vocabulary,
        factor: float,
        options: LossOptions,
        wanted: list[bool],
    ) -> Tensor:
        dtype, wide = hidden.dtype, matmul_dtype(hidden.dtype, hidden.device)
        hidden, weight = hidden.to(wide), weight.to(wide)
        dhidden = torch.empty_like(hidden) if wanted[0] else None
        dweight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
        dbias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
        total = hidden.new_zeros((), dtype=torch.float64)
        gain = hidden.new_full((), factor, dtype=torch.float32)
        group = vocabulary.group
        to_gradient = _compiled() if options.compile else _loss_and_gradient

        step = tokens_at_once(vocabulary.widest, hidden.device.type)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = linear(hidden[rows], weight, None if bias is None else bias.to(wide))
            loss, dlogits = to_gradient(
                logits, labels[rows], gain, group, options.logit_scale, options.softcap
            )
            total += loss
            if dhidden is not None:
                dhidden[rows] = matmul(dlogits, weight)
            if dweight is not None:
                add_matmul(dweight, dlogits.T, hidden[rows])
            if dbias is not None:
                dbias += dlogits.sum(0, dtype=torch.float32)
            del logits, dlogits
        ctx.gradients = [None if grad is None else grad.to(dtype) for grad in (dhidden, dweight, dbias)]
        return (total * factor).float()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(upstream) for grad in gradients), *[None] * 5


def _loss_and_gradient(
    logits: Tensor,
    labels: Tensor,
    gain: Tensor,
    group: dist.ProcessGroup | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The summed loss, and `gain` × its gradient. `labels` may fall in another rank's part."""
    x = logits.float()
    if scale != 1:
        x.mul_(scale)
    if softcap:
        slope = 1 - x.div_(softcap).tanh_().square()
        x.mul_(softcap)
    here = ((labels >= 0) & (labels < x.shape[1]))[:, None]
    index = labels.clamp(0, x.shape[1] - 1)[:, None]

    top = x.amax(1, keepdim=True)
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    chosen = (x.gather(1, index) - top) * here
    sums = torch.cat([x.sub_(top).exp_().sum(1, keepdim=True), chosen], dim=1)
    if group is not None:
        dist.all_reduce(sums, group=group)
    mass, chosen = sums[:, :1], sums[:, 1:]

    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, where a scatter would not
        x = (x / mass - (torch.arange(x.shape[1], device=x.device) == labels[:, None]).float()) * gain * scale
    else:
        x.mul_(gain * scale / mass).scatter_add_(1, index, here * (-gain * scale))
    if softcap:
        x.mul_(slope)
    return (mass.log() - chosen).sum(dtype=torch.float64), x.to(logits.dtype)


@cache
def _compiled() -> Any:
    return torch.compile(_loss_and_gradient, dynamic=True)
