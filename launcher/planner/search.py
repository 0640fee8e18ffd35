"""The search for the fastest strategies that fit the devices, and advice for when none does."""

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from operator import attrgetter, itemgetter
from typing import Any

from launcher.batching.micro_batcher import MicroBatchShape
from launcher.common.errors import UsageError
from launcher.config.mesh import DIMENSIONS, MeshConfig, MeshShape
from launcher.config.schema import Config, FsdpConfig, OffloadConfig, RecomputeConfig, TrainConfig
from launcher.parallel.fsdp import ReshardPolicy
from launcher.parallel.fsdp_units import choose_placements
from launcher.planner.blocks import BlockTraces, spec_without_data
from launcher.planner.cluster import GIB, Cluster
from launcher.planner.memory import peak_memory
from launcher.planner.speed import estimate_speed
from launcher.planner.strategy import Partition, Strategy
from launcher.planner.teacher import TeacherCosts
from launcher.train.model import check_techniques
from launcher.train.teacher import open_teacher

OFFLOADS = {
    "none": OffloadConfig(),
    "activations": OffloadConfig(activations=True),
    "cpu": OffloadConfig(parameters=True),
    "all": OffloadConfig(parameters=True, activations=True),
}
_RECOMPUTES = [RecomputeConfig("none"), RecomputeConfig("selective"), RecomputeConfig("full")]

# Running out of memory costs more than a slower step, and the prediction can be off. So a strategy that
# fills more than this share of the budget is ranked as if it were slower, by up to the penalty.
COMFORTABLE = 0.8
_PENALTY = 0.1

_FSDP = ("fsdp.reshard_after_forward", "fsdp.accumulate")
_CHECKPOINTING = ("checkpointing.mode",)
_OFFLOAD = ("offload.parameters", "offload.activations")
# The keys that advice may change, in the order of the time that this usually costs. None alters the result.
_CHANGES = (
    ("train.micro_batch",),
    _CHECKPOINTING,
    _FSDP,
    ("recompute.mode",),
    tuple(f"mesh.{name}" for name in (*DIMENSIONS, "ep")),
    _OFFLOAD,
)


class Candidate:
    """A strategy with its estimated speed and memory, on devices where tensors may take `budget` bytes."""

    def __init__(self, strategy: Strategy, budget: int) -> None:
        self.strategy, self.speed = strategy, estimate_speed(strategy)
        self.memory, self.host = peak_memory(strategy)
        cluster, self._host_gib = strategy.traces.cluster, strategy.config.plan.host_memory_gib
        # A CPU's memory also holds what a GPU keeps on its host.
        self.device_bytes = self.memory.peak + (0 if cluster.is_gpu else self.host.total)
        self.budget, self.headroom = budget, budget - self.device_bytes
        self._node_bytes = self.host.total * min(cluster.per_node, strategy.shape.size)
        self.fits_host = self._node_bytes <= self._host_gib * GIB
        self.fits = self.headroom >= 0 and self.fits_host

    @property
    def cost(self) -> float:
        """The step time by which it is ranked, with a penalty for leaving little headroom."""
        tightness = (self.device_bytes / self.budget - COMFORTABLE) / (1 - COMFORTABLE)
        return self.speed.seconds * (1 + _PENALTY * max(0, tightness))

    @property
    def tokens_per_s(self) -> float | None:
        """The estimated throughput of all devices together, or None on CPUs."""
        if not self.strategy.traces.cluster.is_gpu:
            return None
        train = self.strategy.config.train
        return train.largest_batch * train.seq_len / self.speed.seconds

    @property
    def mfu(self) -> float | None:
        """The estimated MFU, with FLOPs counted as a run counts them, or None on CPUs."""
        if self.tokens_per_s is None:
            return None
        strategy, traces = self.strategy, self.strategy.traces
        flops = self.tokens_per_s * traces.spec.flops_per_token(strategy.config.train.seq_len, traces.flops)
        return flops / strategy.shape.size / traces.cluster.peak_flops(traces.dtype)

    def gpu_hours(self, tokens: int) -> float | None:
        """Return the estimated hours of all devices together for so many tokens, or None on CPUs."""
        if self.tokens_per_s is None:
            return None
        return tokens / self.tokens_per_s / 3600 * self.strategy.shape.size

    def describe_need(self) -> str:
        """Return the memory needed and available, for the message that not even the leanest mesh fits."""
        need = f"{self.device_bytes / GIB:.3g} GiB a device, of {self.budget / GIB:.3g}"
        if not self.fits_host:
            limit = f"plan.host_memory_gib={self._host_gib:g}"
            need = f"{self._node_bytes / GIB:,.1f} GiB of a node's host memory, of {limit}"
        return f"the leanest, {self.strategy.shape}, needs {need}"


class Planner:
    """Searches the strategies for one model on one kind of device. It changes no key that is `stated`."""

    def __init__(self, config: Config, cluster: Cluster, stated: Collection[str]) -> None:
        self.config, self.cluster, self.stated = config, cluster, stated
        self.spec = spec_without_data(config)
        check_techniques(self.spec, config, MeshShape())
        self.traces, self.partition = BlockTraces(self.spec, config, cluster), Partition(self.spec, config)
        teacher = open_teacher(config, shapes_only=True)
        self.teacher = TeacherCosts(teacher) if teacher else None
        if teacher:
            self.traces.flops = teacher.added_to(self.traces.flops)
        self.budget = int(cluster.memory * (1 - config.plan.reserve))

    def with_config(self, config: Config, stated: Collection[str]) -> "Planner":
        """Return a planner for other settings of the same model, which shares this one's traces."""
        other = copy.copy(self)
        other.config, other.stated = config, stated
        return other

    def best(self, world: int) -> Candidate | None:
        return next(iter(self.search(world, 1)), None)

    def search(self, world: int, count: int) -> list[Candidate]:
        """Return the `count` best strategies that fit, each with its best micro-batch and reshard policy."""
        shapes = [shape for shape in self.shapes(world) if self._leanest(shape).fits]
        strategies = [strategy for shape in shapes for strategy in self._strategies(shape)]
        timed = [(estimate_speed(strategy).seconds, strategy) for strategy in strategies]
        found: dict[object, Candidate] = {}
        ranked: list[Candidate] = []
        for seconds, strategy in sorted(timed, key=itemgetter(0)):
            if len(ranked) == count and seconds >= ranked[-1].cost:
                break  # no cost is below its step time
            key = (strategy.shape, strategy.config.recompute, strategy.config.offload)
            to_beat = found[key].cost if key in found else math.inf
            if seconds >= to_beat:
                continue
            candidate = Candidate(strategy, self.budget)
            if candidate.fits and candidate.cost < to_beat:
                found[key] = candidate
                ranked = sorted(found.values(), key=attrgetter("cost"))[:count]
        return ranked

    def leanest(self, world: int) -> Candidate:
        """Return the candidate that comes nearest to fitting."""
        candidates = (self._leanest(shape) for shape in self.shapes(world))
        return min(candidates, key=lambda candidate: (not candidate.fits_host, candidate.device_bytes))

    def smallest_world(self, above: int, most: int) -> int | None:
        """Return the smallest world in (`above`, `most`] that fits: full nodes, or a part of one.

        It doubles the size until a world fits, and then tries those that it skipped.
        """
        degrees = [getattr(self._mesh, name) for name in DIMENSIONS]
        unit, per_node = math.prod(n for n in degrees if n != "auto"), self.cluster.per_node
        worlds = [n for n in range(unit, most + 1, unit) if n > above and (n < per_node or not n % per_node)]
        doublings = (n for n in worlds if (n // unit).bit_count() == 1 or n == worlds[-1])
        enough = next(filter(self._any_fits, doublings), 0)
        return next(filter(self._any_fits, (n for n in worlds if enough // 2 < n <= enough)), None)

    def shapes(self, world: int) -> list[MeshShape]:
        """Return the meshes that the trainer accepts. If there is none, raise its error for the simplest."""
        usual = self._mesh.fit(world, self.cluster.per_node)
        divisors = [n for n in range(1, world + 1) if world % n == 0]

        def degrees(name: str) -> list[int]:
            asked = getattr(self._mesh, name)
            if asked != "auto":
                return [asked]
            # A preset's `auto` asks for the technique, and leaves only its degree open.
            wanted = f"mesh.{name}" in self.stated and not self.config.mesh.planned
            if wanted and getattr(self._preset(world), name) > 1:
                return divisors[1:]
            return divisors

        shapes, shards = [], degrees("shard")
        for pp, tp, cp, replicate in product(*map(degrees, ("pp", "tp", "cp", "replicate"))):
            shard, left = divmod(world, pp * tp * cp * replicate)
            if not left and shard in shards and cp <= max(usual.cp, self.config.train.seq_len):
                shapes += [MeshShape(replicate, shard, cp, tp, pp, ep) for ep in self._ep_degrees(shard * cp)]
        refusals = [self._refusal(shape) for shape in shapes]
        if all(refusals):
            raise next(filter(None, refusals))
        return [shape for shape, refusal in zip(shapes, refusals, strict=True) if not refusal]

    def _ep_degrees(self, shards: int) -> list[int]:
        asked, moe = self.config.mesh, self.spec.moe
        if "mesh.ep" in self.stated and asked.ep != "auto":
            return [asked.ep] if shards % asked.ep == 0 else []
        most = math.gcd(shards, moe.experts if moe else 1)
        degrees = [n for n in range(1, most + 1) if most % n == 0]
        if asked.ep == "auto" and not asked.planned:  # the preset asks for the technique
            return degrees[1:] or degrees
        return degrees

    def strategy(self, config: Config, shape: MeshShape) -> Strategy:
        micro_shape = MicroBatchShape.choose(config, shape, self.cluster.device_type)
        reshard_policy = ReshardPolicy.choose(
            config, shape, self.partition.size, self.cluster.memory, self.partition.expert_size
        )
        return Strategy(config, shape, micro_shape, reshard_policy, self.traces, self.partition, self.teacher)

    def evaluate(self, shape: MeshShape) -> Candidate:
        """Return the estimates for the config as it is, on this mesh."""
        return Candidate(self.strategy(self.config, shape), self.budget)

    @property
    def _mesh(self) -> MeshConfig:
        """The mesh's config, with `auto` for every degree that the user did not state."""
        free: dict[str, Any] = {name: "auto" for name in DIMENSIONS if f"mesh.{name}" not in self.stated}
        if self.config.quantized_key:
            free["tp"] = 1
        if self.config.objective.samples_rollouts:
            free["pp"] = 1
        return replace(self.config.mesh, **free, planned=True)

    def _preset(self, world: int) -> MeshShape:
        """Return the mesh that the config gives without the planner."""
        asked = {name: getattr(self.config.mesh, name) for name in DIMENSIONS}
        try:
            return MeshConfig(**asked).fit(world, self.cluster.per_node)
        except UsageError:  # it needs a degree that the user left alone
            return MeshShape()

    def _refusal(self, shape: MeshShape) -> UsageError | None:
        """Return the error that the trainer would raise for this mesh, if any."""
        config = self.config
        try:
            self.partition.stages(1, shape.pp)
            reshard = self.strategy(config, shape).reshard_policy.reshard_after_forward
            check_techniques(self.spec, config, shape)
            if self.teacher:
                self.teacher.check(shape)
            if config.fsdp.shard_dim != "first":
                choose_placements(self.spec.network, config.fsdp.shard_dim, shape.shard * shape.cp, reshard)
        except UsageError as refusal:
            return refusal
        return None

    def _strategies(self, shape: MeshShape) -> Iterator[Strategy]:
        """Yield the strategies to try on a mesh. The last needs the least memory."""
        config, recomputes = self.config, _RECOMPUTES
        if "recompute.mode" in self.stated or not self.partition.blocks:
            recomputes = [config.recompute]
        offloads = list(OFFLOADS.values())
        for key in ("parameters", "activations"):
            if f"offload.{key}" in self.stated or not self.cluster.is_gpu:
                offloads = [one for one in offloads if getattr(one, key) == getattr(config.offload, key)]
        for recompute, offload in product(recomputes, offloads):
            base = replace(config, recompute=recompute, offload=offload)
            for fsdp, train in product(self._reshard_choices(base, shape), self._micro_batches(shape)):
                yield self.strategy(replace(base, fsdp=fsdp, train=train), shape)

    def _reshard_choices(self, config: Config, shape: MeshShape) -> list[FsdpConfig]:
        """Return the FSDP settings to try. `auto` is cautious, and staying unsharded saves most traffic."""
        fixed = any(key in self.stated for key in _FSDP) or config.offload != OFFLOADS["none"]
        saves_nothing = shape.pp > 1 or shape.shard * shape.cp == 1
        if fixed or saves_nothing or self.strategy(config, shape).reshard_policy.whole_gradients:
            return [config.fsdp]
        unsharded = replace(config.fsdp, reshard_after_forward=False, accumulate="sharded")
        return [replace(unsharded, accumulate="whole"), unsharded, config.fsdp]

    def _micro_batches(self, shape: MeshShape) -> list[TrainConfig]:
        """Return the micro-batches to try: from four times the trainer's default, halving down to 1."""
        train, usual = self.config.train, MicroBatchShape.choose(self.config, shape, self.cluster.device_type)
        if "train.micro_batch" in self.stated:
            return [replace(train, micro_batch=train.micro_batch or usual.rows)]
        most = usual.rows * min(4, usual.count // shape.pp)
        return [replace(train, micro_batch=most >> times) for times in range(most.bit_length())]

    def _leanest(self, shape: MeshShape) -> Candidate:
        """Return the candidate with the least device memory on this mesh, among those that fit the host."""
        by_offload = {strategy.config.offload: strategy for strategy in self._strategies(shape)}
        for strategy in reversed(by_offload.values()):
            candidate = Candidate(strategy, self.budget)
            if candidate.fits_host:
                break
        return candidate

    def _any_fits(self, world: int) -> bool:
        try:
            shapes = self.shapes(world)
        except UsageError:
            return False
        return any(self._leanest(shape).fits for shape in shapes)


def cheapest_change(planner: Planner, world: int) -> tuple[list[str], Candidate] | None:
    """Return the overrides with which the run would fit the same devices, and its best candidate then."""
    keys: set[str] = set()
    changes = [change for change in _CHANGES if _is_fixed(planner, change)]
    for change in changes:
        keys.update(change)
        candidate = _best_with(planner, world, keys)
        if candidate:
            break
    else:
        return None
    for cheaper in reversed(changes[: changes.index(change)]):  # which may no longer be needed
        without = _best_with(planner, world, keys.difference(cheaper))
        if without:
            keys, candidate = keys.difference(cheaper), without
    return _differences(planner, candidate, keys), candidate


def memory_saving_change(planner: Planner, world: int) -> tuple[list[str], Candidate] | None:
    """Return the mildest change to how frozen weights are held with which the run fits, and its candidate.

    Quantisation changes the result, so the search itself never chooses it.
    """
    config = planner.config
    changes: list[tuple[str, dict[str, Any]]] = []
    can_quantize = config.mesh.tp in (1, "auto") and find_spec("bitsandbytes") is not None
    if config.mesh.tp == "auto" and can_quantize:
        config = replace(config, mesh=replace(config.mesh, tp=1))
    if config.teacher.path and not config.teacher.offload and planner.cluster.is_gpu:
        changes.append(("teacher.offload=true", {"teacher": replace(config.teacher, offload=True)}))
    if config.teacher.path and not config.teacher.quantize and can_quantize:
        changes.append(("teacher.quantize=nf4", {"teacher": replace(config.teacher, quantize="nf4")}))
    if config.lora.rank and not config.lora.quantize and can_quantize:
        changes.append(("lora.quantize=nf4", {"lora": replace(config.lora, quantize="nf4")}))
    for override, sections in changes:
        with suppress(UsageError):
            best = Planner(replace(config, **sections), planner.cluster, planner.stated).best(world)
            if best and not best.strategy.config.offload.parameters:
                return [override], best
    return None


def quicker_than_offload(planner: Planner, best: Candidate) -> tuple[list[str], Candidate] | None:
    """Return a change of stated keys that is faster than `best`, if the search had to add offload to that."""
    if best.strategy.config.offload == planner.config.offload:
        return None
    as_asked = planner.with_config(planner.config, {*planner.stated, *_OFFLOAD})
    world = best.strategy.shape.size
    if as_asked.best(world):
        return None
    change = cheapest_change(as_asked, world)
    return change if change and change[1].cost < best.cost else None


def _is_fixed(planner: Planner, keys: tuple[str, ...]) -> bool:
    """Return True if the search may not vary some of these keys."""
    if keys == _CHECKPOINTING:  # the search never varies it
        return planner.config.checkpointing.mode == "async"
    return any(key in planner.stated for key in keys)


def _best_with(planner: Planner, world: int, keys: set[str]) -> Candidate | None:
    """Return the best candidate that fits when these keys may change."""
    config = planner.config
    if keys.issuperset(_FSDP):
        config = replace(config, fsdp=replace(config.fsdp, reshard_after_forward=True, accumulate="sharded"))
    if keys.issuperset(_CHECKPOINTING):
        config = replace(config, checkpointing=replace(config.checkpointing, mode="sync"))
    relaxed = planner.with_config(config, set(planner.stated) - keys.difference(_FSDP))
    try:
        return relaxed.best(world)
    except UsageError:  # the trainer refuses these settings together
        return None


def _differences(planner: Planner, candidate: Candidate, keys: set[str]) -> list[str]:
    """Return overrides for those of `keys` in which the candidate differs from what the user asked for."""
    strategy, asked = candidate.strategy, planner.config
    config, lines = strategy.config, []
    if "train.micro_batch" in keys and config.train.micro_batch != asked.train.micro_batch:
        lines.append(f"train.micro_batch={config.train.micro_batch}")
    if keys.issuperset(_FSDP) and config.fsdp != asked.fsdp:
        lines += strategy.fsdp_overrides()
    if "recompute.mode" in keys and config.recompute != asked.recompute:
        lines.append(f"recompute.mode={config.recompute.mode}")
    for name, degree in vars(strategy.shape).items():
        key = f"mesh.{name}"
        if key in keys and key in planner.stated and degree != getattr(asked.mesh, name):
            lines.append(f"{key}={degree}")
    for name, value in vars(config.offload).items():
        if f"offload.{name}" in keys and value != getattr(asked.offload, name):
            lines.append(f"offload.{name}={str(value).lower()}")
    if config.checkpointing != asked.checkpointing:
        lines.append("checkpointing.mode=sync")
    return lines
