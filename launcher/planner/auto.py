"""The planner applied to one fixed config: the choice of `mesh=auto`, and estimates of memory and speed."""

from dataclasses import dataclass, replace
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
    from launcher.planner.memory import Memory
    from launcher.planner.search import Planner


def choose_mesh(config: Config, world: World) -> MeshShape:
    """Collective. Rank 0 chooses for all, from nominal figures, so the same devices get the same mesh."""
    if not config.mesh.planned or world.size == 1:
        return config.mesh.fit(world.size, world.per_node)
    cluster = replace(Cluster.like(world.device, world.per_node), memory=device_memory(world))
    return world.on_main(partial(best_mesh, config, cluster, world.size))


def _fixed_planner(config: Config, cluster: Cluster) -> "Planner":
    """Return a planner that may change no key."""
    from launcher.planner.search import Planner  # slow, and most runs never need it

    return Planner(config, cluster, stated=schema_keys())


def best_mesh(config: Config, cluster: Cluster, world: int) -> MeshShape:
    from launcher.planner.search import cheapest_change

    if config.plan.memory_gib:
        cluster = replace(cluster, memory=int(config.plan.memory_gib * GIB))
    planner = _fixed_planner(config, cluster)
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


@dataclass(frozen=True)
class Estimate:
    device_bytes: int  # the peak of tensors on the fullest device, to compare with `peak_memory_bytes`
    fits: bool  # in the devices, less `plan.reserve`, and in the host's memory
    micro_batch: int  # sequences on one rank
    tokens_per_s: float | None  # of all ranks together; None on CPUs, whose speed the planner does not know
    mfu: float | None  # a fraction, as in a run's metrics; also None on CPUs
    memory: "Memory"  # the parts of `device_bytes`


def estimate_here(config: Config, ranks: int = 1) -> Estimate:
    """Estimate the memory and speed of `config`, as it stands, on `ranks` of this machine's devices.

    It needs no process group and allocates nothing on a device.
    """
    cluster = Cluster.described(replace(config.plan, device=None), ranks, present_device(config))
    return estimate_on(config, cluster, ranks)


def estimate_on(config: Config, cluster: Cluster, ranks: int) -> Estimate:
    """Estimate the memory and speed of `config`, as it stands, on `ranks` devices of the cluster."""
    planner = _fixed_planner(config, cluster)
    shape = config.mesh.fit(ranks, min(ranks, cluster.per_node))
    if config.mesh.planned and ranks > 1:
        shape = best_mesh(config, cluster, ranks)
    elif planner.spec.moe:
        shape = config.mesh.with_experts(shape, planner.spec.moe.experts)
    entry = planner.evaluate(planner.setting(config, shape))
    return Estimate(
        device_bytes=entry.memory.peak,
        fits=planner.fits(entry),
        micro_batch=entry.setting.slicing.rows,
        tokens_per_s=entry.tokens_per_s,
        mfu=entry.mfu,
        memory=entry.memory,
    )
