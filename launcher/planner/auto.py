"""Training with `mesh=auto`: the planner picks the mesh, and every other key stays as it is."""

from dataclasses import replace
from functools import partial

from launcher.config.mesh import MeshShape
from launcher.config.parse import schema_keys
from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.parallel.fsdp import device_memory
from launcher.parallel.world import World
from launcher.planner.cluster import GIB, Cluster


def choose_mesh(config: Config, world: World) -> MeshShape:
    """Collective. Rank 0 chooses for all, from nominal figures, so the same devices get the same mesh."""
    if not config.mesh.planned or world.size == 1:
        return config.mesh.fit(world.size, world.per_node)
    cluster = replace(Cluster.like(world.device, world.per_node), memory=device_memory(world))
    return world.on_main(partial(best_mesh, config, cluster, world.size))


def best_mesh(config: Config, cluster: Cluster, world: int) -> MeshShape:
    from launcher.planner.search import Planner  # only `mesh=auto` waits for it

    if config.plan.memory_gib:
        cluster = replace(cluster, memory=int(config.plan.memory_gib * GIB))
    planner = Planner(config, cluster, stated=schema_keys())
    if entries := planner.best(world, 1):
        return entries[0].setting.shape
    nearest = planner.leanest(world)
    raise UsageError(
        f"mesh=auto finds no mesh that fits: the leanest, {nearest.setting.shape}, needs "
        f"{nearest.memory.peak / GIB:.3g} GiB a device, of {planner.budget / GIB:.3g}. "
        "Put `plan` before the same overrides to see what recompute, offload or more devices would do."
    )
