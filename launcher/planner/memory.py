"""Estimates of peak memory on a device and on its host.

A step is replayed by counting bytes, without computing anything. The replay follows FSDP2: what it
prefetches, when it frees, and the buffers that it reduces in.
"""

from collections import Counter
from dataclasses import astuple, dataclass

from torch import Tensor

from launcher.kernels.loss import tokens_at_once
from launcher.modeling.lora.updates import base_linear
from launcher.parallel.device import pins_exact_sizes
from launcher.parallel.fsdp import leaves_experts
from launcher.parallel.offload import LOOKAHEAD, MAX_IN_FLIGHT, MAX_WASTE
from launcher.planner.strategy import Count, Layer, Setting, StageShare
from launcher.planner.trace import Footprint

_ROOT = -1  # the other units go by their place among the layers


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest device, at its fullest."""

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
    """Bytes of the rank that needs the most."""

    offload: int
    checkpoint: int  # the copy of the state from which an asynchronous save writes

    @property
    def total(self) -> int:
        return self.offload + self.checkpoint


def peak_memory(setting: Setting) -> tuple[Memory, HostMemory]:
    """Return the most that any rank holds on its device, and the most that any holds on its host."""
    replays = [_Replay(setting, share) for share in setting.stage_shares()]
    memory = max((replay.step() for replay in replays), key=lambda memory: memory.peak)
    hosts = (host_memory(setting, replay.share, replay.on_host) for replay in replays)
    return memory, max(hosts, key=lambda host: host.total)


def host_memory(setting: Setting, share: StageShare, activations: float) -> HostMemory:
    """Return what a rank of this pipeline stage needs, if it offloads so many bytes of `activations`."""
    config, state = setting.config, setting.state_bytes(share)
    is_gpu = setting.traces.cluster.is_gpu
    offload = activations / (1 - MAX_WASTE)
    if setting.offloads_state:
        # FSDP pins each shard of a weight or a gradient on its own.
        rounding = 1 if pins_exact_sizes() else setting.shares.pinned_ratio(setting.shards * setting.shape.tp)
        offload += rounding * (state.weights + state.gradients) + state.reference + state.optimizer
    checkpoint = 0.0
    if config.checkpointing.mode == "async":
        checkpoint = state.weights - state.lora_base + state.reference + state.optimizer
        if is_gpu and not setting.offloads_state:  # only then is the copy pinned
            checkpoint /= 1 - MAX_WASTE
    return HostMemory(round(offload), round(checkpoint))


class _Ledger:
    def __init__(self) -> None:
        self.held = dict.fromkeys(Memory.__annotations__, 0.0)
        self.total, self.peak, self.at_peak = 0.0, 0.0, dict(self.held)

    def add(self, kind: str, size: float) -> None:
        self.held[kind] += size
        self.total += size
        if self.total > self.peak:
            self.peak, self.at_peak = self.total, dict(self.held)

    def borrow(self, kind: str, size: float) -> None:
        self.add(kind, size)
        self.add(kind, -size)


def _units(share: StageShare) -> dict[int, Count]:
    units = {index: layer.unit for index, layer in enumerate(share.layers) if layer.unit.total}
    return units | {_ROOT: share.root}


class _Fsdp:
    """The weights and gradients of one rank's units."""

    def __init__(self, setting: Setting, share: StageShare, ledger: _Ledger) -> None:
        self.setting, self.ledger = setting, ledger
        self.units, self.stored = _units(share), _units(setting.stored(share))
        # Experts that a rank holds whole are copied into place, with no buffer to gather them in.
        self.sent = _units(share if setting.expert_shards > 1 else setting.without_experts(share))
        self.outside: dict[int, float] = {}  # trained values that FSDP leaves to autograd
        if leaves_experts(setting.config, setting.shape, setting.traces.dtype):
            self.outside = {i: u.trained - self.sent.get(i, Count()).trained for i, u in self.units.items()}
            self.units = self.stored = self.sent
        self.visited: set[int] = set()
        self.offloaded = setting.offloads_state
        self.arriving: set[int] = set()
        self.whole: Counter[int] = Counter()  # bytes of gathered weights
        self.accumulated: set[int] = set()
        self.reduced: dict[int, float] = {}  # bytes of sharded gradients
        self.last_gather = self.last_reduction = 0.0  # each buffer lives until the next unit needs one

    def prefetch(self, indices: range) -> None:
        if self.setting.shards == 1:
            return
        for index in indices:
            if index in self.units and index not in self.arriving and not self.whole[index]:
                self.arriving.add(index)
                self.ledger.add("buffers", self._arriving_bytes(index))

    def gather(self, index: int, *, forward: bool) -> None:
        if index not in self.units or self.whole[index]:
            return
        self.prefetch(range(index, index + 1))
        self.release_gather()
        self.whole[index] = self._bytes(index)
        self.ledger.add("parameters", self.whole[index])
        if index in self.arriving:
            self.arriving.remove(index)
            self.last_gather = self._arriving_bytes(index)
        if not forward:
            self.release_gather()

    def free(self, index: int) -> None:
        self.ledger.add("parameters", -self.whole.pop(index, 0))

    def add_outside(self, index: int) -> None:
        """Autograd keeps the first gradient of such a value, and adds the later ones to it."""
        if index in self.visited:
            self.ledger.add("gradients", -self.outside.get(index, 0) * self.setting.itemsize)
        self.visited.add(index)

    def accumulate(self, index: int) -> None:
        """Add the gradient that a backward pass has left to the whole one, in the dtype of reduction."""
        trained, setting = self.units.get(index, Count()).trained, self.setting
        if index not in self.accumulated:
            self.accumulated.add(index)
            if setting.reduce_itemsize == setting.itemsize:
                return
            self.ledger.add("gradients", trained * setting.reduce_itemsize)
        self.ledger.add("gradients", -trained * setting.itemsize)

    def reduce(self, index: int, *, last: bool) -> None:
        """Of the accumulated gradient if there is one, or else of what the backward pass has left."""
        trained, setting, ledger = self.units.get(index, Count()).trained, self.setting, self.ledger
        if not trained:
            return
        self.release_reduction()
        self.last_reduction = trained * setting.reduce_itemsize
        ledger.add("buffers", self.last_reduction)
        if index in self.accumulated:
            self.accumulated.remove(index)
            ledger.add("gradients", -self.last_reduction)
        else:
            ledger.add("gradients", -trained * setting.itemsize)
        shard = self.stored[index].trained * 4 / setting.shards
        ledger.borrow("buffers", shard * (2 if setting.shards == 1 else 1))  # a lone rank divides into a copy
        ledger.add("gradients", -self.reduced.pop(index, 0))
        # Even under offload, a replica keeps its sum on the device until the all-reduce.
        if not self.offloaded or (setting.shape.replicate > 1 and not last):
            self.reduced[index] = shard
            ledger.add("gradients", shard)

    def release_gather(self) -> None:
        self.ledger.add("buffers", -self.last_gather)
        self.last_gather = 0

    def release_reduction(self) -> None:
        self.ledger.add("buffers", -self.last_reduction)
        self.last_reduction = 0

    def _arriving_bytes(self, index: int) -> int:
        return int(self.sent.get(index, Count()).total * self.setting.itemsize)

    def _bytes(self, index: int) -> int:
        return int(self.units[index].total * self.setting.itemsize)


class _Replay:
    def __init__(self, setting: Setting, share: StageShare) -> None:
        self.setting, self.share, self.ledger = setting, share, _Ledger()
        self.fsdp = _Fsdp(setting, share, self.ledger)
        self.is_gpu = setting.traces.cluster.is_gpu
        self.footprints = [self._footprint(layer) for layer in share.layers]
        self.parked = [self._parked(layer) for layer in share.layers]
        self.on_host = 0.0  # bytes of offloaded activations

    def step(self) -> Memory:
        """Two micro-batches stand for all: the first, and one that finds gradients already there."""
        setting = self.setting
        self._hold_state()
        if setting.shape.pp > 1:
            self._pipeline()
        else:
            if setting.slicing.count > 1:
                policy = setting.reshard_policy
                self._forward()
                self._backward(keep=policy.reshard_after_forward is False, reduce=not policy.whole_gradients)
            self._forward()
            self._backward(keep=False, reduce=True, last=True)
            self.on_host += sum(self.parked)
        if matrices := setting.shares.by_muon:
            # A whole matrix in fp32: the parts that are sent, it, its two iterates, the parts that return.
            self.ledger.borrow("optimizer", 5 * 4 * max(map(self._muon_size, matrices)))
        return Memory(**{kind: round(size) for kind, size in self.ledger.at_peak.items()})

    def _muon_size(self, matrix: Tensor) -> float:
        """A rank orthogonalises its own experts, if it holds them whole."""
        ranks = self.setting.expert_shards * self.setting.shape.ep
        if matrix.ndim == 3 and len(matrix) % ranks == 0:
            return matrix.numel() / ranks
        return matrix.numel()

    def _hold_state(self) -> None:
        if not self.setting.offloads_state:
            state = self.setting.state_bytes(self.share)
            self.ledger.add("parameters", state.weights + state.reference)
            self.ledger.add("optimizer", state.optimizer)
        self.ledger.add("buffers", self._offload_traffic())

    def _pipeline(self) -> None:
        """torch keeps a stage's weights and gradients whole, and a buffer for each transfer of a step."""
        setting, place, pp = self.setting, self.share.place, self.setting.shape.pp
        count, stages = setting.slicing.count, setting.stages_here
        self.ledger.add("buffers", setting.transfers(self.share) * setting.hidden_bytes)
        ahead: float = pp - place  # micro-batches under way before the first backward pass
        if stages > 1:
            ahead = (pp + 2 * (pp - 1 - place) + 1) / stages
        kept = sum(footprint.kept for footprint in self.footprints) - sum(self.parked)
        for under_way in (min(ahead, count), min(ahead, count - 1)):
            self.ledger.add("activations", (under_way - 1) * kept)
            self._forward()
            self._backward(keep=True, reduce=False)
            self.ledger.add("activations", -(under_way - 1) * kept)
        for index in sorted(self.fsdp.units):
            self.fsdp.free(index)
            self.fsdp.reduce(index, last=True)
        self.on_host += min(ahead, count) * sum(self.parked)

    def _forward(self) -> None:
        setting, fsdp, ledger = self.setting, self.fsdp, self.ledger
        ahead, reshard = setting.config.fsdp.forward_prefetch, setting.reshard_policy.reshard_after_forward
        fsdp.gather(_ROOT, forward=True)
        for index, footprint in enumerate(self.footprints):
            fsdp.gather(index, forward=True)
            fsdp.prefetch(range(index + 1, index + 1 + ahead))
            ledger.borrow("activations", footprint.forward)
            ledger.add("activations", footprint.kept - self.parked[index])
            if reshard is not False:
                fsdp.free(index)
                ledger.add("parameters", self._resharded(index))
        if self.share.is_last:
            ends = self._ends()
            ledger.borrow("activations", ends.forward)
            ledger.borrow("activations", ends.kept + self._loss())
        fsdp.release_gather()

    def _backward(self, *, keep: bool, reduce: bool, last: bool = False) -> None:
        setting, share, fsdp, ledger = self.setting, self.share, self.fsdp, self.ledger
        behind, itemsize = setting.config.fsdp.backward_prefetch, setting.itemsize

        def finish(index: int) -> None:
            fsdp.add_outside(index)
            if index in fsdp.accumulated or not reduce:
                fsdp.accumulate(index)
            if not keep:
                fsdp.free(index)
            if reduce:
                fsdp.reduce(index, last=last)

        fsdp.prefetch(range(len(share.layers) - behind, len(share.layers)))
        pending = share.root.trained  # of the root's gradients, those that have not appeared yet
        if share.is_last:
            pending -= share.head.trained
            ledger.add("gradients", share.head.trained * itemsize)
            ledger.borrow("activations", self._ends().backward)
        for index, layer in reversed(list(enumerate(share.layers))):
            footprint = self.footprints[index]
            fsdp.gather(index, forward=False)
            ledger.add("parameters", -self._resharded(index))
            fsdp.prefetch(range(max(0, index - behind), index))
            ledger.add("activations", self.parked[index] - footprint.kept)
            ledger.borrow("activations" if layer.block is not None else "gradients", footprint.backward)
            loose = min(pending, layer.loose.trained)  # a tied embedding adds to the head's
            pending -= loose
            ledger.add("gradients", (layer.unit.trained + loose) * itemsize)
            finish(index)
        ledger.add("gradients", pending * itemsize)
        finish(_ROOT)
        fsdp.release_reduction()

    def _footprint(self, layer: Layer) -> Footprint:
        setting = self.setting
        if layer.block is not None:
            return setting.block(layer.block).footprint(setting.tokens)
        # Under tensor parallelism, the embedding's gradient is made whole and then cut.
        embedding, table = setting.shares.embedding, (layer.unit + layer.loose).trained
        hidden, gradient = setting.hidden_bytes, table
        if embedding and table and (whole := sum(p.numel() for p in embedding.parameters())) != table:
            gradient += whole
        return Footprint(hidden, hidden, gradient * setting.itemsize + hidden)

    def _parked(self, layer: Layer) -> float:
        if layer.block is None or not self.is_gpu:  # on a CPU, offload frees nothing
            return 0
        return self.setting.parked_bytes(layer.block)

    def _ends(self) -> Footprint:
        return self.setting.traces.ends().footprint(self.setting.tokens / self.setting.shape.tp)

    def _loss(self) -> float:
        """At the height of the fused loss, which has a chunk of logits and the head's gradient in fp32."""
        setting, head = self.setting, base_linear(self.setting.shares.head)
        if head is None:
            return 0
        vocabulary, tp = -(-head.out_features // setting.shape.tp), setting.shape.tp
        narrow, wide = setting.itemsize, setting.traces.matmul_dtype.itemsize
        weight, hidden = vocabulary * head.in_features, setting.tokens * head.in_features
        gradient = weight if head.weight.requires_grad else 0
        at_once = tokens_at_once(vocabulary, setting.traces.cluster.device_type)
        logits = min(setting.tokens, at_once) * vocabulary

        held = hidden * (narrow + wide) + gradient * 4
        if tp > 1:
            held += hidden * narrow  # gathered from the group
        if wide != narrow:
            held += (hidden + weight) * wide
        briefly = logits * 4
        if setting.traces.compiled:  # one kernel reads the logits and writes their gradient
            briefly = logits * 2 * wide
        elif wide != 4:
            briefly += logits * 2 * wide
        if narrow != 4:
            briefly = max(briefly, gradient * narrow)
        return held + briefly

    def _resharded(self, index: int) -> float:
        """What a number for `fsdp.reshard_after_forward` leaves of a unit between the passes."""
        ways = self.setting.reshard_policy.reshard_after_forward
        if isinstance(ways, bool):
            return 0
        return self.fsdp.units.get(index, Count()).total * self.setting.itemsize / ways

    def _offload_traffic(self) -> float:
        """Activations on their way to the host, or back ahead of their use."""
        if not self.share.blocks:
            return 0
        setting, block = self.setting, self.share.blocks[0]
        storages = setting.block(block).storages if setting.offloads_all_saved else 1
        moving = min(MAX_IN_FLIGHT if self.is_gpu else LOOKAHEAD, storages * len(self.share.blocks))
        return moving * setting.parked_bytes(block) / max(1, storages)
