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
from launcher.modeling.spec import Region, Weights, full_region
from launcher.parallel.mesh import local

GROUP_SIZE = 2**26  # values; a larger parameter is a group of its own
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE
_PIECE = 2**26  # values that a rank receives at once
_TOKENS_AT_ONCE = 4096


class SeededInit:
    """Initial weights for a model that initialises itself in its constructor, without holding all at once.

    The constructor runs once with every parameter on the meta device. To get values it runs again, seeded,
    with one group of parameters real. So any scheme of initialisation works, and the mesh cannot affect it.
    """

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
        """Run the constructor, and return the network and its parameters in the order of their creation.

        Parameters have no names yet, so `real` picks by that order those that get memory. None picks all.
        """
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
    """Writes NaN to both ends of each `torch.empty` tensor, to detect parameters that stay uninitialised."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        is_empty = func in (torch.empty, torch.empty_like, Tensor.new_empty)
        if is_empty and out.is_floating_point() and out.numel():
            for corner in (0, -1):
                out.detach()[(corner,) * out.ndim] = torch.nan
        return out


class LazyPages(TorchFunctionMode):
    """Makes large new tensors take memory only where they are written.

    A constructor creates a parameter before it can be moved to the meta device. For the experts of a layer,
    `torch.zeros` would write gigabytes, and even `torch.empty` may ask for more than the host has.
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
    """Split the parameters' names, in order, into groups of at most GROUP_SIZE values."""
    groups: list[list[str]] = []
    room = 0
    for name, parameter in network.named_parameters():
        if parameter.numel() > room or not groups:
            groups.append([])
            room = GROUP_SIZE
        groups[-1].append(name)
        room -= parameter.numel()
    return groups


def draw_and_broadcast(
    parameters: Mapping[str, nn.Parameter],
    groups: Sequence[Sequence[str]],
    weights: Weights,
    ranks: dist.ProcessGroup,
    device: torch.device,
) -> None:
    """Fill parameters that can only be drawn unsharded, with each rank drawing some of the groups.

    Each of `groups` names parameters that are drawn at once. Collective over `ranks`, which hold them.
    """
    failure = None
    for first in range(0, len(groups), ranks.size()):
        turn, drawn = groups[first : first + ranks.size()], {}
        own = turn[ranks.rank()] if ranks.rank() < len(turn) else ()
        for name in own:
            shape = parameters[name].shape
            try:
                with progress.working():
                    drawn[name] = weights(name, full_region(shape))
            except UsageError as error:  # the others are waiting for a value
                failure, drawn[name] = failure or error, torch.zeros(()).expand(shape)
        for owner, group in enumerate(turn):
            for name in group:
                _broadcast(drawn.pop(name, None), parameters[name], owner, ranks, device)
    if failure:
        raise failure


def _broadcast(
    values: Tensor | None, parameter: nn.Parameter, owner: int, ranks: dist.ProcessGroup, device: torch.device
) -> None:
    """Send `values` from the rank `owner` in pieces, and keep this rank's shard of them in `parameter`."""
    part, (rows, *columns) = local(parameter), compat.local_region(parameter)
    step = max(1, _PIECE // max(1, parameter.shape[1:].numel()))
    for start in range(0, len(parameter), step):
        piece = torch.empty(min(step, len(parameter) - start), *parameter.shape[1:], device=device)
        if values is not None:
            piece.copy_(values[start : start + step])
        dist.broadcast(piece, group=ranks, group_src=owner)
        low, high = max(rows.start, start), min(rows.stop, start + step)
        if low < high and part.numel():
            overlap = piece[slice(low - start, high - start), *columns]
            part[low - rows.start : high - rows.start].copy_(overlap)
        progress.tick()


def grown_dim(stored: Sequence[int], wanted: Sequence[int], old_vocab_size: int) -> int | None:
    """Return the vocabulary's dimension if the shapes differ only by a larger vocabulary, and else None."""
    if len(stored) != len(wanted):
        return None
    changed = [dim for dim in range(len(stored)) if stored[dim] != wanted[dim]]
    if len(changed) == 1 and stored[changed[0]] == old_vocab_size < wanted[changed[0]]:
        return changed[0]
    return None


@dataclass(frozen=True)
class Grown:
    """A stored tensor with rows for added tokens, which extend it along `dim` to `shape`.

    Each new row is the mean of the old ones, as in transformers' `resize_token_embeddings`.
    """

    read_stored: Callable[[Region], Tensor]
    shape: tuple[int, ...]
    dim: int
    old_vocab_size: int

    def read(self, region: Region) -> Tensor:
        first, last, _ = region[self.dim].indices(self.shape[self.dim])
        parts = []
        if first < self.old_vocab_size:
            parts.append(self.read_stored(self._of_tokens(region, first, min(last, self.old_vocab_size))))
        added = last - max(first, self.old_vocab_size)
        if added > 0:
            parts.append(self._mean[self._of_tokens(region, 0, 1)].repeat_interleave(added, self.dim))
        return torch.cat(parts, self.dim)

    @cached_property
    def _mean(self) -> Tensor:
        """The mean of the stored rows. numpy sums in the same order however many threads a rank has."""
        sums = []
        for first in range(0, self.old_vocab_size, _TOKENS_AT_ONCE):
            last = min(first + _TOKENS_AT_ONCE, self.old_vocab_size)
            part = self.read_stored(self._of_tokens(full_region(self.shape), first, last)).numpy()
            sums.append(part.sum(self.dim, np.float64, keepdims=True))
        return torch.from_numpy(np.sum(sums, axis=0) / self.old_vocab_size).float()

    def _of_tokens(self, region: Region, first: int, last: int) -> Region:
        return *region[: self.dim], slice(first, last), *region[self.dim + 1 :]
