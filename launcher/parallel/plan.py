"""The `ParallelPlan`, in which a model tells the parallel code about its structure."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn


class StandIn(nn.Identity):
    """Keeps the place of a module that another pipeline stage has."""


@dataclass(frozen=True)
class ParallelPlan:
    """Names the parts of a model that the techniques act on.

    Submodules go by their dotted names, so that a plan holds for every copy and stage of a model.
    """

    blocks: str | None = None  # the container of the repeated blocks: the unit of FSDP, recompute, compile
    embedding: str | None = None
    head: str | None = None  # a Linear that the loss applies itself; None if the model returns logits

    # Tensor parallelism: how to split each Linear of a block, by its name in the block,
    # and the counts that the degree must divide.
    tensor: Mapping[str, Literal["colwise", "rowwise"]] | None = None
    tensor_units: Mapping[str, int] | None = None

    # Pipeline parallelism: (model, blocks to keep, is first, is last) -> a stage with the same names.
    stage: Callable[[nn.Module, range, bool, bool], nn.Module] | None = None
    stage_obstacle: str | None = None  # why there is no `stage`

    # More for tensor parallelism, by names in a block. The widths of the parts of each fused projection:
    tensor_fused: Mapping[str, tuple[int, ...]] | None = None
    tensor_whole: tuple[str, ...] = ()  # Linears that every rank applies whole, before a column-wise one
    # (layer, degree): tells a layer with a fused projection how many heads are left to it.
    divide_heads: Callable[[nn.Module, int], None] | None = None

    experts: tuple[str, ...] = ()  # the stacks of experts
    tokenwise: tuple[str, ...] = ()  # modules that each TP rank applies whole to its own tokens

    def blocks_of(self, network: nn.Module) -> list[nn.Module]:
        container = find(network, self.blocks)
        if container is None:
            return []
        return [block for block in container.children() if not isinstance(block, StandIn)]

    def experts_of(self, network: nn.Module) -> list[nn.Module]:
        return [stack for name in self.experts if (stack := find(network, name)) is not None]


def find(network: nn.Module, name: str | None) -> nn.Module | None:
    """Return the submodule of that name, or None if the name is None or this pipeline stage lacks it."""
    try:
        module = network.get_submodule(name) if name else None
    except AttributeError:
        return None
    return None if isinstance(module, nn.Identity) else module
