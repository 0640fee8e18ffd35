"""Ulysses: an all-to-all gives each rank whole rows of some heads to attend over, and another undoes it."""

from collections.abc import Sequence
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
    """Of a weight with an entry for each head, those of the heads that this rank gets."""
    if weight is None:
        return None
    return _padded(weight, 0, ranks).chunk(ranks)[rank]


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    if missing := -x.shape[dim] % multiple:
        return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing))
    return x


def to_whole_rows(x: Tensor, group: str, ranks: int) -> Tensor:
    """(rows, length / ranks, heads, ...) -> (rows, length, heads / ranks, ...)"""
    return all_to_all(x.unflatten(2, (ranks, -1)).movedim(2, 0), group).movedim(0, 1).flatten(1, 2)


def to_all_heads(x: Tensor, group: str, ranks: int) -> Tensor:
    """The inverse of `to_whole_rows`."""
    return all_to_all(x.unflatten(1, (ranks, -1)).movedim(1, 0), group).movedim(0, 2).flatten(2, 3)
