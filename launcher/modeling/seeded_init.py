"""First weights for a model that initialises itself in its constructor, without ever holding all of them.

The constructor runs once with every parameter on the meta device. To get values it runs again, seeded,
with one group of parameters real. So any scheme of initialisation holds, and no mesh has a say in it.
"""

import mmap
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from launcher.common.errors import UsageError
from launcher.modeling.spec import Region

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
