"""One way to lay a run out, with all that the trainer would derive from it."""

import math
from dataclasses import dataclass

from launcher.batching.micro_batcher import Slicing
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.parallel.fsdp import ReshardPolicy
from launcher.parallel.precision import DTYPES
from launcher.planner.blocks import BlockTraces
from launcher.planner.shares import Shares, StageShare
from launcher.planner.trace import Trace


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
