"""torch.compile, block by block: whether a run uses it, and whether TP's traffic then overlaps compute."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from launcher.config.schema import Config
from launcher.errors import UsageError, first_line
from launcher.parallel import compat
from launcher.parallel.mesh import Mesh

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler:
    async_tp: bool = False
    required: bool = True  # otherwise, a block that the compiler fails on runs uncompiled

    def compile(self, block: nn.Module) -> None:
        """Blocks of one class share one graph. Only `forward` is replaced, so FSDP's hooks stay outside."""
        compat.compile_through_side_effects()
        compiled = torch.compile(block.forward, dynamic=False, options={compat.ASYNC_TP: self.async_tp})

        def forward(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if self.required else compat.uncompiled_on_failure():
                return compiled(*args, **kwargs)

        block.forward = forward


def choose_compiler(config: Config, blocks: list[nn.Module], mesh: Mesh) -> Compiler | None:
    """The same on every rank. Collective."""
    wanted = config.train.compile
    if mesh.device.type != "cuda":
        return Compiler() if wanted is True else None
    if not wanted or not blocks:
        return None
    if obstacle := next(filter(None, mesh.world.gather(why_not_compile(mesh.device))), None):
        problem = f"torch.compile does not work on this GPU ({obstacle})"
        cure = "It needs Triton, a C compiler and Python's headers; install them, or set train.compile=false."
        if wanted is True:
            raise UsageError(f"{problem}. {cure}")
        log.warning("%s, so the run is uncompiled and slower. %s", problem, cure)
        return None
    return Compiler(mesh.shape.tp > 1 and _async_tp_works(mesh), required=wanted is True)


@cache
def why_not_compile(device: torch.device) -> str | None:
    """What goes wrong when a small kernel is compiled and run, if anything."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        return first_line(error)
    return None


def _async_tp_works(mesh: Mesh) -> bool:
    """Its GPUs write into each other's memory, so they must be peers on one node. Collective."""
    world, tp, own = mesh.world, mesh.shape.tp, mesh.device.index
    others = set(range(own - own % tp, own - own % tp + tp)) - {own}
    peers = world.per_node % tp == 0 and all(
        torch.cuda.can_device_access_peer(own, other) for other in others
    )
    if not all(world.gather(peers)):
        log.info("TP's traffic does not overlap compute: its GPUs are not peers on one node.")
        return False
    if obstacle := next(filter(None, world.gather(_try_async_tp(mesh))), None):
        log.warning("TP's traffic does not overlap compute: %s", obstacle)
    return not obstacle


def _try_async_tp(mesh: Mesh) -> str | None:
    """Both fused operators against plain collectives, on small whole numbers that any dtype holds."""
    group, ranks = mesh.tp.get_group(), mesh.shape.tp
    generator = torch.Generator().manual_seed(group.rank())
    x, weight = torch.randint(-1, 2, (2, 64, 64), generator=generator).to(mesh.device, torch.float32)
    parts = [torch.empty_like(x) for _ in range(ranks)]
    dist.all_gather(parts, x, group)
    gathered = torch.cat(parts) @ weight
    summed = gathered.clone()
    dist.all_reduce(summed, group=group)
    try:
        compat.enable_symmetric_memory(group)
        _, (first,) = torch.ops.symm_mem.fused_all_gather_matmul(x, [weight], 0, group.group_name)
        second = torch.ops.symm_mem.fused_matmul_reduce_scatter(
            torch.cat(parts), weight, "sum", 0, group.group_name
        )
    except Exception as error:
        return f"symmetric memory does not work here ({first_line(error)})."
    if not (torch.equal(first, gathered) and torch.equal(second, summed.chunk(ranks)[group.rank()])):
        return "torch's fused collectives gave wrong results here."
    return None
