"""The planner's estimate for one config, to set beside what a run on this machine measures."""

from dataclasses import dataclass, replace

from launcher.config.parse import schema_keys
from launcher.config.schema import Config
from launcher.planner.auto import best_mesh
from launcher.planner.cluster import Cluster, present_device
from launcher.planner.memory import Memory
from launcher.planner.search import Planner


@dataclass(frozen=True)
class Estimate:
    device_bytes: int  # the peak of tensors on the fullest device, to compare with `peak_memory_bytes`
    fits: bool  # in the devices, less `plan.reserve`, and in the host's memory
    micro_batch: int  # sequences on one rank
    tokens_per_s: float | None  # of all ranks together; None on CPUs, whose speed the planner does not know
    mfu: float | None  # a fraction, as in a run's metrics; also None on CPUs
    memory: Memory  # the parts of `device_bytes`


def estimate_here(config: Config, ranks: int = 1) -> Estimate:
    """Estimate the memory and speed of `config`, as it stands, on `ranks` of this machine's devices.

    It needs no process group and allocates nothing on a device.
    """
    cluster = Cluster.described(replace(config.plan, device=None), ranks, present_device(config))
    return estimate_on(config, cluster, ranks)


def estimate_on(config: Config, cluster: Cluster, ranks: int) -> Estimate:
    """Estimate the memory and speed of `config`, as it stands, on `ranks` devices of the cluster."""
    planner = Planner(config, cluster, stated=schema_keys())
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
