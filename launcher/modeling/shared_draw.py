"""First weights that come only whole: each rank draws a share of them, and broadcasts it."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.common import compat, progress
from launcher.common.errors import UsageError
from launcher.modeling.spec import Weights
from launcher.parallel.mesh import local

_PIECE = 2**26  # values that a rank receives at once


def fill_together(
    parameters: Mapping[str, nn.Parameter],
    groups: Sequence[Sequence[str]],
    weights: Weights,
    ranks: dist.ProcessGroup,
    device: torch.device,
) -> None:
    """`groups` are the names that are drawn at once. Collective over `ranks`, which hold these parameters."""
    failure = None
    for first in range(0, len(groups), ranks.size()):
        turn, drawn = groups[first : first + ranks.size()], {}
        for name in turn[ranks.rank()] if ranks.rank() < len(turn) else ():
            shape = parameters[name].shape
            try:
                with progress.working():
                    drawn[name] = weights(name, tuple(slice(0, size) for size in shape))
            except UsageError as error:  # the others are waiting for a value
                failure, drawn[name] = failure or error, torch.zeros(()).expand(shape)
        for owner, group in enumerate(turn):
            for name in group:
                _broadcast(drawn.pop(name, None), parameters[name], owner, ranks, device)
    if failure:
        raise failure


def _broadcast(
    whole: Tensor | None, parameter: nn.Parameter, owner: int, ranks: dist.ProcessGroup, device: torch.device
) -> None:
    part, (rows, *columns) = local(parameter), compat.local_region(parameter)
    step = max(1, _PIECE // max(1, parameter.shape[1:].numel()))
    for start in range(0, len(parameter), step):
        piece = torch.empty(min(step, len(parameter) - start), *parameter.shape[1:], device=device)
        if whole is not None:
            piece.copy_(whole[start : start + step])
        dist.broadcast(piece, group=ranks, group_src=owner)
        low, high = max(rows.start, start), min(rows.stop, start + step)
        if low < high and part.numel():
            part[low - rows.start : high - rows.start].copy_(
                piece[slice(low - start, high - start), *columns]
            )
        progress.tick()
