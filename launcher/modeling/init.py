"""Initial weights that do not depend on the mesh: from a model's constructor, and for added tokens."""

import mmap
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from launcher.common import compat, progress
from launcher.common.errors import UsageError
from launcher.modeling.spec import Region, Weights
from launcher.parallel.mesh import local

GROUP_SIZE = 2**26  # values; a larger parameter is a group of its own
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


class SeededInit:
    def __init__(self, construct: Callable[[], nn.Module], seed: int) -> None:
        self.construct, self.seed = construct, seed
        self.network, made = self._build("", real=())
        numbers = {parameter: number for number, parameter in enumerate(made)}
        self.numbers = {name: numbers.get(p) for name, p in self.network.named_parameters()}
        self.groups = _group(self.network)
        self.values: dict[str, Tensor] = {}

    def __call__(self, name: str, region: Region) -> Tensor:
        if name not in self.values:
            self.values = {}  # freed before the next group is drawn
            self.values = self._draw(next(group for group in self.groups if name in group))
        value = self.values.pop(name)
        if value.is_meta:
            raise UsageError(f"{name} is a copy of another parameter; construct each layer anew instead.")
        if value.isnan().any():
            raise UsageError(f"The constructor leaves {name} uninitialised; give it values there.")
        return value[region].float()

    def _draw(self, group: list[str]) -> dict[str, Tensor]:
        real = {self.numbers[name] for name in group} if len(self.groups) > 1 else None
        with _MarkEmpty():
            network, _ = self._build(group[0], real)
        return {name: network.get_parameter(name).detach() for name in group}

    def _build(self, key: str, real: Container[int | None] | None) -> tuple[nn.Module, list[nn.Parameter]]:
        """Parameters have no names while they are made, so `real` counts them. None makes all real."""
        made: dict[nn.Parameter, None] = {}

        def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
            if parameter not in made and real is not None and len(made) not in real:  # else a tie, or wanted
                parameter = nn.Parameter(parameter.to("meta", torch.float32), parameter.requires_grad)
            made[parameter] = None
            return parameter

        with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(place):  # type: ignore[arg-type]
            torch.default_generator.manual_seed(xxhash.xxh64_intdigest(f"{self.seed}/{key}".encode()))
            return self.construct(), list(made)


class _MarkEmpty(TorchFunctionMode):
    """A NaN at both ends of what `torch.empty` returns shows if it is left so, and touches no other page."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        is_empty = func in (torch.empty, torch.empty_like, Tensor.new_empty)
        if is_empty and out.is_floating_point() and out.numel():
            for corner in (0, -1):
                out.detach()[(corner,) * out.ndim] = torch.nan
        return out


class LazyPages(TorchFunctionMode):
    """A constructor makes a parameter before it can be moved to the meta device.

    For a stack of experts `torch.zeros` would write gigabytes, and even `torch.empty` may ask for more than
    the host has. Here such a tensor takes memory only where it is written.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.zeros, torch.empty) or kwargs:
            return func(*args, **(kwargs or {}))
        like = func(*args, device="meta")
        if func is torch.empty or like.numel() <= GROUP_SIZE:
            with suppress(RuntimeError):  # the allocator's
                return func(*args)
        pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


def _group(network: nn.Module) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, parameter in network.named_parameters():
        if parameter.numel() > room or not groups:
            groups.append([])
            room = GROUP_SIZE
        groups[-1].append(name)
        room -= parameter.numel()
    return groups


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


_TOKENS_AT_ONCE = 4096


def grown_dim(stored: Sequence[int], wanted: Sequence[int], old_vocab_size: int) -> int | None:
    """The dimension of the vocabulary, if a larger one is all that tells the two shapes apart."""
    if len(stored) != len(wanted):
        return None
    changed = [dim for dim in range(len(stored)) if stored[dim] != wanted[dim]]
    if len(changed) == 1 and stored[changed[0]] == old_vocab_size < wanted[changed[0]]:
        return changed[0]
    return None


@dataclass(frozen=True)
class Grown:
    """A stored tensor, extended along `dim` to `shape`."""

    read_stored: Callable[[Region], Tensor]
    shape: tuple[int, ...]
    dim: int
    old_vocab_size: int

    def read(self, region: Region) -> Tensor:
        first, last, _ = region[self.dim].indices(self.shape[self.dim])
        parts = []
        if first < self.old_vocab_size:
            parts.append(self.read_stored(self._of_tokens(region, first, min(last, self.old_vocab_size))))
        if added := len(range(max(first, self.old_vocab_size), last)):
            parts.append(self._mean[self._of_tokens(region, 0, 1)].repeat_interleave(added, self.dim))
        return torch.cat(parts, self.dim)

    @cached_property
    def _mean(self) -> Tensor:
        """numpy adds in one order, however many threads a rank has."""
        whole, sums = tuple(slice(0, size) for size in self.shape), []
        for first in range(0, self.old_vocab_size, _TOKENS_AT_ONCE):
            last = min(first + _TOKENS_AT_ONCE, self.old_vocab_size)
            part = self.read_stored(self._of_tokens(whole, first, last)).numpy()
            sums.append(part.sum(self.dim, np.float64, keepdims=True))
        return torch.from_numpy(np.sum(sums, axis=0) / self.old_vocab_size).float()

    def _of_tokens(self, region: Region, first: int, last: int) -> Region:
        return *region[: self.dim], slice(first, last), *region[self.dim + 1 :]
