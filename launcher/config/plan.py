"""The keys of the `plan` and `verify` commands. A training run ignores them."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from launcher.config.types import Count, Devices, Fraction, Layers, Positive


@dataclass(frozen=True)
class PlanConfig:
    world: Devices | None = None  # None: run.nproc, or else one node
    device: str | None = None  # a GPU's name, or cpu; None: what this machine has
    memory_gib: Positive | None = None  # of one device; None: the device's own
    per_node: Devices | None = None  # devices; None: as that device is usually built
    host_memory_gib: Positive = 1024  # of a node, which is all that offload may fill
    reserve: Fraction = 0.1  # the share of the memory that is kept free of tensors
    top: Count = 10  # entries to list
    json: str | None = None  # a file to write them to
    dry_run: bool = False  # take the first entry's training step on fake ranks


@dataclass(frozen=True)
class VerifyConfig:
    steps: Annotated[int, Ge(2), Le(10_000)] = 3  # the last is taken again after a resume
    layers: Layers | None = None  # cut the model to so many; None: only if it is too large
