"""Training with `mesh=auto`: the planner picks the mesh, and every other key stays as it is."""

from dataclasses import replace
from functools import partial

from launcher.common.errors import UsageError
from launcher.config.mesh import MeshShape
from launcher.config.parse import schema_keys
from launcher.config.schema import Config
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
    from launcher.planner.advice import cheapest_change  # only `mesh=auto` waits for these
    from launcher.planner.search import Planner

    if config.plan.memory_gib:
        cluster = replace(cluster, memory=int(config.plan.memory_gib * GIB))
    planner = Planner(config, cluster, stated=schema_keys())
    if entries := planner.best(world, 1):
        return entries[0].setting.shape
    nearest = planner.leanest(world)
    advice = "Put `plan` before the same overrides to see how many devices it would take."
    if change := cheapest_change(planner, world):
        advice = f"It fits with {' '.join(change[0])}."
    raise UsageError(
        f"mesh=auto finds no mesh that fits: the leanest, {nearest.setting.shape}, "
        f"needs {planner.needs(nearest)}. {advice}"
    )
