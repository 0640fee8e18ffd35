"""A strategy (a mesh, a micro-batch and memory-saving options), and the parameters that its ranks hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from torch import nn

from launcher.batching.micro_batcher import Slicing
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.modeling.spec import ModelSpec
from launcher.optim.groups import choose_rates
from launcher.parallel.fsdp import ReshardPolicy
from launcher.parallel.fsdp_units import choose_units
from launcher.parallel.offload import rounded_size
from launcher.parallel.plan import find
from launcher.parallel.precision import DTYPES
from launcher.planner.blocks import BlockTraces
from launcher.planner.trace import Trace


@dataclass(frozen=True)
class Count:
    """Of parameters, on one rank of a tensor-parallel group."""

    total: float = 0
    trained: float = 0
    by_muon: float = 0
    lora_base: float = 0  # held in the compute dtype

    def __add__(self, other: "Count") -> "Count":
        return Count(
            self.total + other.total,
            self.trained + other.trained,
            self.by_muon + other.by_muon,
            self.lora_base + other.lora_base,
        )


@dataclass(frozen=True)
class Layer:
    block: int | None  # None: the embedding
    unit: Count  # what FSDP gathers for this layer alone
    loose: Count  # what it leaves to the root


@dataclass(frozen=True)
class StageShare:
    """The layers of one place in the pipeline, in the order of the forward pass."""

    place: int
    layers: tuple[Layer, ...]
    root: Count  # with the layers' loose parameters
    everything: Count
    head: Count  # that the loss applies, if the last stage is here
    is_last: bool

    @property
    def blocks(self) -> list[int]:
        return [layer.block for layer in self.layers if layer.block is not None]


class Shares:
    def __init__(self, spec: ModelSpec, config: Config) -> None:
        self.network, self.plan, self.config = spec.network, spec.plan, config
        self.blocks = self.plan.blocks_of(self.network)
        self.embedding = find(self.network, self.plan.embedding)
        self.head = find(self.network, self.plan.head)
        named = dict(self.network.named_parameters())
        self.size = sum(parameter.numel() for parameter in named.values())
        self.by_muon = {
            named[name] for name, rates in choose_rates(spec, config.optim).items() if rates.by_muon
        }
        self.lora_base = {named[name] for name in spec.lora_base}
        self.in_units = _parameters(*choose_units(self.network, self.plan, config.fsdp))
        self.tied = _parameters(self.embedding) & _parameters(self.head)
        self.experts = _parameters(*self.plan.experts_of(self.network))
        self.expert_size = spec.expert_size()
        self.of, self._block = cache(self._of), cache(self._count_block)
        self.pinned_ratio = cache(self._pinned_ratio)

    def _pinned_ratio(self, ranks: int) -> float:
        """Return the factor by which torch's rounding enlarges a rank's shards, if each is pinned alone."""
        shards = [-(-parameter.numel() // ranks) for parameter in self.network.parameters()]
        return sum(map(rounded_size, shards)) / sum(shards)

    def _of(self, tp: int, pp: int, ep: float = 1) -> list[StageShare]:
        """One for each place that differs from those before it, which hold more micro-batches.

        The experts are counted as split `ep` ways.
        """
        spans = [range(len(self.blocks))]
        if pp > 1:
            from launcher.parallel.pipeline import stage_blocks  # slow to import

            spans = stage_blocks(self.network, self.plan, pp, self.config.mesh.stages(pp))
        shares: dict[object, StageShare] = {}
        for place in range(pp):
            blocks = [index for span in spans[place::pp] for index in span]
            if (kind := (len(blocks), place == 0, place == pp - 1)) not in shares:
                shares[kind] = self._share(place, blocks, tp, pp, ep)
        return list(shares.values())

    def _share(self, place: int, blocks: list[int], tp: int, pp: int, ep: float) -> StageShare:
        def vocabulary(parameters: set[nn.Parameter]) -> Count:
            return self._count((p, 1 if len(p) % tp else tp) for p in parameters)

        layers = [self._block(index, tp, ep) for index in blocks]
        if place == 0 and self.blocks:
            table = vocabulary(_parameters(self.embedding))
            # A tie keeps the embedding in the root, unless a pipeline parts it from the head.
            alone = _parameters(self.embedding) & self.in_units or (
                self.tied and pp > 1 and self.config.fsdp.wrap == "block"
            )
            if alone:
                layers.insert(0, Layer(None, unit=table, loose=Count()))
            else:
                layers.insert(0, Layer(None, unit=Count(), loose=table))
        root, head = sum((layer.loose for layer in layers), Count()), Count()
        if place == pp - 1:
            head = vocabulary(_parameters(self.head))
            placed = _parameters(self.head)
            if self.blocks:
                placed |= _parameters(self.embedding, *self.blocks)
            root += self._count((parameter, 1) for parameter in _parameters(self.network) - placed)
            counted = self.tied if pp == 1 and self.blocks else set()  # as the embedding
            root += vocabulary(_parameters(self.head) - counted)
        everything = sum((layer.unit for layer in layers), root)
        return StageShare(place, tuple(layers), root, everything, head, is_last=place == pp - 1)

    def _count_block(self, index: int, tp: int, ep: float) -> Layer:
        block = self.blocks[index]
        split = _parameters(*(find(block, name) for name in self.plan.tensor or ()))
        ways = dict.fromkeys(split, float(tp)) | dict.fromkeys(self.experts, ep)
        parts = [(parameter, ways.get(parameter, 1)) for parameter in block.parameters()]
        unit = self._count(part for part in parts if part[0] in self.in_units)
        return Layer(index, unit, self._count(part for part in parts if part[0] not in self.in_units))

    def _count(self, parts: Iterable[tuple[nn.Parameter, float]]) -> Count:
        sizes = [(parameter, parameter.numel() / ways) for parameter, ways in parts]
        return Count(
            sum(size for _, size in sizes),
            sum(size for parameter, size in sizes if parameter.requires_grad),
            sum(size for parameter, size in sizes if parameter in self.by_muon),
            sum(size for parameter, size in sizes if parameter in self.lora_base),
        )


def _parameters(*modules: nn.Module | None) -> set[nn.Parameter]:
    return {parameter for module in modules if module is not None for parameter in module.parameters()}


@dataclass(frozen=True)
class StateBytes:
    """One rank's shards of what lasts from step to step, and of the gradients."""

    weights: float
    lora_base: float  # the part of the weights that no checkpoint holds
    reference: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Setting:
    config: Config
    shape: MeshShape
    slicing: Slicing
    reshard_policy: ReshardPolicy
    traces: BlockTraces
    shares: Shares

    @property
    def shards(self) -> int:
        return self.shape.shard * self.shape.cp

    @property
    def expert_shards(self) -> int:
        return self.shards * self.shape.tp // self.shape.ep

    def stage_shares(self) -> list[StageShare]:
        """As they are when gathered."""
        return self.shares.of(self.shape.tp, self.shape.pp, self.shape.ep)

    def stored(self, share: StageShare) -> StageShare:
        """The same stage, counted so that a rank stores one part in `shards` of it."""
        return self._counted(share, self.shape.tp)

    def state_bytes(self, share: StageShare) -> StateBytes:
        count, fp32 = self.stored(share).everything, 4 / self.shards
        saved, lora_base = (
            fp32 * (count.total - count.lora_base),
            self.itemsize * count.lora_base / self.shards,
        )
        return StateBytes(
            weights=saved + lora_base,
            lora_base=lora_base,
            reference=saved if self.config.objective.needs_reference else 0,
            gradients=fp32 * count.trained,
            optimizer=fp32 * (2 * count.trained - count.by_muon),
        )

    @property
    def offloads_state(self) -> bool:
        return self.config.offload.parameters and self.traces.cluster.is_gpu

    def fsdp_overrides(self) -> list[str]:
        return [
            f"fsdp.reshard_after_forward={str(self.reshard_policy.reshard_after_forward).lower()}",
            f"fsdp.accumulate={'whole' if self.reshard_policy.whole_gradients else 'sharded'}",
        ]

    def without_experts(self, share: StageShare) -> StageShare:
        return self._counted(share, math.inf)

    def _counted(self, share: StageShare, ways: float) -> StageShare:
        shares = self.shares.of(self.shape.tp, self.shape.pp, ways)
        return next(other for other in shares if other.place == share.place)

    @property
    def tokens(self) -> int:
        """Of a micro-batch on one rank. The ranks of a tensor-parallel group have the same ones."""
        return self.slicing.rows * self.slicing.length // self.shape.cp

    @property
    def itemsize(self) -> int:
        return self.traces.dtype.itemsize

    @property
    def reduce_itemsize(self) -> int:
        return DTYPES[self.config.precision.reduce_dtype].itemsize

    @property
    def hidden_bytes(self) -> float:
        """Of what one block hands to the next."""
        return self.tokens / self.shape.tp * self.traces.spec.width * self.itemsize

    @property
    def stages_here(self) -> int:
        return self.config.mesh.stages(self.shape.pp) // self.shape.pp

    def transfers(self, share: StageShare) -> int:
        """Of a step. A stage sends each micro-batch on and its gradient back, except at the two ends."""
        ends = [share.place == 0, share.is_last].count(True)
        return (2 * self.stages_here - ends) * self.slicing.count

    def block(self, index: int) -> Trace:
        return self.traces.block(index, self.shape, self.config.recompute.mode)

    @property
    def offloads_all_saved(self) -> bool:
        """Uncompiled, recomputation hides all but a block's input from activation offload."""
        return self.config.recompute.mode == "none" or self.traces.compiled

    def parked_bytes(self, index: int) -> float:
        """Return what activation offload takes from a block."""
        if not self.config.offload.activations:
            return 0
        if self.offloads_all_saved:
            return self.block(index).footprint(self.tokens).kept
        return self.hidden_bytes
