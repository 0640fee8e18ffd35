"""A strategy (a mesh, a micro-batch and memory-saving options), and the parameters that its ranks hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from torch import nn

from launcher.batching.micro_batcher import MicroBatchShape
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.kernels.nf4 import BYTES_PER_VALUE
from launcher.modeling.spec import ModelSpec
from launcher.optim.groups import choose_rates
from launcher.parallel.fsdp import ReshardPolicy
from launcher.parallel.fsdp_units import choose_units
from launcher.parallel.offload import rounded_size
from launcher.parallel.plan import find
from launcher.parallel.precision import DTYPES
from launcher.planner.blocks import BlockTraces
from launcher.planner.trace import Trace

if TYPE_CHECKING:
    from launcher.planner.teacher import TeacherCosts


@dataclass(frozen=True)
class Count:
    """Numbers of parameters on one rank of a tensor-parallel group, before FSDP shards them."""

    total: float = 0
    trained: float = 0
    by_muon: float = 0
    lora_base: float = 0  # frozen for good, and so not held in fp32 or saved
    quantized: float = 0
    quantized_base: float = 0  # those that are both

    def __add__(self, other: "Count") -> "Count":
        return Count(*(own + its for own, its in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Layer:
    block: int | None  # None: the embedding
    unit: Count  # what FSDP gathers for this layer alone
    in_root: Count  # what belongs to FSDP's root unit


@dataclass(frozen=True)
class StageParameters:
    """The parameters of one pipeline rank, with its layers in the order of the forward pass."""

    pp_rank: int
    layers: tuple[Layer, ...]
    root: Count  # FSDP's root unit, including the layers' `in_root`
    everything: Count
    head: Count  # zero unless this is the last stage
    is_last: bool

    @property
    def blocks(self) -> list[int]:
        return [layer.block for layer in self.layers if layer.block is not None]


class Partition:
    """Counts how a model's parameters are divided by pipeline, tensor and expert parallelism."""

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
        self.quantized = {named[name] for name in spec.quantized}
        self.largest_quantized = max((parameter.numel() for parameter in self.quantized), default=0)
        self.in_units = _parameters(*choose_units(self.network, self.plan, config.fsdp))
        self.tied = _parameters(self.embedding) & _parameters(self.head)
        self.experts = _parameters(*self.plan.experts_of(self.network))
        self.expert_size = spec.expert_size()
        self.stages, self._block = cache(self._stages), cache(self._count_block)
        self.pinning_overhead = cache(self._pinning_overhead)

    def _pinning_overhead(self, ranks: int) -> float:
        """Return the factor by which torch's rounding enlarges a rank's shards, if each is pinned alone."""
        shards = [math.ceil(parameter.numel() / ranks) for parameter in self.network.parameters()]
        return sum(map(rounded_size, shards)) / sum(shards)

    def _stages(self, tp: int, pp: int, ep: float = 1) -> list[StageParameters]:
        """Return the parameters of each distinct pipeline rank, with the experts split `ep` ways.

        Of ranks with the same layers only the first is listed, since it holds the most micro-batches.
        """
        spans = [range(len(self.blocks))]
        if pp > 1:
            from launcher.parallel.pipeline import stage_blocks  # slow to import

            spans = stage_blocks(self.network, self.plan, pp, self.config.mesh.stages(pp))
        stages: dict[object, StageParameters] = {}
        for pp_rank in range(pp):
            blocks = [index for span in spans[pp_rank::pp] for index in span]
            kind = len(blocks), pp_rank == 0, pp_rank == pp - 1
            if kind not in stages:
                stages[kind] = self._stage(pp_rank, blocks, tp, pp, ep)
        return list(stages.values())

    def _stage(self, pp_rank: int, blocks: list[int], tp: int, pp: int, ep: float) -> StageParameters:
        def vocabulary(parameters: set[nn.Parameter]) -> Count:
            return self._count((p, 1 if len(p) % tp else tp) for p in parameters)

        layers = [self._block(index, tp, ep) for index in blocks]
        if pp_rank == 0 and self.blocks:
            table = vocabulary(_parameters(self.embedding))
            # A tied embedding stays in the root unit, unless a pipeline separates it from the head.
            alone = _parameters(self.embedding) & self.in_units or (
                self.tied and pp > 1 and self.config.fsdp.wrap == "block"
            )
            if alone:
                layers.insert(0, Layer(None, unit=table, in_root=Count()))
            else:
                layers.insert(0, Layer(None, unit=Count(), in_root=table))
        root, head = sum((layer.in_root for layer in layers), Count()), Count()
        if pp_rank == pp - 1:
            head = vocabulary(_parameters(self.head))
            placed = _parameters(self.head)
            if self.blocks:
                placed |= _parameters(self.embedding, *self.blocks)
            root += self._count((parameter, 1) for parameter in _parameters(self.network) - placed)
            counted = self.tied if pp == 1 and self.blocks else set()  # as the embedding
            root += vocabulary(_parameters(self.head) - counted)
        everything = sum((layer.unit for layer in layers), root)
        return StageParameters(pp_rank, tuple(layers), root, everything, head, is_last=pp_rank == pp - 1)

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
            sum(size for parameter, size in sizes if parameter in self.quantized),
            sum(
                size
                for parameter, size in sizes
                if parameter in self.quantized and parameter in self.lora_base
            ),
        )


def _parameters(*modules: nn.Module | None) -> set[nn.Parameter]:
    return {parameter for module in modules if module is not None for parameter in module.parameters()}


@dataclass(frozen=True)
class StateBytes:
    """The bytes of one rank's shards of the weights, the gradients and the optimizer's state."""

    weights: float
    lora_base: float  # the part of the weights that no checkpoint holds
    reference: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Strategy:
    """One way to run a config on a mesh, with what the trainer would derive from it."""

    config: Config
    shape: MeshShape
    micro_shape: MicroBatchShape
    reshard_policy: ReshardPolicy
    traces: BlockTraces
    partition: Partition
    teacher: "TeacherCosts | None" = None

    @property
    def shards(self) -> int:
        return self.shape.shard * self.shape.cp

    @property
    def expert_shards(self) -> int:
        return self.shards * self.shape.tp // self.shape.ep

    def stages(self) -> list[StageParameters]:
        """Return the parameters of each distinct pipeline rank, as they are once FSDP has gathered them."""
        return self.partition.stages(self.shape.tp, self.shape.pp, self.shape.ep)

    def stored(self, stage: StageParameters) -> StageParameters:
        """Return the stage's counts such that dividing them by `shards` gives what one rank stores."""
        return self._with_experts_split(stage, self.shape.tp)

    def state_bytes(self, stage: StageParameters) -> StateBytes:
        count, fp32 = self.stored(stage).everything, 4 / self.shards
        in_fp32 = count.total - count.lora_base - (count.quantized - count.quantized_base)
        saved = fp32 * in_fp32 + BYTES_PER_VALUE * (count.quantized - count.quantized_base) / self.shards
        lora_base = self.gathered_bytes(Count(count.lora_base, quantized=count.quantized_base)) / self.shards
        return StateBytes(
            weights=saved + lora_base,
            lora_base=lora_base,
            reference=fp32 * in_fp32 if self.config.objective.needs_reference else 0,
            gradients=fp32 * count.trained,
            optimizer=fp32 * (2 * count.trained - count.by_muon),
        )

    def gathered_bytes(self, count: Count) -> float:
        """Return the bytes of these parameters in the form in which FSDP gathers them."""
        return (count.total - count.quantized) * self.itemsize + count.quantized * BYTES_PER_VALUE

    @property
    def offloads_state(self) -> bool:
        return self.config.offload.parameters and self.traces.cluster.is_gpu

    def fsdp_overrides(self) -> list[str]:
        return [
            f"fsdp.reshard_after_forward={str(self.reshard_policy.reshard_after_forward).lower()}",
            f"fsdp.accumulate={'whole' if self.reshard_policy.whole_gradients else 'sharded'}",
        ]

    def without_experts(self, stage: StageParameters) -> StageParameters:
        return self._with_experts_split(stage, math.inf)

    def _with_experts_split(self, stage: StageParameters, ways: float) -> StageParameters:
        stages = self.partition.stages(self.shape.tp, self.shape.pp, ways)
        return next(other for other in stages if other.pp_rank == stage.pp_rank)

    @property
    def tokens(self) -> int:
        """The number of tokens in a rank's micro-batch. A tensor-parallel group shares the same ones."""
        return self.micro_shape.rows * self.micro_shape.length // self.shape.cp

    @property
    def itemsize(self) -> int:
        return self.traces.dtype.itemsize

    @property
    def reduce_itemsize(self) -> int:
        return DTYPES[self.config.precision.reduce_dtype].itemsize

    @property
    def hidden_bytes(self) -> float:
        """The bytes of the hidden states that one block hands to the next."""
        return self.tokens / self.shape.tp * self.traces.spec.width * self.itemsize

    @property
    def stages_per_rank(self) -> int:
        return self.config.mesh.stages(self.shape.pp) // self.shape.pp

    def transfers(self, stage: StageParameters) -> int:
        """Count a step's pipeline sends: each micro-batch on and its gradient back, except at the ends."""
        pipeline_ends = [stage.pp_rank == 0, stage.is_last].count(True)
        return (2 * self.stages_per_rank - pipeline_ends) * self.micro_shape.count

    def block(self, index: int) -> Trace:
        return self.traces.block(index, self.shape, self.config.recompute.mode)

    @property
    def offloads_all_saved(self) -> bool:
        """Whether offload sees all saved activations. Uncompiled recomputation shows it only the input."""
        return self.config.recompute.mode == "none" or self.traces.compiled

    def offloaded_bytes(self, index: int) -> float:
        """Return the bytes of a block's activations that are offloaded to the host."""
        if not self.config.offload.activations:
            return 0
        if self.offloads_all_saved:
            return self.block(index).footprint(self.tokens).kept
        return self.hidden_bytes
