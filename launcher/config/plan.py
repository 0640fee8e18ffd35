"""The keys of the `plan` and `verify` commands. A training run ignores them."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from launcher.config.types import Count, Devices, Fraction, Layers, Positive


@dataclass(frozen=True)
class PlanConfig:
    world: Devices | None = None
    """The number of devices in all. With null, it is `run.nproc`, or else one node."""
    device: str | None = None
    """The kind of device, such as `h100`, `a100` or `cpu`. With null, it is what this machine has."""
    memory_gib: Positive | None = None
    """The memory of one device, in GiB. With null, it is that device's own. `mesh=auto` goes by it too."""
    per_node: Devices | None = None
    """The number of devices in a node. With null, it is what is usual for that device."""
    host_memory_gib: Positive = 1024
    """The host memory of a node that offload and asynchronous saves may fill, in GiB. `mesh=auto` goes by it
    too."""
    reserve: Fraction = 0.1
    """The share of a device's memory that tensors may not take. `mesh=auto` goes by it too."""
    top: Count = 10
    """The number of entries to list."""
    json: str | None = None
    """A file to which the list is written as JSON."""
    dry_run: bool = False
    """Whether to take a training step of the first entry, on fake tensors and fake ranks at full scale."""


@dataclass(frozen=True)
class VerifyConfig:
    steps: Annotated[int, Ge(2), Le(10_000)] = 3
    """The number of steps to compare. The last is taken again after a resume."""
    layers: Layers | None = None
    """How many of the model's first blocks to keep. With null, the model is cut only if one process cannot
    hold it."""
