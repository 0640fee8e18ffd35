"""Compiling a model block by block, with a fallback to eager mode and with asynchronous TP."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

from launcher.common import compat
from launcher.common.errors import UsageError, first_line
from launcher.common.scheduler import tasks_with_own_gpus
from launcher.config.schema import Config
from launcher.parallel.mesh import Mesh

log = logging.getLogger(__name__)
aten = torch.ops.aten


# How long to wait for the other ranks to start on a graph. If a model branches on its data, they may never.
_GRACE = timedelta(seconds=15)
_MODELS = count()


@dataclass(frozen=True)
class Compiler:
    """The options with which a run compiles its blocks."""

    async_tp: bool = False
    expert_parallel: bool = False
    fallback: "EagerFallback | None" = None  # without one, a failure to compile is an error

    def compile(self, block: nn.Module) -> None:
        """Compile a block in place. Blocks of one class share a graph, and FSDP's hooks stay outside."""
        compat.compile_through_side_effects()
        if self.expert_parallel:
            compat.compile_data_dependent_shapes()
        if self.fallback:
            block.forward = self.fallback.compile(block.forward)
        else:
            options = inductor_options() if self.async_tp else None
            block.forward = torch.compile(block.forward, dynamic=False, options=options)


def choose_compiler(config: Config, blocks: list[nn.Module], mesh: Mesh) -> Compiler | None:
    """Return how the blocks are to be compiled, or None for eager mode. Collective."""
    wanted = config.train.compile
    if mesh.device.type != "cuda":
        return Compiler(expert_parallel=mesh.shape.ep > 1) if wanted is True else None
    if not wanted or not blocks:
        return None
    if obstacle := mesh.world.first(compat.why_not_compile(mesh.device)):
        problem = f"torch.compile does not work on this GPU ({obstacle})"
        fix = "It needs Triton, a C compiler and Python's headers; install them, or set train.compile=false."
        if wanted is True:
            raise UsageError(f"{problem}. {fix}")
        log.warning("%s, so the run is uncompiled and slower. %s", problem, fix)
        return None
    async_tp = mesh.shape.tp > 1 and async_tp_works(mesh)
    fallback = None if wanted is True else EagerFallback(mesh, inductor_options() if async_tp else None)
    return Compiler(async_tp, mesh.shape.ep > 1, fallback)


class EagerFallback:
    """Compiles a model's blocks, and runs them eagerly on every rank after a failure on any.

    A failure can be local to one rank, such as a full disk or a missing C compiler. Compiled and eager blocks
    do not make the same collective calls, so ranks that communicate inside a block must switch at the same
    graph.
    """

    def __init__(self, mesh: Mesh, options: dict[str, Any] | None) -> None:
        self.world, self.inductor = mesh.world, compat.inductor_backend(options)
        self.blocks_communicate = mesh.shape.cp * mesh.shape.tp * mesh.shape.ep > 1
        self.stage_size = mesh.world.size // mesh.shape.pp
        self.store = dist.PrefixStore(f"graphs/{next(_MODELS)}/{mesh.pp.get_local_rank()}", mesh.world.store)
        self.graphs = count()
        self.failure: str | None = None
        self.all_ranks_know = False

    def compile(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(forward, backend=self._compile_graph, dynamic=False)
        return lambda *args, **kwargs: (forward if self.failure else compiled)(*args, **kwargs)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Surround a pass over a batch. At its end, every rank learns of any failure. Collective."""
        with compat.uncompiled_on_failure():  # for errors in tracing, which are the same on every rank
            yield
        if self.all_ranks_know:
            return
        self.failure = self.world.first(self.failure)
        if self.failure:
            self.all_ranks_know = True
            log.warning(
                "torch.compile failed on %s. The run continues uncompiled, which is slower and takes more "
                "memory. Set train.compile=true to see the whole error.",
                self.failure,
            )

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """The backend for torch.compile. After a failure it returns the graph's own eager `forward`."""
        if self.failure:  # in an earlier graph of the block that is running
            return graph.forward
        with self._with_other_ranks():
            try:
                compiled = self.inductor(graph, inputs)
            except compat.compiler_control_flow():
                raise
            except Exception as error:
                self.failure = f"rank {self.world.rank} ({first_line(error)})"
        return graph.forward if self.failure else compiled

    @contextmanager
    def _with_other_ranks(self) -> Iterator[None]:
        """Wait until the ranks of this pipeline stage have compiled the same graph, and share any failure.

        This goes through the store, since a collective would hang if another rank did not need the graph.
        """
        if not self.blocks_communicate:
            yield
            return
        store = dist.PrefixStore(str(next(self.graphs)), self.store)
        self._arrive(store, "started")
        try:
            yield
        finally:
            if self.failure:
                store.compare_set("failure", "", self.failure)
            self._arrive(store, "finished")
        with suppress(dist.DistStoreError):
            store.wait(["all started"], _GRACE)
            store.wait(["all finished"], timedelta(seconds=self.world.patience))
        if store.check(["failure"]):
            self.failure = store.get("failure").decode()

    def _arrive(self, store: dist.Store, point: str) -> None:
        if store.add(point, 1) == self.stage_size:
            store.set(f"all {point}", "yes")


@cache
def inductor_options() -> dict[str, Any]:
    """Return the options for asynchronous TP, which overlaps a collective with its matmul in pieces."""
    return compat.async_tp_options(before=_spell_out_gathers)


def _spell_out_gathers(graph: fx.Graph) -> None:
    """Rewrite each all-gather of one sequence as a split and a cat, by which Inductor recognises it."""

    def call(function: Any, *args: Any) -> fx.Node:
        node = graph.call_function(function, args)
        node.meta["val"] = function(*fx.map_arg(args, lambda arg: arg.meta["val"]))
        return node

    for view in graph.find_nodes(op="call_function", target=aten.reshape.default):
        wait = view.args[0]
        if wait.target != compat.wait or wait.args[0].target != compat.all_gather:
            continue
        parts, columns, *rest = wait.meta["val"].shape
        if view.meta["val"].shape == (1, parts * columns, *rest):
            with graph.inserting_before(view):
                split = call(aten.split.Tensor, wait, 1)
                joined = call(aten.cat.default, [call(operator.getitem, split, n) for n in range(parts)], 1)
            view.replace_all_uses_with(joined)
            graph.erase_node(view)


def async_tp_works(mesh: Mesh) -> bool:
    """Return True if the GPUs of each TP group are peers on one node, and pass a self-test. Collective."""
    world, tp, own = mesh.world, mesh.shape.tp, mesh.device.index
    if world.all_reduce_max(tasks_with_own_gpus(torch.cuda.device_count())) > 1:
        log.warning(
            "TP's traffic does not overlap compute, because Slurm hides each task's GPUs from the others. "
            "Ask for GPUs with --gpus-per-node, and not --gpus-per-task or --gpu-bind."
        )
        return False
    others = set(range(own - own % tp, own - own % tp + tp)) - {own}
    peers = world.per_node % tp == 0 and all(
        torch.cuda.can_device_access_peer(own, other) for other in others
    )
    if world.all_reduce_max(int(not peers)):
        log.info("TP's traffic does not overlap compute: its GPUs are not peers on one node.")
        return False
    if obstacle := world.first(_test_async_tp(mesh)):
        log.warning("TP's traffic does not overlap compute: %s", obstacle)
    return not obstacle


def _test_async_tp(mesh: Mesh) -> str | None:
    """Compare torch's two fused operators with plain collectives. Return what is wrong, or None.

    The inputs are small whole numbers, which any dtype holds exactly.
    """
    group, ranks = mesh.tp.get_group(), mesh.shape.tp
    generator = torch.Generator().manual_seed(group.rank())
    x, weight = torch.randint(-1, 2, (2, 64, 64), generator=generator).to(mesh.device, torch.float32)
    parts = [torch.empty_like(x) for _ in range(ranks)]
    dist.all_gather(parts, x, group)
    gathered = torch.cat(parts) @ weight
    summed = gathered.clone()
    dist.all_reduce(summed, group=group)
    try:
        compat.enable_symmetric_memory(group)
        _, (first,) = torch.ops.symm_mem.fused_all_gather_matmul(x, [weight], 0, group.group_name)
        second = torch.ops.symm_mem.fused_matmul_reduce_scatter(
            torch.cat(parts), weight, "sum", 0, group.group_name
        )
    except Exception as error:
        return f"symmetric memory does not work here ({first_line(error)})."
    if not (torch.equal(first, gathered) and torch.equal(second, summed.chunk(ranks)[group.rank()])):
        return "torch's fused collectives gave wrong results here."
    return None
