"""With train.compile=auto, a graph that fails to compile on one rank sends every rank to eager mode."""

import logging
from logging.handlers import BufferingHandler
from unittest import mock

import pytest

from launcher.train.step import TrainStep
from tests.experts.cases import by_one_process, configure, rows
from tests.parallel.cases import build, run_cases
from tests.ranks import on_ranks
from tests.reference import part_of, relative_error

pytestmark = pytest.mark.slow

MESHES = [
    "mesh=fsdp_tp recompute=selective",  # compiled, its collectives go through symmetric memory
    "mesh.ep=2 mesh.cp=2 recompute=full offload=cpu",
    "mesh.pp=2",
]


def with_a_failing_backward_graph(world, config, expected):
    import torch

    from tests.simulated_gpu import compiler
    from tests.simulated_gpu.device import tracing

    def compile_graph(graph, inputs, real=compiler.runnable, **options):
        if world.rank == 1 and any(node.name.startswith("tangents") for node in graph.graph.nodes):
            raise OSError("No space left on device")
        return real(graph, inputs, **options)

    model, warnings = build(world, config), BufferingHandler(10)
    batch = model.batcher.cut(part_of(rows(), model.batcher.rows), world.host_group)
    step = TrainStep(model, config)
    with (
        mock.patch.object(compiler, "runnable", compile_graph),
        mock.patch.object(logging.getLogger("launcher.parallel.compiler"), "handlers", [warnings]),
    ):
        with tracing() as first:
            step.forward_backward(batch, 1)
        errors = [relative_error(p.grad, torch.tensor(expected[n])) for n, p in model.trainable.items()]
        with tracing() as second:
            step.forward_backward(batch, 2)
    graphs_of_the_loss = len(batch.micro_batches) * any(stage.is_last for stage in model.stages.values())
    return {
        "error": max(errors),
        "overlapped": [event for event in first.events if event.startswith("overlapped")],
        "compiled": max(0, second.events.count("compiled graph") - graphs_of_the_loss),
        "warnings": [record.getMessage() for record in warnings.buffer],
    }


@pytest.fixture(scope="module")
def ranks():
    configs = {mesh: configure(f"built-in train.compile=auto {mesh}") for mesh in MESHES}
    _, gradients, _ = by_one_process(configs[MESHES[0]])
    jobs = {mesh: (with_a_failing_backward_graph, config, gradients) for mesh, config in configs.items()}
    return on_ranks(2, run_cases, jobs, device="simulated")


@pytest.mark.parametrize("mesh", MESHES)
def test_the_step_that_meets_the_failure_is_right(ranks, mesh):
    for rank in ranks:
        assert rank[mesh]["error"] < 1e-5
        assert not rank[mesh]["overlapped"]  # on a GPU, it would wait for the eager rank forever


@pytest.mark.parametrize("mesh", MESHES)
def test_no_rank_stays_compiled_and_the_cause_is_told_once(ranks, mesh):
    for rank in ranks:
        assert rank[mesh]["compiled"] == 0
        (warning,) = rank[mesh]["warnings"]
        assert "rank 1 (OSError: No space left on device)" in warning
