"""The search for the fastest strategies that fit the devices, and advice for when none does."""

import copy
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product

from launcher.batching.micro_batcher import Slicing
from launcher.common.errors import UsageError
from launcher.config.mesh import DIMENSIONS, MeshConfig, MeshShape
from launcher.config.schema import Config, FsdpConfig, OffloadConfig, RecomputeConfig, TrainConfig
from launcher.parallel.fsdp import ReshardPolicy
from launcher.parallel.fsdp_units import choose_placements
from launcher.planner.blocks import BlockTraces, spec_without_data
from launcher.planner.cluster import GIB, Cluster
from launcher.planner.memory import HostMemory, Memory, peak_memory
from launcher.planner.speed import Speed, estimate_speed
from launcher.planner.strategy import Setting, Shares
from launcher.train.model import check_techniques

OFFLOADS = {
    "none": OffloadConfig(),
    "activations": OffloadConfig(activations=True),
    "cpu": OffloadConfig(parameters=True),
    "all": OffloadConfig(parameters=True, activations=True),
}
_RECOMPUTES = [RecomputeConfig("none"), RecomputeConfig("selective"), RecomputeConfig("full")]
LARGEST_WORLD = 2**14

# Running out of memory costs more than a slower step, and the prediction can be off. So a layout that fills
# more than this share of the budget is ranked as if it were slower, by up to the penalty when it fills all.
COMFORTABLE = 0.8
_PENALTY = 0.1
_FSDP = ("fsdp.reshard_after_forward", "fsdp.accumulate")
_CHECKPOINTING = ("checkpointing.mode",)
_OFFLOAD = ("offload.parameters", "offload.activations")
# In the order of the time that they usually cost. None of them alters what is trained.
_CHANGES = (
    ("train.micro_batch",),
    _CHECKPOINTING,
    _FSDP,
    ("recompute.mode",),
    tuple(f"mesh.{name}" for name in (*DIMENSIONS, "ep")),
    _OFFLOAD,
)


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    speed: Speed
    memory: Memory
    host: HostMemory

    @property
    def tokens_per_s(self) -> float | None:
        """The estimated throughput of all devices together, or None on CPUs."""
        if not self.setting.traces.cluster.is_gpu:
            return None
        train = self.setting.config.train
        return train.largest_batch * train.seq_len / self.speed.seconds

    @property
    def mfu(self) -> float | None:
        """The estimated MFU, with FLOPs counted as a run counts them, or None on CPUs."""
        if self.tokens_per_s is None:
            return None
        setting, traces = self.setting, self.setting.traces
        flops = self.tokens_per_s * traces.spec.flops_per_token(setting.config.train.seq_len)
        return flops / setting.shape.size / traces.cluster.peak_flops(traces.dtype)

    def gpu_hours(self, tokens: int) -> float | None:
        """Return the estimated hours of all devices together for so many tokens, or None on CPUs."""
        if self.tokens_per_s is None:
            return None
        return tokens / self.tokens_per_s / 3600 * self.setting.shape.size


class Planner:
    def __init__(self, config: Config, cluster: Cluster, stated: Collection[str]) -> None:
        """It changes no key that is `stated`."""
        self.config, self.cluster, self.stated = config, cluster, stated
        self.spec = spec_without_data(config)
        check_techniques(self.spec, config, MeshShape())
        self.traces, self.shares = BlockTraces(self.spec, config, cluster), Shares(self.spec, config)
        self.budget = int(cluster.memory * (1 - config.plan.reserve))

    def with_config(self, config: Config, stated: Collection[str]) -> "Planner":
        """Return a planner for other settings of the same model, which shares this one's traces."""
        other = copy.copy(self)
        other.config, other.stated = config, stated
        return other

    def best(self, world: int, count: int) -> list[Candidate]:
        """Return the best layouts that fit, each with the micro-batch and the reshard policy that suit it."""
        shapes = [shape for shape in self.shapes(world) if self.fits(self._leanest(shape))]
        timed = [(estimate_speed(setting), setting) for shape in shapes for setting in self._settings(shape)]
        found: dict[object, Candidate] = {}
        ranked: list[Candidate] = []
        for speed, setting in sorted(timed, key=lambda pair: pair[0].seconds):
            if len(ranked) == count and speed.seconds >= self.cost(ranked[-1]):
                break  # no cost is below its step time
            key = (setting.shape, setting.config.recompute, setting.config.offload)
            to_beat = self.cost(found[key]) if key in found else math.inf
            if speed.seconds >= to_beat:
                continue
            entry = Candidate(setting, speed, *peak_memory(setting))
            if self.fits(entry) and self.cost(entry) < to_beat:
                found[key] = entry
                ranked = sorted(found.values(), key=self.cost)[:count]
        return ranked

    def cost(self, entry: Candidate) -> float:
        """Return the step time by which an entry is ranked, with a penalty for leaving little headroom."""
        tightness = (self.device_bytes(entry) / self.budget - COMFORTABLE) / (1 - COMFORTABLE)
        return entry.speed.seconds * (1 + _PENALTY * max(0, tightness))

    def device_bytes(self, entry: Candidate) -> int:
        """Return what must fit the budget. A CPU's memory also holds the copy for asynchronous saves."""
        return entry.memory.peak + (0 if self.cluster.is_gpu else entry.host.total)

    def leanest(self, world: int) -> Candidate:
        """What comes nearest to fitting."""
        entries = (self._leanest(shape) for shape in self.shapes(world))
        return min(entries, key=lambda entry: (not self._host_holds(entry), self.device_bytes(entry)))

    def smallest_world(self, above: int, most: int = LARGEST_WORLD) -> int | None:
        """In whole nodes, or a part of one. It doubles until a world fits, and then looks back."""
        fixed = [value for name in DIMENSIONS if isinstance(value := getattr(self._mesh, name), int)]
        unit, per_node = math.prod(fixed), self.cluster.per_node
        worlds = [n for n in range(unit, most + 1, unit) if n > above and (n < per_node or not n % per_node)]
        doublings = (n for n in worlds if (n // unit).bit_count() == 1 or n == worlds[-1])
        enough = next(filter(self._holds_any, doublings), 0)
        return next(filter(self._holds_any, (n for n in worlds if enough // 2 < n <= enough)), None)

    def shapes(self, world: int) -> list[MeshShape]:
        """If the trainer would accept none, raises what it would say of the plainest."""
        usual = self._mesh.fit(world, self.cluster.per_node)
        divisors = [n for n in range(1, world + 1) if world % n == 0]

        def degrees(name: str) -> list[int]:
            if (asked := getattr(self._mesh, name)) != "auto":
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

    def setting(self, config: Config, shape: MeshShape) -> Setting:
        slicing = Slicing.choose(config, shape, self.cluster.device_type)
        reshard_policy = ReshardPolicy.choose(
            config, shape, self.shares.size, self.cluster.memory, self.shares.expert_size
        )
        return Setting(config, shape, slicing, reshard_policy, self.traces, self.shares)

    def evaluate(self, setting: Setting) -> Candidate:
        return Candidate(setting, estimate_speed(setting), *peak_memory(setting))

    def fits(self, entry: Candidate) -> bool:
        return self.device_bytes(entry) <= self.budget and self._host_holds(entry)

    @property
    def _mesh(self) -> MeshConfig:
        """With every degree that the user left alone set free."""
        free: dict[str, int | str] = {
            name: "auto" for name in DIMENSIONS if f"mesh.{name}" not in self.stated
        }
        if self.config.lora.rank:
            free |= {"tp": 1, "pp": 1}
        return replace(self.config.mesh, **free, planned=True)  # type: ignore[arg-type]

    def _preset(self, world: int) -> MeshShape:
        asked = {name: getattr(self.config.mesh, name) for name in DIMENSIONS}
        try:
            return MeshConfig(**asked).fit(world, self.cluster.per_node)
        except UsageError:  # it needs a degree that the user left alone
            return MeshShape()

    def _refusal(self, shape: MeshShape) -> UsageError | None:
        config = self.config
        try:
            self.shares.of(1, shape.pp)
            reshard = self.setting(config, shape).reshard_policy.reshard_after_forward
            check_techniques(self.spec, config, shape)
            if config.fsdp.shard_dim != "first":
                choose_placements(self.spec.network, config.fsdp.shard_dim, shape.shard * shape.cp, reshard)
        except UsageError as refusal:
            return refusal
        return None

    def _settings(self, shape: MeshShape) -> Iterator[Setting]:
        """The last is the leanest."""
        config, recomputes = self.config, _RECOMPUTES
        if "recompute.mode" in self.stated or not self.shares.blocks:
            recomputes = [config.recompute]
        offloads = [
            offload
            for offload in OFFLOADS.values()
            if all(
                getattr(offload, key) == getattr(config.offload, key)
                for key in ("parameters", "activations")
                if f"offload.{key}" in self.stated or not self.cluster.is_gpu
            )
        ]
        for recompute, offload in product(recomputes, offloads):
            base = replace(config, recompute=recompute, offload=offload)
            for fsdp, train in product(self._reshard_choices(base, shape), self._micro_batches(shape)):
                yield self.setting(replace(base, fsdp=fsdp, train=train), shape)

    def _reshard_choices(self, config: Config, shape: MeshShape) -> list[FsdpConfig]:
        """`auto` is cautious. Where there is room, whole weights and gradients save most traffic."""
        fixed = {"fsdp.reshard_after_forward", "fsdp.accumulate"}.intersection(self.stated)
        whole = self.setting(config, shape).reshard_policy.whole_gradients or shape.pp > 1
        if fixed or whole or config.offload != OFFLOADS["none"] or shape.shard * shape.cp == 1:
            return [config.fsdp]
        whole_weights = replace(config.fsdp, reshard_after_forward=False, accumulate="sharded")
        return [replace(whole_weights, accumulate="whole"), whole_weights, config.fsdp]

    def _micro_batches(self, shape: MeshShape) -> list[TrainConfig]:
        """From four times the trainer's default, in halves, down to one row."""
        train, usual = self.config.train, Slicing.choose(self.config, shape, self.cluster.device_type)
        if "train.micro_batch" in self.stated:
            return [replace(train, micro_batch=train.micro_batch or usual.rows)]
        most = usual.rows * min(4, usual.count // shape.pp)
        return [replace(train, micro_batch=most >> times) for times in range(most.bit_length())]

    def _leanest(self, shape: MeshShape) -> Candidate:
        """The most offload that the host can take, with the most recomputation and the least micro-batch."""
        by_offload = {setting.config.offload: setting for setting in self._settings(shape)}
        for setting in reversed(by_offload.values()):
            if self._host_holds(entry := self.evaluate(setting)):
                break
        return entry

    def _holds_any(self, world: int) -> bool:
        try:
            shapes = self.shapes(world)
        except UsageError:
            return False
        return any(self.fits(self._leanest(shape)) for shape in shapes)

    def needs(self, entry: Candidate) -> str:
        """Say what memory an entry that does not fit needs, and what there is."""
        if self._host_holds(entry):
            return f"{self.device_bytes(entry) / GIB:.3g} GiB a device, of {self.budget / GIB:.3g}"
        return (
            f"{self._node_bytes(entry) / GIB:,.1f} GiB of a node's host memory, "
            f"of plan.host_memory_gib={self.config.plan.host_memory_gib:g}"
        )

    def _node_bytes(self, entry: Candidate) -> int:
        return entry.host.total * min(self.cluster.per_node, entry.setting.shape.size)

    def _host_holds(self, entry: Candidate) -> bool:
        return self._node_bytes(entry) <= self.config.plan.host_memory_gib * GIB


def cheapest_change(planner: Planner, world: int) -> tuple[list[str], Candidate] | None:
    """Return the overrides with which the run would fit the same devices, and the layout that they allow."""
    keys: set[str] = set()
    changes = [change for change in _CHANGES if _is_fixed(planner, change)]
    for change in changes:
        keys.update(change)
        if entry := _best_with(planner, world, keys):
            break
    else:
        return None
    for cheaper in reversed(changes[: changes.index(change)]):  # which may no longer be needed
        if without := _best_with(planner, world, keys.difference(cheaper)):
            keys, entry = keys.difference(cheaper), without
    return _differences(planner, entry, keys), entry


def quicker_than_offload(planner: Planner, best: Candidate) -> tuple[list[str], Candidate] | None:
    """Return a change of a fixed key that beats `best`, if the search had to add offload to make that fit."""
    if best.setting.config.offload == planner.config.offload:
        return None
    as_asked, world = (
        planner.with_config(planner.config, {*planner.stated, *_OFFLOAD}),
        best.setting.shape.size,
    )
    if as_asked.best(world, 1):
        return None
    change = cheapest_change(as_asked, world)
    return change if change and planner.cost(change[1]) < planner.cost(best) else None


def _is_fixed(planner: Planner, keys: tuple[str, ...]) -> bool:
    if keys == _CHECKPOINTING:  # the search never varies it
        return planner.config.checkpointing.mode == "async"
    return any(key in planner.stated for key in keys)


def _best_with(planner: Planner, world: int, keys: set[str]) -> Candidate | None:
    """Return the best layout that fits when these keys may change."""
    config = planner.config
    if keys.issuperset(_FSDP):
        config = replace(config, fsdp=replace(config.fsdp, reshard_after_forward=True, accumulate="sharded"))
    if keys.issuperset(_CHECKPOINTING):
        config = replace(config, checkpointing=replace(config.checkpointing, mode="sync"))
    relaxed = planner.with_config(config, set(planner.stated) - keys.difference(_FSDP))
    try:
        return next(iter(relaxed.best(world, 1)), None)
    except UsageError:  # the trainer refuses these settings together
        return None


def _differences(planner: Planner, entry: Candidate, keys: set[str]) -> list[str]:
    """Return overrides for those of `keys` in which the entry differs from what the user asked for."""
    setting, asked = entry.setting, planner.config
    config, lines = setting.config, []
    if "train.micro_batch" in keys and config.train.micro_batch != asked.train.micro_batch:
        lines.append(f"train.micro_batch={config.train.micro_batch}")
    if keys.issuperset(_FSDP) and config.fsdp != asked.fsdp:
        lines += setting.fsdp_overrides()
    if "recompute.mode" in keys and config.recompute != asked.recompute:
        lines.append(f"recompute.mode={config.recompute.mode}")
    for name, degree in vars(setting.shape).items():
        if (
            f"mesh.{name}" in keys
            and f"mesh.{name}" in planner.stated
            and degree != getattr(asked.mesh, name)
        ):
            lines.append(f"mesh.{name}={degree}")
    for name, value in vars(config.offload).items():
        if f"offload.{name}" in keys and value != getattr(asked.offload, name):
            lines.append(f"offload.{name}={str(value).lower()}")
    if config.checkpointing != asked.checkpointing:
        lines.append("checkpointing.mode=sync")
    return lines
