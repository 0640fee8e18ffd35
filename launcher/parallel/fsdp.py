"""Applying FSDP (`fully_shard`), and choosing what stays unsharded between the micro-batches of a step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.kernels.nf4 import PACKED
from launcher.parallel.fsdp_units import choose_placements, choose_units, count_uses, place_experts
from launcher.parallel.mesh import Mesh
from launcher.parallel.plan import ParallelPlan, find
from launcher.parallel.precision import DTYPES
from launcher.parallel.world import World


@dataclass(frozen=True)
class ReshardPolicy:
    """What a rank keeps unsharded during a step, which costs memory and saves traffic."""

    reshard_after_forward: bool | int
    whole_gradients: bool  # accumulate them unsharded, and reduce once a step

    @classmethod
    def choose(
        cls, config: Config, shape: MeshShape, parameters: int, memory: int, in_experts: int = 0
    ) -> "ReshardPolicy":
        """Return the policy for a model of that many parameters, of which `in_experts` are in experts.

        `auto` keeps weights and gradients unsharded if they take under a fifth of the device's `memory`.
        """
        unsharded_bytes = ((parameters - in_experts) / shape.tp + in_experts / shape.ep) * (2 + 4) / shape.pp
        short_of_memory = config.offload.parameters or config.recompute.mode == "full"
        has_room = unsharded_bytes < memory / 5 and not short_of_memory
        reshard, accumulate = config.fsdp.reshard_after_forward, config.fsdp.accumulate
        if reshard == "auto":
            reshard = not has_room and (shape.pp == 1 or config.offload.parameters)
        elif not isinstance(reshard, bool):
            reshard = _check_reshard_size(reshard, shape)
        return cls(reshard, accumulate == "whole" or (accumulate == "auto" and has_room))


def device_memory(world: World) -> int:
    """Return the bytes of memory of the rank that has the least. Collective."""
    return -world.all_reduce_max(-own_memory(world.device, world.per_node))


def own_memory(device: torch.device, per_node: int) -> int:
    """Return a GPU's bytes of memory, or one rank's share of the node's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // per_node


def _check_reshard_size(size: int, shape: MeshShape) -> bool | int:
    shards = shape.shard * shape.cp
    key = f"fsdp.reshard_after_forward={size}"
    if shards % size:
        raise UsageError(
            f"{key} does not divide the {shards} ranks that shard; use a divisor, true or false."
        )
    if size in (1, shards):
        return size > 1
    if shape.tp > 1:
        raise UsageError(f"torch cannot combine {key} with mesh.tp; use true or false.")
    return size


def evenly_gathered(
    network: nn.Module, config: Config, shards: int, reshard_policy: ReshardPolicy
) -> set[nn.Parameter]:
    """Return the weights that FSDP can all-gather in a custom format, such as fp8.

    Those are the ones that it does not pad, shard by columns, fetch from the host, or reshard in part.
    """
    if config.offload.parameters or not isinstance(reshard_policy.reshard_after_forward, bool):
        return set()
    placements = choose_placements(network, config.fsdp.shard_dim, shards)
    uses = count_uses(network)  # a new form would end a tie
    return {
        p
        for p, placement in placements.items()
        if placement.dim == 0 and len(p) % shards == 0 and uses[p] == 1
    }


def apply_fsdp(
    root: nn.Module,
    network: nn.Module,
    plan: ParallelPlan,
    mesh: Mesh,
    config: Config,
    dtype: torch.dtype,
    reshard_policy: ReshardPolicy,
) -> None:
    """Shard `root`, which is `network` or calls it. Gradients are summed over ranks, never averaged."""
    reshard = reshard_policy.reshard_after_forward
    placements = choose_placements(network, config.fsdp.shard_dim, mesh.shards, reshard)
    pinned = mesh.device.type != "cpu"
    options: dict[str, Any] = {
        "mesh": mesh.fsdp,
        "shard_placement_fn": placements.__getitem__,
        # Inputs keep their dtype: activations already have the weights', and rotary tables stay in fp32.
        "mp_policy": MixedPrecisionPolicy(
            dtype, DTYPES[config.precision.reduce_dtype], cast_forward_inputs=False
        ),
        "offload_policy": CPUOffloadPolicy(pinned) if config.offload.parameters else OffloadPolicy(),
    }
    units = choose_units(network, plan, config.fsdp)
    stacks = plan.experts_of(network) if mesh.separates_experts else []
    if stacks:
        inside = {module for stack in stacks for module in stack.modules()}
        whole = {*units} - inside | {*stacks}
        tops = [find(network, plan.embedding), *plan.blocks_of(network)]
        units = [module for top in tops if top is not None for module in top.modules() if module in whole]
    if stacks and leaves_experts(config, mesh.shape, dtype):
        options["ignored_params"] = {parameter for stack in stacks for parameter in stack.parameters()}
        units, stacks = [unit for unit in units if unit not in stacks], []
    for unit in reversed(units):
        if unit in stacks:
            own: dict[str, Any] = {
                "mesh": mesh.experts[0],
                "shard_placement_fn": partial(place_experts, mesh.experts[0]),
            }
            fully_shard(unit, reshard_after_forward=bool(reshard), **options | own)
        else:
            fully_shard(unit, reshard_after_forward=reshard, **options)
    fully_shard(root, reshard_after_forward=False, **options)  # its backward pass follows at once

    chain = cast(list[FSDPModule], [root, *units])
    for module in chain:  # none of these recurses
        compat.gather_without_cast(module, PACKED)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        if mesh.device.type == "cpu" and dist.get_backend() == "gloo":
            module.set_custom_all_gather(GlooAllGather())  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(GlooReduceScatter())  # type: ignore[arg-type]
    parts = 2 if stacks else 1  # a block and its experts count as one
    for index, module in enumerate(chain):
        module.set_modules_to_forward_prefetch(chain[index + 1 :][: parts * config.fsdp.forward_prefetch])
    chain = cast(list[FSDPModule], [root, *_backward_order(units)])
    for index, module in enumerate(chain):
        # With an empty list torch would prefetch one unit anyway; a unit's own weights are already there.
        ahead = chain[index + 1 :][: parts * config.fsdp.backward_prefetch]
        module.set_modules_to_backward_prefetch(ahead or [module])


def leaves_experts(config: Config, shape: MeshShape, dtype: torch.dtype) -> bool:
    """Return True if the experts can bypass FSDP, because it has nothing to gather, cast or fetch."""
    is_sole_owner = shape.ep > 1 and shape.ep * shape.pp == shape.size
    return is_sole_owner and dtype == torch.float32 and not config.offload.parameters


def _backward_order(units: list[nn.Module]) -> list[nn.Module]:
    """Return the units in the order in which the backward pass enters them: each before its own parts."""
    order: list[nn.Module] = []
    for unit in reversed(units):
        inside = set(unit.modules())
        order.insert(len(order) - sum(other in inside for other in order), unit)
    return order


def prepare_micro_batch(root: nn.Module, reshard_policy: ReshardPolicy, *, last: bool) -> None:
    """Tell FSDP to postpone to the step's last micro-batch whatever traffic can wait."""
    assert isinstance(root, FSDPModule)
    root.set_requires_gradient_sync(last or not reshard_policy.whole_gradients)
    root.set_requires_all_reduce(last)
    root.set_reshard_after_backward(last or reshard_policy.reshard_after_forward is not False)


def reshard(root: nn.Module) -> None:
    """Free the gathered weights, which a pass without gradients leaves behind to go stale."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


class _GlooCollective:
    """One of FSDP's collectives, made of direct sends.

    gloo's own reduce-scatter is an all-reduce and a slice, which moves twice the bytes, and its all-gather
    goes through a second buffer.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class GlooAllGather(_GlooCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()] = input_tensor
        for to, source in _partners(group):
            _swap(input_tensor, to, parts[source], source, group)


class GlooReduceScatter(_GlooCollective):
    """A reduce-scatter that always sums, which is the only reduction that `apply_fsdp` asks for."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]
        for to, source in _partners(group):
            _swap(parts[to], to, output_tensor, source, group)
            last = (to + 1) % group.size() == group.rank()
            torch.add(total, output_tensor, out=output_tensor if last else total)


def _partners(group: dist.ProcessGroup) -> list[tuple[int, int]]:
    rank, size = group.rank(), group.size()
    return [((rank + shift) % size, (rank - shift) % size) for shift in range(1, size)]


def _swap(sent: Tensor, to: int, received: Tensor, source: int, group: dist.ProcessGroup) -> None:
    for transfer in (group.recv([received], source, 0), group.send([sent], to, 0)):
        transfer.wait()
