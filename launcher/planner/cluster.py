"""The devices that a plan is for."""

from dataclasses import dataclass, replace

import torch

from launcher.common.errors import UsageError
from launcher.config.commands import PlanConfig
from launcher.config.schema import Config, PrecisionConfig
from launcher.parallel.fsdp import own_memory
from launcher.parallel.precision import dtype_on
from launcher.tracking.performance import GPUS, Gpu, find_gpu

GIB = 2**30
_NAMED = {gpu.name.lower().replace(" ", "_"): gpu for gpu in GPUS}

# Nominal rather than measured, so that `mesh=auto` makes the same choice every time.
_CPU = Gpu("cpu", 0.1, 0.1, 0, link=2, network=1, capability=(0, 0))
_UNLISTED = Gpu("", 150, 30, 0, link=32, network=3, capability=(0, 0))


@dataclass(frozen=True)
class Cluster:
    """A kind of device, its memory, and how many of them share a node."""

    gpu: Gpu
    memory: int  # bytes of one device
    per_node: int

    @classmethod
    def from_plan(cls, plan: PlanConfig, world: int | None, present: torch.device) -> "Cluster":
        """Return the cluster that the `plan` keys describe. By default its devices are like `present`."""
        name = (plan.device or present.type).lower()
        if name == "cpu":
            per_node = plan.per_node or world or 1
            cluster = cls.like(torch.device("cpu"), min(per_node, world or per_node))
        elif plan.device is None:
            cluster = cls.like(present, plan.per_node or torch.cuda.device_count())
        elif name in _NAMED:
            gpu = _NAMED[name]
            cluster = cls(gpu, int(gpu.memory_gib * GIB), plan.per_node or gpu.per_node)
        else:
            raise UsageError(
                f"plan.device={plan.device} is not known; use one of cpu, {', '.join(_NAMED)}. "
                "For another, name the nearest and set plan.memory_gib."
            )
        if plan.memory_gib:
            return replace(cluster, memory=int(plan.memory_gib * GIB))
        return cluster

    @classmethod
    def like(cls, device: torch.device, per_node: int) -> "Cluster":
        """Return a cluster of devices like this one."""
        gpu = _CPU
        if device.type == "cuda":
            name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
            gpu = replace(find_gpu(name) or _UNLISTED, name=name, capability=capability)
        return cls(gpu, own_memory(device, per_node), per_node)

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not _CPU

    @property
    def device_type(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    def dtype(self, precision: PrecisionConfig) -> torch.dtype:
        if self.is_gpu:
            return dtype_on(precision, self.gpu.capability, self.gpu.name)
        return dtype_on(precision, None, "a CPU")

    def peak_flops(self, dtype: torch.dtype) -> float:
        """Return the nominal FLOP/s of one device, against which MFU is measured."""
        return 1e12 * (self.gpu.fp32_tflops if dtype == torch.float32 else self.gpu.tflops)


def present_device(config: Config) -> torch.device:
    """Return the kind of device on which this machine would train."""
    return torch.device("cuda" if config.run.device != "cpu" and torch.cuda.is_available() else "cpu")
