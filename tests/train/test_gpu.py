"""Every option on one GPU, in one launch."""

import importlib.util

import pytest
import torch

from launcher.errors import LauncherError
from tests.parallel.cases import configure, measure_all
from tests.ranks import on_ranks
from tests.support import result, training_rows
from tests.train.runs import train

pytestmark = pytest.mark.gpu

# Heads of 32, which the fused kernels take, and rows long enough for their activations to be offloaded.
SHAPE = "model.dim=128 model.ffn_dim=256 train.seq_len=150 model.init_std=0.05"
TOLERANCES = {"fp32": 1e-4, "bf16": 0.08, "fp16": 0.02}
OPTIONS = ["", "offload=cpu", "offload=activations", "offload=all recompute=selective", "recompute=full"]
CASES = [
    *(f"precision={name} {option}" for name in TOLERANCES for option in OPTIONS),
    "precision=bf16 train.compile=true",
]


@pytest.fixture(scope="module")
def measured():
    return on_ranks(1, measure_all, {case: configure(f"{SHAPE} {case}") for case in CASES}, device="cuda")[0]


@pytest.mark.parametrize("case", CASES)
def test_a_step_equals_one_plain_process(measured, case):
    tolerance = TOLERANCES[case.split()[0].removeprefix("precision=")]
    assert max(measured[case][key] for key in ("loss", "norm", "gradients")) < tolerance


def test_runs_resume(corpus, tmp_path):
    cases = ["precision=bf16", "precision=fp16 checkpointing=sync", "precision=bf16 offload=all optim=muon"]
    cases.append("precision=bf16 profile.start=2 profile.steps=1 profile.memory=true")
    if torch.cuda.get_device_capability() >= (8, 9) and importlib.util.find_spec("torchao"):
        cases.append("precision=fp8")
    commands = []
    for index, case in enumerate(cases):
        commands += [f"{case} run.dir={tmp_path}/whole{index}"]
        commands += [f"{case} run.dir={tmp_path}/cut{index} train.stop_at=3", f"resume={tmp_path}/cut{index}"]
    outcomes = train(corpus, *commands, device="cuda")
    assert not [outcome.value for outcome in outcomes if isinstance(outcome.value, LauncherError)]
    for index in range(len(cases)):
        whole, cut = (
            [row["loss"] for row in training_rows(tmp_path / f"{run}{index}")] for run in ("whole", "cut")
        )
        assert cut == pytest.approx(whole, rel=1e-3)  # the backward pass of flash attention adds in any order
        assert result(tmp_path / f"cut{index}")["eval_loss"] < whole[0]
    assert (tmp_path / "whole3/profile/step2_rank0.memory.pickle").exists()
