"""Placing any model on the mesh. Training, generation and `launcher.sharded` all do it here."""

from torch import nn
from torch.distributed.fsdp import FSDPModule

from launcher.common import compat
from launcher.config.schema import Config
from launcher.kernels.matmul import route_matmuls
from launcher.parallel import fsdp
from launcher.parallel.compiler import Compiler
from launcher.parallel.experts import apply_ep
from launcher.parallel.mesh import Mesh
from launcher.parallel.plan import ParallelPlan
from launcher.parallel.precision import compute_dtype, convert_to_fp8
from launcher.parallel.recompute import apply_recomputation
from launcher.parallel.tensor import apply_tp


def parallelize(
    network: nn.Module,
    plan: ParallelPlan,
    config: Config,
    mesh: Mesh,
    *,
    root: nn.Module | None = None,
    reshard_policy: fsdp.ReshardPolicy | None = None,
    compiler: Compiler | None = None,
    fast_cpu_matmuls: bool = False,
) -> None:
    """Apply every technique that the config and the mesh ask for to `network`, in place. Collective.

    The order below is the only one that works. Context parallelism changes no module, because the `Layout`
    carries it. A pipeline calls this once for each of its stages.

    `root` is the module that will be called, if that is a wrapper around `network`. `reshard_policy` defaults
    to one for the size of `network`. `fast_cpu_matmuls` suits a caller that repeats a few shapes and needs no
    second derivatives.
    """
    dtype = compute_dtype(config.precision, mesh.device)
    if reshard_policy is None:
        size = sum(parameter.numel() for parameter in network.parameters())
        reshard_policy = fsdp.ReshardPolicy.choose(config, mesh.shape, size, fsdp.device_memory(mesh.world))
    blocks = plan.blocks_of(network)

    if config.precision.fp8:
        convert_to_fp8(blocks, fsdp.evenly_gathered(network, config, mesh.shards, reshard_policy))
    if mesh.shape.tp > 1:
        apply_tp(network, plan, mesh.tp)
    if mesh.shape.ep > 1:
        for experts in plan.experts_of(network):
            apply_ep(experts, mesh.experts[1])
    if fast_cpu_matmuls:
        route_matmuls(network, dtype, mesh.device)
    for block in blocks:
        if config.recompute.mode != "none":
            apply_recomputation(block, config.recompute.mode)  # first, so that the compiler sees it
        if compiler:
            compiler.compile(block)
    fsdp.apply_fsdp(network if root is None else root, network, plan, mesh, config, dtype, reshard_policy)
    if blocks_take_expert_hooks(config, compiler):
        _gather_experts_with_blocks(network, plan)


def blocks_take_expert_hooks(config: Config, compiler: Compiler | None) -> bool:
    """Return True if hooks that belong to a layer's experts must be put on the enclosing block.

    A hook on the experts would break a compiled block's graph. A user's block leaves the hooks where they
    are, since it might skip its experts on some ranks.
    """
    return compiler is not None and not config.model.target


def _gather_experts_with_blocks(network: nn.Module, plan: ParallelPlan) -> None:
    """Have FSDP gather each block's experts when the block begins, outside its compiled graph."""
    for block in plan.blocks_of(network):
        for experts in plan.experts_of(network):
            if isinstance(experts, FSDPModule) and experts in block.modules():
                compat.move_fsdp_hooks(experts, block)
