"""Along which dimension FSDP cuts each parameter."""

from collections.abc import Callable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from launcher.config.targets import import_callable
from launcher.errors import UsageError
from launcher.parallel.mesh import local


def choose_placements(
    network: nn.Module, shard_dim: str, shards: int, reshard: bool | int = True
) -> dict[nn.Parameter, Shard]:
    """FSDP pads the first dimension when the ranks do not divide it, and no other."""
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
    """By whole experts if this rank's share of them goes round, and otherwise by the rows of each."""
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
