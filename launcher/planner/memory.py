"""Estimates of peak memory on a device and on its host.

A step is replayed by counting bytes, without computing anything. The replay follows FSDP2: what it
prefetches, when it frees, and the buffers that it reduces in.
"""

import math
from collections import Counter
from dataclasses import astuple, dataclass

from torch import Tensor

from launcher.kernels.loss import tokens_at_once
from launcher.modeling.lora.updates import base_linear
from launcher.parallel.device import pins_exact_sizes
from launcher.parallel.fsdp import leaves_experts
from launcher.parallel.offload import LOOKAHEAD, MAX_IN_FLIGHT, MAX_WASTE
from launcher.planner.strategy import Count, Layer, StageParameters, Strategy
from launcher.planner.trace import Footprint

_ROOT = -1  # the other FSDP units are numbered by their layer


@dataclass(frozen=True)
class Memory:
    """The bytes on a device at its peak, by what they hold."""

    parameters: int  # its shard, and whatever is gathered
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # of collectives, and between pipeline stages

    @property
    def peak(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class HostMemory:
    """The bytes of host memory that one rank needs for its tensors."""

    offload: int
    checkpoint: int  # the copy of the state from which an asynchronous save writes

    @property
    def total(self) -> int:
        return self.offload + self.checkpoint


def peak_memory(strategy: Strategy) -> tuple[Memory, HostMemory]:
    """Return the highest device memory of any rank, and the highest host memory of any rank."""
    replays = [_Replay(strategy, stage) for stage in strategy.stages()]
    memory = max((replay.step() for replay in replays), key=lambda memory: memory.peak)
    hosts = (host_memory(strategy, replay.stage, replay.on_host) for replay in replays)
    return memory, max(hosts, key=lambda host: host.total)


def host_memory(strategy: Strategy, stage: StageParameters, activations: float) -> HostMemory:
    """Return the host memory of a rank of this stage, given the bytes of `activations` that it offloads."""
    config, state = strategy.config, strategy.state_bytes(stage)
    is_gpu = strategy.traces.cluster.is_gpu
    offload = activations / (1 - MAX_WASTE)
    if strategy.offloads_state:
        # FSDP pins each shard of a weight or a gradient on its own.
        rounding = (
            1
            if pins_exact_sizes()
            else strategy.partition.pinning_overhead(strategy.shards * strategy.shape.tp)
        )
        offload += rounding * (state.weights + state.gradients) + state.reference + state.optimizer
    if strategy.teacher:
        offload += strategy.teacher.host_bytes(strategy)
    checkpoint = 0.0
    if config.checkpointing.mode == "async":
        checkpoint = state.weights - state.lora_base + state.reference + state.optimizer
        if is_gpu and not strategy.offloads_state:  # only then is the copy pinned
            checkpoint /= 1 - MAX_WASTE
    return HostMemory(round(offload), round(checkpoint))


class _ByteCounter:
    """Counts the bytes in use by kind, and remembers them at their peak."""

    def __init__(self) -> None:
        self.held = dict.fromkeys(Memory.__annotations__, 0.0)
        self.total, self.peak, self.at_peak = 0.0, 0.0, dict(self.held)

    def add(self, kind: str, size: float) -> None:
        self.held[kind] += size
        self.total += size
        if self.total > self.peak:
            self.peak, self.at_peak = self.total, dict(self.held)

    def add_briefly(self, kind: str, size: float) -> None:
        """Count an allocation that is freed at once."""
        self.add(kind, size)
        self.add(kind, -size)


def _units(stage: StageParameters) -> dict[int, Count]:
    units = {index: layer.unit for index, layer in enumerate(stage.layers) if layer.unit.total}
    return units | {_ROOT: stage.root}


class _Fsdp:
    """Counts the weights, gradients and buffers that FSDP holds on one rank."""

    def __init__(self, strategy: Strategy, stage: StageParameters, counter: _ByteCounter) -> None:
        self.strategy, self.counter = strategy, counter
        self.units, self.stored = _units(stage), _units(strategy.stored(stage))
        # Experts that are not sharded are copied into place, with no buffer to gather them in.
        self.sent = _units(stage if strategy.expert_shards > 1 else strategy.without_experts(stage))
        self.unmanaged: dict[int, float] = {}  # counts of trained parameters that FSDP leaves to autograd
        if leaves_experts(strategy.config, strategy.shape, strategy.traces.dtype):
            self.unmanaged = {i: u.trained - self.sent.get(i, Count()).trained for i, u in self.units.items()}
            self.units = self.stored = self.sent
        self.visited: set[int] = set()
        self.arriving: set[int] = set()  # units that are being prefetched
        self.gathered: Counter[int] = Counter()  # bytes of gathered weights
        self.accumulated: set[int] = set()
        self.reduced: dict[int, float] = {}  # bytes of sharded gradients
        self.last_gather = self.last_reduction = 0.0  # each buffer lives until the next unit needs one

    def prefetch(self, indices: range) -> None:
        if self.strategy.shards == 1:
            return
        for index in indices:
            if index in self.units and index not in self.arriving and not self.gathered[index]:
                self.arriving.add(index)
                self.counter.add("buffers", self._arriving_bytes(index))

    def gather(self, index: int, *, forward: bool) -> None:
        if index not in self.units or self.gathered[index]:
            return
        self.prefetch(range(index, index + 1))
        self.release_gather()
        self.gathered[index] = int(self.strategy.gathered_bytes(self.units[index]))
        self.counter.add("parameters", self.gathered[index])
        if index in self.arriving:
            self.arriving.remove(index)
            self.last_gather = self._arriving_bytes(index)
        if not forward:
            self.release_gather()

    def free(self, index: int) -> None:
        self.counter.add("parameters", -self.gathered.pop(index, 0))

    def add_unmanaged(self, index: int) -> None:
        """Free a repeated gradient of parameters outside FSDP, since autograd adds it to the first."""
        if index in self.visited:
            self.counter.add("gradients", -self.unmanaged.get(index, 0) * self.strategy.itemsize)
        self.visited.add(index)

    def accumulate(self, index: int) -> None:
        """Add a backward pass's gradient to the accumulated unsharded one, in the dtype of reduction."""
        trained, strategy = self.units.get(index, Count()).trained, self.strategy
        if index not in self.accumulated:
            self.accumulated.add(index)
            if strategy.reduce_itemsize == strategy.itemsize:
                return
            self.counter.add("gradients", trained * strategy.reduce_itemsize)
        self.counter.add("gradients", -trained * strategy.itemsize)

    def reduce(self, index: int, *, last: bool) -> None:
        """Reduce-scatter a unit's gradient: the accumulated one, or else that of the last backward pass."""
        trained, strategy, counter = self.units.get(index, Count()).trained, self.strategy, self.counter
        if not trained:
            return
        self.release_reduction()
        self.last_reduction = trained * strategy.reduce_itemsize
        counter.add("buffers", self.last_reduction)
        if index in self.accumulated:
            self.accumulated.remove(index)
            counter.add("gradients", -self.last_reduction)
        else:
            counter.add("gradients", -trained * strategy.itemsize)
        shard = self.stored[index].trained * 4 / strategy.shards
        counter.add_briefly(
            "buffers", shard * (2 if strategy.shards == 1 else 1)
        )  # a lone rank divides into a copy
        counter.add("gradients", -self.reduced.pop(index, 0))
        # Even under offload, a replica keeps its sum on the device until the all-reduce.
        if not strategy.offloads_state or (strategy.shape.replicate > 1 and not last):
            self.reduced[index] = shard
            counter.add("gradients", shard)

    def release_gather(self) -> None:
        self.counter.add("buffers", -self.last_gather)
        self.last_gather = 0

    def release_reduction(self) -> None:
        self.counter.add("buffers", -self.last_reduction)
        self.last_reduction = 0

    def _arriving_bytes(self, index: int) -> int:
        return int(self.strategy.gathered_bytes(self.sent.get(index, Count())))


class _Replay:
    """Replays the allocations of one training step on a rank of one pipeline stage."""

    def __init__(self, strategy: Strategy, stage: StageParameters) -> None:
        self.strategy, self.stage, self.counter = strategy, stage, _ByteCounter()
        self.fsdp = _Fsdp(strategy, stage, self.counter)
        self.is_gpu = strategy.traces.cluster.is_gpu
        self.footprints = [self._footprint(layer) for layer in stage.layers]
        self.offloaded = [self._offloaded(layer) for layer in stage.layers]
        self.on_host = 0.0  # bytes of offloaded activations

    def step(self) -> Memory:
        """Replay a step and return its peak.

        Two micro-batches stand for all: the first, and one that finds gradients already there.
        """
        strategy = self.strategy
        self._hold_state()
        if strategy.shape.pp > 1:
            self._pipeline()
        else:
            if strategy.micro_shape.count > 1:
                policy = strategy.reshard_policy
                self._forward()
                self._backward(keep=policy.reshard_after_forward is False, reduce=not policy.whole_gradients)
            self._forward()
            self._backward(keep=False, reduce=True, last=True)
            self.on_host += sum(self.offloaded)
        # Five fp32 copies of an unsharded matrix: the shards sent, itself, two iterates, the shards returned.
        self.counter.add_briefly(
            "optimizer", 5 * 4 * max(map(self._muon_size, strategy.partition.by_muon), default=0)
        )
        return Memory(**{kind: round(size) for kind, size in self.counter.at_peak.items()})

    def _muon_size(self, matrix: Tensor) -> float:
        """Return how many values of a matrix one rank orthogonalises: all, or only its own experts'."""
        ranks = self.strategy.expert_shards * self.strategy.shape.ep
        if matrix.ndim == 3 and len(matrix) % ranks == 0:
            return matrix.numel() / ranks
        return matrix.numel()

    def _hold_state(self) -> None:
        if not self.strategy.offloads_state:
            state = self.strategy.state_bytes(self.stage)
            self.counter.add("parameters", state.weights + state.reference)
            self.counter.add("optimizer", state.optimizer)
        self.counter.add("buffers", self._offload_traffic())
        teacher = self.strategy.teacher
        if teacher:
            self.counter.add("parameters", teacher.resident_bytes(self.strategy, self.stage.is_last))
            self.counter.add("activations", teacher.hidden_bytes(self.strategy) if self.stage.is_last else 0)
            self.counter.add_briefly("buffers", teacher.pass_bytes(self.strategy))

    def _pipeline(self) -> None:
        """Replay a pipelined step. Weights and gradients stay unsharded, and each transfer has a buffer."""
        strategy, pp_rank, pp = self.strategy, self.stage.pp_rank, self.strategy.shape.pp
        count, stages = strategy.micro_shape.count, strategy.stages_per_rank
        self.counter.add("buffers", strategy.transfers(self.stage) * strategy.hidden_bytes)
        ahead: float = pp - pp_rank  # micro-batches in flight before the first backward pass
        if stages > 1:
            ahead = (pp + 2 * (pp - 1 - pp_rank) + 1) / stages
        kept = sum(footprint.kept for footprint in self.footprints) - sum(self.offloaded)
        for in_flight in (min(ahead, count), min(ahead, count - 1)):
            self.counter.add("activations", (in_flight - 1) * kept)
            self._forward()
            self._backward(keep=True, reduce=False)
            self.counter.add("activations", -(in_flight - 1) * kept)
        for index in sorted(self.fsdp.units):
            self.fsdp.free(index)
            self.fsdp.reduce(index, last=True)
        self.on_host += min(ahead, count) * sum(self.offloaded)

    def _forward(self) -> None:
        strategy, fsdp, counter = self.strategy, self.fsdp, self.counter
        ahead, reshard = strategy.config.fsdp.forward_prefetch, strategy.reshard_policy.reshard_after_forward
        fsdp.gather(_ROOT, forward=True)
        for index, footprint in enumerate(self.footprints):
            fsdp.gather(index, forward=True)
            fsdp.prefetch(range(index + 1, index + 1 + ahead))
            counter.add_briefly("activations", footprint.forward)
            counter.add("activations", footprint.kept - self.offloaded[index])
            if reshard is not False:
                fsdp.free(index)
                counter.add("parameters", self._resharded(index))
        if self.stage.is_last:
            outside_blocks = self._outside_blocks()
            counter.add_briefly("activations", outside_blocks.forward)
            counter.add_briefly("activations", outside_blocks.kept + self._loss_bytes())
        fsdp.release_gather()

    def _backward(self, *, keep: bool, reduce: bool, last: bool = False) -> None:
        strategy, stage, fsdp, counter = self.strategy, self.stage, self.fsdp, self.counter
        behind, itemsize = strategy.config.fsdp.backward_prefetch, strategy.itemsize

        def finish(index: int) -> None:
            fsdp.add_unmanaged(index)
            if index in fsdp.accumulated or not reduce:
                fsdp.accumulate(index)
            if not keep:
                fsdp.free(index)
            if reduce:
                fsdp.reduce(index, last=last)

        fsdp.prefetch(range(len(stage.layers) - behind, len(stage.layers)))
        pending = stage.root.trained  # of the root's gradients, those that have not appeared yet
        if stage.is_last:
            pending -= stage.head.trained
            counter.add("gradients", stage.head.trained * itemsize)
            counter.add_briefly("activations", self._outside_blocks().backward)
        for index, layer in reversed(list(enumerate(stage.layers))):
            footprint = self.footprints[index]
            fsdp.gather(index, forward=False)
            counter.add("parameters", -self._resharded(index))
            fsdp.prefetch(range(max(0, index - behind), index))
            counter.add("activations", self.offloaded[index] - footprint.kept)
            counter.add_briefly("activations" if layer.block is not None else "gradients", footprint.backward)
            in_root = min(pending, layer.in_root.trained)  # a tied embedding adds to the head's
            pending -= in_root
            counter.add("gradients", (layer.unit.trained + in_root) * itemsize)
            finish(index)
        counter.add("gradients", pending * itemsize)
        finish(_ROOT)
        fsdp.release_reduction()

    def _footprint(self, layer: Layer) -> Footprint:
        strategy = self.strategy
        if layer.block is not None:
            traced = strategy.block(layer.block).footprint(strategy.tokens)
            dequantized = strategy.partition.largest_quantized * strategy.itemsize  # one weight at a time
            return Footprint(traced.kept, traced.forward + dequantized, traced.backward + dequantized)
        # Under tensor parallelism, the embedding's gradient is computed unsharded and then split.
        embedding, table = strategy.partition.embedding, (layer.unit + layer.in_root).trained
        hidden, gradient = strategy.hidden_bytes, table
        unsharded = sum(p.numel() for p in embedding.parameters()) if embedding else 0
        if table and unsharded != table:
            gradient += unsharded
        return Footprint(hidden, hidden, gradient * strategy.itemsize + hidden)

    def _offloaded(self, layer: Layer) -> float:
        if layer.block is None or not self.is_gpu:  # on a CPU, offload frees nothing
            return 0
        return self.strategy.offloaded_bytes(layer.block)

    def _outside_blocks(self) -> Footprint:
        return self.strategy.traces.outside_blocks().footprint(self.strategy.tokens / self.strategy.shape.tp)

    def _loss_bytes(self) -> float:
        """Return the peak bytes of the fused loss, with a chunk of logits and the head's fp32 gradient."""
        strategy, head = self.strategy, base_linear(self.strategy.partition.head)
        if head is None:
            return 0
        tp = strategy.shape.tp
        vocabulary = math.ceil(head.out_features / tp)
        narrow, wide = strategy.itemsize, strategy.traces.matmul_dtype.itemsize
        weight, hidden = vocabulary * head.in_features, strategy.tokens * head.in_features
        gradient = weight if head.weight.requires_grad else 0
        at_once = tokens_at_once(vocabulary, strategy.traces.cluster.device_type)
        logits = min(strategy.tokens, at_once) * vocabulary

        held = hidden * (narrow + wide) + gradient * 4
        if tp > 1:
            held += hidden * narrow  # gathered from the group
        if wide != narrow:
            held += (hidden + weight) * wide
        transient = logits * 4
        if strategy.traces.compiled:  # one kernel reads the logits and writes their gradient
            transient = logits * 2 * wide
        elif wide != 4:
            transient += logits * 2 * wide
        if strategy.teacher:  # its logits, and uncompiled the terms of the divergence in fp32
            transient += logits * (wide if strategy.traces.compiled else 5 * 4)
        if narrow != 4:
            transient = max(transient, gradient * narrow)
        return held + transient

    def _resharded(self, index: int) -> float:
        """Return a unit's bytes that an integer `fsdp.reshard_after_forward` keeps between the passes."""
        ways = self.strategy.reshard_policy.reshard_after_forward
        if isinstance(ways, bool):
            return 0
        return self.strategy.gathered_bytes(self.fsdp.units.get(index, Count())) / ways

    def _offload_traffic(self) -> float:
        """Return the bytes of activations on their way to the host, or prefetched back from it."""
        if not self.stage.blocks:
            return 0
        strategy, block = self.strategy, self.stage.blocks[0]
        storages = strategy.block(block).storages if strategy.offloads_all_saved else 1
        moving = min(MAX_IN_FLIGHT if self.is_gpu else LOOKAHEAD, storages * len(self.stage.blocks))
        return moving * strategy.offloaded_bytes(block) / max(1, storages)
