"""The planner applied to one fixed config: the choice of `mesh=auto`, and estimates of memory and speed."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from launcher.common.errors import UsageError
from launcher.config.mesh import MeshShape
from launcher.config.parse import schema_keys
from launcher.config.schema import Config
from launcher.parallel.fsdp import device_memory
from launcher.parallel.world import World
from launcher.planner.cluster import GIB, Cluster, present_device

if TYPE_CHECKING:
    from launcher.planner.search import Candidate, Planner


def choose_mesh(config: Config, world: World) -> MeshShape:
    """Return the mesh for this world: the configured one, or the planner's under `mesh=auto`. Collective.

    Rank 0 chooses for all, from nominal figures, so the same devices always get the same mesh.
    """
    if not config.mesh.planned or world.size == 1:
        return config.mesh.fit(world.size, world.per_node)
    cluster = replace(Cluster.like(world.device, world.per_node), memory=device_memory(world))
    return world.run_on_rank0(partial(best_mesh, config, cluster, world.size))


def best_mesh(config: Config, cluster: Cluster, world: int) -> MeshShape:
    """Return the best mesh of `world` devices on which the config fits as it is, or raise UsageError."""
    from launcher.planner.search import cheapest_change

    if config.plan.memory_gib:
        cluster = replace(cluster, memory=int(config.plan.memory_gib * GIB))
    planner = _fixed_planner(config, cluster)
    best = planner.best(world)
    if best:
        return best.strategy.shape
    need = planner.leanest(world).describe_need()
    advice = "Put `plan` before the same overrides to see how many devices it would take."
    change = cheapest_change(planner, world)
    if change:
        advice = f"It fits with {' '.join(change[0])}."
    raise UsageError(f"mesh=auto finds no mesh that fits: {need}. {advice}")


def estimate_here(config: Config, ranks: int = 1) -> "Candidate":
    """Estimate the memory and speed of `config`, as it stands, on `ranks` of this machine's devices.

    It needs no process group and allocates nothing on a device.
    """
    cluster = Cluster.from_plan(replace(config.plan, device=None), ranks, present_device(config))
    return estimate_on(config, cluster, ranks)


def estimate_on(config: Config, cluster: Cluster, ranks: int) -> "Candidate":
    """Estimate the memory and speed of `config`, as it stands, on `ranks` devices of the cluster."""
    planner = _fixed_planner(config, cluster)
    shape = config.mesh.fit(ranks, min(ranks, cluster.per_node))
    if config.mesh.planned and ranks > 1:
        shape = best_mesh(config, cluster, ranks)
    elif planner.spec.moe:
        shape = config.mesh.with_experts(shape, planner.spec.moe.experts)
    return planner.evaluate(shape)


def _fixed_planner(config: Config, cluster: Cluster) -> "Planner":
    """Return a planner that may change no key."""
    from launcher.planner.search import Planner  # slow, and most runs never need it

    return Planner(config, cluster, stated=schema_keys())
