"""torch.compile, block by block: whether a run uses it, and how."""

import logging
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from launcher.config.schema import Config
from launcher.errors import UsageError, first_line
from launcher.parallel import compat
from launcher.parallel.async_tp import async_tp_works, inductor_options
from launcher.parallel.fallback import EagerFallback
from launcher.parallel.mesh import Mesh

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler:
    async_tp: bool = False
    expert_parallel: bool = False
    fallback: EagerFallback | None = None  # without one, a failure to compile is an error

    def compile(self, block: nn.Module) -> None:
        """Blocks of one class share one graph. Only `forward` is replaced, so FSDP's hooks stay outside."""
        compat.compile_through_side_effects()
        if self.expert_parallel:
            compat.compile_data_dependent_shapes()
        if self.fallback:
            block.forward = self.fallback.compile(block.forward)
        else:
            options = inductor_options() if self.async_tp else None
            block.forward = torch.compile(block.forward, dynamic=False, options=options)


def choose_compiler(config: Config, blocks: list[nn.Module], mesh: Mesh) -> Compiler | None:
    """Return how the blocks are to be compiled, or None for eager mode. Collective."""
    wanted = config.train.compile
    if mesh.device.type != "cuda":
        return Compiler(expert_parallel=mesh.shape.ep > 1) if wanted is True else None
    if not wanted or not blocks:
        return None
    if obstacle := mesh.world.first(why_not_compile(mesh.device)):
        problem = f"torch.compile does not work on this GPU ({obstacle})"
        cure = "It needs Triton, a C compiler and Python's headers; install them, or set train.compile=false."
        if wanted is True:
            raise UsageError(f"{problem}. {cure}")
        log.warning("%s, so the run is uncompiled and slower. %s", problem, cure)
        return None
    async_tp = mesh.shape.tp > 1 and async_tp_works(mesh)
    fallback = None if wanted is True else EagerFallback(mesh, inductor_options() if async_tp else None)
    return Compiler(async_tp, mesh.shape.ep > 1, fallback)


@cache
def why_not_compile(device: torch.device) -> str | None:
    """What goes wrong when a small kernel is compiled and run, if anything."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        return first_line(error)
    return None
