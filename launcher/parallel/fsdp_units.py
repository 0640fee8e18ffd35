"""How FSDP divides a model: which modules it gathers as one unit, and along which dimension it shards."""

from collections import Counter
from collections.abc import Callable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from launcher.common.errors import UsageError
from launcher.config.schema import FsdpConfig
from launcher.config.targets import import_callable
from launcher.parallel.mesh import local
from launcher.parallel.plan import ParallelPlan, find


def choose_placements(
    network: nn.Module, shard_dim: str, shards: int, reshard: bool | int = True
) -> dict[nn.Parameter, Shard]:
    """Return the dimension along which each parameter is sharded, as `fsdp.shard_dim` says.

    FSDP pads the first dimension when the ranks do not divide it, but no other.
    """
    choose = _chooser(shard_dim, shards)
    placements = {}
    for name, parameter in network.named_parameters():
        if parameter.ndim == 0:
            raise UsageError(f"FSDP cannot shard the scalar parameter {name}; give it the shape (1,).")
        placement = choose(parameter) or Shard(0)
        what = f"fsdp.shard_dim={shard_dim} gives {placement!r} for {name} of shape {tuple(parameter.shape)}"
        if not isinstance(placement, Shard) or not -parameter.ndim <= placement.dim < parameter.ndim:
            raise UsageError(f"{what}; return Shard(d) for one of its dimensions, or None.")
        dim = placement.dim % parameter.ndim
        if not _can_cut(parameter, dim, shards):
            raise UsageError(f"{what}, which {shards} ranks cannot cut evenly there; return None for it.")
        placements[parameter] = Shard(dim)
    if not isinstance(reshard, bool) and any(placement.dim for placement in placements.values()):
        raise UsageError(
            f"torch cannot combine fsdp.reshard_after_forward={reshard} with "
            f"fsdp.shard_dim={shard_dim}; use true or false, or fsdp.shard_dim=first."
        )
    return placements


def place_experts(mesh: DeviceMesh, parameter: nn.Parameter) -> Shard:
    """Shard by whole experts if the ranks divide this rank's share of them, and otherwise by rows."""
    shards, share = mesh.size(mesh.ndim - 1), local(parameter)
    if len(share) % shards and share.ndim > 1 and share.shape[1] % shards == 0:
        return Shard(1)
    return Shard(0)


def _can_cut(parameter: nn.Parameter, dim: int, shards: int) -> bool:
    tensor_parallel = isinstance(parameter, DTensor) and parameter.placements[0].is_shard(dim)
    return dim == 0 or (local(parameter).shape[dim] % shards == 0 and not tensor_parallel)


def _chooser(shard_dim: str, shards: int) -> Callable[[nn.Parameter], object]:
    def largest(parameter: nn.Parameter) -> Shard | None:
        dim = max(range(parameter.ndim), key=parameter.size)
        return Shard(dim) if _can_cut(parameter, dim, shards) else None

    if shard_dim == "first":
        return lambda parameter: None
    if shard_dim == "largest":
        return largest
    return import_callable("fsdp.shard_dim", shard_dim)


def choose_units(network: nn.Module, plan: ParallelPlan, config: FsdpConfig) -> list[nn.Module]:
    """Return FSDP's units in forward order, each before its own parts. The root takes the rest."""
    candidates = _candidates(network, plan)
    if config.wrap == "root":
        return []
    if config.wrap == "block":
        whole = [find(network, plan.embedding), *plan.blocks_of(network)]
        return [module for module in candidates if module in whole]
    if config.wrap == "size":
        return _by_size(candidates, config.wrap_min_params)
    return [module for module in candidates if type(module).__name__ in _class_names(config)]


def check_class_names(network: nn.Module, plan: ParallelPlan, config: FsdpConfig) -> None:
    if config.wrap in ("root", "block", "size"):
        return
    present = {type(module).__name__ for module in _candidates(network, plan)}
    if missing := _class_names(config) - present:
        raise UsageError(
            f"fsdp.wrap={config.wrap}: no class named {min(missing)} can be a unit in this model; "
            f"use {', '.join(['block', 'root', 'size', *sorted(present)])}."
        )


def _class_names(config: FsdpConfig) -> set[str]:
    return {name.strip() for name in config.wrap.split(",")}


def _candidates(network: nn.Module, plan: ParallelPlan) -> list[nn.Module]:
    """Return the modules that can be units: their `forward` runs, and they share no weight with another."""
    uses = count_uses(network)
    tops = [find(network, plan.embedding), *plan.blocks_of(network)]
    return [
        module
        for top in tops
        if top is not None
        for module in top.modules()
        if type(module).forward is not nn.Module.forward
        and (own := count_uses(module))
        and all(uses[parameter] == count for parameter, count in own.items())
    ]


def count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _by_size(candidates: list[nn.Module], least: int) -> list[nn.Module]:
    """Return, from the leaves up, each module that has `least` parameters which no smaller unit has taken."""
    taken: set[nn.Parameter] = set()
    units = []
    for module in reversed(candidates):
        free = set(module.parameters()) - taken
        if sum(parameter.numel() for parameter in free) >= least:
            taken |= free
            units.append(module)
    return units[::-1]
