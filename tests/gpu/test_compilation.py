"""Every kind of model through the real Inductor, as far as Triton source, and how many graphs it takes."""

import os
from unittest import mock

import pytest
import torch

from launcher.config.hydra.compose import load_config
from scripts.gpu_check.models import model_overrides
from tests.parallel.cases import mesh_of, run_cases
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

LAYERS = 4  # so that each kind of block occurs twice, and a graph for each layer would show in the count
STEP = "train.seq_len=32 train.global_batch=2 train.micro_batch=1 train.compile=true precision=fp32"
# The graphs of each case: one for the loss, and one for each kind of block. With LoRA the first block is a
# kind of its own, as its input needs no gradient. FlexAttention adds two, and a scan splits its block.
ONE_RANK = {
    "dense precision=fp8": 2,
    "llama precision=bf16 lora.rank=8 recompute=selective": 3,
    "gemma2": 5,
    "qwen3_moe lora.rank=8": 3,
    "deepseek_v3": 3,
    "llama4_text lora.rank=8": 4,
    "qwen3_5_text": 9,
    "granitemoehybrid": 14,
}
TWO_RANKS = {
    "dense mesh=fsdp_cp": 2,
    "moe mesh.tp=2 recompute=selective": 2,
    "moe mesh.ep=2 precision=bf16 recompute=full moe.balance=loss train.global_batch=3": 2,
    "gpt_oss mesh.ep=2 offload=cpu recompute=selective train.global_batch=3": 5,
}
CASES = ONE_RANK | TWO_RANKS


def lower(world, overrides, folder):
    """Return the comparison with one plain process, and on rank 0 Inductor's source for each graph."""
    from scripts.gpu_check.gradients import compare

    torch.compiler.reset()
    config = load_config(overrides)
    with mock.patch.dict(os.environ, SIMULATED_GPU_TRITON=str(folder) if world.is_main else ""):
        comparison = compare(config, mesh_of(config.mesh.fit(world.size), world))
    return comparison, {path.name: path.read_text() for path in sorted(folder.glob(f"rank{world.rank}_*"))}


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    found = {}
    for ranks, cases in ((1, ONE_RANK), (2, TWO_RANKS)):
        jobs = {}
        for case in cases:
            kind, *overrides = case.split()
            folder = tmp_path_factory.mktemp(kind)
            model = model_overrides(kind, LAYERS, folder / "model")
            jobs[case] = lower, [*model, *STEP.split(), *overrides], folder / "triton"
        results = on_ranks(ranks, run_cases, jobs, device="simulated", timeout=800)
        found |= {case: [rank[case] for rank in results] for case in cases}
    return found


@pytest.mark.parametrize("case", CASES)
def test_layers_of_one_kind_share_their_graphs(lowered, case):
    assert {comparison.graphs for comparison, _ in lowered[case]} == {CASES[case]}


@pytest.mark.parametrize("case", CASES)
def test_inductor_writes_triton_for_both_passes(lowered, case):
    comparison, sources = lowered[case][0]
    assert sum("forward" in name for name in sources) >= comparison.graphs
    assert any("@triton.jit" in source for name, source in sources.items() if "backward" in name)
    for name, source in sources.items():
        compile(source, name, "exec")


@pytest.mark.parametrize("case", [case for case in CASES if "precision" not in case])
def test_the_compiled_step_equals_one_plain_process(lowered, case):
    """Only in fp32: over so few tokens, 16 bits leave the tolerances."""
    for comparison, _ in lowered[case]:
        assert comparison.passed, comparison
