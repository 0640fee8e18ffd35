"""The `mesh` keys, and how `auto` degrees are fitted to the world size."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from launcher.common.errors import UsageError
from launcher.common.messages import counted, either
from launcher.config.types import Devices

Degree = Devices | Literal["auto"]
DIMENSIONS = ("pp", "replicate", "shard", "cp", "tp")


@dataclass(frozen=True)
class MeshShape:
    """The degree of each kind of parallelism, with no `auto` left."""

    replicate: int = 1
    shard: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1  # uses the ranks of shard and cp, so it adds none

    @property
    def size(self) -> int:
        return math.prod(getattr(self, name) for name in DIMENSIONS)

    def record(self) -> dict[str, int]:
        """Return the degrees as a run's files store them, which is without `ep` where that is 1."""
        return {name: degree for name, degree in vars(self).items() if name != "ep" or degree > 1}

    def __str__(self) -> str:
        used = [f"{name}={getattr(self, name)}" for name in DIMENSIONS if getattr(self, name) > 1]
        return (" × ".join(used) or "one process") + self._experts()

    def describe(self, asked: "MeshConfig") -> str:
        """Return the mesh as text, with every degree that `asked` does not fix at 1, even if it became 1."""
        shown = [name for name in DIMENSIONS if getattr(asked, name) != 1]
        if not shown:
            return str(self)
        return " × ".join(f"{name}={getattr(self, name)}" for name in shown) + self._experts()

    def _experts(self) -> str:
        return f", ep={self.ep}" if self.ep > 1 else ""


@dataclass(frozen=True)
class MeshConfig:
    replicate: Degree = 1
    """The degree of plain data parallelism (DDP). Each replica takes its own part of the batch and holds all
    the weights. Together with `mesh.shard`, it gives HSDP (hybrid sharding)."""
    shard: Degree = "auto"
    """The degree of fully sharded data parallelism (FSDP, or ZeRO-3). Each of these ranks takes its own part
    of the batch, and holds a shard of the weights, the gradients and the optimizer state."""
    cp: Degree = 1
    """The degree of context parallelism, which DeepSpeed calls sequence parallelism. These ranks split each
    sequence, and shard the weights as those of `mesh.shard` do."""
    tp: Degree = 1
    """The degree of tensor parallelism. These ranks split each layer's matrices. Megatron's sequence
    parallelism between the layers, and a loss that is split by vocabulary, always come with it."""
    pp: Degree = 1
    """The degree of pipeline parallelism. These ranks split the layers into stages."""
    ep: Degree = 1
    """The degree of expert parallelism. It spreads each layer's experts over ranks that `mesh.shard` and
    `mesh.cp` already have, so it must divide their product, and the number of experts."""
    cp_method: Literal["ring", "ulysses"] = "ring"
    """How attention spans the ranks of `mesh.cp`. `ring` (ring attention) sends keys and values from rank to
    rank, and suits long sequences. `ulysses` exchanges parts of the sequence for parts of the heads, and
    suits short documents inside a node."""
    pp_schedule: Literal["1f1b", "interleaved"] = "1f1b"
    """The pipeline's schedule. `1f1b` gives each rank one stage, and `interleaved` gives it two."""
    planned: bool = False
    """Whether the planner chooses the `auto` degrees of a training run, by its estimates of memory and speed.
    `mesh=auto` sets this."""

    def stages(self, pp: int) -> int:
        """Return the number of pipeline stages on `pp` ranks."""
        if pp > 1 and self.pp_schedule == "interleaved":
            return 2 * pp
        return pp

    def fit(self, world: int, per_node: int | None = None) -> MeshShape:
        """Return the mesh for `world` ranks: fixed degrees stay, and the `auto` ones share the other ranks.

        An `ep` of `auto` takes the ranks of a node, until `with_experts` knows the model.
        """
        shape = self._fit_ranks(world, per_node)
        shards = shape.shard * shape.cp
        if self.ep == "auto":
            return replace(shape, ep=1 if self.planned else math.gcd(shards, per_node or world))
        if shards % self.ep:
            fix = either(n for n in range(1, shards + 1) if shards % n == 0)
            raise UsageError(
                f"mesh.ep={self.ep} does not divide the {counted(shards, 'rank')} that shard the model "
                f"(mesh.shard × mesh.cp); use {fix}, or start more with run.nproc if the model has experts."
            )
        return replace(shape, ep=self.ep)

    def with_experts(self, shape: MeshShape, experts: int) -> MeshShape:
        """Return the shape with an `ep` of `auto` reduced to a divisor of the number of experts."""
        if self.ep == "auto":
            return replace(shape, ep=math.gcd(shape.ep, experts))
        return shape

    def _fit_ranks(self, world: int, per_node: int | None) -> MeshShape:
        degrees = {name: value for name in DIMENSIONS if (value := getattr(self, name)) != "auto"}
        free = [name for name in DIMENSIONS if name not in degrees]
        _check_fixed(degrees, world, exact=not free)
        left = world // math.prod(degrees.values())
        simplest = next((name for name in ("shard", "replicate", "cp", "pp", "tp") if name in free), None)
        if self.planned and simplest:  # where no planner is asked, as in `eval`
            return MeshShape(**degrees, **{simplest: left})

        # Splitting the model or the sequence costs traffic in every layer, so these degrees are at most 2.
        for name in ("tp", "cp", "pp"):
            if name in free:
                degrees[name] = math.gcd(left, 2)
                left //= degrees[name]
        if "replicate" in free and "shard" in free:
            if per_node and per_node < world:  # shard inside a node, replicate across nodes
                degrees["shard"] = math.gcd(left, max(1, per_node // (degrees["cp"] * degrees["tp"])))
            elif left % 2 == 0 and left > 2:  # one node: two replicas, once each has something to shard over
                degrees["shard"] = left // 2
            else:
                degrees["shard"] = left
            degrees["replicate"] = left // degrees["shard"]
        elif simplest:
            degrees[simplest] = degrees.get(simplest, 1) * left
        return MeshShape(**degrees)


def _check_fixed(degrees: dict[str, int], world: int, *, exact: bool) -> None:
    processes = counted(world, "process", "processes")
    for name, degree in degrees.items():
        if world % degree:
            fix = either(n for n in range(1, world + 1) if world % n == 0)
            if world == 1:
                fix += f", or start {degree} with run.nproc"
            raise UsageError(f"mesh.{name}={degree} does not divide {processes}; use {fix}.")
    product = math.prod(degrees.values())
    if world % product or (exact and product != world):
        given = " × ".join(f"mesh.{name}={degree}" for name, degree in degrees.items() if degree > 1)
        raise UsageError(
            f"{given or 'A mesh of all ones'} takes {product} of {processes}; "
            f"start {product} with run.nproc={product}, or set a degree to auto."
        )
