"""scripts/gpu-check, on a simulated GPU."""

import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path
from unittest import mock

import psutil
import pytest

from launcher.config.hydra.compose import load_config
from scripts.gpu_check.jobs import Job, Runner
from scripts.gpu_check.kernels import summarize
from scripts.gpu_check.models import model_overrides
from tests.parallel.cases import mesh_of
from tests.ranks import on_ranks, simulation

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"
OPTIONAL = ("transformers", "peft", "torchao", "triton", "wandb", "pytest", "_pytest", "accelerate", "s3fs")


def gpu_check(*arguments, python_folder, cwd):
    environment = os.environ | {"MESHLAUNCH_VENV": "none", "PATH": f"{python_folder}:{os.environ['PATH']}"}
    return subprocess.run(
        [SCRIPT, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=800
    )


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """The folder of a Python that has this one's packages, except the optional ones."""
    root = tmp_path_factory.mktemp("venv")
    venv.create(root, symlinks=True)
    (packages,) = root.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(OPTIONAL):
            (packages / entry.name).symlink_to(entry)
    return root / "bin"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_stage_reports_without_the_optional_packages(bare_python, tmp_path):
    simulation()
    only = ["dense", "resume", "llama-lora", "dense-fp8"]
    done = gpu_check("--simulated", "--only", *only, python_folder=bare_python, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    reports = {file.name.partition("-")[0]: file.read_text() for file in tmp_path.glob("gpu-reports/*.md")}
    assert re.search(r"dense +\| passed .*\| yes", reports.pop("sampling"))
    assert set(reports) == {"correctness", "speed", "profile"}
    for report in reports.values():
        assert "This GPU is simulated" in report
        assert "skipped: needs torchao" in report
        assert "Attention: FlashAttention-2" in report
    assert "2 passed, 2 skipped" in reports["correctness"]
    assert "needs transformers and peft" in reports["correctness"]
    assert "tokens/s" in reports["speed"]
    assert "_flash_attention_backward" in reports["profile"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["sped"], "no stage sped"), (["speed", "--only", "resume"], "no case resume"), ([], "sees no GPU")],
)
def test_it_says_why_it_cannot_start(bare_python, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = gpu_check(*arguments, python_folder=bare_python, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert not any(tmp_path.iterdir())


def test_a_hung_case_is_killed_with_its_children_and_a_failed_one_keeps_its_output(tmp_path, monkeypatch):
    (tmp_path / "fail.py").write_text("raise SystemExit('CUDA error')")
    (tmp_path / "hang.py").write_text(
        "import subprocess\nchild = subprocess.Popen(['sleep', '600'])\n"
        "print(child.pid, flush=True)\nchild.wait()"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    jobs = [Job("failing", ["fail"]), Job("hung", ["hang"]), Job("late", ["fail"])]
    failed, hung, late = Runner(tmp_path, 5, []).run_all(jobs)
    assert (failed.status, failed.output) == ("FAILED", ["CUDA error"])
    assert hung.status == late.status == "UNFINISHED"
    pid = int(hung.output[0])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_profile_ranks_the_kernels_and_counts_overlapping_time_once():
    kernels = [
        ("nvjet_tst_128x256", 0, 3000),
        ("ncclDevKernel_AllGather", 2000, 2000),
        ("void pytorch_flash::flash_bwd_kernel<cutlass::bfloat16_t>", 5000, 1000),
        ("nvjet_tst_128x256", 6000, 2000),
    ]
    events = [{"cat": "kernel", "name": name, "ts": start, "dur": time} for name, start, time in kernels]
    text = summarize([*events, {"cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 9000}, {"ph": "M"}])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert "took 8.0 ms, and the GPU was idle for 12.5%" in text
    assert ["`nvjet_tst_128x256`", "5.00", "62.5%", "2"] in rows
    assert ["attention", "1.00", "12.5%"] in rows


def with_and_without_a_fault(world):
    from launcher.kernels import grouped_matmul
    from scripts.gpu_check.gradients import STEP, compare

    overrides = [*model_overrides("moe", 2, Path()), *STEP.split(), "train.compile=false", "train.seq_len=64"]
    config = load_config(overrides)
    mesh, outer = mesh_of(config.mesh.fit(1), world), grouped_matmul._grouped_outer
    right = compare(config, mesh)
    with mock.patch.object(
        grouped_matmul, "_grouped_outer", lambda a, *rest: outer(a, *rest) * (1 + a.is_cuda / 5)
    ):
        return right, compare(config, mesh)


def test_a_gradient_that_is_a_fifth_too_large_fails_in_bf16():
    right, wrong = on_ranks(1, with_and_without_a_fault, device="simulated")[0]
    assert right.passed, right
    assert not wrong.passed
    assert ".experts." in wrong.worst_parameter


def reductions(world):
    from scripts.gpu_check import speed, workloads

    found = {}
    for name, overrides in speed.WORKLOADS.items():
        estimate, reduction = workloads.fit([*overrides.split(), *workloads.RUN.split()])
        found[name] = reduction if estimate.fits else None
    return found


@pytest.mark.slow
def test_the_workloads_fit_an_h100_as_they_are():
    assert set(on_ranks(1, reductions, device="simulated")[0].values()) == {""}
