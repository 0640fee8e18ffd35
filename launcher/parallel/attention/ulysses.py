"""Ulysses: an all-to-all gives each rank whole rows of some heads to attend over, and another undoes it."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from launcher.parallel import compat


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


def divisible_heads(q: Tensor, k: Tensor, v: Tensor, ranks: int) -> list[Tensor]:
    """Repeat KV heads until the ranks divide them; if they never will, add heads of zeros."""
    heads, kv_heads = q.shape[2], k.shape[2]
    group = heads // kv_heads
    repeats = next((n for n in range(1, group) if group % n == 0 and kv_heads * n % ranks == 0), group)
    if repeats > 1:
        k, v = k.repeat_interleave(repeats, dim=2), v.repeat_interleave(repeats, dim=2)
    if missing := -heads % ranks:
        return [F.pad(x, (0, 0, 0, missing)) for x in (q, k, v)]
    return [q, k, v]


def to_whole_rows(x: Tensor, group: str, ranks: int) -> Tensor:
    """(rows, length / ranks, heads, dim) -> (rows, length, heads / ranks, dim)"""
    return all_to_all(x.unflatten(2, (ranks, -1)).movedim(2, 0), group).movedim(0, 1).flatten(1, 2)


def to_all_heads(x: Tensor, group: str, ranks: int) -> Tensor:
    """The inverse of `to_whole_rows`."""
    return all_to_all(x.unflatten(1, (ranks, -1)).movedim(1, 0), group).movedim(0, 2).flatten(2, 3)
