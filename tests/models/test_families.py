"""Multimodal checkpoints, pipelines and fused projections, against plain transformers."""

import json

import pytest

from launcher.cli.subcommands import SUBCOMMANDS
from tests.forked import run_forked
from tests.models.family_cases import assert_exact, job, measure_all
from tests.ranks import on_ranks

CP, EP_CP, PP, TP = "mesh.cp=2", "mesh.ep=2 mesh.cp=2", "mesh.pp=2 mesh.pp_schedule=1f1b", "mesh.tp=2"
QUICK = [
    f"gemma3 {PP} {CP}",  # tied, with a scaled embedding
    f"gemma4 {EP_CP} recompute=full",
    f"deepseek_v3 {PP} mesh.ep=2",
    f"deepseek_v3 {TP} mesh.ep=2",
    f"phi3 {TP} {CP} recompute=selective",
]
SLOW = [
    *(f"{kind} {CP}" for kind in ("gemma3n", "gemma4_text", "qwen3_5", "mistral3", "mamba2")),
    *(f"{kind} {EP_CP}" for kind in ("llama4", "deepseek_v2")),
    *(f"{kind} {PP}" for kind in ("gpt2", "llama4", "falcon_h1", "mamba2", "gpt_oss")),
    *(f"{kind} {TP}" for kind in ("deepseek_v2", "llama4", "gemma4_text")),
    f"glm4 {TP} {PP}",
]


@pytest.fixture(scope="module")
def quick(families):
    return on_ranks(4, measure_all, {case: job(case, families) for case in QUICK}, timeout=240)


@pytest.fixture(scope="module")
def slow(families):
    return on_ranks(4, measure_all, {case: job(case, families) for case in SLOW}, timeout=400)


@pytest.mark.parametrize("case", QUICK)
def test_loss_and_gradients_equal_plain_transformers(quick, case):
    assert_exact(quick, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW)
@pytest.mark.exhaustive
def test_so_do_those_of_the_other_families(slow, case):
    assert_exact(slow, case)


@pytest.mark.parametrize("kind", ["phi3", "deepseek_v3"])
def test_the_planner_offers_tp_and_pipelines(families, tmp_path, kind):
    model = ["model=hf", f"model.path={families[kind]}", "train.seq_len=32", "train.global_batch=4"]
    cluster = ["plan.device=h100", "plan.world=2", "plan.top=100", f"plan.json={tmp_path}/plan.json"]
    SUBCOMMANDS["plan"]("plan", [*model, *cluster, "recompute=none"])
    meshes = [entry["mesh"] for entry in json.loads((tmp_path / "plan.json").read_text())]
    assert {(mesh["tp"], mesh["pp"]) for mesh in meshes} == {(1, 1), (2, 1), (1, 2)}


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpus")
@pytest.mark.parametrize("case", ["gemma3 mesh=fsdp_pp precision=bf16", "mamba2 mesh=fsdp_pp precision=bf16"])
def test_verify_passes(families, corpus, case):
    kind, *overrides = case.split()
    batch = ["train.seq_len=24", "train.global_batch=4", "verify.steps=2", "run.nproc=2"]
    assert "PASSED" in run_forked(
        "verify", "model=hf", f"model.path={families[kind]}", *batch, *corpus, *overrides
    )
