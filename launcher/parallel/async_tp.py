"""Asynchronous tensor parallelism: Inductor overlaps pieces of a collective with pieces of its product."""

import logging
import operator
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from launcher.errors import first_line
from launcher.parallel import compat
from launcher.parallel.mesh import Mesh
from launcher.srun import tasks_with_own_gpus

log = logging.getLogger(__name__)
aten = torch.ops.aten


@cache
def inductor_options() -> dict[str, Any]:
    return compat.async_tp_options(before=_spell_out_gathers)


def _spell_out_gathers(graph: fx.Graph) -> None:
    """Inductor knows a gather by the split and the cat after it. For one row, torch puts a view there."""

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
    if world.highest(tasks_with_own_gpus(torch.cuda.device_count())) > 1:
        log.warning(
            "TP's traffic does not overlap compute, because Slurm hides each task's GPUs from the others. "
            "Ask for GPUs with --gpus-per-node, and not --gpus-per-task or --gpu-bind."
        )
        return False
    others = set(range(own - own % tp, own - own % tp + tp)) - {own}
    peers = world.per_node % tp == 0 and all(
        torch.cuda.can_device_access_peer(own, other) for other in others
    )
    if world.highest(int(not peers)):
        log.info("TP's traffic does not overlap compute: its GPUs are not peers on one node.")
        return False
    if obstacle := world.first(_trial(mesh)):
        log.warning("TP's traffic does not overlap compute: %s", obstacle)
    return not obstacle


def _trial(mesh: Mesh) -> str | None:
    """Both fused operators against plain collectives, on small whole numbers that any dtype holds."""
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
